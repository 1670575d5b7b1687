"""Exact scores and kept rounds, which the owner takes beside the protocol and never sends."""

import json
import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from fldp_audit.api.simulation import Simulation
from fldp_audit.common import serial
from fldp_audit.common.arrays import Indices
from fldp_audit.federation.coordinator import Round
from fldp_audit.federation.exhibits import BatchLog, Exhibit, exhibited_rounds
from fldp_audit.federation.transcript import Coverage, Transcript
from fldp_audit.schema import Encoding
from fldp_audit.scoring.breakdown import NO_VALUE
from fldp_audit.scoring.exact import Partition, headline_of, scorecard
from fldp_audit.scoring.metrics import METRICS
from fldp_audit.store.contents import Measurements, Score
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.store.rounds import write_exhibit, write_round

_MOST_SCORES = 60
_ROWS_SCORED_ON_THE_WAY, _VALUES_SCORED_ON_THE_WAY = 10_000, 8_000_000


class OwnersLog:
    def __init__(self, folder: RunFolder, simulation: Simulation) -> None:
        self._folder, self._simulation, self._plan = folder, simulation, folder.shared.manifest.plan
        self._holdings, self._task = simulation.holdings, simulation.schema.task
        self._transcript: Transcript | None = None
        self._exhibited: list[int] = []
        self._batches: BatchLog | None = None

    def batch_log_for(self, index: int) -> BatchLog | None:
        self._batches = BatchLog() if index in self._exhibited else None
        return self._batches

    def hear(self, index: int, federations: Indices, clients: Indices, updates: Tensor) -> None:
        if self._transcript:
            self._transcript(index, federations, clients, updates)

    def begin(self, journal: Journal, encoding: Encoding) -> None:
        """Once the encoding is known, and before all else."""
        holdings, plan = self._holdings, self._plan
        self._journal, self._encoding = journal, encoding
        self._trainer = self._simulation.architecture.trainer(encoding)
        self._records = holdings.records(encoding)
        self._test = torch.from_numpy(holdings.split.test).to(holdings.device)
        rows_that_fit = _VALUES_SCORED_ON_THE_WAY // self._records.features[0].numel() + 1
        self._sample = self._records.take(self._test[: min(_ROWS_SCORED_ON_THE_WAY, rows_that_fit)])
        self._coverage = Coverage.within_limits(plan, self._trainer.layout.size)
        saved = journal.load("measurements")
        so_far = json.loads(saved[1]) if saved else {}
        so_far["run_id"] = self._folder.shared.manifest.description.run_id
        self.measurements = serial.parse(
            Measurements, so_far | {"test_rows": len(self._test), "site_names": holdings.names}
        )
        self._started = time.monotonic() - self.measurements.seconds
        self._exhibited = exhibited_rounds(plan, self._trainer.layout.size)
        rounds = self._coverage.rounds.union(self._exhibited)
        self._transcript = Transcript(replace(self._coverage, rounds=rounds))

    @property
    def note(self) -> str:
        history, metric = self.measurements.history, self._task.headline
        return (
            f"{METRICS[metric].title} {METRICS[metric].show(history[-1].metrics[metric])}"
            if history
            else ""
        )

    def _outputs(self, weights: Tensor, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._trainer.predict(weights[None].to(features.device), features)[0]
        return outputs.cpu(), labels.cpu()

    def _score(self, done: int, weights: Tensor) -> Score:
        features, labels = (
            self._records.take(self._test) if done == self._plan.rounds else self._sample
        )
        outputs, labels = self._outputs(weights, features, labels)
        loss = self._task.losses(outputs, labels).mean().nan_to_num(math.inf, math.inf).item()
        headline = headline_of(self._task, self._encoding, outputs.numpy(), labels.numpy())
        return Score(done, {self._task.headline: headline, "loss": loss})

    def keep(self, finished: Round) -> None:
        """The round with its updates, if it is one of those that the attacks get."""
        assert self._transcript
        kept = self._transcript.close(
            finished.number, finished.before[None], finished.averaged[None]
        )
        # A round that was answered before a crash has no updates to keep.
        if not kept or (self._coverage.most_clients and not len(kept[0].clients)):
            return
        if self._batches and finished.number in self._exhibited:
            write_exhibit(self._folder.private, Exhibit(kept[0], self._batches.draws))
        if finished.number in self._coverage.rounds:
            write_round(self._folder.private, kept[0])
            self.measurements.kept_rounds.append(finished.number)
            self._save()

    def score(self, done: int, weights: Tensor) -> None:
        """The model after that many rounds, now and then."""
        if done == self._plan.rounds or (
            done and done % math.ceil(self._plan.rounds / _MOST_SCORES) == 0
        ):
            self.measurements.history.append(self._score(done, weights))
            self._save()

    def record(self, finished: Round) -> None:
        self.keep(finished)
        self.score(finished.number + 1, finished.after)

    def _save(self) -> None:
        measured = self.measurements
        measured.seconds = time.monotonic() - self._started
        so_far = {name: getattr(measured, name) for name in ("history", "kept_rounds", "seconds")}
        self._journal.save("measurements", 0, serial.dumps(so_far).encode())

    def _partitions(self) -> dict[str, Partition]:
        holdings, test = self._holdings, self._holdings.split.test
        partitions: dict[str, Partition] = {}
        sites = sum(len(each) > 0 for each in holdings.split.members)
        if holdings.split.names and holdings.dataset.is_test is None and sites > 1:
            partitions["site"] = holdings.split.client_of[test], holdings.names
        for name, codes in holdings.groups_of(test).items():
            names = [*holdings.dataset.groups[name].names, NO_VALUE]
            partitions[name] = codes % len(names), names
        return partitions

    def finished(self, weights: Tensor) -> Measurements:
        """With all the metrics of the released model."""
        outputs, labels = self._outputs(weights, *self._records.take(self._test))
        scores = scorecard(
            self._task, self._encoding, outputs.numpy(), labels.numpy(), self._partitions()
        )
        self.measurements.scorecard = tuple(scores)
        return self.measurements
