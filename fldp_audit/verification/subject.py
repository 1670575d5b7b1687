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

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.verification.probe import FEATURES, TAG, Probe, ProbeLoss, Trace, tags, unpacked

Update = Callable[[Any, Any, Any], Any]


class Call(NamedTuple):
    steps: Floats  # a row of changes in the weights for each step that could be told apart
    gradient_steps: int
    batches: list[Indices] | None  # the distinct records of each step, if they could be recognised


def _batches(trace: Trace, records: int) -> list[Indices] | None:
    batches = []
    for step in trace.records:
        seen = torch.cat([each.detach().reshape(-1, TAG).cpu() for each in step]).double()
        if not seen.equal(tags(seen[:, 0].round().clamp(0, records))):
            return None  # the function transforms its records
        numbers = np.unique(seen[:, 0].numpy()).astype(np.int64)
        batches.append(numbers[numbers > 0] - 1)
    return batches or None


class Subject:
    """Each model gets at most `rounds` calls, and keeps one data set object for all of them."""

    def __init__(self, update: Update, records: int, rounds: int, *, by_step: bool) -> None:
        self.update, self.records, self.rounds = update, records, rounds
        self.round, self._by_step = rounds, by_step
        self.timings: list[float] = []
        self._needs_new_object = False

    @property
    def seconds_a_call(self) -> float:
        """The lower median of late, which passes over a first call that imports things."""
        return median_low(self.timings[-21:])

    def restart(self) -> None:
        self.round, self.model = 0, Probe()
        self._dataset = TensorDataset(
            torch.zeros(self.records, TAG + FEATURES), torch.zeros(self.records, dtype=torch.long)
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
        x[:, :TAG] = tags(torch.arange(1, self.records + 1))
        x[:, TAG:], y[:] = torch.from_numpy(features), torch.from_numpy(labels)
        before = self.model.packed()
        trace, after = self._traced_call(), self.model.packed()
        self.round += 1

        if not trace.complete or after.equal(before):  # or none of what was traced was released
            trace = Trace()
        if trace.weights and trace.weights[-1].equal(after):  # a gradient that was not applied
            trace = Trace(trace.weights[:-1], trace.records[:-1])
        steps = np.diff(
            unpacked([before, *(trace.weights if self._by_step else []), after]), axis=0
        )
        moved = steps.any(axis=1)
        self.timings.append(time.perf_counter() - started)
        return Call(
            steps[moved] if moved.any() else steps[:1],
            len(trace.weights),
            _batches(trace, self.records),
        )
