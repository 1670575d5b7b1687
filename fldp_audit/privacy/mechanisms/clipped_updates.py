"""Plain training, and then the whole update clipped (McMahan et al. 2018), which protects a client."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from fldp_audit.accountants.comparison import steps_in_epochs
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.serial import tag
from fldp_audit.privacy.defaults import TrainingDefaults, largest_rate
from fldp_audit.privacy.mechanisms.base import ClientPlan, Mechanism, Outline
from fldp_audit.privacy.trust import TrustModel
from fldp_audit.schema import Schema
from fldp_audit.study import PrivacyOptions, TrainingOptions

if TYPE_CHECKING:
    from torch import Tensor

    from fldp_audit.engine import Cohort, Records, Trainer
    from fldp_audit.engine.observation import StepObserver

_BATCH_SIZE = 32
_ROUNDS = 50
_CLIP_NORM = 0.1  # so small that most updates are clipped, and the server sets the step
# Clipped updates agree far more than clipped gradients do, so a stable step is this much shorter.
_STEP_SHORTENING = 5


@dataclass(frozen=True, kw_only=True)
class ClippedUpdates(Mechanism):
    """A client's size is private, so only the client turns these settings into steps."""

    batch_size: int = _BATCH_SIZE
    epochs: float = 1
    steps: int | None = None
    type: Literal["clipped-updates"] = tag("clipped-updates")

    clips_each_record = False

    @classmethod
    def outline(
        cls,
        training: TrainingOptions,
        privacy: PrivacyOptions,
        trust: TrustModel,
        schema: Schema,
        defaults: TrainingDefaults,
    ) -> tuple[Self, Outline]:
        mechanism = replace(
            cls._settings(training, privacy, defaults, _CLIP_NORM),
            batch_size=training.batch_size or _BATCH_SIZE,
            epochs=training.local_epochs or 1,
            steps=training.local_steps,
        )
        clients = tuple(
            ClientPlan(client.name, units=1, sample_rate=1.0, steps=1, noise_multiplier=0.0)
            for client in schema.clients
        )
        return mechanism, Outline(clients, _ROUNDS)

    def tuned(
        self, training: TrainingOptions, final_noise_std: float, defaults: TrainingDefaults
    ) -> tuple[Self, float]:
        if training.server_learning_rate or not self.clip_norm:
            return self, training.server_learning_rate or 1.0
        stable = defaults.max_step_length / defaults.clip_norm / _STEP_SHORTENING / self.clip_norm
        return self, largest_rate(stable, final_noise_std, defaults)

    def update_sensitivity(self, client: ClientPlan) -> float:
        return self.clip_norm or 0.0

    def step_gains(self, client: ClientPlan) -> list[float]:
        return [1.0]

    def cohort(
        self, holdings: Sequence[Indices] | Indices, clients: Sequence[ClientPlan], which: Indices
    ) -> "Cohort":
        from fldp_audit.engine import Cohort

        sizes, size_of = np.unique([len(own) for own in holdings], return_inverse=True)
        steps = [self.steps or steps_in_epochs(n, self.batch_size, self.epochs) for n in sizes]
        return Cohort.of(
            holdings,
            sample_rate=np.minimum(self.batch_size / sizes, 1)[size_of],
            noise_multiplier=0,
            steps=np.array(steps)[size_of],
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
        from fldp_audit.engine.observation import Step
        from fldp_audit.engine.vectors import clipped, noise_like

        recipe = self.recipe(clip_norm=None)
        for models, updates in trainer.updates(start, records, cohort, recipe, batch_observer):
            if self.clip_norm:
                noise = noise_like(updates, noise_stds[models])
                updates = clipped(updates, self.clip_norm).add_(noise)
                if observer:
                    observer(Step(models, 0, noise, updates))
            yield models, updates

    def describe(self, unit: str) -> str:
        return (
            f"Each site's whole update is clipped to norm {self.clip_norm:g}, and Gaussian noise is"
            " added."
        )
