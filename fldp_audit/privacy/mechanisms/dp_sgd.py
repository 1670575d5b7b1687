"""DP-SGD in each client (Abadi et al. 2016), which protects its records or people."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from fldp_audit.accountants.comparison import steps_in_epochs
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import tag
from fldp_audit.privacy.defaults import TrainingDefaults, largest_rate
from fldp_audit.privacy.mechanisms.base import ClientPlan, Mechanism, Outline
from fldp_audit.privacy.optimisers import step_gains
from fldp_audit.privacy.trust import TrustModel
from fldp_audit.schema import Schema
from fldp_audit.study import PrivacyOptions, TrainingOptions

if TYPE_CHECKING:
    from torch import Tensor

    from fldp_audit.engine import Cohort, Records, Trainer
    from fldp_audit.engine.observation import StepObserver

_BATCHES_AN_EPOCH = 36
_EPOCHS = 30
_MIN_ROUNDS, _MAX_ROUNDS = 30, 2000


def _local_steps(
    training: TrainingOptions, units: int, batch_size: int, defaults: TrainingDefaults
) -> int:
    steps = training.local_steps or steps_in_epochs(units, batch_size, training.local_epochs or 1)
    chosen = training.rounds, training.batch_size, training.local_epochs, training.local_steps
    return steps if any(chosen) else min(steps, defaults.local_steps)


@dataclass(frozen=True, kw_only=True)
class DpSgd(Mechanism):
    type: Literal["dp-sgd"] = tag("dp-sgd")

    clips_each_record = True

    @classmethod
    def outline(
        cls,
        training: TrainingOptions,
        privacy: PrivacyOptions,
        trust: TrustModel,
        schema: Schema,
        defaults: TrainingDefaults,
    ) -> tuple[Self, Outline]:
        if trust.pools_noise and (training.local_epochs or (training.local_steps or 1) > 1):
            raise Refusal(
                f"With --trust {privacy.trust} and --unit {schema.unit}, the proof covers one step"
                " a round: a second local step would start from weights that lack the noise. Drop"
                " --local-epochs and --local-steps, or use --trust local or --unit client."
            )
        if trust.pools_noise and training.optimizer == "adam":
            raise Refusal(
                f"With --trust {privacy.trust} and --unit {schema.unit}, a client's gradient lacks the"
                " noise, and no proof covers what Adam makes of it. Use --server-optimizer adam."
            )
        sizes = [client.units for client in schema.clients]
        batch_size = training.batch_size or max(
            defaults.full_batch_up_to, math.ceil(round(median(sizes)) / _BATCHES_AN_EPOCH)
        )
        # Pooled noise, or a person at several sites, needs the same mechanism everywhere.
        if trust.pools_noise or schema.sites_per_person > 1:
            sizes = [round(mean(sizes))] * len(sizes)
        clients = tuple(
            ClientPlan(
                client.name,
                client.units,
                sample_rate=min(batch_size / size, 1.0),
                steps=1
                if trust.pools_noise
                else _local_steps(training, size, batch_size, defaults),
                noise_multiplier=0.0,
            )
            for client, size in zip(schema.clients, sizes, strict=True)
        )
        middle = sorted(clients, key=lambda client: client.units)[len(clients) // 2]
        steps = max(defaults.min_steps, _EPOCHS / middle.sample_rate)
        rounds = min(max(_MIN_ROUNDS, math.ceil(steps / middle.steps)), _MAX_ROUNDS)
        mechanism = cls._settings(training, privacy, defaults, defaults.clip_norm)
        return mechanism, Outline(clients, rounds)

    def tuned(
        self, training: TrainingOptions, final_noise_std: float, defaults: TrainingDefaults
    ) -> tuple[Self, float]:
        rate = self.learning_rate
        if self.clip_norm and not training.learning_rate:
            stable = defaults.max_step_length * (1 - self.momentum) / self.clip_norm
            if self.optimizer == "adam":
                stable = defaults.max_adam_rate
            stable = min(stable, 1 / self.fedprox) if self.fedprox else stable
            rate = largest_rate(stable, final_noise_std / rate, defaults)
        return replace(self, learning_rate=rate), training.server_learning_rate or 1.0

    def update_sensitivity(self, client: ClientPlan) -> float:
        if self.optimizer == "adam":
            # Adam divides by the gradient's size, which is mostly the noise's.
            return self.learning_rate / max(client.noise_multiplier, 1)
        return self.learning_rate * (self.clip_norm or 0.0) / (client.sample_rate * client.units)

    def step_gains(self, client: ClientPlan) -> list[float]:
        if self.optimizer == "adam":
            return [1.0] * client.steps
        pull = self.learning_rate * self.fedprox
        return list(map(float, step_gains(client.steps, self.momentum, pull)))

    def cohort(
        self, holdings: Sequence[Indices] | Indices, clients: Sequence[ClientPlan], which: Indices
    ) -> "Cohort":
        from fldp_audit.engine import Cohort

        return Cohort.of(
            holdings,
            sample_rate=np.array([client.sample_rate for client in clients])[which],
            noise_multiplier=np.array([client.noise_multiplier for client in clients])[which],
            steps=np.array([client.steps for client in clients])[which],
        )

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
        """The engine adds the noise in each step, and it adds up to `noise_stds`."""
        from fldp_audit.engine.observation import together

        recipe = self.recipe(self.clip_norm)
        return trainer.updates(start, records, cohort, recipe, together(observer, batch_observer))

    def describe(self, unit: str) -> str:
        return (
            f"Each {unit} joins each batch independently (Poisson sampling). Its gradient is"
            f" clipped to norm {self.clip_norm:g}, and Gaussian noise is added to the sum."
        )
