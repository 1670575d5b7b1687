"""Clipped gradients of any model whose parameters sit in layers, from one backward pass."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional

from fldp_audit.engine import record_gradients
from fldp_audit.engine.backend import OneModelBackend, OutputGradient
from fldp_audit.engine.dropout import replace_dropout
from fldp_audit.engine.products import LinearOfInput, is_large
from fldp_audit.engine.record_gradients import RecordGradients
from fldp_audit.engine.rules import as_image, layer_gradients
from fldp_audit.engine.sampling import Batch

_CACHED_ACTIVATIONS = 1 << 21
_CHUNK_RANGE = 16, 512


def _conv1d(layer: nn.Conv1d, inputs: Tensor) -> Tensor:
    geometry = (1, *layer.stride), (0, *layer.padding), (1, *layer.dilation), layer.groups
    return functional.conv2d(
        as_image(inputs), as_image(layer.weight), layer.bias, *geometry
    ).squeeze(2)


def _group_norm(layer: nn.GroupNorm, inputs: Tensor) -> Tensor:
    outputs = functional.group_norm(
        as_image(inputs), layer.num_groups, layer.weight, layer.bias, layer.eps
    )
    return outputs.squeeze(2) if inputs.ndim == 3 else outputs


class Layerwise(OneModelBackend):
    """Assumes that axis 0 of every layer's input is the record, which `Separation` proves."""

    runs_batches = True
    channels_last = True

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self._calls: list[tuple[nn.Module, Tensor, GradientEdge]] = []
        self._activations = 0
        self._needs_weight_gradients = False
        self._parameters = {name: self.model.get_parameter(name) for name in self.layout.shapes}
        self._spans = {id(p): self.layout.spans[name] for name, p in self._parameters.items()}
        self._weights: Tensor | None = None
        if all(parameter.is_cpu for parameter in self._parameters.values()):
            replace_dropout(self.model)
        for layer in self.model.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                if next(layer.children(), None) is not None:
                    raise NotImplementedError("a container has parameters of its own")
                if (faster := self._faster_forward(layer)) and "forward" not in vars(layer):
                    layer.forward = faster
                # Not a bound method: Opacus copies layers, and would copy this object with them.
                layer.register_forward_hook(lambda *call: self._remember(*call), prepend=True)

    def _faster_forward(self, layer: nn.Module) -> Callable[[Tensor], Tensor] | None:
        if type(layer) is nn.Linear:
            return partial(self._linear, layer)
        if (
            self.channels_last
            and type(layer) is nn.Conv1d
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)
        ):
            return partial(_conv1d, layer)
        return (
            partial(_group_norm, layer)
            if self.channels_last and type(layer) is nn.GroupNorm
            else None
        )

    def _linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if self._needs_weight_gradients or not is_large(inputs, layer.out_features):
            return functional.linear(inputs, layer.weight, layer.bias)
        outputs: Tensor = LinearOfInput.apply(inputs, layer.weight, layer.bias)
        return outputs

    def _remember(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        (only_input,) = inputs
        if not any(id(parameter) in self._spans for parameter in layer.parameters()):
            return output  # Opacus is replaying a copy of the layer
        if not self.channels_last:
            output = output.clone(memory_format=torch.contiguous_format)
        if output.requires_grad:
            self._calls.append((layer, only_input.detach(), get_gradient_edge(output)))
            self._activations += output.numel()
        return output

    def use(self, weights: Tensor) -> None:
        if self._weights is None or self._weights.data_ptr() != weights.data_ptr():
            self._weights = weights
            for name, view in self.layout.views(weights).items():
                self._parameters[name].data = view

    def _finish_pass(self, records: int) -> None:
        fitting = _CACHED_ACTIVATIONS * records // max(self._activations, 1)
        self.chunk = min(max(fitting // 16 * 16, _CHUNK_RANGE[0]), _CHUNK_RANGE[1])
        self._calls, self._activations = [], 0

    def add_plain(self, total: Tensor, chunk: Batch) -> None:
        self._needs_weight_gradients = True
        super().add_plain(total, chunk)
        self._needs_weight_gradients = False
        self._finish_pass(len(chunk.labels))

    def add_clipped(self, total: Tensor, chunk: Batch, clip_norm: float) -> None:
        features, labels, shares = chunk
        outputs = self.model(features)
        calls = self._calls
        self._finish_pass(len(labels))
        seeds = self.output_gradient(outputs.detach(), labels)
        # Asking only for the layers' outputs keeps autograd from computing any weight gradient.
        backward = torch.autograd.grad(
            outputs, [edge for *_, edge in calls], seeds, allow_unused=True
        )
        uses: defaultdict[int, list[RecordGradients]] = defaultdict(list)
        with torch.no_grad():
            for (layer, inputs, _), gradient in zip(calls, backward, strict=True):
                if len(inputs) != len(labels):
                    raise NotImplementedError("a layer's first axis is not the record")
                if gradient is not None:
                    for parameter, gradients in layer_gradients(layer, inputs, gradient):
                        if id(parameter) in self._spans:
                            uses[id(parameter)].append(gradients)
            parts = [
                (total[self._spans[key]], record_gradients.combined(uses[key])) for key in uses
            ]
            record_gradients.add_clipped(parts, shares, clip_norm)


class ContiguousLayerwise(Layerwise):
    """For a model that calls `view` on a convolution's output, or changes a view in place."""

    channels_last = False
