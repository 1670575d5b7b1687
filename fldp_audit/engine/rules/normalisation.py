"""Normalisation within a record, or by stored statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.lockstep import Fresh, Lockstep
from fldp_audit.engine.record_gradients import Explicit
from fldp_audit.engine.rules.convolution import as_image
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
    require(source.ndim >= 2)
    step.aliases.keep(step.values(source))
    outputs = _scaled_and_shifted(
        step,
        lambda values, scale, shift: functional.group_norm(values, num_groups, scale, shift, eps),
        as_image(folded(step, source)),
        weight,
        bias,
        _by_channel(step.records),
    )
    return Fresh(unfolded(step, outputs.squeeze(2) if source.ndim == 3 else outputs))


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
    step.aliases.keep(step.values(source))
    outputs = _scaled_and_shifted(
        step,
        lambda values, scale, shift: functional.batch_norm(
            values, mean, variance, scale, shift, eps=eps
        ),
        folded(step, source),
        weight,
        bias,
        _by_channel(step.records),
    )
    return Fresh(unfolded(step, outputs))


# Torch's functions of the same names order their arguments otherwise.
rules[functional.layer_norm] = _layer_norm
rules[functional.group_norm] = _group_norm
rules[functional.batch_norm] = _batch_norm
