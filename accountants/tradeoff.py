"""What a guarantee means for an attacker: the best possible ROC curve, and μ-GDP."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fldp_audit.accountants import limits
from fldp_audit.accountants.events import Event, Gaussian, SampledGaussian, is_noiseless, merge
from fldp_audit.accountants.losses import ROUNDING, Floats
from fldp_audit.accountants.prv import compose
from fldp_audit.accountants.prv.accountant import parts_of
from fldp_audit.accountants.prv.grid import Parts, Survey
from fldp_audit.errors import Refusal

_LINES = 1500
_LARGEST_EPSILON = 700.0  # its exponential still fits a float
_RATES_AT_ONCE = 1024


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
    def of(cls, events: Iterable[Event], accuracy: float = 1e-3) -> Self:
        """The curve of the composition of `events`, for add-or-remove neighbours."""
        merged = merge(events)
        if not merged or any(map(is_noiseless, merged)):
            return cls(np.zeros(1), np.full(1, 1.0 if merged else 0.0))
        curve = cls.of_losses(parts_of(merged), accuracy)
        gaussian = [event for event in merged if isinstance(event, Gaussian | SampledGaussian)]
        if gaussian != merged:
            return curve
        mu = math.sqrt(math.fsum(event.steps / event.noise_multiplier**2 for event in gaussian))
        return replace(curve, unsampled_mu=mu * (1 + ROUNDING))

    @classmethod
    def of_losses(cls, parts: Parts, accuracy: float = 1e-3) -> Self:
        ends = (Survey(way, 1e-14).estimate_epsilon(1e-14) for way in compose.directions(parts))
        epsilons = min(1.01 * max(ends), _LARGEST_EPSILON) * np.linspace(0, 1, _LINES) ** 2
        return cls(epsilons, compose.upper_profile(parts, epsilons, accuracy))

    @classmethod
    def of_guarantee(cls, epsilon: float, delta: float) -> Self:
        """The curve of a mechanism about which only (ε, δ) is known."""
        if epsilon > _LARGEST_EPSILON:
            return cls(np.zeros(1), np.ones(1))
        advantage = delta + (1 - delta) * math.tanh(epsilon / 2)
        return cls(np.array([0.0, epsilon]), np.array([advantage, delta]))

    @property
    def advantage(self) -> float:
        """No attack's TPR exceeds its FPR by more than this."""
        return float(self.deltas[0])

    def tpr(self, fpr: ArrayLike) -> Floats:
        """The highest true positive rate that any attack can have at each false positive rate."""
        rates = np.asarray(fpr, dtype=float)
        if not ((rates >= 0) & (rates <= 1)).all():
            raise Refusal(f"A false positive rate must be from 0 to 1, not {fpr!r}.")
        slopes, flat = np.exp(self.epsilons), rates.reshape(-1, 1)
        best = [
            np.minimum(self.deltas + slopes * some, 1 - (1 - self.deltas - some) / slopes).min(
                axis=1
            )
            for some in np.array_split(flat, len(flat) // _RATES_AT_ONCE + 1)
        ]
        return np.minimum(np.concatenate(best) * (1 + ROUNDING), 1).reshape(rates.shape)

    def _corners(self) -> tuple[Floats, Floats]:
        """Corners of a polyline above the ROC curve, from FPR 0 to the curve's axis of symmetry."""
        slopes, middle = np.exp(self.epsilons), (1 - self.advantage) / 2
        probes = np.append(0, special.ndtr(np.linspace(-30, 0, 3000)) * 2 * middle)
        lowest = (self.deltas + slopes * probes[:, None]).argmin(axis=1)
        lines = np.unique(np.append(lowest, 0))[::-1]
        slopes, deltas = slopes[lines], self.deltas[lines]
        fpr = np.concatenate(([0], np.clip(-np.diff(deltas) / np.diff(slopes), 0, 1), [middle]))
        return fpr, np.append(deltas[0], deltas + slopes * fpr[1:])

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
