"""Confidence limits on a whole ROC curve, from independent trials."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fldp_audit.auditing.estimators.scores import Scores, alpha_of, lower_limit, upper_limit
from fldp_audit.common.arrays import Floats

_FAVOURED_SHARE = 0.8


@dataclass(frozen=True, eq=False)
class Rates:
    """Tests that, all at once, have at most these false and at least these true positive rates."""

    fpr: Floats
    tpr: Floats

    def odds(self, delta: float) -> Floats:
        """The exp(ε) that each test shows."""
        return np.maximum((self.tpr - delta) / self.fpr, (1 - self.fpr - delta) / (1 - self.tpr))

    def epsilon(self, delta: float) -> float:
        """No (ε, δ)-DP mechanism with a smaller ε allows these rates."""
        return math.log(max(self.odds(delta).max(), 1.0))


def _ranks(trials: int) -> tuple[NDArray[np.int64], Floats]:
    """Ranks about a standard error apart, each with its share of the error, even on a log scale."""
    ranks = np.unique(np.ceil(np.arange(1, math.isqrt(3 * trials) + 1) ** 2 / 4).astype(np.int64))
    weights = np.diff(np.log(ranks + 1), prepend=0)
    return ranks, weights / weights.sum()


@dataclass(frozen=True, eq=False)
class Tally:
    """Tests whose thresholds are fixed ranks among the negatives' scores.

    The false positive rate above the k-th largest of n scores is at most a Beta(k, n - k + 1)
    draw, and the positives are independent of that threshold. So both limits are exact, and a
    union bound over the ranks covers picking the best.
    """

    ranks: NDArray[np.int64]
    negatives: NDArray[np.int64]
    hits: Floats
    positives: NDArray[np.int64]
    shares: Floats

    @classmethod
    def _one_way(
        cls, negatives: int, positives: int, hits_above: Callable[[NDArray[np.int64]], ArrayLike]
    ) -> Self:
        ranks, shares = _ranks(negatives)
        hits = np.asarray(hits_above(ranks), dtype=float)
        return cls(
            ranks, np.full(len(ranks), negatives), hits, np.full(len(ranks), positives), shares / 2
        )

    @classmethod
    def of(cls, scores: Scores) -> Self:
        ways = [
            cls._one_way(len(way.absent), len(way.present), way.hits_above)
            for way in (scores, scores.mirrored())
        ]
        return cls(*map(np.concatenate, zip(*(vars(way).values() for way in ways), strict=True)))

    @classmethod
    def unlucky(cls, tpr: Callable[[Floats], Floats], each: int) -> Self:
        """What `each` trials a side would give at least, about 19 times in 20, on that ROC curve."""

        def hits_above(ranks: NDArray[np.int64]) -> Floats:
            rates = tpr(np.maximum(ranks - 1.2 * np.sqrt(ranks * (1 - ranks / each)), 0) / each)
            return np.floor(np.maximum(each * rates - 1.2 * np.sqrt(each * rates * (1 - rates)), 0))

        return cls._one_way(each, each, hits_above)

    def favouring(self, tests: Collection[int]) -> Self:
        """Gives most of the error to these tests, which must have been chosen without the scores."""
        shares = self.shares * (1 - _FAVOURED_SHARE)
        np.add.at(shares, list(tests), _FAVOURED_SHARE / len(tests))
        return replace(self, shares=shares)

    def most_fpr(self, alpha: float) -> Floats:
        """It depends on the numbers of trials, and not on the hits."""
        return upper_limit(self.ranks - 1, self.negatives, alpha * self.shares / 2)

    def least_tpr(self, alpha: float) -> Floats:
        return lower_limit(self.hits, self.positives, alpha * self.shares / 2)

    def rates(self, alpha: float) -> Rates:
        """Guarantee: with chance at least 1 - `alpha`, every one of the limits is right."""
        return Rates(self.most_fpr(alpha), self.least_tpr(alpha))


def clopper_pearson_bound(
    present: ArrayLike, absent: ArrayLike, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on ε at `delta` that holds for any mechanism.

    Assumes that every score comes from a run of its own, with or without the one canary. Scores of
    several canaries in one run are not independent: use `steinke_bound` for those.
    """
    alpha = alpha_of(confidence, delta)
    return Tally.of(Scores.of(present, absent)).rates(alpha).epsilon(delta)
