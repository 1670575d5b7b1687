"""Mechanisms for whole-number answers from 0 to `top`.

Each is ε-DP for a change of one person's answer; the number of people is public. They work on
integers with exact samplers, so there is no floating-point noise to see through.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import opendp.prelude as dp
from numpy.typing import NDArray
from scipy import special

from fldp_audit.engine.randomness import SecureRandom

Answers = NDArray[np.int64]

_CONSTANT = 0.2


@dataclass(frozen=True)
class Mechanism(ABC):
    epsilon: float
    top: int = 1
    trust: ClassVar[Literal["local", "central"]]
    audit_trials: ClassVar[int] = 100_000

    @abstractmethod
    def release(self, values: Answers) -> NDArray[np.number]:
        """What is sent for each value: a person's answer if local, and a total if central."""

    @abstractmethod
    def rmse(self, people: int) -> float:
        """Of `estimate`, whatever the answers are."""

    def estimate(self, answers: Answers) -> float:
        """Of the mean answer, as a share of `top`."""
        released = self.release(answers if self.trust == "local" else answers.sum(keepdims=True))
        return float(released.sum()) / len(answers) / self.top

    def margin(self, people: int) -> float:
        """Half of the estimate's 95% interval, by the normal approximation."""
        return 1.96 * self.rmse(people)


class RandomisedResponse(Mechanism):
    """At ε = ln 3 it is the two-coin mechanism: tell the truth on heads, else toss again."""

    trust, audit_trials = "local", 2_000_000

    @property
    def _truthful(self) -> float:
        """Rounded down to what a coin can do, which only adds privacy."""
        return min(math.floor(special.expit(self.epsilon) * 2**32), 2**32 - 1) / 2**32

    def release(self, values: Answers) -> Answers:
        return np.where(SecureRandom().coins(self._truthful, values.shape), values, 1 - values)

    def estimate(self, answers: Answers) -> float:
        return (super().estimate(answers) - (1 - self._truthful)) / (2 * self._truthful - 1)

    def rmse(self, people: int) -> float:
        return math.sqrt(self._truthful * (1 - self._truthful) / people) / (2 * self._truthful - 1)


class _Laplace(Mechanism):
    def release(self, values: Answers) -> Answers:
        dp.enable_features("contrib")
        space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l1_distance(T="i64")
        scale = math.nextafter(self.top / self.epsilon, math.inf)
        return np.array(dp.m.make_laplace(*space, scale)(values.tolist()))

    def _deviation(self) -> float:
        """Of one draw of the discrete Laplace distribution, as a share of `top`."""
        return 1 / (math.sqrt(2) * math.sinh(self.epsilon / self.top / 2) * self.top)


class LocalLaplace(_Laplace):
    trust = "local"

    def rmse(self, people: int) -> float:
        return self._deviation() / math.sqrt(people)


class CuratorLaplace(_Laplace):
    trust = "central"

    def rmse(self, people: int) -> float:
        return self._deviation() / people

    def margin(self, people: int) -> float:
        """Laplace noise passes log(20) times its scale once in 20 draws."""
        return math.ceil(math.log(20) * self.top / self.epsilon) / self.top / people


@dataclass(frozen=True)
class ConstantCurator(Mechanism):
    """The bad example: it adds 0.2 to the true share. Anyone can take that off again."""

    people: int = 1
    trust, audit_trials = "central", 2_000_000

    def release(self, values: Answers) -> NDArray[np.floating]:
        return values + _CONSTANT * self.top * self.people

    def rmse(self, people: int) -> float:
        return _CONSTANT
