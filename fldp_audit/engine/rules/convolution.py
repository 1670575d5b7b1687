"""Convolution and pooling, with the channels last in memory, for which torch has its quickest kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.lockstep import Fresh, Lockstep
from fldp_audit.engine.products import summed_outer_products
from fldp_audit.engine.record_gradients import Explicit, Products, prefers_gram
from fldp_audit.engine.rules.linear import Gradients
from fldp_audit.engine.rules.table import Rules, folded, require, require_shared, unfolded

rules = Rules()

_CACHED_PATCHES = 1 << 20
_LONG_RUN = 16
_FEWEST_IF_POINTWISE, _CHEAP_TO_REPEAT = 16, 1 << 15  # images, and values of one


class _Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def _as_image(values: Tensor) -> Tensor:
    """A sequence as an image of one row."""
    return values.mT.unsqueeze(1).permute(0, 3, 1, 2) if values.ndim == 3 else values


def _patches(inputs: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    """(images, positions, kernel cells times channels), channels last."""
    width, sides = (
        math.prod(weight.shape[1:]),
        [n for n in geometry.padding[::-1] for _ in range(2)],
    )
    # A copy is quick if it moves long runs: of an image's row, or else of a kernel's.
    is_by_cell = weight.shape[1] * weight.shape[-1] < _LONG_RUN and geometry.stride[-1] == 1
    if is_by_cell:
        patches = functional.pad(inputs.contiguous(), sides).movedim(1, -1)
    else:
        patches = inputs.movedim(1, -1)
        patches = functional.pad(patches, [0, 0, *sides]) if any(sides) else patches.contiguous()
    shapes = zip(weight.shape[2:], geometry.stride, geometry.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(shapes, start=1):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    patches = patches.movedim(inputs.ndim - 1, -1)
    if is_by_cell:
        cells = tuple(range(inputs.ndim - 1, patches.ndim))
        by_cell = patches.movedim(cells, tuple(range(1, len(cells) + 1)))
        return by_cell.reshape(inputs.shape[0], width, -1).mT
    return patches.reshape(inputs.shape[0], -1, width)


def _side_by_side(inputs: Tensor, outputs: Tensor, weight: Tensor, geometry: _Geometry) -> Tensor:
    """Each image as a group of channels of one image, whose weight gradient is then one call."""

    def one_image(values: Tensor) -> Tensor:
        return values.movedim((0, 1), (-2, -1)).contiguous().flatten(-2)[None].movedim(-1, 1)

    images, (channels_out, channels_in, *kernel) = len(inputs), weight.shape
    gradients = torch.ops.aten.convolution_backward.default(
        one_image(outputs),
        one_image(inputs),
        inputs.new_empty(images * channels_out, *kernel, channels_in).movedim(-1, 1),
        None,
        *geometry[:3],
        False,
        [0] * len(kernel),
        images * geometry.groups,
        (False, True, False),
    )
    return in_storage_order(gradients[1]).view(images, -1)


def _kernel_gradients(
    records: int, inputs: Tensor, outputs: Tensor, weight: Tensor, geometry: _Geometry
) -> Explicit | Products:
    images, channels, width = inputs.shape[0], weight.shape[0], math.prod(weight.shape[1:])
    if geometry.groups > 1:
        each = _side_by_side(inputs, outputs, weight, geometry)
    else:
        by_position = outputs.movedim(1, -1).reshape(images, -1, channels)
        positions = by_position.shape[1]
        if prefers_gram(positions * images // records, channels, width):
            patches = _patches(inputs, weight, geometry).reshape(records, -1, width)
            return Products(by_position.reshape(records, -1, channels), patches)
        each = inputs.new_empty(images, channels, width)
        at_once = max(_CACHED_PATCHES // (positions * width), 1) if inputs.is_cpu else images
        blocks = (values.split(at_once) for values in (by_position, inputs, each))
        for left, block, out in zip(*blocks, strict=True):
            summed_outer_products(left, _patches(block, weight, geometry), out)
    each = each.view(records, images // records, -1)
    return Explicit(each[:, 0] if images == records else each.sum(dim=1))


def _for_each_axis(sizes: int | Sequence[int], axes: int) -> tuple[int, ...]:
    each = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    require(len(each) in (1, axes))
    return each * (axes // len(each))


def _alike_in_any_company(
    convolve: Function, inputs: Tensor, kernels: Tensor, bias: Tensor | None, geometry: _Geometry
) -> Tensor:
    """For a few images torch picks a kernel that rounds otherwise, which a later norm could magnify."""
    images, fewest = len(inputs), _FEWEST_IF_POINTWISE if math.prod(kernels.shape[-2:]) == 1 else 2
    is_filled = images < fewest and inputs.is_cpu and inputs[0].numel() <= _CHEAP_TO_REPEAT
    if is_filled:
        inputs = torch.cat((inputs, *[inputs[:1].detach()] * (fewest - images)))
    outputs: Tensor = convolve(inputs, kernels, bias, *geometry)
    return outputs[:images].clone() if is_filled else outputs


@rules.of("conv1d conv2d conv3d")
def _convolution(
    step: Lockstep,
    _: Function,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Fresh:
    require_shared(weight, bias)
    require(source.ndim == weight.ndim and not torch.is_autocast_enabled(weight.device.type))
    inputs, axes, records = folded(step, source), weight.ndim - 2, step.records
    if weight.requires_grad:
        step.aliases.keep(step.values(source))
    stride, dilation = _for_each_axis(stride, axes), _for_each_axis(dilation, axes)
    if padding == "same":
        spans = [apart * (size - 1) for apart, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            inputs = functional.pad(inputs, [n for span in spans[::-1] for n in (0, span % 2)])
    geometry = _Geometry(
        stride, _for_each_axis(0 if padding == "valid" else padding, axes), dilation, groups
    )
    kernels = weight
    if axes == 1:
        geometry = _Geometry((1, *stride), (0, *geometry.padding), (1, *dilation), groups)
        inputs, kernels = _as_image(inputs), _as_image(weight)
    convolve = functional.conv3d if axes == 3 else functional.conv2d
    outputs = _alike_in_any_company(convolve, inputs, kernels, bias, geometry)

    def gradients(gradient: Tensor) -> Gradients:
        if weight.requires_grad:
            yield weight, _kernel_gradients(records, inputs.detach(), gradient, kernels, geometry)
        if bias is not None and bias.requires_grad:
            by_position = gradient.movedim(1, -1).reshape(records, -1, len(bias))
            yield bias, Explicit(by_position.sum(dim=1))

    step.watch(outputs, gradients, weight, bias)
    return Fresh(unfolded(step, outputs.squeeze(2) if axes == 1 else outputs))


@rules.of(
    " ".join(f"{a}{b}_pool{n}d" for a in ("", "adaptive_") for b in ("max", "avg") for n in "123")
)
def _pooling(step: Lockstep, function: Function, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    require(source.ndim > int(function.__name__[-2]))
    return _on_later_axes(step, function, source, *args, **kwargs)


@rules.of("interpolate")
def _on_later_axes(
    step: Lockstep, function: Function, source: Tensor, *args: Any, **kwargs: Any
) -> Any:
    require(not any(isinstance(each, Tensor) for each in (*args, *kwargs.values())))
    outputs = function(folded(step, source), *args, **kwargs)
    require(isinstance(outputs, Tensor))
    return unfolded(step, outputs)


@rules.of("pad")
def _pad(
    step: Lockstep, function: Function, source: Tensor, pad: Sequence[int], **kwargs: Any
) -> Any:
    require(len(pad) // 2 < source.ndim and all(type(each) is int for each in pad))
    return _on_later_axes(step, function, source, pad, **kwargs)
