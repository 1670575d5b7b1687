"""The active server's game: it sends a crafted model to the real client code, and asks for one step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fldp_audit.attacks.reconstruction import Problem
from fldp_audit.attacks.reconstruction.problem import DenseLayer
from fldp_audit.attacks.reconstruction.traps import FEWEST_UNITS, Traps, added_layer, trappable
from fldp_audit.auditing.games import Allowance, Result, Skipped
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.recovery.failures import skippable
from fldp_audit.auditing.recovery.marking import RunMarker
from fldp_audit.auditing.recovery.reconstruction import Attempt, judged
from fldp_audit.auditing.recovery.targets import plain_gradient
from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine import Cohort, Trainer
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.federation.exhibits import BatchLog
from fldp_audit.findings import ReconstructionFinding
from fldp_audit.presentation.plain_text import counted
from fldp_audit.sites.local_training import LocalTraining

_ADDED, _CRAFTED = "trap-layer", "trap-weights"
_UPDATES = 4


class _Round:
    """One step of the plan's mechanism, by plain SGD, on any model and weights."""

    def __init__(self, run: OwnedRun, trainer: Trainer) -> None:
        self._plan = replace(run.plan, mechanism=replace(run.plan.mechanism, optimizer="sgd"))
        self._training = LocalTraining(self._plan, trainer, run.records)
        self._units, self._rows = run.holdings.trained, list(map(len, run.holdings.split.members))

    def _cohort(self, clients: Indices) -> Cohort:
        cohort = self._training.cohort([self._units[k] for k in clients], clients)
        return replace(cohort, steps=np.ones_like(cohort.steps))

    def _weighted_sum(self, weights: Tensor, clients: Indices, batches: BatchLog | None) -> Tensor:
        total = torch.zeros_like(weights := weights.to(self._training.records.features.device))
        for models, updates in self._training.updates(
            weights, self._cohort(clients), clients, None, batches
        ):
            total += updates.new_tensor(self._plan.client_weights[clients[models]]) @ updates
        return total.cpu()

    def _seen(self, traps: Traps, target: int) -> tuple[Tensor, Indices]:
        """The gradient that the server works out, and the rows in it. The rest of a sum gets silent traps."""
        plan, own, batches = self._plan, np.array([target]), BatchLog()
        total = self._weighted_sum(traps.weights, own, batches)
        if not plan.trust.server_sees_updates:
            invited = next(e for e in map(plan.invited, plan.released_rounds) if target in e)
            if len(others := np.setdiff1d(invited, own)):
                total += self._weighted_sum(traps.silent_weights, others, None)
        step = plan.mechanism.learning_rate / self._cohort(own).batch_sizes[0]
        return total / -float(step * plan.client_weights[target]), batches.draws[1]

    def attempt(
        self, blank: Problem, layers: tuple[DenseLayer, DenseLayer], target: int
    ) -> Attempt | None:
        """With fresh traps in those layers. It is None if the client drew no row."""
        rows_a_unit = self._rows[target] / len(self._units[target])
        expected = max(round(self._cohort(np.array([target])).batch_sizes[0] * rows_a_unit), 1)
        traps = Traps.set(problem := replace(blank, rows=expected), *layers)
        gradient, rows = self._seen(traps, target)
        if not len(rows):
            return None
        seen = replace(problem, weights=traps.weights, gradient=gradient)
        if not self._plan.mechanism.clip_norm:
            return Attempt(rows, traps.read(seen), None)
        plain = replace(seen, gradient=plain_gradient(self._training, traps.weights, rows))
        return Attempt(rows, traps.read(seen), traps.read(plain))


class ActiveServer(RealRowGame):
    """It is played after training, so the run and its ledger stay as they are."""

    family = "reconstruction"
    time_fraction = 0.02

    @property
    def names(self) -> list[str]:
        return [_ADDED, _CRAFTED]

    @property
    def is_requested(self) -> bool:
        return bool(self._attacks)

    @property
    def _attacks(self) -> list[str]:
        return [e for e in self.names if self.options.active or e in self.options.attack]

    def check(self, dataset: Dataset) -> None:
        if "server" not in self.observers:
            raise Refusal("--active is an attack by the server, which --observer leaves out.")

    def _attempts(
        self, marker: RunMarker, trainer: Trainer, blank: Problem, allowance: Allowance
    ) -> Iterator[Attempt]:
        run, played, layers = marker.run, _Round(marker.run, trainer), trappable(blank)
        assert layers
        taking_part = {k for index in run.plan.released_rounds for k in run.plan.invited(index)}
        clients = (
            [k for k in run.ledger.by_exposure if k in taking_part]
            if len(run.plan.clients) > 1
            else [0]
        )
        attempts = allowance.workers.map(
            partial(played.attempt, blank, layers),
            np.resize(clients, _UPDATES).tolist(),
            fills_cores=True,
        )
        for attempt in attempts:
            if attempt:
                yield attempt
            if allowance.is_over:
                break

    def _trapped(
        self, marker: RunMarker, attack: str, trainer: Trainer, allowance: Allowance
    ) -> ReconstructionFinding:
        run, weights = marker.run, trainer.layout.weights_of(trainer.model).cpu()
        domain = allowance.workers.shared(marker.domain)
        blank = Problem(trainer.model, run.task, domain, weights, weights, 1, True)
        if not (layers := trappable(blank)):
            raise Skipped(
                "The active server could set no traps in the model's own weights. For that it must"
                f" begin with a dense layer that has a bias and at least {FEWEST_UNITS} units, a ReLU"
                " and another dense layer, and neither layer may be frozen."
            )
        through = "" if run.plan.trust.server_sees_updates else " through a sum"
        how = f"{through}, with {layers[0].module.out_features:,} trap units"
        return judged(
            marker,
            self._attempts(marker, trainer, blank, allowance),
            attack,
            "server",
            lambda updates: f"{counted(updates, 'step')} played after training{how}.",
        )

    def play(self, run: OwnedRun, allowance: Allowance) -> Result:
        result, marker, own = Result(), RunMarker(run), run.trainer
        with torch_seeded(run.plan.seed):
            added = Trainer(
                added_layer(marker.domain, own.outputs).to(run.final.device),
                own.input_shape,
                own.outputs,
                output_gradient=own.output_gradient,
                made_up_labels=own.made_up_labels,
            )
            for attack in self._attacks:
                trainer = added if attack == _ADDED else own
                with skippable(f"The active server's {attack}", result.skipped):
                    result.findings.append(self._trapped(marker, attack, trainer, allowance))
        return result
