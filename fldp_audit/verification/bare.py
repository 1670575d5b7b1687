"""Values that are sent without noise: a loss, a count, a buffer, or some of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.sent import Values
from fldp_audit.verification.subject import Call, Run, Subject

LEAST_TRIALS = 8
_BLANK_CALLS = 6
_SCREENED_UNITS = 64
_LEAST_HITS = 20  # all among the calls with the canary, each of which halves the chance of luck
_LEVELS = 10  # a value with fewer might be randomised response, which flips but rarely
_FLIPS = 15  # that randomised response at the claimed ε would show in the quiet calls
_PATIENCE = 40  # calls with the canary, which are made however late it is
_NOTICED_RANGES = 3  # that a noisy value must leap, with the records and only with them
_PAIRS = 15  # of such calls
_LEAST_RANGES = 30
_EXTREMITY = 1e6


@dataclass
class _Range:
    """Of one value's entries over the calls without a canary."""

    low: Floats
    high: Floats

    def widen(self, value: Floats) -> None:
        self.low, self.high = np.minimum(self.low, value), np.maximum(self.high, value)

    def leaps(self, value: Floats | None, ranges: float) -> np.ndarray:
        """The entries that lie this many ranges outside. A missing or reshaped value is all outside."""
        if value is None or value.shape != self.low.shape:
            return np.ones(self.low.shape, bool)
        margin = ranges * (self.high - self.low)
        return np.asarray((value < self.low - margin) | (value > self.high + margin))


def _ranges(calls: list[Values]) -> dict[str, _Range]:
    """Of the values that every call sent, in one shape."""
    ranges = {}
    for name, first in calls[0].items():
        if all(name in call and call[name].shape == first.shape for call in calls):
            values = [call[name] for call in calls]
            ranges[name] = _Range(np.min(values, axis=0), np.max(values, axis=0))
    return ranges


class Exposed(NamedTuple):
    bare: list[str]  # one unit shows in these, beyond any noise
    unsettled: list[str]  # without noise and moved by many units, but not shown for one
    noisy: dict[str, float]  # they depend on the records; one moves them by this many deviations


