"""Many small dense networks at once, along a leading axis and without autograd."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fldp_audit.engine.backend import Backend, OutputGradient, clip_factors
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.products import products
from fldp_audit.engine.record_gradients import squared_factor
from fldp_audit.engine.sampling import Batch


class _Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    pull_back: Callable[[Tensor, Tensor], Tensor]  # of the gradient, given the activation's output


class _Dense(NamedTuple):
    weight: str
    bias: str | None


_ACTIVATIONS: dict[type[nn.Module], _Activation] = {
    nn.ReLU: _Activation(torch.relu, lambda g, y: torch.ops.aten.threshold_backward(g, y, 0)),
    nn.Tanh: _Activation(torch.tanh, torch.ops.aten.tanh_backward),
    nn.Sigmoid: _Activation(torch.sigmoid, torch.ops.aten.sigmoid_backward),
}


def _stages(model: nn.Module, layout: Layout) -> list[_Dense | _Activation]:
    if type(model) not in (nn.Sequential, nn.Linear):
        raise NotImplementedError("not a plain sequence of layers")
    if any(each._forward_hooks or each._forward_pre_hooks for each in model.modules()):
        raise NotImplementedError("a hook changes what a layer computes")
    stages: list[_Dense | _Activation] = []
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if type(layer) is nn.Linear:
            dense = _Dense(f"{prefix}weight", None if layer.bias is None else f"{prefix}bias")
            if not {*dense} <= {None, *layout.shapes}:
                raise NotImplementedError("a tied or frozen parameter")
            stages.append(dense)
        elif type(layer) in _ACTIVATIONS:
            stages.append(_ACTIVATIONS[type(layer)])
        elif type(layer) not in (nn.Sequential, nn.Flatten, nn.Identity):
            raise NotImplementedError(f"no stacked rule for {type(layer).__name__}")
    return stages


def _squares(values: Tensor) -> Tensor:
    return squared_factor(values).unsqueeze(-1)


class Stacked(Backend):
    stacks = True

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self._stages = _stages(self.model, self.layout)
        self._last_inputs: dict[_Dense, tuple[Tensor, Tensor]] = {}
        self._views: list[tuple[Tensor, dict[str, Tensor]]] = []

    def _named(self, *flats: Tensor) -> list[dict[str, Tensor]]:
        """The views of each flat tensor, kept while the trainer passes the same ones."""
        if [id(flat) for flat, _ in self._views] != [id(flat) for flat in flats]:
            self._views = [(flat, self.layout.views(flat)) for flat in flats]
        return [views for _, views in self._views]

    def _input_squares(self, stage: _Dense, inputs: Tensor) -> Tensor:
        """With the bias as one more input. Masked batches pass the same records in every step."""
        last = self._last_inputs.get(stage)
        if last is None or last[0] is not inputs:
            last = self._last_inputs[stage] = inputs, _squares(inputs).add_(bool(stage.bias))
        return last[1]

    def _forward(self, weights: dict[str, Tensor], features: Tensor) -> list[Tensor]:
        values = [features.flatten(2)]
        for stage in self._stages:
            if isinstance(stage, _Activation):
                values.append(stage.apply(values[-1]))
            else:
                values.append(products(values[-1], weights[stage.weight].mT))
                if stage.bias:
                    values[-1] += weights[stage.bias][:, None]
        return values

    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        shared = features.expand(len(weights), *features.shape)
        return self._forward(self.layout.views(weights), shared)[-1]

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        totals, named = self._named(total, weights)
        values = self._forward(named, batch.features)
        gradient = self.output_gradient(values[-1], batch.labels)
        layers: list[tuple[_Dense, Tensor, Tensor]] = []
        for index, stage in reversed(list(enumerate(self._stages))):
            if isinstance(stage, _Activation):
                gradient = stage.pull_back(gradient, values[index + 1])
            else:
                layers.append((stage, values[index], gradient))
                if index:
                    gradient = products(gradient, named[stage.weight])

        factors = batch.shares[:, :, None]
        if clip_norm is not None:
            first, *rest = (
                _squares(outputs).mul_(self._input_squares(stage, inputs))
                for stage, inputs, outputs in layers
            )
            squared_norms = sum(rest, first)
            factors = clip_factors(squared_norms, clip_norm).mul_(factors)
            if not math.isfinite(
                squared_norms.sum().item()
            ):  # a factor of 0 would not remove a NaN
                layers = [(s, a.nan_to_num(0, 0, 0), g.nan_to_num(0, 0, 0)) for s, a, g in layers]
        for stage, inputs, outputs in layers:
            scaled = outputs * factors
            totals[stage.weight].add_(products(scaled.mT, inputs))
            if stage.bias:
                totals[stage.bias].add_(scaled.sum(dim=1))
