"""A finished run with its rows, as only their owner has it."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fldp_audit.auditing.games import Game, PublicRun
from fldp_audit.common.arrays import Indices
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine import Records
from fldp_audit.federation.exhibits import Exhibit
from fldp_audit.federation.transcript import KeptRound
from fldp_audit.schema import Encoding, Task
from fldp_audit.sites.local_training import LocalTraining


def rows_from(records: Records, rows: Indices) -> tuple[Tensor, Tensor]:
    """Their features and labels."""
    return records.take(torch.from_numpy(rows).to(records.features.device))


@dataclass(frozen=True)
class OwnedRun(PublicRun):
    """Units are what clients sample: people's places, or else rows."""

    task: Task
    holdings: Holdings
    records: Records
    rounds: list[KeptRound]
    encoding: Encoding
    exhibits: list[Exhibit]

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
        return rows_from(self.records, rows)

    @cached_property
    def training_seconds(self) -> float:
        """As `Cost` counts them."""
        cohort = self.training.cohort(self.holdings.trained, np.arange(len(self.plan.clients)))
        rows = cohort.sample_rates * [len(own) for own in self.holdings.split.members]
        return self.cost.of_training(self.plan, cohort.steps.tolist(), rows.tolist())


class RealRowGame(Game[OwnedRun]):
    """What it finds is confidential."""

    @abstractmethod
    def check(self, dataset: Dataset) -> None:
        """Refuses options that this data cannot serve, before any time or budget is spent."""
