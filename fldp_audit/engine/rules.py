"""Each layer's per-record gradients, from its input and the gradient of its output."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.record_gradients import Explicit, Lookups, Products, RecordGradients

Gradients = Iterator[tuple[Tensor | None, RecordGradients]]

_MANY_POSITIONS = 64  # from here on, the library's kernel beats patches and a product


def as_image(values: Tensor) -> Tensor:
    """A sequence as an image of one row, for which torch has channels-last kernels."""
    return values.mT.unsqueeze(1).permute(0, 3, 1, 2) if values.ndim == 3 else values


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
        sides = [int(size) for size in layer.padding[::-1] for _ in range(2)]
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


def _side_by_side(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor, outputs: Tensor) -> Tensor:
    """Each record as a group of channels of one image, whose weight gradient is then one call."""

    def one_image(values: Tensor) -> Tensor:
        return (
            as_image(values).permute(2, 3, 0, 1).contiguous().flatten(2)[None].permute(0, 3, 1, 2)
        )

    def in_two(values: Any, filler: int) -> tuple[int, ...]:
        return (filler, *values)[-2:]

    records, (channels_out, channels_in) = len(inputs), layer.weight.shape[:2]
    kernels = inputs.new_empty(
        records * channels_out, *in_two(layer.kernel_size, 1), channels_in
    ).movedim(-1, 1)
    geometry = (
        in_two(layer.stride, 1),
        in_two(layer.padding, 0),
        in_two(layer.dilation, 1),
        False,
        (0, 0),
    )
    backward = torch.ops.aten.convolution_backward.default
    gradients = backward(
        one_image(outputs),
        one_image(inputs),
        kernels,
        None,
        *geometry,
        records * layer.groups,
        (False, True, False),
    )
    return in_storage_order(gradients[1]).view(records, -1)


def _convolution(layer: nn.Conv1d | nn.Conv2d, inputs: Tensor, outputs: Tensor) -> Gradients:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        yield from _through_opacus(layer, inputs, outputs)
        return
    positions = outputs[0, 0].numel()
    if layer.groups > 1 or (
        inputs.is_cpu
        and layer.in_channels > 1
        and positions >= max(_MANY_POSITIONS, layer.out_channels)
    ):
        yield layer.weight, Explicit(_side_by_side(layer, inputs, outputs))
    else:
        yield (
            layer.weight,
            Products(_by_position(outputs.movedim(1, -1)), _patches(layer, inputs)).cheapest(),
        )
    if layer.bias is not None:
        yield layer.bias, Explicit(outputs.flatten(2).sum(dim=2))


def _embedding(layer: nn.Embedding, inputs: Tensor, outputs: Tensor) -> Gradients:
    rows, outputs = inputs.reshape(len(inputs), -1).long(), _by_position(outputs)
    if layer.padding_idx is not None:
        outputs = outputs * (rows != layer.padding_idx)[:, :, None]
    lookups = Lookups(outputs, rows, layer.weight.detach())
    small_table = layer.num_embeddings < rows.shape[1] ** 2 / layer.embedding_dim
    yield layer.weight, Explicit(lookups.written_out()) if small_table else lookups


def _group_norm(layer: nn.GroupNorm, inputs: Tensor, outputs: Tensor) -> Gradients:
    outputs = as_image(outputs)
    normalised = functional.group_norm(as_image(inputs), layer.num_groups, eps=layer.eps)
    for parameter, terms in (layer.weight, normalised.mul_(outputs)), (layer.bias, outputs):
        yield parameter, Explicit(terms.reshape(*terms.shape[:2], -1).sum(dim=2))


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
