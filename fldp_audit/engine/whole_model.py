"""Clipped gradients of any model at all, by running it on each record alone."""

import warnings

import torch
from torch import Tensor, nn

from fldp_audit.engine import record_gradients
from fldp_audit.engine.backend import OneModelBackend, OutputGradient
from fldp_audit.engine.sampling import Batch

_GRADIENT_VALUES_AT_ONCE = 1 << 23


class RecordByRecord(OneModelBackend):
    """Plain autograd in a loop. Slow, and right by construction, so the others are held against it."""

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self.chunk = min(max(_GRADIENT_VALUES_AT_ONCE // self.layout.size, 4), 256)

    def each_gradient(self, features: Tensor, labels: Tensor) -> Tensor:
        pairs = zip(features.split(1), labels.split(1), strict=True)
        each = (self.plain_gradients(Batch(*pair, features.new_ones(1))) for pair in pairs)
        return torch.stack([self.layout.flatten(gradients) for gradients in each])

    def add_clipped(self, total: Tensor, chunk: Batch, clip_norm: float) -> None:
        gradients = record_gradients.Explicit(self.each_gradient(chunk.features, chunk.labels))
        record_gradients.add_clipped([(total, gradients)], chunk.shares, clip_norm)


class Vectorised(RecordByRecord):
    """The same loop, vectorised by `torch.func`."""

    def each_gradient(self, features: Tensor, labels: Tensor) -> Tensor:
        weights = {name: self.model.get_parameter(name).detach() for name in self.layout.shapes}

        def gradient(record: Tensor, label: Tensor) -> dict[str, Tensor]:
            outputs, backward, *_ = torch.func.vjp(
                lambda at: torch.func.functional_call(self.model, at, record[None]), weights
            )
            return dict(backward(self.output_gradient(outputs, label[None]))[0])

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients = torch.func.vmap(gradient, randomness="different")(features, labels)
        return self.layout.flatten(gradients, leading=1)
