"""Backends that run a model's own code, one model at a time."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from threading import Lock
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fldp_audit.engine import record_gradients
from fldp_audit.engine.backend import Backend, OutputGradient
from fldp_audit.engine.generators import seeding_undone
from fldp_audit.engine.model_state import ModelState, ReadOnlyParameters
from fldp_audit.engine.obstacles import Diverged, Unbatchable, in_groups
from fldp_audit.engine.record_gradients import Explicit, Part
from fldp_audit.engine.sampling import Batch

Result = TypeVar("Result")
# Told of an `Unbatchable` or a `Diverged`, and of the error that makes a record count for nothing.
Listener = Callable[[BaseException], None]

_GRADIENT_VALUES_AT_ONCE = 1 << 23
_CHUNK_STRETCH = 1.25  # a short last chunk costs more than a few long ones
# A checkpoint rewinds the generator, which all threads share, to repeat its draws.
_one_at_a_time = Lock()


def _raise(problem: BaseException) -> None:
    if not isinstance(problem, Diverged):
        raise problem


class OneModelBackend(Backend):
    """Works through a batch in chunks, which bounds memory and stays in cache."""

    chunk = 8
    width: int | None = None  # of a record's outputs

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self.parameters = {name: self.model.get_parameter(name) for name in self.layout.shapes}
        self.listener: Listener = _raise

    @cached_property
    def state(self) -> ModelState:
        """Taken at the first pass. The model's mode must not change after that."""
        return ModelState(self.model)

    @property
    def fallback(self) -> "OneModelBackend | None":
        return None

    def use(self, weights: Tensor) -> None:
        self.layout.load(self.model, weights)

    def _require_one_row(self, shape: torch.Size) -> None:
        if len(shape) != 2 or shape[0] != 1 or self.width not in (None, shape[1]):
            raise ValueError(f"The model's outputs for one record have the shape {tuple(shape)}.")

    @abstractmethod
    def gradients(self, features: Tensor, labels: Tensor) -> list[Part]:
        """Each record's own, at the weights last in `use`."""

    @abstractmethod
    def forward(self, features: Tensor) -> Tensor:
        """Each record's own outputs, at the weights last in `use`."""

    def addition(self, chunk: Batch, clip_norm: float | None) -> Callable[[Tensor], object]:
        """What adds the chunk to a total. The model is done by then, so no chunk is half added."""
        parts = self.gradients(chunk.features, chunk.labels)
        return lambda total: record_gradients.add_clipped(total, parts, chunk.shares, clip_norm)

    def _chunks(self, places: Tensor) -> Iterator[Tensor]:
        while len(places) > self.chunk * _CHUNK_STRETCH:
            first, places = places[: self.chunk], places[self.chunk :]
            yield first
        if len(places):
            yield places

    def _in_groups(
        self, weights: Tensor, places: Tensor, work: Callable[["OneModelBackend", Tensor], Result]
    ) -> Iterator[tuple[Tensor, Result]]:
        """The results of `work` on groups of the places, without those on which the model fails.

        Guarantee: which backend serves a record, and whether any does, depends on that record alone.
        Stopping would reveal the record, so only the listener is told.
        """
        self.use(weights)
        for chunk in self._chunks(places):
            for group, result in in_groups(chunk, partial(work, self), self.listener):
                if isinstance(result, Exception):
                    yield from self._fallen_back(weights, group, work, result)
                else:
                    yield group, result
                del result  # before the next chunk needs the memory

    def _fallen_back(
        self,
        weights: Tensor,
        group: Tensor,
        work: Callable[["OneModelBackend", Tensor], Result],
        failure: Exception,
    ) -> Iterator[tuple[Tensor, Result]]:
        # On a GPU, torch's own lookup past the end of a table would end the process.
        if self.fallback is None or (isinstance(failure, IndexError) and not weights.is_cpu):
            self.listener(failure)
            return
        self.fallback.listener, self.fallback.width = self.listener, self.width
        for served in self.fallback._in_groups(weights, group, work):
            self.listener(Unbatchable.caused_by(failure))
            yield served

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        def work(backend: OneModelBackend, group: Tensor) -> Callable[[Tensor], object]:
            chunk = Batch(*(each[0].index_select(0, group) for each in batch))
            return backend.addition(chunk, clip_norm)

        for _, add_to in self._in_groups(weights[0], _places(batch.labels[0]), work):
            add_to(total[0])
            del add_to

    def gradient_norms(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Guarantee: each depends on its own record alone. It is NaN where the model fails."""

        def work(backend: OneModelBackend, group: Tensor) -> Tensor:
            parts = backend.gradients(features[group], labels[group])
            return record_gradients.squared_norms_of(parts, features.new_zeros(len(group))).sqrt()

        norms = weights.new_full((len(labels),), math.nan)
        for group, own in self._in_groups(weights, _places(labels), work):
            norms[group] = own
        return norms

    @torch.no_grad()
    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        """The last axis has length 1 if the model fails on every record."""

        def work(backend: OneModelBackend, group: Tensor) -> Tensor:
            return backend.forward(features.index_select(0, group))

        found = [list(self._in_groups(row, _places(features), work)) for row in weights]
        width = max((own.shape[1] for groups in found for _, own in groups), default=1)
        outputs = weights.new_full((len(weights), len(features), width), math.nan)
        for row, groups in zip(outputs, found, strict=True):
            for group, own in groups:
                row[group] = own.to(row.dtype)
        return outputs


def _places(records: Tensor) -> Tensor:
    return torch.arange(len(records), device=records.device)


class RecordByRecord(OneModelBackend):
    """Plain autograd in a loop. Slow, and right by construction, so the others are held against it."""

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self.chunk = min(max(_GRADIENT_VALUES_AT_ONCE // self.layout.size, 4), 256)

    @contextmanager
    def _alone(self, record: Tensor) -> Iterator[Tensor]:
        """Its outputs. The model is put back only afterwards, since a backward hook may write too."""
        state = self.state
        try:
            with seeding_undone(), ReadOnlyParameters(state):
                outputs = self.model(record.clone())
            self._require_one_row(outputs.shape)
            yield outputs
        finally:
            state.restore_containers()
            state.restore_values()

    @torch.enable_grad()
    def _gradient(self, record: Tensor, label: Tensor) -> Tensor:
        with _one_at_a_time, self._alone(record) as outputs:
            if not outputs.requires_grad:
                return record.new_zeros(self.layout.size)
            seeds = self.output_gradient(outputs.detach(), label)
            parameters = self.parameters
            edges = [get_gradient_edge(each) for each in (outputs, *parameters.values())]
            with ReadOnlyParameters(self.state):  # which torch would suspend if it got tensors
                found = torch.autograd.grad(edges[:1], edges[1:], [seeds], allow_unused=True)
        return self.layout.flatten(
            {
                name: torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                for (name, parameter), gradient in zip(parameters.items(), found, strict=True)
            }
        )

    def _outputs(self, record: Tensor) -> Tensor:
        with self._alone(record) as outputs:
            return outputs.clone()

    def gradients(self, features: Tensor, labels: Tensor) -> list[Part]:
        each = list(map(self._gradient, features.split(1), labels.split(1)))
        return [Part(slice(0, self.layout.size), Explicit(torch.stack(each)))]

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat(list(map(self._outputs, features.split(1))))
