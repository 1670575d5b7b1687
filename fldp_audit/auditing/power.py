"""How strong an attack was, and what it could have caught."""

import math
from collections.abc import Callable

import numpy as np

from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.findings import Roc
from fldp_audit.findings.audit import CONCLUSIVE_SHORTFALL

_MOST_SHORTFALL = 0.98


def roc_of(scores: Scores) -> Roc:
    fpr = np.geomspace(min(1 / len(scores.absent), 0.1), 1, 48)
    return Roc(fpr.tolist(), np.append(scores.tpr(fpr[:-1]), 1).tolist())


def detectable_shortfall(is_caught: Callable[[float], bool]) -> float | None:
    """The least share of missing noise, rounded up, at which `is_caught(share kept)`."""
    if not is_caught(1 - CONCLUSIVE_SHORTFALL):
        if not is_caught(1 - _MOST_SHORTFALL):
            return None
        missed, caught = CONCLUSIVE_SHORTFALL, _MOST_SHORTFALL
    else:
        missed, caught = 0.0, CONCLUSIVE_SHORTFALL
    while caught - missed > max(0.008, caught / 10):
        middle = (missed + caught) / 2
        missed, caught = (missed, middle) if is_caught(1 - middle) else (middle, caught)
    return math.ceil(caught * 100) / 100