class BareValues:
    """A unit that is extreme in every way, against the same data without it, in one `round`.

    Guarantee: a value is called bare only if the unit moved it `ranges` times as far as it ever
    moved without one, in so many calls that fair coins chose, and in none of the others, that luck
    has chance at most `alpha`.
    This assumes that a value of many levels which stayed put in those has no hidden noise.
    """

    def __init__(
        self, subject: Subject, group: int, epsilon: float, alpha: float, round: int
    ) -> None:
        self._subject, self._group, self._alpha, self._round = subject, group, alpha, round
        self.constants: Values = {}  # beside the weights; the others are in `varying`
        self.varying: list[str] = []
        # Gaussian or Laplace noise that is small enough for such a leap is past the claim.
        self._ranges = max(_LEAST_RANGES, 4 * epsilon)
        self._quiet_calls = _FLIPS * (1 + math.exp(min(epsilon, 30)))
        self._random = np.random.default_rng()

    def _send(self, units: int, *, with_gradient: bool = True) -> Values:
        subject, family = self._subject, self._subject.families[0]
        chosen: Indices = self._random.choice(subject.units, units, replace=False)
        aims = family.aims(self._random.integers(family.count, size=1))
        deal = Deal(
            chosen[None, : units if with_gradient else 0],
            aims.times(self._random.uniform(1, 2)),
            extreme=chosen,
            extremity=_EXTREMITY * self._random.uniform(1, 2),
        )
        run = Run()
        for _ in range(self._round + 1):
            call = subject.call(run, deal)
        values = {"which values are sent": np.array(float(hash(tuple(call.values))))} | call.values
        if subject.may_send_other_weights:
            values = {
                name: each for name, each in values.items() if name not in subject.weight_names
            }
        for other in call.updates[1:]:  # one set of weights may be the noise of another
            values["the difference of two sets of weights"] = call.updates[0] - other
            values["the sum of two sets of weights"] = call.updates[0] + other
        return values

    def is_new(self, call: Call) -> list[str]:
        """The values of another round that this check did not see, or saw stand still."""
        beside = (name for name in call.values if name not in self._subject.weight_names)
        return [
            name
            for name in beside
            if name not in self.varying
            and not np.array_equal(call.values[name], self.constants.get(name, np.nan))
        ]

    def _has_many_levels(self, name: str, seen: list[bytes]) -> bool:
        """As one unit varies, or as more of them stand out."""
        units = range(2, min(2 * _LEVELS, self._subject.units))
        if len(set(seen)) < _LEVELS and self._group == 1:
            seen = [np.asarray(self._send(each).get(name, 0)).tobytes() for each in units]
        return len(set(seen)) >= _LEVELS

    def _confirm(
        self, blank: dict[str, _Range], watched: dict[str, np.ndarray], in_time: Callable[[], bool]
    ) -> list[str]:
        levels: dict[str, list[bytes]] = {name: [] for name in watched}
        calls = {True: 0, False: 0}
        coarse: set[str] = set()
        hits = max(_LEAST_HITS, math.log2(max(len(watched), 1) / self._alpha))
        while watched and (in_time() or calls[True] < _PATIENCE):
            is_present = bool(self._random.random() < 0.5)
            values = self._send(self._group if is_present else 0)
            calls[is_present] += 1
            for name, entries in list(watched.items()):
                value = values.get(name)
                has_leapt = blank[name].leaps(value, self._ranges)[entries].any()
                if has_leapt and is_present:
                    levels[name].append(b"" if value is None else value.tobytes())
                elif has_leapt:
                    del watched[name]
                elif not is_present and value is not None:
                    blank[name].widen(value)
            shown = [name for name in watched if len(levels[name]) >= hits]
            if shown and shown[0] not in coarse:
                if self._has_many_levels(shown[0], levels[shown[0]]):
                    return shown
                coarse.add(shown[0])
            if shown and calls[False] >= self._quiet_calls:
                return shown
            if calls[True] >= _PATIENCE and not any(levels[name] for name in watched):
                break
        return []

    def _noisy(
        self, blanks: list[Values], blank: dict[str, _Range], names: list[str]
    ) -> dict[str, float]:
        """Without gradients the weights are only noise, so what moves now is no function of them."""
        units = max(self._subject.units // 2, self._group)
        spreads = {name: np.std([each[name] for each in blanks], axis=0) for name in names}
        moved = {name: spread > 0 for name, spread in spreads.items()}
        for is_present in [True, False] * _PAIRS:
            if not any(each.any() for each in moved.values()):
                return {}
            values = self._send(units if is_present else 0, with_gradient=False)
            for name in names:
                moved[name] &= blank[name].leaps(values.get(name), _NOTICED_RANGES) == is_present
        values = self._send(units, with_gradient=False)
        return {
            name: float(np.linalg.norm((values[name] - blanks[0][name])[at] / spreads[name][at]))
            * self._group
            / units
            for name, at in moved.items()
            if at.any() and name in values and values[name].shape == at.shape
        }

    def find(self, in_time: Callable[[], bool]) -> Exposed:
        blanks = [self._send(0) for _ in range(_BLANK_CALLS)]
        blank = _ranges(blanks)
        many = max(min(_SCREENED_UNITS, self._subject.units // 2), self._group)
        screened = [self._send(many) for _ in range(2)]
        leapt = {
            name: np.any(
                [each.leaps(values.get(name), self._ranges) for values in screened], axis=0
            )
            for name, each in blank.items()
        }
        watched = {name: entries for name, entries in leapt.items() if entries.any()}
        bare = self._confirm(blank, watched, in_time)
        unsettled = [
            name for name, at in watched.items() if (blank[name].low == blank[name].high)[at].any()
        ]
        beside = [name for name in blank if name not in self._subject.weight_names]
        self.varying = [name for name in beside if (blank[name].low < blank[name].high).any()]
        self.constants = {name: blank[name].low for name in beside}
        noisy = {} if bare else self._noisy(blanks, blank, self.varying)
        return Exposed(bare, [] if bare else unsettled, noisy)
