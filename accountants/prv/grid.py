"""Choosing the grid. Nothing here can make a bound wrong: a poor grid only makes it loose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fldp_audit.accountants.losses import ROUNDING, PrivacyLoss
from fldp_audit.common.arrays import Floats

Parts = Sequence[tuple[PrivacyLoss, int]]

MAX_POINTS = 2**20
SHARE_BELOW = 0.3  # of the window lies below the expected ε
_NEGLIGIBLE = 1e-4  # the share of δ that each source of error besides the mesh may take
# Factors on the best tilt so far, densest around 1.
_ZOOM = np.exp(np.r_[-3:-1:0.4, -1:0.6:0.06, 0.6:4:0.3])
_COARSER, _FEWEST_POINTS = 4, 256  # for a first look at the other direction
_FAINTEST = -200.0  # a log that vanishes beside 1. An exp that underflows is many times as slow.
_SPACING = 0.03  # between cuts, in standard deviations of the noise, for a 0.1% bracket


@dataclass(frozen=True)
class Grid:
    """Losses are multiples of `mesh`, modulo `size` of them, and weighted by exp(tilt * loss)."""

    mesh: float
    size: int
    tilt: float
    flanks: tuple[float, float]  # a smaller and a larger tilt, to bound what wraps around
    cumulant: float  # expected at `tilt`; the excess shows how far rounding moved the loss up
    spacing: float
    tail: float
    ceiling: float  # one step's loss above this is split between it and infinity

    def coarser(self) -> Self:
        """For the other direction, whose loss is much like this one but has a lighter tail."""
        size = max(self.size // _COARSER, min(self.size, _FEWEST_POINTS))
        spacing = min(self.spacing * _COARSER, 0.2)
        return replace(
            self, mesh=self.mesh * self.size / size, size=size, spacing=spacing, ceiling=math.inf
        )

    @cached_property
    def offsets(self) -> Floats:
        return np.arange(self.size, dtype=np.float64) * self.mesh

    @cached_property
    def discounts(self) -> Floats:
        """What undoes the tilt at each offset: one row for P, and one for Q."""
        return np.exp(np.outer([-self.tilt, -self.tilt - 1], self.offsets))


def distinct(values: Floats) -> Floats:
    """As `np.unique`, which takes several times as long on a few hundred values."""
    values.sort()
    return values[np.concatenate(([True], values[1:] != values[:-1]))]


def _rough_cuts(loss: PrivacyLoss, tail: float) -> Floats:
    marks = loss.landmarks(0.2, tail, 0.0)
    # A loss that is nearly constant needs a cut below it, to keep it apart from its far tail.
    return distinct(np.concatenate(([marks[0] - 1e-6 * abs(marks[0])], marks)))


class LossSketch:
    """A rough picture of a composition's loss, from a few hundred atoms for each part."""

    def __init__(self, parts: Parts, delta: float) -> None:
        self.counts = np.array([count for _, count in parts], dtype=float)
        self.tail = min(delta, 0.01) * _NEGLIGIBLE / self.counts.sum()
        cut = [loss.pieces(_rough_cuts(loss, self.tail)) for loss, _ in parts]
        self.log_mass = np.concatenate([pieces.log_mass for pieces in cut])
        self.loss = np.concatenate([pieces.loss for pieces in cut])
        self.sizes = [len(pieces.loss) for pieces in cut]
        self.starts = np.cumsum([0, *self.sizes[:-1]])
        self.part = np.repeat(np.arange(len(parts)), self.sizes)
        self.cap(math.inf)

    def _expect(self, values: Floats) -> Floats:
        return np.add.reduceat(np.exp(self.log_mass) * values, self.starts)

    def cap(self, ceiling: float) -> None:
        """Tabulate the cumulant generating function with each step's loss cut at `ceiling`."""
        self.ceiling = ceiling
        loss = np.minimum(self.loss, ceiling)
        means = self._expect(loss)
        self.mean = float(self.counts @ means)
        variance = float(self.counts @ self._expect((loss - means[self.part]) ** 2))
        self.magnitude = float(self.counts @ self._expect(np.abs(loss))) + 1e-15
        self.spread = max(math.sqrt(variance), 1e-4 * abs(self.mean) / self.counts.sum(), 1e-13)
        self.lowest = float(self.counts @ np.minimum.reduceat(loss, self.starts))
        low = 0.05 / (abs(self.mean) + 10 * self.spread + np.abs(loss).max())
        high = 200 / self.spread
        self._tabulate(np.exp(np.arange(math.log(low), math.log(high), 0.5)))

    def _tabulate(self, tilts: Floats) -> None:
        self.tilts = tilts
        exponent = self.log_mass + tilts[:, None] * np.minimum(self.loss, self.ceiling)
        peak = np.maximum.reduceat(exponent, self.starts, axis=1)
        exponent -= np.repeat(peak, self.sizes, axis=1)
        terms = np.exp(np.maximum(exponent, _FAINTEST, out=exponent), out=exponent)
        sums = np.add.reduceat(terms, self.starts, axis=1)
        self.cumulant = (peak + np.log(sums)) @ self.counts

    def _log_hinge(self) -> Floats:
        """log of the least c with max(0, 1 - exp(-x)) <= c exp(tilt x), for each tilt."""
        return -self.tilts * np.log1p(1 / self.tilts) - np.log1p(self.tilts)

    def _zoom(self, objective: Floats) -> None:
        """Tabulate finely around the best tilt, beyond which a heavy tail takes over abruptly."""
        self._tabulate(self.tilts[objective.argmin()] * _ZOOM)

    def focus(self, epsilon: float) -> None:
        # Once one step's loss is so high that the others cannot bring the sum back to ε, the
        # profile is linear in exp(-loss) and the cut costs nothing.
        fall = max(min(5 * self.spread - self.mean, -self.lowest), 0)
        ceiling = 1.05 * max(epsilon + fall, self.spread / 10)
        if ceiling < 0.9 * min(self.ceiling, self.loss.max()):
            self.cap(ceiling)

    def _chernoff_epsilons(self, delta: float) -> Floats:
        return np.asarray((self.cumulant + self._log_hinge() - math.log(delta)) / self.tilts)

    def estimate_epsilon(self, delta: float) -> float:
        """Chernoff's bound on ε, with the ceiling lowered as far as that bound allows."""
        for _ in range(5):
            ceiling = self.ceiling
            self.focus(max(float(self._chernoff_epsilons(delta).min()), 0.0))
            if self.ceiling > 0.75 * ceiling or self.ceiling == ceiling:
                break
        self._zoom(self._chernoff_epsilons(delta))
        return max(float(self._chernoff_epsilons(delta).min()), 0.0)

    def estimate_delta(self, epsilon: float) -> float:
        self.focus(epsilon)
        return math.exp(min((self.cumulant + self._log_hinge() - self.tilts * epsilon).min(), 0))

    def grid(self, epsilon: float, delta: float, error: float, relative: float) -> Grid:
        """A grid that resolves the profile near (`epsilon`, `delta`) to `error` in ε.

        `relative` is that error as a share of ε, and sets how finely one step is cut.
        """
        self._zoom(self.cumulant + self._log_hinge() - self.tilts * epsilon)
        tilts, steps = np.append(0, self.tilts), self.counts.sum()
        negligible = delta * _NEGLIGIBLE * min(relative / 1e-3, 1)
        # The log of Chernoff's bound on the mass above ε, over the mass that may be misplaced.
        excess = np.append(0, self.cumulant) - tilts * epsilon - math.log(negligible)
        saddle = self.tilts[(excess[1:] + self._log_hinge()).argmin()]

        with np.errstate(divide="ignore", invalid="ignore"):
            period = np.maximum(excess, 3)[None, :] / (tilts[None, :] - tilts[:, None])
        # The upper flank also bounds the mass above the window, which ends short of a period.
        reaches_top = tilts[None, :] * SHARE_BELOW <= tilts[:, None]
        upward = np.where((period > 0) & reaches_top, period, np.inf)
        downward = np.where(period < 0, -period, np.inf)
        np.fill_diagonal(upward, np.inf)
        width = np.maximum(upward.min(axis=1), downward.min(axis=1))
        # The transform's round-off grows with the steps and is relative to the tilted bulk.
        drowning = np.maximum(excess + math.log(2 * ROUNDING * (steps + 10)), 0)
        best = int(np.argmin(np.log(width) + drowning))
        # Grid points must stay whole numbers that a float can tell apart.
        width = np.maximum(
            width, 1e-8 * np.abs(self.loss[self.log_mass > 2 * math.log(self.tail)]).max()
        )

        # Rounding to the mesh adds a variance of at most mesh²/4, or mesh·|loss|, to each step.
        variance = 2 * error / (1 + saddle)
        mesh = max(math.sqrt(2 * variance / steps), 0.3 * variance / self.magnitude)
        mesh = max(min(mesh, width[best] * min(4 * relative, 0.004)), width[best] / MAX_POINTS)
        octave = 2 ** math.floor(math.log2(width[best] / mesh) - 2)
        size = min(octave * n for n in (4, 5, 6, 8) if octave * n * mesh >= width[best] * 0.999)
        return Grid(
            mesh=float(width[best] / size),
            size=size,
            tilt=float(tilts[best]),
            flanks=(float(tilts[downward[best].argmin()]), float(tilts[upward[best].argmin()])),
            cumulant=float(self.cumulant[best - 1]),
            spacing=min(max(_SPACING * math.sqrt(relative / 1e-3), 0.002), 0.2),
            tail=self.tail,
            ceiling=self.ceiling,
        )
