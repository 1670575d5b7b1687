"""The game that tests a mechanism: each canary pulls one way or the other, and the attack says which."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from scipy import optimize, special

from fldp_audit.auditing.power import detectable_shortfall
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.directions import TINY, Directions, innovations
from fldp_audit.verification.echoes import Echoes
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.probe import SINGLE_WEIGHTS
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.subject import Run, Subject
from fldp_audit.verification.wealth import has_won, largest_refuted, mostly, resamples

_PENALTIES = np.geomspace(4e-3, 8, 20)
_STAKES = np.geomspace(0.02, 0.99, 8)
# Shifts are rounded up to this grid, which also allows for round-off in the function.
_GRID = math.log(1.004)
_WEAKEST, _STRONGEST = 0.02, 100.0
_OVERPOWERING = 1e4


@dataclass
class Guesses:
    """A guess is right where its margin is positive, which the mechanism allows with chance Φ(shift).

    Guarantee: `least_strength(α)` ever exceeds the factor by which the true shifts are larger with
    chance at most α. Where canaries `are_independent`, each passes through its own copy of the
    mechanism. Their signs are then independent given its outputs, so no processing of all together
    beats guessing each alone. Otherwise only the mean of each `add` is bet on.
    """

    are_independent: bool
    shifts: list[Floats] = field(default_factory=list)
    margins: list[Floats] = field(default_factory=list)

    def add(self, shifts: Floats, margins: Floats) -> None:
        if len(shifts):
            self.shifts.append(shifts)
            self.margins.append(margins)

    def tally(self) -> "Tally | None":
        if not self.shifts:
            return None
        steps, kinds = np.unique(
            np.ceil(np.log(np.concatenate(self.shifts)) / _GRID), return_inverse=True
        )
        sizes = np.array([len(each) for each in self.shifts])
        return Tally(
            self.are_independent, np.exp(steps * _GRID), kinds, np.concatenate(self.margins), sizes
        )


@dataclass(frozen=True)
class Tally:
    are_independent: bool
    levels: Floats  # the distinct shifts
    kinds: Indices  # each guess's place among them
    margins: Floats
    sizes: Indices  # the guesses in each call

    @property
    def wrong(self) -> int:
        return int(np.count_nonzero(self.margins <= 0))

    def _by_call(self, values: np.ndarray) -> Floats:
        return np.asarray(np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes, dtype=float))

    def _allowance(self, strength: float) -> Floats:
        """For each level and penalty, minus the log of the most that a guess's factor can average."""
        slips = special.ndtr(-strength * self.levels)
        return np.asarray(-np.log1p(np.expm1(-_PENALTIES) * slips[:, None]))

    def _pooled_gains(self, strength: float, margins: Floats) -> Floats:
        allowed = self._by_call(special.ndtr(strength * self.levels)[self.kinds])
        return np.asarray(np.log1p(_STAKES * (self._by_call(margins > 0) / allowed - 1)[:, None]))

    def refutes(self, strength: float, alpha: float) -> bool:
        if not self.are_independent:
            return bool(has_won(self._pooled_gains(strength, self.margins).sum(axis=0), alpha))
        allowance = np.bincount(self.kinds) @ self._allowance(strength)
        return bool(has_won(allowance - _PENALTIES * self.wrong, alpha))

    def least_strength(self, alpha: float) -> float:
        return largest_refuted(lambda each: self.refutes(each, alpha), _WEAKEST, _STRONGEST)

    def strength(self, standard_errors: float = 0) -> float:
        """The factor at which as many guesses would be wrong. It is an estimate."""
        wrong, counts = self.wrong + 0.5, np.bincount(self.kinds)
        standard_error = math.sqrt(wrong * (1 - wrong / (len(self.kinds) + 1)))
        wrong = max(wrong - standard_errors * standard_error, 1e-9)

        def surplus(strength: float) -> float:
            return float(counts @ special.ndtr(-strength * self.levels) - wrong)

        return float(optimize.brentq(surplus, 0, 1e9, rtol=1e-4)) if surplus(0) > 0 else 0.0

    def detectable_shortfall(self, alpha: float, gain: Callable[[float], float]) -> float | None:
        """Plants less noise in the recorded game, and judges it again. `gain(kept)` scales the signal."""
        shifts, games = self.levels[self.kinds], resamples(len(self.sizes))
        signal = max(float(self.margins @ shifts / (shifts @ shifts)), 0) * shifts
        noise = self.margins - signal
        # A signal that came out above the stated one by luck is not counted on.
        signal /= max(self.strength(), 1)
        allowance = self._by_call(self._allowance(1)[self.kinds]) if self.are_independent else 0

        def is_caught(kept: float) -> bool:
            planted = noise + gain(kept) * signal
            gains = (
                allowance - _PENALTIES * self._by_call(planted <= 0)[:, None]
                if self.are_independent
                else self._pooled_gains(1, planted)
            )
            return mostly(has_won(games @ gains, alpha))

        return detectable_shortfall(is_caught)


