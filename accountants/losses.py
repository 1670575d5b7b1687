"""The privacy loss of one step, cut into pieces whose masses are known in closed form.

For output distributions P and Q the loss is L = log(dP/dQ), drawn under P. A mechanism is
(ε, δ)-DP in that direction exactly when E[max(0, 1 - exp(ε - L))] <= δ.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fldp_audit.common.arrays import Floats

# The relative error allowed for one library call or short expression: eight times the unit
# round-off. The tests hold the resulting error bounds against 60-digit arithmetic.
ROUNDING = 4 * float(np.finfo(np.float64).eps)


class Pieces(NamedTuple):
    """A partition of the outputs. Piece i has losses in (edges[cell[i] - 1], edges[cell[i]]]."""

    cell: NDArray[np.intp]
    log_mass: Floats  # log P(piece)
    loss: Floats  # log P(piece) / Q(piece)
    mass_error: Floats  # absolute, of log_mass
    loss_error: Floats  # absolute, of loss and of where the piece ends


class PrivacyLoss(Hashable, Protocol):
    @property
    def highest(self) -> float:
        """No loss is larger than this."""

    def reverse(self) -> Self:
        """The loss in the other direction of adjacency."""

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        """Ascending losses at which to cut, about `spacing` standard deviations of noise apart.

        At most `tail` of the mass lies beyond each end. An atom is flanked at half a `mesh`.
        """

    def pieces(self, edges: Floats) -> Pieces:
        """The outputs, cut at the ascending losses `edges`."""


def normal_cells(cuts: Floats, shift: float | Floats) -> tuple[Floats, Floats]:
    """The log masses of N(shift, 1) between `cuts`, and their absolute errors.

    A column of shifts gives a row for each.
    """
    z = np.concatenate(([-np.inf], cuts, [np.inf])) - shift
    size = np.abs(z)
    log_tail = special.log_ndtr(-size)
    left, right = log_tail[..., :-1], log_tail[..., 1:]
    near, far = np.maximum(left, right), np.minimum(left, right)
    log_mass = near + np.log(-np.expm1(far - near))
    holds_centre = (z[..., :-1] < 0) & (z[..., 1:] > 0)
    log_mass[holds_centre] = np.log1p(-np.exp(near[holds_centre]) - np.exp(far[holds_centre]))
    tail_error = np.where(np.isfinite(z), ROUNDING * (1 + size * size), 0)
    error = tail_error[..., :-1] * np.exp(left - log_mass)
    error += tail_error[..., 1:] * np.exp(right - log_mass)
    return log_mass, error + ROUNDING


def unmix(rate: float, loss: Floats) -> Floats:
    """The log ratio at which log(1 - rate + rate * ratio) is `loss`."""
    if rate == 1:
        return loss
    near_zero = np.log1p(np.maximum(np.expm1(loss) / rate, -1))
    direct = loss - math.log(rate) + np.log1p(np.maximum(-(1 - rate) * np.exp(-loss), -1))
    return np.where(np.abs(loss) < 0.5, near_zero, direct)


@dataclass(frozen=True)
class GaussianLoss:
    """P = (1 - q) N(0, σ²) + q N(1, σ²) against Q = N(0, σ²), or the reverse.

    Outputs are measured in units of σ, so that the unit shifts them by 1/σ.
    """

    sample_rate: float
    sigma: float
    reversed: bool = False

    @property
    def highest(self) -> float:
        return -math.log1p(-self.sample_rate) if self.reversed else math.inf

    def reverse(self) -> Self:
        return self if self.sample_rate == 1 else replace(self, reversed=not self.reversed)

    def _mix(self, log_ratio: Floats) -> Floats:
        """log(1 - q + q exp(log_ratio)), to full relative precision also near 0."""
        q = self.sample_rate
        if q == 1:
            return log_ratio
        direct = np.logaddexp(math.log1p(-q), math.log(q) + log_ratio)
        near_zero = np.log1p(q * np.expm1(np.minimum(log_ratio, 30)))
        return np.where(np.abs(direct) < 0.5, near_zero, direct)

    def loss_at(self, output: Floats) -> Floats:
        """The loss of the unit's presence against its absence, at outputs in units of σ."""
        shift = 1 / self.sigma
        return self._mix(shift * (output - shift / 2))

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        reach, shift = -float(special.ndtri(tail)), 1 / self.sigma
        first = shift - reach if self.sample_rate == 1 else -reach
        last = reach if self.reversed else shift + reach
        losses = self.loss_at(np.arange(first, last + spacing, spacing))
        return -losses[::-1] if self.reversed else losses

    def pieces(self, edges: Floats) -> Pieces:
        q, shift = self.sample_rate, 1 / self.sigma
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            cuts = unmix(q, -edges[::-1] if self.reversed else edges) / shift + shift / 2
            masses, errors = normal_cells(cuts, np.array([[0.0], [shift]]))
        (cell,) = (np.isfinite(masses[0]) & np.isfinite(masses[1])).nonzero()
        absent, sampled = masses.take(cell, 1)
        absent_error, sampled_error = errors.take(cell, 1)
        loss = self._mix(sampled - absent)
        # How much of the piece's mixture mass is due to the sampled unit; errors scale with it.
        share = np.minimum(np.exp(math.log(q) + sampled - absent - loss), 1)
        loss_error = share * (absent_error + sampled_error) + 2 * ROUNDING * np.abs(loss)
        if self.reversed:
            return Pieces(len(edges) - cell, absent, -loss, absent_error, loss_error)
        log_rest = math.log1p(-q) if q < 1 else -math.inf
        present = np.logaddexp(log_rest + absent, math.log(q) + sampled)
        rest = np.exp(log_rest + absent - present)
        mass_error = share * sampled_error + rest * absent_error + ROUNDING * (1 - present)
        return Pieces(cell, present, loss, mass_error, loss_error)


