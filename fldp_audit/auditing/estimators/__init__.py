"""Lower bounds on ε from attack scores. A higher score means "present".

`clopper_pearson_bound` and `steinke_bound` hold for any mechanism, and give an
`epsilon_lower_bound`. The other two assume a kind of mechanism, and give an
`epsilon_mechanism_bound`. Each searches over thresholds and pays for that search.
"""

from fldp_audit.auditing.estimators.independent import clopper_pearson_bound
from fldp_audit.auditing.estimators.mechanism import mechanism_bound
from fldp_audit.auditing.estimators.one_run import mahloujifar_bound, steinke_bound

__all__ = ["clopper_pearson_bound", "mahloujifar_bound", "mechanism_bound", "steinke_bound"]
