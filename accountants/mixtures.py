"""The privacy loss of noise that a random number of units shift.

Let F be the noise's distribution function. If a test accepts the unshifted noise with chance F(t),
then after any shift of norm at most c it accepts with a chance from F(t - c) to F(t + c). A
threshold on one axis meets both ends at once, for every c. So shifting one side up and the other
down, each as far as it can go, dominates all other shifts in any dimension. The norm is L2 for
Gaussian noise and L1 for Laplace noise.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy import special

from fldp_audit.accountants.losses import ROUNDING, Pieces, normal_cells, unmix
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Failure

Noise = Literal["gaussian", "laplace"]

_FAR = 40.0  # standard deviations; the mass beyond is far less than the round-off of any δ
_NEWTON_STEPS = 80


def binomial_log_chances(trials: int, rate: float) -> tuple[float, ...]:
    return tuple(
        math.log(math.comb(trials, n)) + n * math.log(rate) + (trials - n) * math.log1p(-rate)
        for n in range(trials + 1)
    )


def _laplace_cells(cuts: Floats, shift: Floats) -> tuple[Floats, Floats]:
    """The log masses of Laplace(shift, 1) between `cuts`, and their absolute errors."""
    ends = np.concatenate(([-np.inf], cuts, [np.inf]))
    low, high = ends[:-1] - shift, ends[1:] - shift
    aside = np.log(-np.expm1(ends[:-1] - ends[1:])) - np.maximum(low, -high)
    across = np.log(-np.expm1(low) - np.expm1(-high))
    log_mass = np.where((low < 0) & (high > 0), across, aside) - math.log(2)
    return log_mass, ROUNDING * (2 - log_mass)


@dataclass(frozen=True)
class MixtureLoss:
    """With chance exp(`log_chances[n]`), noise of scale 1 is shifted by n times `shift`.

    P is shifted upwards if `up`, and Q downwards if `down`. So the loss rises with the output.
    """

    noise: Noise
    shift: float
    log_chances: tuple[float, ...]
    up: bool = True
    down: bool = False

    @cached_property
    def _shifts(self) -> Floats:
        return self.shift * np.arange(len(self.log_chances), dtype=float)[:, None]

    @cached_property
    def _log_weights(self) -> Floats:
        return np.array(self.log_chances)[:, None]

    @cached_property
    def _signs(self) -> list[int]:
        return [sign for sign, shifted in ((1, self.up), (-1, self.down)) if shifted]

    @cached_property
    def _span(self) -> Floats:
        """The lowest and the highest centre. Beyond them the Laplace loss is constant."""
        furthest = self.shift * (len(self.log_chances) - 1)
        return np.array([-furthest if self.down else 0.0, furthest if self.up else 0.0])

    @cached_property
    def _range(self) -> Floats:
        if self.noise == "laplace":
            return self._loss_at(self._span)
        none = self.log_chances[0]
        return np.array([-math.inf if self.down else none, math.inf if self.up else -none])

    @property
    def highest(self) -> float:
        return float(self._range[1]) * (1 + ROUNDING * (4 - min(self.log_chances)))

    def reverse(self) -> Self:
        return self if self.up == self.down else replace(self, up=self.down, down=self.up)

    def _log_ratios(self, outputs: Floats) -> Floats:
        """Of the density after each upward shift, against that of the unshifted noise."""
        shifts = self._shifts[1:]
        if self.noise == "gaussian":
            return shifts * (outputs - shifts / 2)
        return np.minimum(np.maximum(2 * outputs - shifts, -shifts), shifts)

    def _mix(self, log_ratios: Floats) -> Floats:
        """The log of the mean ratio, which keeps its precision near 0."""
        log_weights = self._log_weights[1:]
        excess = np.exp(log_weights[:, 0]) @ np.expm1(np.minimum(log_ratios, 700))
        mixed = np.log1p(np.maximum(excess, -0.5))
        far = (excess < -0.5) | (log_ratios.max(axis=0) > 700)
        if far.any():
            terms = np.logaddexp.reduce(log_weights + log_ratios[:, far])
            mixed[far] = np.logaddexp(self.log_chances[0], terms)
        return np.asarray(mixed)

    def _loss_at(self, outputs: Floats) -> Floats:
        sides = (sign * self._mix(self._log_ratios(sign * outputs)) for sign in self._signs)
        return np.asarray(sum(sides))

    def _loss_and_slope(self, outputs: Floats) -> tuple[Floats, Floats]:
        loss, slope, shifts = np.zeros_like(outputs), np.zeros_like(outputs), self._shifts[1:]
        for sign in self._signs:
            log_ratios = self._log_ratios(sign * outputs)
            mixed = self._mix(log_ratios)
            rates = shifts if self.noise == "gaussian" else 2.0 * (np.abs(log_ratios) < shifts)
            loss += sign * mixed
            slope += (rates * np.exp(self._log_weights[1:] + log_ratios - mixed)).sum(axis=0)
        return loss, slope

    def _outputs(self, spacing: float, reach: float, log_tail: float) -> Floats:
        """Ascending outputs that cover `reach` on either side of each likely centre of P."""
        centres = self._shifts[self._log_weights > log_tail] if self.up else np.zeros(1)
        first, last = centres[0] - reach, centres[-1] + reach
        if self.noise == "laplace":
            first, last = max(first, self._span[0]), min(last, self._span[1])
            spacing *= min(self.shift / 2, 1)
        if self.shift < 2 * reach:
            return np.linspace(first, last, math.ceil((last - first) / spacing) + 1)
        around = centres[:, None] + np.arange(-reach, reach, spacing)
        return np.unique(np.clip(around, first, last))

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        log_tail = math.log(tail / len(self.log_chances))
        if self.noise == "gaussian":
            return self._loss_at(self._outputs(spacing, -float(special.ndtri(tail)), log_tail))
        losses = self._loss_at(self._outputs(spacing, -math.log(tail), log_tail))
        mesh = mesh or 1e-4 * (losses[-1] - losses[0])  # a sketch too must see the atoms apart
        flanks = losses[[0, 0, -1, -1]] + mesh * np.array([-0.5, 0.5, -0.5, 0.5])
        return np.sort(np.concatenate((losses, flanks)))

    def _solve_one_unit(self, losses: Floats) -> Floats:
        (log_none, log_rate), shift = self.log_chances, self.shift
        rate = math.exp(log_rate)
        if self.up != self.down:
            sign = self._signs[0]
            log_ratio = unmix(rate, sign * losses)
            return sign * (log_ratio / (shift if self.noise == "gaussian" else 2) + shift / 2)
        size = np.abs(losses)
        if self.noise == "laplace":
            floor = self._mix(np.array([[-shift]]))
            outputs = np.maximum(unmix(rate, size + floor) + shift, 0) / 2
            return np.asarray(np.sign(losses) * outputs)
        # The ratio is quadratic in exp(shift * output). Its root is an arsinh, here in logarithms.
        log_sinh = size / 2 + np.log(-np.expm1(-size) / 2) + log_none - log_rate + shift**2 / 2
        arsinh = np.arcsinh(np.exp(np.minimum(log_sinh, 30))) + np.maximum(log_sinh - 30, 0)
        return np.asarray(np.sign(losses) * (size / 2 + arsinh) / shift)

    @cached_property
    def _table(self) -> tuple[Floats, Floats]:
        reach = _FAR if self.noise == "gaussian" else 0.0
        outputs = np.linspace(self._span[0] - reach, self._span[1] + reach, 801)
        return outputs, np.maximum.accumulate(self._loss_at(outputs))

    def _solve_by_newton(self, losses: Floats) -> Floats:
        """A loss beyond the table gets an infinite output."""
        outputs, values = self._table
        above = np.searchsorted(values, losses).clip(1, len(values) - 1)
        low, high = outputs[above - 1], outputs[above]
        found = np.interp(losses, values, outputs, left=-np.inf, right=np.inf)
        unsolved = np.flatnonzero(np.isfinite(found))
        for _ in range(_NEWTON_STEPS):
            at, aim = found[unsolved], losses[unsolved]
            loss, slope = self._loss_and_slope(at)
            missed = np.abs(loss - aim) > 4 * ROUNDING * (np.abs(aim) + slope * (1 + np.abs(at)))
            if not missed.any():
                break
            unsolved, at, miss = unsolved[missed], at[missed], (loss - aim)[missed]
            low[unsolved] = floor = np.where(miss < 0, at, low[unsolved])
            high[unsolved] = ceiling = np.where(miss > 0, at, high[unsolved])
            step = at - miss / slope[missed]
            inside = (floor < step) & (step < ceiling)
            found[unsolved] = np.where(inside, step, (floor + ceiling) / 2)
        return np.asarray(found)

    def _cuts(self, edges: Floats) -> tuple[Floats, float]:
        """The outputs at which the loss is `edges`, and by how much it is seen to miss them."""
        solve = self._solve_one_unit if len(self.log_chances) == 2 else self._solve_by_newton
        first, last = np.searchsorted(edges, self._range)
        cuts = np.full(len(edges), np.inf)
        cuts[:first], cuts[first:last] = -np.inf, solve(edges[first:last])
        cuts = np.maximum.accumulate(cuts)
        if np.isnan(cuts).any():  # its cell would be dropped, mass and all
            raise Failure(f"The loss of {self} could not be cut into pieces.")
        finite = np.isfinite(cuts)
        return cuts, float(np.abs(self._loss_at(cuts[finite]) - edges[finite]).max(initial=0))

    def pieces(self, edges: Floats) -> Pieces:
        cells = normal_cells if self.noise == "gaussian" else _laplace_cells
        shifts = np.concatenate([self._shifts[:1], *(s * self._shifts[1:] for s in self._signs)])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            cuts, missed = self._cuts(edges)
            masses, errors = cells(cuts, shifts)
        cell = np.flatnonzero(np.isfinite(masses).all(axis=0))
        masses, errors = masses[:, cell], errors[:, cell]
        log_mass, mass_error = masses[0], errors[0]
        loss, loss_error = np.zeros(len(cell)), np.full(len(cell), missed)
        log_weights, units = self._log_weights[1:], len(self.log_chances) - 1
        for side, sign in enumerate(self._signs):
            rows = slice(1 + side * units, 1 + (side + 1) * units)
            log_ratios = masses[rows] - masses[0]
            mixed = self._mix(log_ratios)
            # How much of the piece's mass is due to each shift; errors scale with it.
            shares = np.exp(log_weights + log_ratios - mixed)
            each = errors[rows] + errors[0] + ROUNDING * (units - log_weights)
            error = ((shares + np.exp(log_weights)) * each).sum(axis=0)
            error += ROUNDING * units * np.abs(mixed)
            loss += sign * mixed
            loss_error += 2 * error  # once for the mean, and once for where the piece ends
            if sign > 0:
                log_mass = log_mass + mixed
                mass_error = mass_error + error + ROUNDING * np.abs(log_mass)
        return Pieces(cell, log_mass, loss, mass_error, loss_error)