def _rounded_pieces(edges: Floats, log_mass: Floats, loss: Floats) -> Pieces:
    mass_error, loss_error = ROUNDING * (2 - log_mass), ROUNDING * np.abs(loss)
    return Pieces(np.searchsorted(edges, loss), log_mass, loss, mass_error, loss_error)


@dataclass(frozen=True)
class LaplaceLoss:
    """Laplace(0, b) against Laplace(1, b), where `highest` is 1/b. It is its own reverse."""

    highest: float

    def reverse(self) -> Self:
        return self

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        top = self.highest
        bottom = max(-top, top + 2 * math.log(tail))
        between = np.arange(bottom, top, spacing * min(top, 2))
        flanks = np.array([bottom - mesh / 2, bottom + mesh / 2, top - mesh / 2, top + mesh / 2])
        return np.sort(np.append(between, flanks))

    def pieces(self, edges: Floats) -> Pieces:
        top = self.highest
        cuts = np.unique(np.append(np.clip(edges, -top, top), [-top, top]))
        between = (cuts[1:] - top) / 2 + np.log(-np.expm1(-np.diff(cuts) / 2))
        log_mass = np.append(between, [-top, 0]) - math.log(2)
        return _rounded_pieces(edges, log_mass, np.append((cuts[:-1] + cuts[1:]) / 2, [-top, top]))


@dataclass(frozen=True, eq=False)
class FiniteLoss:
    """A mechanism with finitely many outputs, given by their log probabilities under P and Q."""

    log_p: Floats
    log_q: Floats
    symmetric: bool = field(default=False, kw_only=True)

    @property
    def highest(self) -> float:
        return float(np.max(self.log_p - self.log_q))

    def reverse(self) -> Self:
        return self if self.symmetric else replace(self, log_p=self.log_q, log_q=self.log_p)

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        likely = self.log_p >= math.log(tail / len(self.log_p))
        atoms = (self.log_p - self.log_q)[likely]
        return np.sort(np.append(atoms - mesh / 2, atoms + mesh / 2))

    def pieces(self, edges: Floats) -> Pieces:
        pieces = _rounded_pieces(edges, self.log_p, self.log_p - self.log_q)
        return pieces._replace(loss_error=ROUNDING * (1 - self.log_p - self.log_q))