@dataclass(eq=False)
class SignGame:
    """Each canary is `group` units. `seen` is told their batches, and `blind` is not.

    In the `opposed` game one canary is present or absent, and all other units pull against it.
    A real model has room for few canaries, so there each gets a new sign in every step (`by_step`).
    """

    name: str
    subject: Subject
    mechanism: Mechanism
    directions: Directions
    canaries: int
    group: int
    watches_steps: bool
    noise_repeats: bool = False
    opposed: bool = False
    by_step: bool = False
    is_whole_client: bool = False  # then the one unit is all the records

    def __post_init__(self) -> None:
        # Noise of another shape is independent only along the weights' own axes.
        is_round = self.mechanism.is_gaussian or self.directions is SINGLE_WEIGHTS
        are_independent = self.canaries == 1 or (self.directions.are_orthogonal and is_round)
        self.seen, self.blind = Guesses(are_independent), Guesses(are_independent)
        self.calls, self._run, self._random = 0, Run(), np.random.default_rng()
        self._echoes = Echoes()
        self.blind_shift = cache(
            lambda strength: self.mechanism.stronger(strength).group_shift(self.group)
        )

    def _members(self) -> Indices:
        if self.is_whole_client:
            return np.arange(self.subject.units)[None]
        return self._random.choice(self.subject.units, (self.canaries, self.group), replace=False)

    def _draws(self, batches: list[Indices], deal: Deal) -> Floats:
        """For each step and canary, the members in the batch over the stated noise."""
        slots = deal.slots(self.subject.units)
        draws = np.array([np.bincount(slots[e], minlength=self.canaries + 1)[:-1] for e in batches])
        noise = self.mechanism.in_round(self._run.round - 1)
        return np.asarray(draws / (noise[:, None] if len(noise) == len(draws) else noise.min()))

    def _add_seen(self, draws: Floats, leans: Floats) -> None:
        shifts = np.linalg.norm(draws, axis=0)
        # The same noise in all steps cancels in a contrast.
        weights = draws - draws.mean(axis=0) if self.noise_repeats else draws
        drawn = shifts > 0
        margins = (weights * leans).sum(axis=0)[drawn] / shifts[drawn]
        self.seen.add(shifts[drawn] / (2 if self.opposed else 1), margins)

    def _play_by_step(self, chosen: Indices) -> None:
        signs = self._random.choice([-1.0, 1.0], (self.mechanism.steps, self.canaries))
        deal = Deal(self._members(), self.directions.aims(chosen), signs_by_step=signs)
        call = self.subject.call(self._run, deal)
        if call.steps is not None and call.batches is not None:
            lengths = self.directions.read(innovations(call.steps))[:, chosen]
            for draws, sign, length in zip(
                self._draws(call.batches, deal), signs, lengths, strict=False
            ):
                self._add_seen(draws[None], (sign * length)[None])

    def _play_by_round(self, chosen: Indices) -> None:
        signs, aims = self._random.choice([-1.0, 1.0], self.canaries), self.directions.aims(chosen)
        if self.opposed:
            deal = Deal(self._members(), aims.times(_OVERPOWERING * (signs > 0)), aims.times(-1.0))
        else:
            deal = Deal(self._members(), aims.times(signs))
        call = self.subject.call(self._run, deal)
        if not self.watches_steps or call.steps is None:
            steps = self._echoes.fresh(self.subject.oriented(call), self._run.round - 1)[None]
        elif self.noise_repeats or self.opposed:  # what the steps share must stay in them
            steps = call.steps / (np.abs(call.steps).mean() + TINY)
        else:
            steps = innovations(call.steps)
        leans = signs * self.directions.read(steps)[:, chosen]
        if self.watches_steps and call.batches is not None and self.mechanism.is_gaussian:
            self._add_seen(self._draws(call.batches, deal), leans)
        if not self.opposed and 0 < (shift := self.blind_shift(1.0)) < math.inf:
            self.blind.add(np.full(self.canaries, shift), leans.sum(axis=0) / math.sqrt(len(leans)))

    def strength(self, standard_errors: float) -> float:
        """An estimate of how much a canary weighs against the noise, over the stated weight."""
        tallies = [each for each in (self.seen.tally(), self.blind.tally()) if each]
        return max((each.strength(standard_errors) for each in tallies), default=0.0)

    def play(self) -> None:
        chosen = self._random.choice(self.directions.count, self.canaries, replace=False)
        (self._play_by_step if self.by_step else self._play_by_round)(chosen)
        self.calls += 1
