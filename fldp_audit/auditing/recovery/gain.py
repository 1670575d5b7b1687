"""How much better an attack does on members than on others."""

import math
from typing import TypedDict

from scipy import special

from fldp_audit.common.arrays import Floats
from fldp_audit.findings.base import Interval


class Gain(TypedDict):
    success: float
    baseline: float
    baseline_limit: float
    gain_interval: Interval


def _variance_of_mean(scores: Floats) -> float:
    """With a 0 and a 1 added, as by Agresti and Caffo, so that equal scores claim no certainty."""
    count = len(scores) + 2
    mean = (scores.sum() + 1) / count
    return float(((scores**2).sum() + 1) / count - mean**2) / count


def gain(members: Floats, others: Floats, floor: float = 0.0) -> Gain:
    """From one score between 0 and 1 for each unit. `floor` is another baseline, and the higher one counts.

    The intervals are normal approximations at 95%, which take the units as independent.
    """
    success, baseline = float(members.mean()), max(float(others.mean()), floor)
    own, theirs = _variance_of_mean(members), _variance_of_mean(others)
    z = float(special.ndtri(0.975))
    # Shares of few units move in steps, which a quarter of a step on each side allows for.
    reach = z * math.sqrt(own + theirs) + (1 / len(members) + 1 / len(others)) / 4
    return Gain(
        success=success,
        baseline=baseline,
        baseline_limit=min(baseline + z * math.sqrt(theirs), 1.0),
        gain_interval=(max(success - baseline - reach, -1.0), min(success - baseline + reach, 1.0)),
    )
