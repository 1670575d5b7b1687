"""Normalisation within a record, or by stored statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.group_norm import GroupNorm
from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.lockstep import Fresh, Lockstep
from fldp_audit.engine.record_gradients import Explicit
from fldp_audit.engine.rules.linear import Gradients
from fldp_audit.engine.rules.table import (
    Rules,
    folded,
    is_trained,
    require,
    require_shared,
    unfolded,
)

rules = Rules()

Weight = Tensor | None


def _scaled_and_shifted(
    step: Lockstep,
    normalise: Callable[[Tensor, Weight, Weight], Tensor],
    inputs: Tensor,
    weight: Weight,
    bias: Weight,
    summed: Callable[[Tensor], Tensor],
) -> Tensor:
    """`summed` adds each record's terms up to the weights' shape."""
    require_shared(weight, bias)
    require(inputs.dtype == torch.float32)
    outputs = normalise(inputs, weight, bias)

    def gradients(gradient: Tensor) -> Gradients:
        if weight is not None and is_trained(weight):
            terms = normalise(inputs.detach(), None, None).mul_(gradient)
            yield weight, Explicit(in_storage_order(summed(terms), leading=1))
        if bias is not None and is_trained(bias):
            yield bias, Explicit(in_storage_order(summed(gradient), leading=1))

    step.watch(outputs, gradients, weight, bias)
    return outputs


def _by_channel(records: int) -> Callable[[Tensor], Tensor]:
    def summed(terms: Tensor) -> Tensor:
        return terms.movedim(1, -1).reshape(records, -1, terms.shape[1]).sum(dim=1)

    return summed


def _layer_norm(
    step: Lockstep,
    _: Function,
    source: Tensor,
    normalized_shape: Sequence[int],
    weight: Weight,
    bias: Weight,
    eps: float,
) -> Tensor:
    require(len(normalized_shape) <= source.ndim)
    step.aliases.keep(step.values(source))
    records = step.records
    return _scaled_and_shifted(
        step,
        lambda values, scale, shift: functional.layer_norm(
            values, normalized_shape, scale, shift, eps
        ),
        step.values(source),
        weight,
        bias,
        lambda terms: terms.reshape(records, -1, *normalized_shape).sum(dim=1),
    )


def _group_norm(
    step: Lockstep,
    _: Function,
    source: Tensor,
    num_groups: int,
    weight: Weight,
    bias: Weight,
    eps: float,
) -> Fresh:
    require_shared(weight, bias)
    require(source.ndim >= 2 and source.dtype == torch.float32)
    last = folded(step, source).movedim(1, -1)
    images, channels = last.shape[0], last.shape[-1]
    require(source.numel() > num_groups > 0 and not channels % num_groups)  # else torch objects

    def for_each_image(given: Weight, default: float) -> Tensor:
        if given is None:
            return last.new_full((), default).expand(images, 1, channels)
        require(given.shape == (channels,))
        each = step.values(given)[:, None].expand(-1, source.shape[0], -1)
        return each.reshape(images, 1, channels)

    weights = for_each_image(weight, 1), for_each_image(bias, 0)
    outputs = GroupNorm.apply(last.reshape(images, -1, channels), *weights, num_groups, eps)
    step.activations += outputs.numel()
    return Fresh(unfolded(step, outputs.view(last.shape).movedim(-1, 1)))


def _batch_norm(
    step: Lockstep,
    _: Function,
    source: Tensor,
    mean: Weight,
    variance: Weight,
    weight: Weight,
    bias: Weight,
    training: bool,
    momentum: float,
    eps: float,
) -> Fresh:
    require(not training and source.ndim >= 2)
    require_shared(mean, variance)
    assert mean is not None
    assert variance is not None
    inputs = folded(step, source)
    require(all(e is None or e.shape == inputs.shape[1:2] for e in (mean, variance, weight, bias)))
    require(not (is_trained(mean) or is_trained(variance)))
    step.aliases.keep(step.values(source))

    def normalise(values: Tensor, scale: Weight, shift: Weight) -> Tensor:
        """Torch's own backward pass misreads the layout of a lone image."""
        gain = (variance + eps).rsqrt() if scale is None else scale * (variance + eps).rsqrt()
        level = -mean * gain if shift is None else shift - mean * gain
        by_channel = -1, *(1,) * (values.ndim - 2)
        return (values * gain.view(by_channel)).add_(level.view(by_channel))

    outputs = _scaled_and_shifted(step, normalise, inputs, weight, bias, _by_channel(step.records))
    return Fresh(unfolded(step, outputs))


# Torch's functions of the same names order their arguments otherwise.
rules[functional.layer_norm] = _layer_norm
rules[functional.group_norm] = _group_norm
rules[functional.batch_norm] = _batch_norm
