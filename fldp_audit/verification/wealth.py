"""What the sequential tests share.

Each is a bettor whose wealth cannot be expected to grow if the claim is true, averaged over a
fixed grid of bets. By Ville's inequality it ever reaches 1 / α with chance at most α, so a game
may be looked at, and stopped, at any time.
"""

import math
from collections.abc import Callable

import numpy as np

from fldp_audit.common.arrays import Floats

_RESAMPLES, _CAUGHT = 20, 19


def has_won(log_wealth: Floats, alpha: float) -> np.ndarray:
    """The last axis holds the bets."""
    bets = log_wealth.shape[-1]
    return np.asarray(np.logaddexp.reduce(log_wealth, axis=-1) >= math.log(bets / alpha))


def largest_refuted(refutes: Callable[[float], bool], low: float, high: float) -> float:
    """To 0.2%, or 0 if not even `low` is. Only a value that was itself refuted is returned."""
    if not refutes(low):
        return 0.0
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if refutes(middle) else (low, middle)
    return low


def resamples(trials: int) -> Floats:
    """How often each trial occurs in each of 20 games that are drawn from the one played."""
    counts = np.random.default_rng(0).multinomial(trials, np.full(trials, 1 / trials), _RESAMPLES)
    return counts.astype(float)


def mostly(caught: np.ndarray) -> bool:
    """In at least 19 of those 20 games."""
    return bool(caught.sum() >= _CAUGHT)
