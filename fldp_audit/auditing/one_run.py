"""Many canaries in one training of the real model, among made-up rows (Steinke et al. 2023)."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fldp_audit.attacks.canary import Observation, score_canaries
from fldp_audit.auditing.canaries import matches
from fldp_audit.auditing.cost import overhead_of_a_round
from fldp_audit.auditing.games import Allowance, Game, PublicRun, Result, Skipped
from fldp_audit.auditing.one_run_judging import judge_one_run, summarise_one_run
from fldp_audit.auditing.planting import RecordsWithCanaries, WithCanaries
from fldp_audit.auditing.twin import Twin
from fldp_audit.common.arrays import Mask
from fldp_audit.engine import Trainer
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.engine.probes import probe_features
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.sites.local_training import LocalTraining

_TITLE = "Canaries in the real model"
_CANARIES, _THOROUGH_CANARIES = 25_000, 100_000
_RESERVED_FRACTION = 0.95  # of the weights
_MOST_TRAININGS = 64
_MOST_INPUT_VALUES = 1 << 26
_SECONDS_A_SCORE = 2e-8
_SECONDS_AN_INPUT = 5e-10
_FEWEST_IN_A_BATCH = 2


def _scores(
    real: Trainer, twin: Twin, rows: int, allowance: Allowance, present: Mask
) -> NDArray[np.floating]:
    """Like `present`, it has a row for each training and a column for each canary."""
    initial = real.layout.weights_of(real.model)
    (trainings, canaries), device = present.shape, initial.device
    with torch_seeded(0):
        reserved = torch.randperm(len(initial))[:canaries].to(device)
        features = probe_features(rows, real.input_shape)
    labels = [torch.arange(rows), -1 - torch.arange(canaries + 1)]
    records = RecordsWithCanaries(features.to(device), torch.cat(labels).to(device))
    own = [np.append(np.arange(rows), rows + each * (1 + np.arange(canaries))) for each in present]
    others = [np.array([rows])] * (len(twin.plan.clients) - twin.sites)
    holdings = [units for each in own for units in [each] * twin.sites + others]

    twin = twin.with_units(rows + canaries)
    made_up = real.made_up_labels(torch.arange(rows)).to(device)
    trainer = real.with_backend(partial(WithCanaries, reserved, made_up))
    training = LocalTraining(twin.plan, trainer, records)
    seen = twin.view(training, holdings, initial.expand(trainings, -1), reserved)

    def observations() -> Iterator[Observation]:
        for done, observed in enumerate(seen, start=1):
            if allowance.is_long_over:
                raise Skipped("--audit-seconds ran out in the training with canaries.")
            allowance.progress(_TITLE, done, twin.observations, "")
            yield observed

    return np.asarray(np.nan_to_num(score_canaries(observations(), [twin.scoring_signal()])[0]))


class OneRun(Game[PublicRun]):
    """Guarantee: the same as that of `Canaries`, although these canaries share a training."""

    family = "one-run"
    time_fraction = 0.25
    alpha_fraction = 1.0

    @property
    def is_requested(self) -> bool:
        return super().is_requested or "canary" in self.options.attack

    def _sizes(
        self, run: PublicRun, twin: Twin, units: int, allowance: Allowance
    ) -> tuple[int, int, int]:
        """The canaries in a training, its ordinary rows and the trainings. Rows are given up first."""
        plan, target, cost = twin.plan, twin.plan.clients[0], run.cost
        inputs = math.prod(run.trainer.input_shape)
        wanted = _THOROUGH_CANARIES if self.options.thorough else _CANARIES
        canaries = math.ceil(_RESERVED_FRACTION * len(run.final))
        canaries = min(
            canaries, wanted, math.ceil(_MOST_INPUT_VALUES / inputs / target.sample_rate)
        )
        draws = twin.sites * target.steps * target.sample_rate
        fixed = sum(client.steps for client in plan.clients) * cost.a_step + canaries * (
            _SECONDS_A_SCORE + draws * inputs * _SECONDS_AN_INPUT
        )
        left = allowance.seconds / plan.rounds - 2 * overhead_of_a_round(target.steps)
        rows = int(
            min((left - fixed) / (draws * cost.a_record), units, _MOST_INPUT_VALUES / inputs)
        )
        if rows < min(units, _FEWEST_IN_A_BATCH / target.sample_rate):
            raise Skipped(
                "The audit's work did not cover a training of the real model with canaries. Use"
                " --thorough or --audit-seconds."
            )
        affordable = int(left / (fixed + rows * draws * cost.a_record)) * allowance.workers.machines
        return (
            canaries,
            rows,
            max(min(round(wanted / canaries), _MOST_TRAININGS, affordable), 1),
        )

    def play(self, run: PublicRun, allowance: Allowance) -> Result:
        for match in matches(run.plan, run.ledger, self.observers)[:1]:
            claim = run.ledger.guarantee(run.ledger.accounts[match.client], match.observer)
            if run.plan.mechanism.clips_each_record and math.isfinite(claim.epsilon):
                twin = Twin.of(run.plan, run.ledger, match.client, match.observer)
                units = run.plan.clients[match.client].units
                canaries, rows, trainings = self._sizes(run, twin, units, allowance)
                present = SecureRandom().coins(0.5, (trainings, canaries))
                workers, work = (
                    allowance.workers,
                    partial(_scores, run.trainer, twin, rows, allowance),
                )
                parts = np.array_split(present, min(workers.slots, trainings))
                scores = np.concatenate(list(workers.map(work, parts, fills_cores=True)))
                allowance.progress(_TITLE, twin.observations, twin.observations, "")
                errors = allowance.alpha, allowance.false_alarm_rate
                found = summarise_one_run(scores, present, rows, claim, *errors)
                return Result([judge_one_run(found, claim)])
        if self.family in self.options.attack:
            raise Skipped("Canaries in one training need a claim for records or people.")
        return Result()
