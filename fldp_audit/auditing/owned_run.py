"""A finished run with its rows, as only their owner has it."""

import math
import time
from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fldp_audit.auditing.games import Game, PublicRun
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine import Records
from fldp_audit.federation.transcript import KeptRound
from fldp_audit.schema import Task
from fldp_audit.sites.local_training import LocalTraining
from fldp_audit.study import Observer

_TIMED_ROWS = 256


@dataclass(frozen=True)
class OwnedRun(PublicRun):
    """Units are what clients sample: people's places, or else rows."""

    task: Task
    holdings: Holdings
    records: Records
    rounds: list[KeptRound]
    training_seconds: float

    @cached_property
    def training(self) -> LocalTraining:
        return LocalTraining(self.plan, self.trainer, self.records)

    @cached_property
    def outsiders(self) -> Indices:
        return self.holdings.sampled_units(self.holdings.split.outsiders)

    @cached_property
    def all_units(self) -> Indices:
        return np.concatenate([*self.holdings.trained, self.outsiders])

    def rows_of(self, units: Indices) -> Indices:
        """One row to stand for each unit."""
        people = self.records.people
        return units if people is None else people.rows[people.starts[units]]

    def client_of(self, units: Indices) -> Indices:
        return self.holdings.split.client_of[self.rows_of(units)]

    def take(self, rows: Indices) -> tuple[Tensor, Tensor]:
        return self.records.take(torch.from_numpy(rows).to(self.final.device))

    def allowed_tpr(self, observer: Observer, fpr: ArrayLike) -> Floats | None:
        """The most that the guarantee allows against any client, or None where there is none."""
        if math.isinf(self.ledger.worst_guarantee(observer).epsilon):
            return None
        return np.asarray(np.max([curve.tpr(fpr) for curve in self.ledger.curves()], axis=0))

    @cached_property
    def seconds_a_prediction(self) -> float:
        """For one model on one record."""
        features, models = self.records.features[:_TIMED_ROWS], self.final.expand(4, -1)
        timings = []
        for _ in range(2):
            started = time.perf_counter()
            self.trainer.predict(models, features).cpu()
            timings.append(time.perf_counter() - started)
        return min(timings) / len(features) / len(models)


class RealRowGame(Game[OwnedRun]):
    """What it finds is confidential."""

    @abstractmethod
    def check(self, dataset: Dataset) -> None:
        """Refuses options that this data cannot serve, before any time or budget is spent."""
