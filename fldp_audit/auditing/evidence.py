"""A finished run, as the referee has it."""

import math
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fldp_audit.accountants import TradeOff
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.federation.ledger import Guarantee, Ledger
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.setup import Workbench
from fldp_audit.federation.watching import KeptRound
from fldp_audit.study import Observer

_TIMED_ROWS = 256


class Skipped(Exception):
    """An attack that cannot be run on this run. The message says why."""


@dataclass(frozen=True)
class FinishedRun:
    bench: Workbench
    ledger: Ledger
    final: Tensor
    rounds: list[KeptRound]
    training_seconds: float

    @property
    def plan(self) -> Plan:
        return self.bench.clients.plan

    def worst_guarantee(self, observer: Observer) -> Guarantee:
        return self.ledger.guarantee(self.ledger.accounts[self._worst_off], observer)

    @cached_property
    def _worst_off(self) -> int:
        return self.ledger.by_exposure()[0]

    @cached_property
    def _curves(self) -> list[TradeOff]:
        return self.ledger.curves()

    def allowed_tpr(self, observer: Observer, fpr: ArrayLike) -> Floats | None:
        """The most that the guarantee allows against any client, or None where there is none."""
        if math.isinf(self.worst_guarantee(observer).epsilon):
            return None
        return np.asarray(np.max([curve.tpr(fpr) for curve in self._curves], axis=0))

    def rows_of_units(self, units: Indices) -> Indices:
        """One row to stand for each unit."""
        people = self.bench.clients.records.people
        return units if people is None else people.rows[people.starts[units]]

    @cached_property
    def seconds_a_prediction(self) -> float:
        """For one model on one record."""
        features, models = (
            self.bench.clients.records.features[:_TIMED_ROWS],
            self.final.expand(4, -1),
        )
        timings = []
        for _ in range(2):
            started = time.perf_counter()
            self.bench.clients.trainer.predict(models, features).cpu()
            timings.append(time.perf_counter() - started)
        return min(timings) / len(features) / len(models)

    def take(self, rows: Indices) -> tuple[Tensor, Tensor]:
        return self.bench.clients.records.take(torch.from_numpy(rows).to(self.final.device))
