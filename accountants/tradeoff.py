"""What a guarantee means for an attacker: the best possible ROC curve, and μ-GDP."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fldp_audit.accountants import limits
from fldp_audit.accountants.domination import Composable, dominating
from fldp_audit.accountants.losses import ROUNDING
from fldp_audit.accountants.neighbours import ZERO_OUT, Neighbours
from fldp_audit.accountants.prv import compose
from fldp_audit.accountants.prv.accountant import parts_of
from fldp_audit.accountants.prv.grid import LossSketch, Parts
from fldp_audit.accountants.steps import is_noiseless, mu_of
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal

_LINES = 1500  # the (ε, δ) guarantees that make up a curve
LARGEST_EPSILON = 700.0  # its exponential still fits a float


@dataclass(frozen=True)
class GaussianFit:
    """No attack beats the ROC curve of N(`mu`, 1) against N(0, 1) by more than `slack`.

    `regret` is how far that curve overstates the true one at its worst, as an error rate. Below
    0.01, `mu` alone describes the mechanism well.
    """

    mu: float
    regret: float
    slack: float


@dataclass(frozen=True, eq=False)
class TradeOff:
    """An upper bound on every membership attack, from many (ε, δ) guarantees that hold at once.

    Each says TPR <= δ + exp(ε) FPR, and the same with the roles of in and out swapped.
    """

    epsilons: Floats  # ascending from 0
    deltas: Floats
    unsampled_mu: float = math.inf  # a μ that holds outright, where all noise is Gaussian

    @classmethod
    def of(
        cls,
        events: Iterable[Composable],
        accuracy: float = 1e-3,
        *,
        neighbours: Neighbours = ZERO_OUT,
    ) -> Self:
        """The curve of the composition of `events`, for telling `neighbours` apart."""
        steps = dominating(events, neighbours)
        if not steps:
            return cls(epsilons=np.zeros(1), deltas=np.zeros(1))
        if any(map(is_noiseless, steps)):
            return cls(epsilons=np.zeros(1), deltas=np.ones(1))
        mu = math.sqrt(math.fsum(step.steps * mu_of(step) ** 2 for step in steps))
        return replace(cls.of_losses(parts_of(steps), accuracy), unsampled_mu=mu * (1 + ROUNDING))

    @classmethod
    def of_losses(cls, parts: Parts, accuracy: float = 1e-3) -> Self:
        ends = (LossSketch(way, 1e-14).estimate_epsilon(1e-14) for way in compose.directions(parts))
        epsilons = min(1.01 * max(ends), LARGEST_EPSILON) * np.linspace(0, 1, _LINES) ** 2
        return cls(epsilons, compose.upper_profile(parts, epsilons, accuracy))

    @classmethod
    def of_guarantee(cls, epsilon: float, delta: float) -> Self:
        """The curve of a mechanism about which only (ε, δ) is known."""
        if epsilon > LARGEST_EPSILON:
            return cls(np.zeros(1), np.ones(1))
        advantage = delta + (1 - delta) * math.tanh(epsilon / 2)
        return cls(np.array([0.0, epsilon]), np.array([advantage, delta]))

    @property
    def advantage(self) -> float:
        """No attack's TPR exceeds its FPR by more than this."""
        return float(self.deltas[0])

    def epsilon(self, delta: float) -> float:
        """An ε that holds at `delta`, or infinity if the curve does not reach so small a δ."""
        limits.check_delta(delta)
        passing = np.flatnonzero(self.deltas <= delta)
        if not len(passing):
            return math.inf
        if (first := passing[0]) == 0:
            return 0.0
        # δ is convex in exp(ε), so the chord between two bounds is a bound.
        (low, high), (above, below) = (
            each[first - 1 : first + 1] for each in (self.epsilons, self.deltas)
        )
        rise = math.log1p((above - delta) / (above - below) * math.expm1(high - low))
        return float(min((low + rise) * (1 + 4 * ROUNDING), high))

    def tpr(self, fpr: ArrayLike) -> Floats:
        """The highest true positive rate that any attack can have at each false positive rate."""
        rates = np.asarray(fpr, dtype=float)
        if not ((rates >= 0) & (rates <= 1)).all():
            raise Refusal(f"A false positive rate must be from 0 to 1, not {fpr!r}.")
        # Every line is a bound, so picking one that is not quite the lowest is still safe.
        slopes, deltas, starts = self.envelope
        steep = np.searchsorted(starts, rates, "right") - 1
        flat = np.searchsorted(deltas + slopes * starts, 1 - rates, "right").clip(1, None) - 1
        best = np.minimum(
            deltas[steep] + slopes[steep] * rates, 1 - (1 - deltas[flat] - rates) / slopes[flat]
        )
        return np.asarray(np.minimum(best * (1 + ROUNDING), 1))

    @cached_property
    def envelope(self) -> tuple[Floats, Floats, Floats]:
        """The lines that are lowest somewhere, steepest first, and the FPR from which each is."""
        lines: list[tuple[float, float, float]] = []
        for slope, delta in zip(
            np.exp(self.epsilons[::-1]).tolist(), self.deltas[::-1].tolist(), strict=True
        ):
            if lines and slope == lines[-1][0]:
                continue
            start = 0.0
            while (
                lines and (start := (delta - lines[-1][1]) / (lines[-1][0] - slope)) <= lines[-1][2]
            ):
                lines.pop()
            lines.append((slope, delta, start if lines else 0.0))
        slopes, deltas, starts = np.array(lines).T
        return slopes, deltas, starts

    def _corners(self) -> tuple[Floats, Floats]:
        """Corners of a polyline above the ROC curve, from FPR 0 to the curve's axis of symmetry."""
        slopes, deltas, starts = self.envelope
        middle = (1 - self.advantage) / 2
        return np.append(starts, middle), np.append(deltas + slopes * starts, 1 - middle)

    def gaussian_fit(self, slack: float = 1e-10) -> GaussianFit:
        """The least μ whose curve covers this one up to `slack`. No limit theorem is involved.

        Some slack is needed: at vanishing error rates, sampling no longer hides anything.
        """
        limits.check_range("slack", slack, 1e-12, 0.1)
        fpr, tpr = self._corners()
        exposed = tpr > slack
        gaps = special.ndtri(np.minimum(tpr[exposed] - slack, 1)) - special.ndtri(fpr[exposed])
        mu = min(float(gaps.max(initial=0)), self.unsampled_mu)
        if mu in (0, math.inf):
            return GaussianFit(mu, 0.0 if mu == 0 else (1 - self.advantage) / 2, slack)
        centre = -self.epsilons / mu
        gaussian = special.ndtr(centre + mu / 2)
        gaussian -= np.exp(self.epsilons + special.log_ndtr(centre - mu / 2))
        regret = ((gaussian - self.deltas) / (1 + np.exp(self.epsilons))).max(initial=0)
        return GaussianFit(mu, float(regret), slack)
