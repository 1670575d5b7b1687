"""How strong an attack was, and what it could have caught."""

import math
from collections.abc import Callable

import numpy as np

from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.findings import Roc
from fldp_audit.findings.audit import CONCLUSIVE_SHORTFALL

_MOST_SHORTFALL = 0.98

IsCaught = Callable[[float], bool]  # of the share of the noise that is kept


def roc_of(scores: Scores) -> Roc:
    fpr = np.geomspace(min(1 / len(scores.absent), 0.1), 1, 48)
    return Roc(fpr.tolist(), np.append(scores.tpr(fpr[:-1]), 1).tolist())


def _bracket(is_caught: IsCaught) -> tuple[float, float] | None:
    """Shares of missing noise that are missed and caught, close together."""
    if not is_caught(1 - CONCLUSIVE_SHORTFALL):
        if not is_caught(1 - _MOST_SHORTFALL):
            return None
        missed, caught = CONCLUSIVE_SHORTFALL, _MOST_SHORTFALL
    else:
        missed, caught = 0.0, CONCLUSIVE_SHORTFALL
    while caught - missed > max(0.008, caught / 10):
        middle = (missed + caught) / 2
        missed, caught = (missed, middle) if is_caught(1 - middle) else (middle, caught)
    return missed, caught


def detectable_shortfall(is_caught: IsCaught, quick: IsCaught | None = None) -> float | None:
    """The least share of missing noise, rounded up, at which `is_caught`.

    A `quick` stand-in does the search, and its answer counts only if `is_caught` confirms it.
    """
    found = _bracket(quick) if quick else None
    if not found or (found[0] and is_caught(1 - found[0])) or not is_caught(1 - found[1]):
        found = _bracket(is_caught)
    return math.ceil(found[1] * 100) / 100 if found else None
