"""DP-SGD. One step serves clients, shadow models and audit trials: what is audited is what trains."""

from fldp_audit.engine.cohort import Cohort
from fldp_audit.engine.sampling import People, Records
from fldp_audit.engine.trainer import Recipe, Trainer

__all__ = ["Cohort", "People", "Recipe", "Records", "Trainer"]
