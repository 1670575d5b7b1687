"""Each layer's per-record gradients, from its input and the gradient of its output."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.record_gradients import Explicit, Lookups, Products, RecordGradients

Gradients = Iterator[tuple[Tensor | None, RecordGradients]]

# From this many multiplications a record, the library's own kernel beats patches and a product.
_KERNEL_WORK = 4_000_000


def _by_position(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1, values.shape[-1])


def _linear(layer: nn.Linear, inputs: Tensor, outputs: Tensor) -> Gradients:
    outputs = _by_position(outputs)
    yield layer.weight, Products(outputs, _by_position(inputs)).cheapest()
    yield layer.bias, Explicit(outputs.sum(dim=1))


def _patches(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor) -> Tensor:
    """(records, positions, kernel cells times channels), channels last."""
    patches = inputs.movedim(1, -1)
    if any(layer.padding):
        sides = [int(size) for size in reversed(layer.padding) for _ in range(2)]
        patches = functional.pad(patches, [0, 0, *sides])
    shapes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(shapes, start=1):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    patches = patches.movedim(inputs.ndim - 1, -1)
    width = layer.weight[0].numel()
    if layer.in_channels == 1 and layer.stride[-1] == 1:  # copy along rows, not kernel cells
        cells = tuple(range(inputs.ndim - 1, patches.ndim))
        by_cell = patches.movedim(cells, tuple(range(1, len(cells) + 1)))
        return by_cell.reshape(len(inputs), width, -1).mT
    return patches.reshape(len(inputs), -1, width)


def _convolution(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor, outputs: Tensor) -> Gradients:
    if layer.groups != 1 or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        yield from _through_opacus(layer, inputs, outputs)
        return
    by_position = _by_position(outputs.movedim(1, -1))
    positions = by_position.shape[1]
    heavy = positions * layer.weight.numel() > _KERNEL_WORK and positions > layer.out_channels
    if heavy and inputs.is_cpu and isinstance(layer, nn.Conv2d):
        settings = (
            layer.stride,
            layer.padding,
            layer.dilation,
            False,
            (0, 0),
            1,
            (False, True, False),
        )
        backward = torch.ops.aten.convolution_backward.default
        pairs = zip(outputs.split(1), inputs.split(1), strict=True)
        each = [backward(*pair, layer.weight, None, *settings)[1].movedim(1, -1) for pair in pairs]
        yield layer.weight, Explicit(torch.stack(each).flatten(1))
    else:
        yield layer.weight, Products(by_position, _patches(layer, inputs)).cheapest()
    yield layer.bias, Explicit(by_position.sum(dim=1))


def _embedding(layer: nn.Embedding, inputs: Tensor, outputs: Tensor) -> Gradients:
    rows, outputs = inputs.reshape(len(inputs), -1).long(), _by_position(outputs)
    if layer.padding_idx is not None:
        outputs = outputs * (rows != layer.padding_idx)[:, :, None]
    lookups = Lookups(outputs, rows, layer.weight.detach())
    small_table = layer.num_embeddings < rows.shape[1] ** 2 / layer.embedding_dim
    yield layer.weight, Explicit(lookups.written_out()) if small_table else lookups


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, outputs: Tensor) -> Gradients:
    normalised = functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
    yield layer.weight, Explicit(_by_position((normalised * outputs).movedim(1, -1)).sum(dim=1))
    yield layer.bias, Explicit(_by_position(outputs.movedim(1, -1)).sum(dim=1))


def _layer_norm(layer: nn.LayerNorm, inputs: Tensor, outputs: Tensor) -> Gradients:
    normalised = functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    for parameter, terms in (layer.weight, normalised * outputs), (layer.bias, outputs):
        summed = terms.reshape(len(inputs), -1, *layer.normalized_shape).sum(dim=1)
        yield parameter, Explicit(in_storage_order(summed, leading=1))


def _through_opacus(layer: nn.Module, inputs: Tensor, outputs: Tensor) -> Gradients:
    from opacus import GradSampleModule  # takes seconds to import
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient

    sampler = GradSampleModule.GRAD_SAMPLERS.get(type(layer), ft_compute_per_sample_gradient)
    for parameter, values in sampler(layer, [inputs.contiguous()], outputs.contiguous()).items():
        yield parameter, Explicit(in_storage_order(values.detach(), leading=1))


# By exact type: a subclass may compute something else.
_RULES: dict[type[nn.Module], Callable[[Any, Tensor, Tensor], Gradients]] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Embedding: _embedding,
    nn.GroupNorm: _group_norm,
    nn.LayerNorm: _layer_norm,
}


def layer_gradients(layer: nn.Module, inputs: Tensor, output_gradients: Tensor) -> Gradients:
    """Pairs of a parameter (None for one that the layer lacks) and its per-record gradients."""
    return _RULES.get(type(layer), _through_opacus)(layer, inputs, output_gradients)
