"""The best attack on a canary: the likelihood ratio of everything observed along its direction."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from fldp_audit.accountants import TradeOff
from fldp_audit.accountants.losses import FiniteLoss, normal_cells
from fldp_audit.accountants.prv.grid import Parts
from fldp_audit.common.arrays import Floats

_REACH = 9.0  # standard deviations of noise covered beyond the shifts
_TABLE = 1500
_MOST_SHIFTS = 200
_GAIN_STEPS = 16
_NEGLIGIBLE = 1e-20

Observation = Sequence[NDArray[np.floating]]  # each observer's values, one for each canary


@dataclass(frozen=True, eq=False)
class Signal:
    """One observation is N(0, `noise`²) if the canary is absent, plus a random shift if present."""

    shifts: Floats
    chances: Floats
    noise: float

    @classmethod
    def of_draws(cls, rate: float, gains: Iterable[float], repeats: int, noise: float) -> Self:
        """Each of `gains`, `repeats` times over, is added with chance `rate`.

        It is exact for equal gains and up to 200 likely totals, and otherwise close.
        """
        counts = Counter(gains)
        unit = max(counts) / (1 if len(counts) == 1 else _GAIN_STEPS)
        rounded: Counter[int] = Counter()
        for gain, count in counts.items():
            rounded[max(round(gain / unit), 1)] += count * repeats
        chances, lowest = np.ones(1), 0
        for size, count in rounded.items():
            spread = 12 * math.sqrt(count * rate * (1 - rate)) + 25
            drawn = np.arange(
                max(int(count * rate - spread), 0), min(int(count * rate + spread), count) + 1
            )
            spaced = np.zeros((len(drawn) - 1) * size + 1)
            spaced[::size] = stats.binom.pmf(drawn, count, rate)
            chances, lowest = np.convolve(chances, spaced), lowest + size * int(drawn[0])
        likely = np.flatnonzero(chances > _NEGLIGIBLE)
        group = np.arange(len(likely)) // math.ceil(len(likely) / _MOST_SHIFTS)
        mass = np.bincount(group, chances[likely])
        return cls(
            np.bincount(group, chances[likely] * (likely + lowest) * unit) / mass,
            mass / mass.sum(),
            noise,
        )

    def _exact_log_ratio(self, z: Floats) -> Floats:
        shifts = self.shifts / self.noise
        return np.asarray(
            special.logsumexp(np.log(self.chances) + shifts * (z[:, None] - shifts / 2), axis=1)
        )

    @cached_property
    def _grid(self) -> Floats:
        return np.linspace(-_REACH, self.shifts[-1] / self.noise + _REACH, _TABLE)

    @cached_property
    def _table(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        values = self._exact_log_ratio(self._grid)
        return values[:-1].astype(np.float32), np.diff(values).astype(np.float32)

    def log_ratio(self, observed: NDArray[np.floating]) -> NDArray[np.floating]:
        """log P(observed | present) / P(observed | absent), from a table that is extended straight."""
        if self.noise == 0:
            return observed
        if self.is_gaussian:  # the log ratio is then a straight line
            shift = float(self.shifts[0])
            ratio = observed - shift / 2
            ratio *= float(shift / self.noise**2)
            return ratio
        step = float(self._grid[1] - self._grid[0])
        place = observed * (1 / (self.noise * step)) + _REACH / step
        cell = np.floor(np.clip(place, 0, _TABLE - 2))
        place -= cell
        (values, slopes), index = self._table, cell.astype(np.intp)
        return np.asarray(values.take(index) + slopes.take(index) * place)

    def parts(self, observations: int) -> Parts:
        """The privacy loss of that many observations, rounded so that no attack can beat it."""
        edges = self._exact_log_ratio(self._grid)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            cells = [normal_cells(self._grid, shift / self.noise)[0] for shift in (0, *self.shifts)]
            log_p = special.logsumexp(np.log(self.chances)[:, None] + cells[1:], axis=0)[1:-1]
            up = np.expm1(edges[:-1] - log_p + cells[0][1:-1]) / np.expm1(edges[:-1] - edges[1:])
        up = np.clip(np.nan_to_num(up, nan=1.0), 1e-300, 1 - 1e-16)
        log_mass = np.logaddexp(
            np.append(log_p + np.log1p(-up), -np.inf), np.append(-np.inf, log_p + np.log(up))
        )
        return [(FiniteLoss(log_mass, log_mass - edges), observations)]

    def curve(self, observations: int) -> TradeOff:
        return TradeOff.of_losses(self.parts(observations))

    @property
    def is_gaussian(self) -> bool:
        """Whether the canary always causes the same shift."""
        return len(self.shifts) == 1

    def gaussian_tpr(self, observations: int, fpr: Floats) -> Floats:
        """What `curve` bounds, in closed form. Assumes `is_gaussian`."""
        mu = self.shifts[0] / self.noise * math.sqrt(observations)
        return np.asarray(special.ndtr(special.ndtri(fpr) + mu))


def score_canaries(
    observations: Iterable[Observation], signals: Sequence[Signal]
) -> NDArray[np.floating]:
    """For each observer, each canary's log likelihood ratio over all observations, which are independent."""
    ratios = (list(map(Signal.log_ratio, signals, each)) for each in observations)
    totals = np.array(next(ratios))
    for each in ratios:
        for total, ratio in zip(totals, each, strict=True):
            total += ratio
    return totals
