"""The exact privacy profile of one step, rounded up."""

import math
from functools import lru_cache

import numpy as np

from fldp_audit.accountants import limits
from fldp_audit.accountants.losses import ROUNDING, PrivacyLoss
from fldp_audit.accountants.search import smallest_passing

_TOLERANCE = 1e-10


def _directions(loss: PrivacyLoss) -> set[PrivacyLoss]:
    return {loss, loss.reverse()}


def _one_way_delta(loss: PrivacyLoss, epsilon: float, side: int) -> float:
    pieces = loss.pieces(np.array([epsilon]))
    gain = pieces.loss - epsilon + side * pieces.loss_error
    mass = np.exp(pieces.log_mass + side * pieces.mass_error)
    return float(mass @ -np.expm1(-np.maximum(gain, 0)))


def step_delta(loss: PrivacyLoss, epsilon: float, side: int = 1) -> float:
    """An upper bound on the step's δ at `epsilon` in both directions; a lower one for side -1."""
    return max(_one_way_delta(way, epsilon, side) for way in _directions(loss))


@lru_cache(maxsize=256)  # a report asks for the same step again and again
def step_epsilon(loss: PrivacyLoss, delta: float) -> float:
    """An upper bound on the step's ε at `delta`, in both directions. `delta` may be 0."""
    pure = max(way.highest for way in _directions(loss)) * (1 + ROUNDING) + ROUNDING
    if delta == 0:
        return pure
    if step_delta(loss, 0.0) <= delta:
        return 0.0
    found = smallest_passing(
        lambda epsilon: step_delta(loss, epsilon),
        delta,
        guess=float(loss.landmarks(1.0, min(delta, 0.1), 0.0)[-1]),
        low=1e-18,
        high=min(pure, limits.MAX_EPSILON * 1e3),
        tolerance=_TOLERANCE,
        slope=math.log(min(delta, 0.1)),
    )
    return pure if found is None else found


def step_bracket(loss: PrivacyLoss, delta: float) -> tuple[float, float]:
    """`step_epsilon`, with a value just below it at which δ is verified to be too large."""
    at_most = step_epsilon(loss, delta)
    candidates = (at_most * (1 - gap) for gap in (1e-9, 1e-6, 1e-4, 1e-2))
    return next((low for low in candidates if step_delta(loss, low, -1) > delta), 0.0), at_most
