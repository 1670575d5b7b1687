"""How much better an attack does on members than on others."""

import math
from typing import NamedTuple, TypedDict

import numpy as np
from scipy import special

from fldp_audit.common.arrays import Floats
from fldp_audit.findings.base import Interval


class Gain(TypedDict):
    success: float
    success_interval: Interval
    baseline: float
    baseline_limit: float
    gain_interval: Interval


class _Mean(NamedTuple):
    plain: float
    size: float  # of equal weights that would be as precise
    # With a 0 and a 1 added, as by Agresti and Caffo, so that equal scores claim no certainty.
    centre: float
    variance: float


def _mean(scores: Floats, weights: Floats | None = None) -> _Mean:
    size = len(scores) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())
    plain, square = (float(np.average(each, weights=weights)) for each in (scores, scores**2))
    centre, square = ((size * each + 1) / (size + 2) for each in (plain, square))
    return _Mean(plain, size, centre, (square - centre**2) / (size + 2))


def gain(
    members: Floats, others: Floats, floor: float = 0.0, weights: Floats | None = None
) -> Gain:
    """From one score between 0 and 1 for each unit. `floor` is another baseline, and the higher one counts.

    `weights` are the others'. The intervals are normal approximations at 95%, which take the units as
    independent.
    """
    own, theirs, z = _mean(members), _mean(others, weights), float(special.ndtri(0.975))
    success, baseline, spread = own.plain, max(theirs.plain, floor), z * math.sqrt(own.variance)
    # Shares of few units move in steps, which a quarter of a step on each side allows for.
    reach = z * math.sqrt(own.variance + theirs.variance) + (1 / own.size + 1 / theirs.size) / 4
    return Gain(
        success=success,
        success_interval=(max(own.centre - spread, 0.0), min(own.centre + spread, 1.0)),
        baseline=baseline,
        baseline_limit=min(baseline + z * math.sqrt(theirs.variance), 1.0),
        gain_interval=(max(success - baseline - reach, -1.0), min(success - baseline + reach, 1.0)),
    )
