"""Chernoff bounds, as the evidence -log p against the plan, and the one error budget that they share."""

import math
from collections import Counter

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fldp_audit.common.arrays import Floats
from fldp_audit.findings.testimony import Examination
from fldp_audit.privacy.ledger import Ledger

# What is wrong if any of the evidence is too strong, and that evidence.
Test = tuple[str, Floats]
CERTAIN = np.array(np.inf)  # the evidence of what honest training never does

_MOST_FAMILIES = 64
_ROUND_OFF = 1e-3  # relative, and far above that of float32
SLACK = 1.001  # the factor by which a norm may pass its limit through round-off
_LEAST_DEVIATION = 1e-6  # an exact zero is no rarer than this, in floats


def too_many(hits: ArrayLike, trials: ArrayLike, chance: ArrayLike) -> Floats:
    """For independent coins, or ones that each have at most that chance given those before."""
    hits, trials = np.asarray(hits, float), np.asarray(trials, float)
    mean = trials * np.minimum(np.multiply(chance, 1 + _ROUND_OFF), 1)
    hits = np.maximum(hits, mean)
    return np.asarray(special.rel_entr(hits, mean) + special.rel_entr(trials - hits, trials - mean))


def count_is_off(hits: ArrayLike, trials: ArrayLike, chance: ArrayLike) -> Floats:
    misses = too_many(np.subtract(trials, hits), trials, 1 - np.multiply(chance, 1 - _ROUND_OFF))
    return np.asarray(np.maximum(too_many(hits, trials, chance), misses))


def size_is_off(squares: ArrayLike, count: ArrayLike, blur: float = 0.0) -> Floats:
    """For the sum of the squares of standard normal values, each known to within `blur`."""
    size = np.sqrt(np.divide(squares, np.maximum(count, 1), dtype=float))
    at_least, at_most = size * (1 - _ROUND_OFF) - blur, size * (1 + _ROUND_OFF) + blur
    ratio = np.clip(1, at_least, at_most + _LEAST_DEVIATION) ** 2
    return np.asarray(np.multiply(count, (ratio - 1 - np.log(ratio)) / 2))


class ErrorBudget:
    """Guarantee: on honest training, any `exceeded` is true with chance at most α.

    A family's k-th call gets 1 / (k (k + 1)) of its part, evenly for both tails of each of its tests.
    """

    def __init__(self, log_inverse_alpha: float) -> None:
        self._log_inverse_alpha = log_inverse_alpha
        self._calls: Counter[str] = Counter()

    def limit(self, tests: int = 1, call: int = 1) -> float:
        return self._log_inverse_alpha + math.log(2 * _MOST_FAMILIES * tests * call * (call + 1))

    def exceeded(self, family: str, evidence: Floats) -> bool:
        self._calls[family] += 1
        assert len(self._calls) <= _MOST_FAMILIES
        limit = self.limit(max(evidence.size, 1), self._calls[family])
        return not (evidence <= limit).all()  # NaN counts against us


def error_budget(ledger: Ledger, start: int, witnesses: int) -> ErrorBudget:
    """A witness's k-th start, counting each resume, gets 1 / (k (k + 1)) of its part of the false alarms."""
    return ErrorBudget(ledger.witness_surprise() + math.log(start * (start + 1) * witnesses))


def noise_power(ledger: Ledger, seen: Examination | None) -> float | None:
    """The least share of noise, missing throughout, that the witness finds 19 times in 20."""
    if seen is None:
        return None
    values, limit = seen.noise_values, error_budget(ledger, seen.starts, seen.witnesses).limit()
    shortfalls = np.arange(1, 100) / 100
    luckiest = special.chdtri(max(values, 1), 0.05) * (1 - shortfalls) ** 2
    found = (luckiest < values) & (size_is_off(luckiest, values) > limit)
    return float(shortfalls[found][0]) if found.any() else None
