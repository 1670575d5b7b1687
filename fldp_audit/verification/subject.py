"""Calling the function under audit, and recording what it does."""

import time
import warnings
from collections.abc import Callable
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fldp_audit.accountants.losses import Floats
from fldp_audit.engine.sampling import Indices
from fldp_audit.errors import Refusal
from fldp_audit.verification.probe import FEATURES, Probe, ProbeLoss, Trace, unpacked

Update = Callable[[Any, Any, Any], Any]


class Call(NamedTuple):
    steps: Floats  # a row of changes in the weights for each step that could be told apart
    batches: list[Indices] | None  # the distinct records passed in at each step, if they were seen


def _batches(trace: Trace, records: int) -> list[Indices]:
    numbers = (
        np.unique(torch.cat([each.reshape(-1).cpu() for each in step]).detach().numpy())
        for step in trace.records
    )
    return [own[(own >= 1) & (own <= records)].astype(np.int64) - 1 for own in numbers]


class Subject:
    """Each model gets at most `rounds` calls, and keeps one data set object for all of them."""

    def __init__(self, update: Update, records: int, rounds: int) -> None:
        self.update, self.records, self.rounds = update, records, rounds
        self.round = rounds
        self.timings: list[float] = []
        self._needs_new_object = False

    @property
    def seconds_a_call(self) -> float:
        """The lower median of late, which passes over a first call that imports things."""
        return median_low(self.timings[-21:])

    def restart(self) -> None:
        self.round, self.model = 0, Probe()
        self._dataset = TensorDataset(
            torch.zeros(self.records, FEATURES), torch.zeros(self.records, dtype=torch.long)
        )

    def invoke(self, model: nn.Module, dataset: TensorDataset, loss: nn.Module) -> None:
        with warnings.catch_warnings(action="ignore"):  # they would repeat a thousand times
            self.update(model, dataset, loss)

    def _renew_object(self) -> None:
        weights, self.model = self.model.state_dict(), Probe()
        self.model.load_state_dict(weights)

    def _traced_call(self) -> Trace:
        if self._needs_new_object:
            self._renew_object()
        trace = self.model.start_trace()
        try:
            self.invoke(self.model, self._dataset, ProbeLoss())
        except Exception as failure:
            # Opacus refuses to wrap a model twice, and a deployment gets a new one each round anyway.
            if self.round and not self._needs_new_object:
                self._needs_new_object = True
                return self._traced_call()
            raise Refusal(
                f"The function failed on the probe model: {type(failure).__name__}: {failure}"
            ) from failure
        return trace

    def call(self, features: Floats, labels: Indices) -> Call:
        """One round on these records, on a new model if the last has had all its rounds."""
        started = time.perf_counter()
        if self.round == self.rounds:
            self.restart()
        x, y = self._dataset.tensors
        x[:, 0], x[:, 1:], y[:] = (
            torch.arange(1, self.records + 1),
            torch.from_numpy(features),
            torch.from_numpy(labels),
        )
        before = self.model.packed()
        trace, after = self._traced_call(), self.model.packed()
        self.round += 1

        if trace.weights and trace.weights[-1].equal(after):  # an evaluation, not a step
            trace = Trace(trace.weights[:-1], trace.records[:-1], trace.complete)
        steps = np.diff(
            unpacked([before, *(trace.weights if trace.complete else []), after]), axis=0
        )
        moved = steps.any(axis=1)
        batches = _batches(trace, self.records) if trace.complete and trace.weights else None
        self.timings.append(time.perf_counter() - started)
        return Call(steps[moved] if moved.any() else steps[:1], batches)
