"""A share, estimated from noisy counts. The interval covers both the sample and the noise."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

_ALPHA = 0.05
_TAIL_DEVIATIONS = 10
_HALVINGS = 30


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    value: float
    low: float
    high: float


def _chance_of_at_least(count: float, trials: int, rate: float, noise_std: float) -> float:
    """P(Binomial(trials, rate) + N(0, noise_std²) >= count)"""
    reach = _TAIL_DEVIATIONS * (math.sqrt(trials * rate * (1 - rate)) + 1)
    hits = np.arange(
        max(int(trials * rate - reach), 0), min(int(trials * rate + reach), trials) + 1
    )
    log_chances = hits * math.log(rate) + (trials - hits) * math.log1p(-rate)
    log_chances -= math.log1p(trials) + special.betaln(hits + 1, trials - hits + 1)
    reaches = special.ndtr((hits - count) / noise_std) if noise_std else hits >= math.floor(count)
    return float(np.exp(log_chances) @ reaches)


@lru_cache(maxsize=1024)  # each edition and the model card ask for the same limits
def _lower_limit(count: float, trials: int, noise_std: float) -> float:
    """Clopper and Pearson's construction, on the distribution of the noisy count."""
    refuted, plausible = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (refuted + plausible) / 2
        if _chance_of_at_least(count, trials, middle, noise_std) < _ALPHA / 2:
            refuted = middle
        else:
            plausible = middle
    return refuted


def estimate_share(hits: float, misses: float, units: float, noise_std: float = 0.0) -> Estimate:
    """From the hits and misses of `units` units, each count with Gaussian noise of `noise_std`.

    Each unit counts as one trial. The lower limit comes from the hits and the upper from the
    misses, so a unit that has neither widens the interval and does not shift it.
    """
    trials = max(math.floor(units), 1)
    hits, misses, noise_std = (each * trials / units for each in (hits, misses, noise_std))
    low, high = sorted(
        (_lower_limit(hits, trials, noise_std), 1 - _lower_limit(misses, trials, noise_std))
    )
    seen = max(hits, 0) + max(misses, 0)
    share = max(hits, 0) / seen if seen else 0.5
    return Estimate(min(max(share, low), high), low, high)
