"""What was released, as plain data.

Noise is measured against a sensitivity of 1, which is the most that one unit's data can add to a
query. `steps` says how many times the event happened. Each query may be chosen in the light of
earlier answers, while the events and their parameters are fixed in advance.
An event's `type` is stored with it, since two kinds may have the same numbers.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np

from fldp_audit.accountants import limits
from fldp_audit.common.errors import unknown
from fldp_audit.common.serial import tag

Norm = Literal["l1", "l2"]

_MOST_RECORDS = 10**10
_MOST_SENSITIVITY = 2**40


def _widen(event: object) -> None:
    """A float32 would make every later sum a float32, for which no margin allows."""
    values = vars(event)
    for name, value in values.items():
        if isinstance(value, np.generic):
            values[name] = value.item()


def _check_rate(sample_rate: float) -> None:
    limits.check_range("sample rate", sample_rate, limits.MIN_SAMPLE_RATE, 1, or_zero=True)


def _check_noise_and_steps(noise_multiplier: float, steps: int) -> None:
    limits.check_range(
        "noise multiplier", noise_multiplier, limits.MIN_NOISE, limits.MAX_NOISE, or_zero=True
    )
    limits.check_count("number of steps", steps, 0, limits.MAX_STEPS)


@dataclass(frozen=True)
class Gaussian:
    """Gaussian noise whose standard deviation is `noise_multiplier` times the L2 sensitivity."""

    noise_multiplier: float
    steps: int = 1
    type: Literal["gaussian"] = tag("gaussian")

    def __post_init__(self) -> None:
        _widen(self)
        _check_noise_and_steps(self.noise_multiplier, self.steps)


@dataclass(frozen=True)
class _OnBatches:
    sample_rate: float
    noise_multiplier: float
    steps: int = 1

    def __post_init__(self) -> None:
        _widen(self)
        _check_rate(self.sample_rate)
        _check_noise_and_steps(self.noise_multiplier, self.steps)


@dataclass(frozen=True)
class SampledGaussian(_OnBatches):
    """`Gaussian` on a batch that each unit joins independently with chance `sample_rate`."""

    type: Literal["sampled-gaussian"] = tag("sampled-gaussian")


@dataclass(frozen=True)
class Laplace:
    """Laplace noise whose scale is `noise_multiplier` times the L1 sensitivity."""

    noise_multiplier: float
    steps: int = 1
    type: Literal["laplace"] = tag("laplace")

    def __post_init__(self) -> None:
        _widen(self)
        _check_noise_and_steps(self.noise_multiplier, self.steps)


@dataclass(frozen=True)
class RandomisedResponse:
    """A true answer e^`epsilon` times as likely as a false one. It covers any pure-DP release."""

    epsilon: float
    steps: int = 1
    type: Literal["randomised-response"] = tag("randomised-response")

    def __post_init__(self) -> None:
        _widen(self)
        low, high = 1 / limits.MAX_NOISE, 1 / limits.MIN_NOISE
        limits.check_range("epsilon of randomised response", self.epsilon, low, high, or_zero=True)
        limits.check_count("number of steps", self.steps, 0, limits.MAX_STEPS)


@dataclass(frozen=True)
class PureDp:
    """A release of which only its `epsilon` is known, so that it adds nothing to a lower bound."""

    epsilon: float
    steps: int = 1
    type: Literal["pure-dp"] = tag("pure-dp")

    def __post_init__(self) -> None:
        _widen(self)
        RandomisedResponse(self.epsilon, self.steps)  # checks the numbers


@dataclass(frozen=True)
class SampledLaplace(_OnBatches):
    """`Laplace` on a batch that each unit joins independently with chance `sample_rate`."""

    type: Literal["sampled-laplace"] = tag("sampled-laplace")


@dataclass(frozen=True)
class ShuffledGaussian(_OnBatches):
    """`Gaussian` on batches that take each unit at most once in an epoch of 1 / `sample_rate` steps.

    The event begins with a new epoch. The upper bound holds for any order that does not depend
    on the data, if no batch straddles two epochs. The lower bound is for a fresh uniform shuffle
    in each epoch.
    """

    type: Literal["shuffled-gaussian"] = tag("shuffled-gaussian")


@dataclass(frozen=True)
class FixedSizeGaussian(_OnBatches):
    """`Gaussian` on a share `sample_rate` of the units, drawn without replacement at each step."""

    type: Literal["fixed-size-gaussian"] = tag("fixed-size-gaussian")


@dataclass(frozen=True)
class TruncatedGaussian(_OnBatches):
    """`SampledGaussian` on `records` units, where a uniform `max_batch_size` of a larger batch stay."""

    _: KW_ONLY
    records: int
    max_batch_size: int
    type: Literal["truncated-gaussian"] = tag("truncated-gaussian")

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.check_count("number of records", self.records, 1, _MOST_RECORDS)
        limits.check_count("largest batch size", self.max_batch_size, 1, _MOST_RECORDS)


@dataclass(frozen=True)
class AdaptiveClipping(_OnBatches):
    """A noisy sum of gradients and a noisy count of those clipped, on one Poisson batch.

    `count_noise_multiplier` is the count's noise over the most that one unit adds to it. That is
    1 for bits of 0 and 1, and 1/2 for the centred bits of Andrew et al. 2021.
    """

    _: KW_ONLY
    count_noise_multiplier: float
    type: Literal["adaptive-clipping"] = tag("adaptive-clipping")

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = limits.MIN_NOISE, limits.MAX_NOISE
        name = "noise multiplier of the count"
        limits.check_range(name, self.count_noise_multiplier, low, high, or_zero=True)

    def joint(self) -> SampledGaussian:
        """The one Gaussian query that the two are, once each is divided by its noise."""
        sigmas = self.noise_multiplier, self.count_noise_multiplier
        sigma = math.prod(sigmas) / math.hypot(*sigmas) * (1 - 1e-15) if all(sigmas) else 0.0
        return SampledGaussian(self.sample_rate, limits.noise_or_none(sigma), self.steps)


@dataclass(frozen=True)
class DiscreteGaussian:
    """Discrete Gaussian noise on each entry of an integer vector, on a Poisson batch if sampled.

    One unit adds an integer vector whose `norm` is at most `sensitivity`.
    """

    noise_multiplier: float
    steps: int = 1
    _: KW_ONLY
    sensitivity: int = 1
    norm: Norm = "l1"
    sample_rate: float = 1.0
    type: Literal["discrete-gaussian"] = tag("discrete-gaussian")

    def __post_init__(self) -> None:
        _widen(self)
        _check_rate(self.sample_rate)
        _check_noise_and_steps(self.noise_multiplier, self.steps)
        limits.check_count("sensitivity", self.sensitivity, 1, _MOST_SENSITIVITY)
        if self.norm not in get_args(Norm):
            raise unknown("norm", str(self.norm), get_args(Norm))

    @property
    def sigma(self) -> float:
        """The chance of the integer n is proportional to exp(-n² / 2σ²)."""
        return self.noise_multiplier * self.sensitivity


# The plain events, which every accountant knows and a ledger stores.
Event = Gaussian | SampledGaussian | Laplace | RandomisedResponse
AnyEvent = (
    Event
    | PureDp
    | SampledLaplace
    | ShuffledGaussian
    | FixedSizeGaussian
    | TruncatedGaussian
    | AdaptiveClipping
    | DiscreteGaussian
)
