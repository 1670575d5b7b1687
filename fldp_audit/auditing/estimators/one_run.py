"""Bounds from many canaries in one run, each present by its own fair coin."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from fldp_audit.accountants import SampledGaussian, limits
from fldp_audit.auditing.estimators.mechanism import epsilon_at_noise
from fldp_audit.auditing.estimators.scores import Scores, alpha_of

_BETS = np.geomspace(1e-3, 30, 60)
Seed = np.random.Generator | int | None

_NORMAL = NormalDist()


@dataclass(frozen=True)
class Guesses:
    """In each of `runs` runs with `canaries` canaries, `each` guesses; `wrong` counts all runs."""

    canaries: int
    runs: int
    each: int
    wrong: int

    @property
    def log_odds(self) -> float:
        return math.log((self.runs * self.each - self.wrong + 1) / (self.wrong + 1))


def guess_counts(canaries: int) -> NDArray[np.int64]:
    return np.unique(
        np.maximum(canaries / 2 ** np.arange(1, math.log2(canaries) + 1), 1).astype(np.int64)
    )


def guesses_of(scores: NDArray[np.floating], present: NDArray[np.bool_]) -> list[Guesses]:
    """For (runs, canaries) arrays: guess the top k "present", alone or with the bottom k "absent".

    The order of the canaries breaks ties, so it must not depend on which were present.
    """
    runs, canaries = scores.shape
    ranked = np.take_along_axis(present, np.argsort(scores, axis=1), axis=1).sum(axis=0)
    wrong_top, wrong_bottom = np.cumsum(runs - ranked[::-1]), np.cumsum(ranked)
    counts = guess_counts(canaries).tolist()
    return [Guesses(canaries, runs, k, int(wrong_top[k - 1])) for k in counts] + [
        Guesses(canaries, runs, 2 * k, int(wrong_top[k - 1] + wrong_bottom[k - 1])) for k in counts
    ]


def _guesses_in_one_run(present: ArrayLike, absent: ArrayLike, seed: Seed) -> list[Guesses]:
    scores = Scores.of(present, absent)
    both = np.concatenate((scores.present, scores.absent))
    # It breaks ties. A fixed one would favour the same side in every call.
    order = np.random.default_rng(seed).permutation(len(both))
    return guesses_of(both[order][None], (order < len(scores.present))[None])


def steinke_p_value(guesses: Guesses, epsilon: float, delta: float) -> float:
    """A bound on the chance of so few wrong guesses under any (ε, δ)-DP mechanism.

    For one run it is Corollary 5.4 of Steinke, Nasr and Jagielski (2023). Their proof couples the
    wrong guesses to a binomial count, less a number of free guesses whose mean is at most 2 m δ.
    For several runs, that bounds each run's moment generating function, and Chernoff does the rest.
    """
    slip, free = float(special.expit(-epsilon)), 2 * guesses.canaries * delta
    mean = guesses.each * slip
    if guesses.wrong >= guesses.runs * mean:
        return 1.0
    if guesses.runs > 1:
        fall = -np.expm1(-_BETS)
        moment = np.exp(guesses.each * np.log1p(-slip * fall)) + free * fall + 1e-300
        return math.exp(min((_BETS * guesses.wrong + guesses.runs * np.log(moment)).min(), 0))
    # The best number of free guesses carries the bulk of the binomial down to `wrong`.
    reach = int(8 * math.sqrt(mean)) + 10
    wrong = np.arange(
        max(guesses.wrong + 1, int(mean) - reach), min(int(mean) + reach, guesses.each) + 1
    )
    at_most = float(special.bdtr(guesses.wrong, guesses.each, slip))
    gained = special.bdtr(wrong, guesses.each, slip) - at_most
    per_guess = max((gained / (wrong - guesses.wrong)).max(), 1 / (wrong[-1] + 1 - guesses.wrong))
    if wrong[0] > guesses.wrong + 1:
        per_guess = max(per_guess, gained[0])
    return min(at_most + free * float(per_guess), 1.0)


def _largest_refuted(
    tests: list[Guesses], refutes: Callable[[Guesses, float], bool], most: float
) -> float:
    """The largest value that some test refutes. Only a value that was itself refuted is returned."""
    best = 0.0
    for guesses in sorted(tests, key=lambda each: 3 / math.sqrt(each.wrong + 1) - each.log_odds):
        if refutes(guesses, best + 1e-3):
            best, above = best + 1e-3, most
            while above - best > 1e-3:
                middle = (best + above) / 2
                best, above = (middle, above) if refutes(guesses, middle) else (best, middle)
    return best


def steinke_epsilon(tests: list[Guesses], delta: float, alpha: float) -> float:
    """Guarantee: it exceeds the true ε with chance at most `alpha`, over all `tests` together."""
    return _largest_refuted(
        tests, lambda each, epsilon: steinke_p_value(each, epsilon, delta) <= alpha / len(tests), 32
    )


def steinke_bound(
    present: ArrayLike,
    absent: ArrayLike,
    delta: float,
    confidence: float = 0.95,
    *,
    seed: Seed = None,
) -> float:
    """A lower bound on ε at `delta` that holds for any mechanism, from the canaries of one run.

    Assumes that an independent fair coin decided whether each canary was present. Ties are broken
    at random, by `seed`.
    """
    alpha = alpha_of(confidence, delta)
    return steinke_epsilon(_guesses_in_one_run(present, absent, seed), delta, alpha)


def _needed_chances(guesses: Guesses, mu: float, alpha: float) -> Iterator[float]:
    """Ever larger lower bounds on the guesses' total chance, if so many were right `alpha` of the time."""
    right = guesses.each - guesses.wrong
    hit, miss = alpha * right / guesses.canaries, alpha * guesses.wrong / guesses.canaries
    for count in range(right - 1, -1, -1):
        forced = _NORMAL.cdf(_NORMAL.inv_cdf(hit) - mu)
        if forced - miss <= 1e-9 * miss:
            return
        hit, miss = hit + count / (guesses.each - count) * (forced - miss), forced
        yield hit + miss


def mahloujifar_bound(
    present: ArrayLike,
    absent: ArrayLike,
    delta: float,
    confidence: float = 0.95,
    *,
    seed: Seed = None,
) -> float:
    """A lower bound on ε at `delta` from one run, if the mechanism's trade-off curve is Gaussian.

    This is the recursion of Mahloujifar, Melis and Chaudhuri (2024), and it assumes the same coins
    as `steinke_bound`. For a mechanism with another curve the result may be far too high.
    """
    alpha = alpha_of(confidence, delta)
    limits.check_delta(delta)
    return gaussian_epsilon(_guesses_in_one_run(present, absent, seed), delta, alpha)


def gaussian_epsilon(tests: list[Guesses], delta: float, alpha: float) -> float:
    """Guarantee: for a Gaussian curve, it exceeds the true ε with chance at most `alpha`."""

    def refutes(guesses: Guesses, mu: float) -> bool:
        available = guesses.each / guesses.canaries
        return any(
            needed >= available for needed in _needed_chances(guesses, mu, alpha / len(tests))
        )

    mu = _largest_refuted(tests, refutes, 16)
    return epsilon_at_noise(SampledGaussian(1.0, 1.0), 1 / mu if mu else None, delta)
