"""Many canaries in one training of the real model, among made-up rows (Steinke et al. 2023)."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fldp_audit.auditing.canaries import matches
from fldp_audit.auditing.cost import overhead_of_a_round
from fldp_audit.auditing.games import Allowance, Game, PublicRun, Result, Skipped
from fldp_audit.auditing.one_run_judging import judge_one_run, summarise_one_run
from fldp_audit.auditing.planting import RecordsWithCanaries, WithCanaries
from fldp_audit.auditing.twin import Twin
from fldp_audit.common.arrays import Mask
from fldp_audit.engine.probes import probe_features
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.threads import torch_seeded
from fldp_audit.sites.local_training import LocalTraining

_CANARIES, _THOROUGH_CANARIES = 25_000, 100_000
_RESERVED_FRACTION = 0.95  # of the weights
_MOST_TRAININGS = 64
_MOST_INPUT_VALUES = 1 << 26
_SECONDS_A_SCORE = 2e-8
_SECONDS_AN_INPUT = 5e-10
_FEWEST_IN_A_BATCH = 2


class OneRun(Game[PublicRun]):
    """Guarantee: the same as that of `Canaries`, although these canaries share a training."""

    family = "one-run"
    time_fraction = 0.25
    alpha_fraction = 1.0

    @property
    def is_requested(self) -> bool:
        return super().is_requested or "canary" in self.options.attack

    def _sizes(
        self, run: PublicRun, twin: Twin, units: int, seconds: float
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
        left = seconds / plan.rounds - 2 * overhead_of_a_round(target.steps)
        rows = int(
            min((left - fixed) / (draws * cost.a_record), units, _MOST_INPUT_VALUES / inputs)
        )
        if rows < min(units, _FEWEST_IN_A_BATCH / target.sample_rate):
            raise Skipped(
                "The audit's work did not cover a training of the real model with canaries. Use"
                " --thorough or --audit-seconds."
            )
        affordable = int(left / (fixed + rows * draws * cost.a_record))
        return (
            canaries,
            rows,
            max(min(round(wanted / canaries), _MOST_TRAININGS, affordable), 1),
        )

    def _scores(
        self, run: PublicRun, twin: Twin, rows: int, present: Mask, allowance: Allowance
    ) -> NDArray[np.floating]:
        """A row for each training, and a column for each canary."""
        (trainings, canaries), device = present.shape, run.final.device
        with torch_seeded(0):
            reserved = torch.randperm(len(run.final))[:canaries].to(device)
            features = probe_features(rows, run.trainer.input_shape)
        labels = [torch.arange(rows), -1 - torch.arange(canaries + 1)]
        records = RecordsWithCanaries(features.to(device), torch.cat(labels).to(device))
        own = [
            np.append(np.arange(rows), rows + each * (1 + np.arange(canaries))) for each in present
        ]
        others = [np.array([rows])] * (len(twin.plan.clients) - twin.sites)
        holdings = [units for each in own for units in [each] * twin.sites + others]

        twin = twin.with_units(rows + canaries)
        made_up = run.trainer.made_up_labels(torch.arange(rows)).to(device)
        trainer = run.trainer.with_backend(partial(WithCanaries, reserved, made_up))
        start = trainer.layout.weights_of(trainer.model).expand(trainings, -1)
        seen = twin.view(LocalTraining(twin.plan, trainer, records), holdings, start, reserved)

        def observations() -> Iterator[NDArray[np.floating]]:
            for done, observed in enumerate(seen, start=1):
                if allowance.is_long_over:
                    raise Skipped("--audit-seconds ran out in the training with canaries.")
                allowance.progress("Canaries in the real model", done, twin.observations, "")
                yield observed

        return np.nan_to_num(twin.scores(observations()))

    def play(self, run: PublicRun, allowance: Allowance) -> Result:
        for match in matches(run.plan, run.ledger, self.observers)[:1]:
            claim = run.ledger.guarantee(run.ledger.accounts[match.client], match.observer)
            if run.plan.mechanism.clips_each_record and math.isfinite(claim.epsilon):
                twin = Twin.of(run.plan, run.ledger, match.client, match.observer)
                units = run.plan.clients[match.client].units
                canaries, rows, trainings = self._sizes(run, twin, units, allowance.seconds)
                present = SecureRandom().coins(0.5, (trainings, canaries))
                scores = self._scores(run, twin, rows, present, allowance)
                errors = allowance.alpha, allowance.false_alarm_rate
                found = summarise_one_run(scores, present, rows, claim, *errors)
                return Result([judge_one_run(found, claim)])
        if self.family in self.options.attack:
            raise Skipped("Canaries in one training need a claim for records or people.")
        return Result()
