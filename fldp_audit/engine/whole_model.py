"""Clipped gradients of any model at all, by running it on each record alone."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fldp_audit.engine import record_gradients
from fldp_audit.engine.backend import OneModelBackend, OutputGradient
from fldp_audit.engine.sampling import Batch

_GRADIENT_VALUES_AT_ONCE = 1 << 23


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


class RecordByRecord(OneModelBackend):
    """Plain autograd in a loop. Slow, and right by construction, so the others are held against it."""

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self.chunk = min(max(_GRADIENT_VALUES_AT_ONCE // self.layout.size, 4), 256)
        self._attributes = [(layer, dict(vars(layer))) for layer in self.model.modules()]
        self._buffers = [buffer.clone() for buffer in self.model.buffers()]

    def each_gradient(self, features: Tensor, labels: Tensor) -> Tensor:
        each = []
        for record, label in zip(features.split(1), labels.split(1), strict=True):
            self._reset_state()
            gradients = self.plain_gradients(Batch(record.clone(), label, features.new_ones(1)))
            each.append(self.layout.flatten(gradients))
        return torch.stack(each)

    def _reset_state(self) -> None:
        """So that no record leaves a trace in a buffer or an attribute for the next."""
        for layer, attributes in self._attributes:
            kept = attributes | {"training": layer.training}
            vars(layer).clear()
            vars(layer).update(kept)
        for buffer, initial in zip(self.model.buffers(), self._buffers, strict=True):
            buffer.copy_(initial)

    def outputs_alone(self, weights: Tensor, features: Tensor) -> Tensor:
        """Guarantee: each record's outputs depend on that record alone."""
        rows = []
        self.model.eval()
        for row in weights:
            self.use(row)
            rows.append(self._each_output(features.clone()))
        return torch.stack(rows)

    def _each_output(self, features: Tensor) -> Tensor:
        each = []
        for record in features.split(1):
            self._reset_state()
            each.append(self.model(record.clone()))
        return torch.cat(each)

    def add_clipped(self, total: Tensor, chunk: Batch, clip_norm: float) -> None:
        gradients = record_gradients.Explicit(self.each_gradient(chunk.features, chunk.labels))
        record_gradients.add_clipped([(total, gradients)], chunk.shares, clip_norm)


class Vectorised(RecordByRecord):
    """The same loop, vectorised by `torch.func`."""

    def _each_output(self, features: Tensor) -> Tensor:
        with _quietly():
            outputs: Tensor = torch.func.vmap(self.model, randomness="different")(features[:, None])
        return outputs[:, 0]

    def each_gradient(self, features: Tensor, labels: Tensor) -> Tensor:
        weights = {name: self.model.get_parameter(name).detach() for name in self.layout.shapes}

        def gradient(record: Tensor, label: Tensor) -> dict[str, Tensor]:
            outputs, backward, *_ = torch.func.vjp(
                lambda at: torch.func.functional_call(self.model, at, record[None]), weights
            )
            return dict(backward(self.output_gradient(outputs, label[None]))[0])

        with _quietly():
            gradients = torch.func.vmap(gradient, randomness="different")(features, labels)
        return self.layout.flatten(gradients, leading=1)
