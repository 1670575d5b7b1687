"""A mechanism that a function is said, or seen, to follow."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from fldp_audit.accountants import (
    AnyEvent,
    Bound,
    Neighbours,
    PrvAccountant,
    Scheme,
    TradeOff,
    limits,
)
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal

MAX_STEPS_A_ROUND = 5000
_BATCHES = {
    "poisson": "Poisson batches",
    "shuffle": "shuffled batches",
    "fixed": "batches of fixed size",
}
_NOISES = {"gaussian": "Gaussian", "laplace": "Laplace", "discrete-gaussian": "discrete Gaussian"}


@dataclass(frozen=True)
class Mechanism:
    """`noise_multipliers` has one entry, or one for each step of a round or of the whole run."""

    scheme: Scheme
    sample_rate: float
    steps: int  # in a round
    noise_multipliers: tuple[float, ...]

    @classmethod
    def stated(
        cls,
        scheme: Scheme,
        sample_rate: float,
        steps: int,
        noise_multipliers: Sequence[float],
        rounds: int,
    ) -> Self:
        limits.check_range("sample rate", sample_rate, limits.MIN_SAMPLE_RATE, 1)
        limits.check_count("number of steps a round", steps, 1, MAX_STEPS_A_ROUND)
        for each in noise_multipliers:
            limits.check_range("noise multiplier", each, 0.05, 1e4)
        if len(noise_multipliers) not in (1, steps, steps * rounds):
            raise Refusal(
                f"The schedule has {len(noise_multipliers):,} noise multipliers. Give one for each of"
                f" the {steps:,} steps of a round, or of the {steps * rounds:,} steps of the run."
            )
        return cls(scheme, float(sample_rate), int(steps), tuple(map(float, noise_multipliers)))

    @property
    def is_gaussian(self) -> bool:
        return self.scheme.noise == "gaussian"

    def describe(self) -> str:
        least, most = min(self.noise_multipliers), max(self.noise_multipliers)
        noise = f"{least:.3g}" if least == most else f"{least:.3g} to {most:.3g}"
        steps = "one step" if self.steps == 1 else f"{self.steps:,} steps"
        batches = f"{_BATCHES[self.scheme.sampling]} at a rate of {self.sample_rate:.3g}"
        return (
            f"{steps} a round on {'all units' if self.sample_rate == 1 else batches}, with"
            f" {_NOISES[self.scheme.noise]} noise of multiplier {noise}"
        )

    def in_round(self, round: int) -> Floats:
        """The noise multiplier of each step. Rounds count from 0."""
        places = np.arange(round * self.steps, (round + 1) * self.steps)
        return np.take(self.noise_multipliers, places, mode="wrap")

    def stronger(self, strength: float) -> Self:
        """With a unit weighing `strength` times as much against the noise."""
        least = self.scheme.least_noise(self.sample_rate)
        noise = tuple(max(each / strength, least) for each in self.noise_multipliers)
        return replace(self, noise_multipliers=noise)

    def events(self, rounds: int) -> list[AnyEvent]:
        repeats, rest = divmod(rounds * self.steps, len(self.noise_multipliers))
        counts: Counter[float] = Counter(self.noise_multipliers[:rest])
        for noise in self.noise_multipliers if repeats else ():
            counts[noise] += repeats
        return self.scheme.events((noise, self.sample_rate, n) for noise, n in counts.items())

    def epsilon(self, rounds: int, delta: float, neighbours: Neighbours) -> Bound:
        return PrvAccountant().epsilon(self.events(rounds), delta, neighbours=neighbours)

    def group_shift(self, group: int) -> float:
        """No attack on one round tells the sign of a group's gradient more often than Φ of this.

        The group's places are random, and the batches do not depend on what is in them.
        """
        rounds = max(len(self.noise_multipliers) // self.steps, 1)
        noise = np.sort(np.resize(self.noise_multipliers, (rounds, self.steps))).min(axis=0)
        if not self.scheme.assumes_poisson:
            # Told how many of the group each batch holds, the attack faces a Gaussian. Φ is concave.
            drawn = group * self.sample_rate
            return math.sqrt((drawn**2 + drawn * (1 - self.sample_rate)) * np.sum(noise**-2.0))
        # The count of adaptive clipping is the same for either sign.
        scheme = replace(self.scheme, count_noise_multiplier=None)
        worst = replace(self, scheme=scheme, noise_multipliers=tuple(noise.tolist()))
        curve = TradeOff.of(worst.events(1), neighbours=Neighbours("replace", group))
        return float(special.ndtri((1 + min(curve.advantage, 1)) / 2))
