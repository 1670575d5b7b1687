"""What every way of training privately provides.

Reports read a mechanism without torch, so the engine is imported only when one runs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from fldp_audit.accountants import SampledGaussian
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import added
from fldp_audit.privacy.defaults import TrainingDefaults
from fldp_audit.privacy.optimisers import ADAM_MOMENTUM
from fldp_audit.privacy.trust import TrustModel
from fldp_audit.schema import Schema
from fldp_audit.study import OptimizerName, PrivacyOptions, TrainingOptions

if TYPE_CHECKING:
    from torch import Tensor

    from fldp_audit.engine import Cohort, Recipe, Records, Trainer
    from fldp_audit.engine.observation import StepObserver


@dataclass(frozen=True)
class ClientPlan:
    name: str
    units: int  # its records or people, or 1 for itself; public, and its weight in the average
    sample_rate: float
    steps: int  # a round
    noise_multiplier: float  # of the noise that this client adds


class Outline(NamedTuple):
    """The clients' work, still without noise, and the rounds that suit it."""

    clients: tuple[ClientPlan, ...]
    rounds: int


@dataclass(frozen=True, kw_only=True)
class Mechanism(ABC):
    """How a client gets from the global weights to its update. A clip norm of None is no privacy."""

    learning_rate: float
    momentum: float = 0.0
    clip_norm: float | None
    optimizer: OptimizerName = added("sgd")
    fedprox: float = added(0.0)

    clips_each_record: ClassVar[bool]

    @classmethod
    def _settings(
        cls,
        training: TrainingOptions,
        privacy: PrivacyOptions,
        defaults: TrainingDefaults,
        clip_norm: float,
    ) -> Self:
        plain_rate = defaults.plain_learning_rate * (1 - training.momentum)
        momentum = training.momentum
        if training.optimizer == "adam":
            plain_rate, momentum = defaults.max_adam_rate, momentum or ADAM_MOMENTUM
        elif training.fedprox:  # a longer step would overshoot the global model
            plain_rate = min(plain_rate, 1 / training.fedprox)
            if (training.learning_rate or 0) * training.fedprox > 1:
                raise Refusal(
                    "--fedprox times --learning-rate must be at most 1, or each pull overshoots."
                )
        return cls(
            learning_rate=training.learning_rate or plain_rate,
            momentum=momentum,
            optimizer=training.optimizer,
            fedprox=training.fedprox,
            clip_norm=None if privacy.no_privacy else (privacy.clip_norm or clip_norm),
        )

    @property
    def is_linear(self) -> bool:
        """Whether an update is a weighted sum of its noisy steps, with the weights of `step_gains`."""
        return self.optimizer == "sgd" or not self.clips_each_record

    def recipe(self, clip_norm: float | None) -> "Recipe":
        from fldp_audit.engine import Recipe

        return Recipe(
            self.learning_rate, self.momentum, clip_norm, self.optimizer == "adam", self.fedprox
        )

    def describe_optimiser(self) -> str:
        method = "Adam" if self.optimizer == "adam" else "SGD"
        pull = f", and FedProx at {self.fedprox:g}" if self.fedprox else ""
        return (
            f"Sites step by {method} with learning rate {self.learning_rate:g} and momentum"
            f" {self.momentum:g}{pull}."
        )

    @classmethod
    @abstractmethod
    def outline(
        cls,
        training: TrainingOptions,
        privacy: PrivacyOptions,
        trust: TrustModel,
        schema: Schema,
        defaults: TrainingDefaults,
    ) -> tuple[Self, Outline]:
        """Refuses the options that this mechanism's proof does not cover."""

    @abstractmethod
    def tuned(
        self, training: TrainingOptions, final_noise_std: float, defaults: TrainingDefaults
    ) -> tuple[Self, float]:
        """This mechanism and the server's learning rate, with the open rate set by the noise."""

    def event(
        self, client: ClientPlan, noise_multiplier: float, client_sample_rate: float
    ) -> SampledGaussian:
        """What a round reveals about one of the client's units at one site, given the counted noise."""
        return SampledGaussian(
            client.sample_rate * client_sample_rate, noise_multiplier, client.steps
        )

    @abstractmethod
    def update_sensitivity(self, client: ClientPlan) -> float:
        """How far one unit that is drawn can move the client's update in its last step."""

    @abstractmethod
    def step_gains(self, client: ClientPlan) -> list[float]:
        """How much each noisy step counts in the client's update."""

    def update_noise_std(self, client: ClientPlan) -> float:
        """Of the client's own noise, in each coordinate of its update."""
        gain = math.hypot(*self.step_gains(client))
        return client.noise_multiplier * self.update_sensitivity(client) * gain

    @abstractmethod
    def cohort(
        self, holdings: Sequence[Indices] | Indices, clients: Sequence[ClientPlan], which: Indices
    ) -> "Cohort":
        """Models of which the i-th samples from `holdings[i]` and trains as `clients[which[i]]`."""

    @abstractmethod
    def updates(
        self,
        trainer: "Trainer",
        records: "Records",
        cohort: "Cohort",
        start: "Tensor",
        noise_stds: Floats,
        observer: "StepObserver | None" = None,
        batch_observer: "StepObserver | None" = None,
    ) -> Iterator[tuple[Indices, "Tensor"]]:
        """The models' numbers and updates, in groups. `noise_stds` has each one's `update_noise_std`.

        `observer` sees the noisy steps, and `batch_observer` those that draw a batch.

        Guarantee: each update, with whatever noise the trust model adds later, is a
        post-processing of `event`.
        """

    @abstractmethod
    def describe(self, unit: str) -> str:
        """How one unit is sampled and clipped, in whole sentences."""
