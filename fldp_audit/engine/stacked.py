"""Many dense networks at once, along a leading axis and without autograd."""

import math

import torch
from torch import Tensor, nn

from fldp_audit.engine.backend import Backend, OutputGradient, clip_factors
from fldp_audit.engine.chains import Activation, Dense, Dropout, Norm, Stage, chain_of
from fldp_audit.engine.products import add_products, products
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import squared_factor, squared_lengths
from fldp_audit.engine.rules.dropout import dropout_mask
from fldp_audit.engine.sampling import Batch

Weights = dict[str, Tensor]


def _squares(values: Tensor) -> Tensor:
    return squared_factor(values).unsqueeze(-1)


class Stacked(Backend):
    """It runs none of the model's code on real records."""

    stacks = True

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self._stages: list[Stage] = []
        self._random = SecureRandom()
        self._last_inputs: dict[Dense, tuple[Tensor, Tensor]] = {}
        self._views: list[tuple[Tensor, Weights]] = []

    def _named(self, *flats: Tensor) -> list[Weights]:
        """The views of each flat tensor, kept while the trainer passes the same ones."""
        if [id(flat) for flat, _ in self._views] != [id(flat) for flat in flats]:
            self._views = [(flat, self.layout.views(flat)) for flat in flats]
        return [views for _, views in self._views]

    def _input_squares(self, stage: Dense, inputs: Tensor) -> Tensor:
        """With the bias as one more input. Masked batches pass the same records in every step."""
        last = self._last_inputs.get(stage)
        if last is None or last[0] is not inputs:
            last = self._last_inputs[stage] = inputs, _squares(inputs).add_(bool(stage.bias))
        return last[1]

    def _forward(
        self, weights: Weights, features: Tensor
    ) -> tuple[list[Tensor], dict[int, tuple[Tensor, ...]]]:
        """The values before and after each stage, and what else its backward pass needs."""
        self._stages = self._stages or chain_of(self.model, features[0, 0])
        values, kept = [features.flatten(2)], dict[int, tuple[Tensor, ...]]()
        for index, stage in enumerate(self._stages):
            inputs = values[-1]
            if isinstance(stage, Dense):
                values.append(products(inputs, weights[stage.weight].mT))
                if stage.bias:
                    values[-1] += weights[stage.bias][:, None]
            elif isinstance(stage, Activation):
                values.append(stage.apply(inputs))
            elif isinstance(stage, Dropout):
                kept[index] = (dropout_mask(self._random, inputs, stage.chance),)
                values.append(inputs * kept[index][0])
            else:
                kept[index] = torch.native_layer_norm(
                    inputs, inputs.shape[2:], None, None, stage.eps
                )
                scale, shift = weights[stage.weight][:, None], weights[stage.bias][:, None]
                values.append(torch.addcmul(shift, kept[index][0], scale))
        return values, kept

    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        shared = features.expand(len(weights), *features.shape)
        return self._forward(self.layout.views(weights), shared)[0][-1]

    def _backward(
        self, weights: Weights, batch: Batch
    ) -> tuple[list[tuple[Dense, Tensor, Tensor]], list[tuple[str, Tensor]]]:
        """Each dense layer's inputs and its outputs' gradients, and the gradients of the norms' weights."""
        values, kept = self._forward(weights, batch.features)
        gradient = self.output_gradient(values[-1], batch.labels)
        layers, written_out = [], []
        for index, stage in reversed(list(enumerate(self._stages))):
            inputs = values[index]
            if isinstance(stage, Dense):
                layers.append((stage, inputs, gradient))
                if index:
                    gradient = products(gradient, weights[stage.weight])
            elif isinstance(stage, Activation):
                gradient = stage.pull_back(gradient, inputs, values[index + 1])
            elif isinstance(stage, Norm):
                normalised, *moments = kept[index]
                written_out += [(stage.weight, gradient * normalised), (stage.bias, gradient)]
                scaled, wanted = gradient * weights[stage.weight][:, None], (True, False, False)
                gradient, *_ = torch.ops.aten.native_layer_norm_backward(
                    scaled, inputs, inputs.shape[2:], *moments, None, None, wanted
                )
            else:
                gradient = gradient * kept[index][0]
        return layers, written_out

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        totals, named = self._named(total, weights)
        layers, written_out = self._backward(named, batch)
        factors = batch.shares[:, :, None]
        if clip_norm is not None:
            first, *rest = [
                _squares(outputs).mul_(self._input_squares(stage, inputs))
                for stage, inputs, outputs in layers
            ] + [squared_lengths(each).unsqueeze(-1) for _, each in written_out]
            squared_norms = sum(rest, first)
            factors = clip_factors(squared_norms, clip_norm).mul_(factors)
            is_finite = math.isfinite(squared_norms.sum().item())
            if not is_finite:  # a factor of 0 would not remove a NaN
                layers = [(s, a.nan_to_num(0, 0, 0), g.nan_to_num(0, 0, 0)) for s, a, g in layers]
                written_out = [(name, each.nan_to_num(0, 0, 0)) for name, each in written_out]
        for stage, inputs, outputs in layers:
            scaled = outputs * factors
            add_products(totals[stage.weight], scaled.mT, inputs)
            if stage.bias:
                totals[stage.bias].add_(scaled.sum(dim=1))
        for name, each in written_out:
            totals[name].add_((each * factors).sum(dim=1))
