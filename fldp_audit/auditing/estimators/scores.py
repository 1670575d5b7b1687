"""An attack's scores, once the referee has sorted them by the truth."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from fldp_audit.accountants import limits
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal

_AUC_POINTS = 200_000


def alpha_of(confidence: float, delta: float) -> float:
    limits.check_range("confidence", confidence, 0.5, 1 - 1e-12)
    limits.check_range("delta", delta, 0, 1)
    return 1 - confidence


def lower_limit(hits: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    """Clopper and Pearson's: the true rate is below it with chance at most `alpha`."""
    hits = np.asarray(hits, dtype=float)
    limit = special.betaincinv(np.maximum(hits, 1), np.asarray(trials) - hits + 1, alpha)
    return np.where(hits >= 1, limit, 0.0)


def upper_limit(hits: ArrayLike, trials: ArrayLike, alpha: ArrayLike) -> Floats:
    hits = np.asarray(hits, dtype=float)
    limit = special.betainccinv(hits + 1, np.maximum(np.asarray(trials) - hits, 1), alpha)
    return np.where(hits < np.asarray(trials), limit, 1.0)


def interval(hits: int, trials: int, alpha: float = 0.05) -> tuple[float, float]:
    return float(lower_limit(hits, trials, alpha / 2)), float(upper_limit(hits, trials, alpha / 2))


@dataclass(frozen=True, eq=False)
class Scores:
    """Both ascending."""

    present: NDArray[np.floating]
    absent: NDArray[np.floating]

    @classmethod
    def of(cls, present: ArrayLike, absent: ArrayLike) -> Self:
        sides = []
        for name, scores in ("present", np.asarray(present)), ("absent", np.asarray(absent)):
            if scores.ndim != 1 or not scores.size or scores.dtype.kind not in "biuf":
                raise Refusal(f"The {name} scores must be a flat list of numbers, and not empty.")
            sides.append(np.sort(scores if scores.dtype.kind == "f" else scores.astype(float)))
            if np.isnan(sides[-1][-1]):
                raise Refusal(f"The {name} scores hold a NaN.")
        return cls(*sides)

    def _won(self, scores: NDArray[np.floating], against: NDArray[np.floating]) -> Floats:
        """For some evenly spread `scores`, the share of `against` that each beats. A tie is half."""
        some = scores[len(scores) // _AUC_POINTS // 2 :: len(scores) // _AUC_POINTS + 1]
        return (
            np.searchsorted(against, some, "left") + np.searchsorted(against, some, "right")
        ) / (2 * len(against))

    @property
    def auc(self) -> float:
        return float(self._won(self.present, self.absent).mean())

    def auc_interval(self) -> tuple[float, float]:
        """About 95%, by DeLong's variance."""
        variance = self._won(self.present, self.absent).var() / len(self.present)
        variance += self._won(self.absent, self.present).var() / len(self.absent)
        margin = max(1.96 * float(np.sqrt(variance)), 1 / min(len(self.present), len(self.absent)))
        return max(self.auc - margin, 0.0), min(self.auc + margin, 1.0)

    def hits_above(self, rank: ArrayLike) -> NDArray[np.intp]:
        """How many present scores exceed the `rank`-th largest absent one, counted from 1."""
        thresholds = self.absent[len(self.absent) - np.clip(rank, 1, len(self.absent))]
        return np.asarray(len(self.present) - np.searchsorted(self.present, thresholds, "right"))

    def tpr(self, fpr: ArrayLike) -> Floats:
        """The true positive rate at the loosest threshold whose false positive rate is within `fpr`."""
        return self.hits_above(np.floor(np.multiply(fpr, len(self.absent))).astype(int) + 1) / len(
            self.present
        )

    def tpr_interval(self, fpr: float) -> tuple[float, float]:
        """95% for independent scores. It includes the doubt about where the threshold lies."""
        part = 0.05 / 4
        strict, loose = special.bdtrik([part, 1 - part], len(self.absent), fpr)
        fewest, most = self.hits_above([int(strict), int(np.ceil(loose)) + 1])
        low = lower_limit(fewest, len(self.present), part) if strict >= 1 else 0.0
        return float(low), float(upper_limit(most, len(self.present), part))

    def mirrored(self) -> Self:
        """The same game, asked as "was it absent?"."""
        return type(self)(-self.absent[::-1], -self.present[::-1])
