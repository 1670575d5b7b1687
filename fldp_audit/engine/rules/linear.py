"""Matrix products."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Fresh, Lockstep, is_own
from fldp_audit.engine.products import LinearOfInput, beats_torch
from fldp_audit.engine.record_gradients import Explicit, Products, RecordGradients
from fldp_audit.engine.rules.table import Rules, aligned, is_trained, require, require_shared

rules = Rules()

Gradients = Iterator[tuple[Tensor, RecordGradients]]


def dense_gradients(
    weight: Tensor,
    bias: Tensor | None,
    inputs: Tensor,
    outputs: Tensor,
    is_transposed: bool = False,
) -> Gradients:
    """From the inputs and the outputs' gradients, both (records, positions, values)."""
    if weight.requires_grad:
        yield weight, Products(inputs, outputs) if is_transposed else Products(outputs, inputs)
    if bias is not None and bias.requires_grad:
        yield bias, Explicit(outputs[:, 0] if outputs.shape[1] == 1 else outputs.sum(dim=1))


def affine(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ matrix.T + bias`. Nobody will ask for the gradient of its weights."""
    if beats_torch(rows, matrix):
        outputs: Tensor = LinearOfInput.apply(rows, matrix, bias)
        return outputs
    return functional.linear(rows, matrix, bias)


def _dense(
    step: Lockstep, source: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
) -> Fresh:
    require_shared(weight, bias)
    require(weight.ndim == 2 and source.ndim and not torch.is_autocast_enabled(weight.device.type))
    matrix, values = weight.T if is_transposed else weight, step.values(source)
    require(values.numel() and (bias is None or bias.shape == matrix.shape[:1]))
    if is_trained(weight):
        step.aliases.keep(values)
    rows = values.reshape(-1, values.shape[-1])
    outputs = affine(rows, matrix, bias)
    by_record = rows.detach().view(step.records, -1, rows.shape[1]) if is_trained(weight) else rows

    def gradients(gradient: Tensor) -> Gradients:
        gradient = gradient.reshape(records, -1, gradient.shape[1])
        return dense_gradients(weight, bias, by_record, gradient, is_transposed)

    records = step.records
    step.watch(outputs, gradients, weight, bias)
    return Fresh(outputs.view(*values.shape[:-1], -1))


@rules.of("linear")
def _linear(
    step: Lockstep, _: Function, source: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Fresh:
    return _dense(step, source, weight, bias, False)


@rules.of("addmm")
def _addmm(step: Lockstep, _: Function, bias: Tensor, source: Tensor, weight: Tensor) -> Fresh:
    return _dense(step, source, weight, bias, True)


@rules.of("matmul __matmul__ mm bmm")
def _matmul(step: Lockstep, _: Function, left: Tensor, right: Tensor) -> Tensor | Fresh:
    if right.ndim == 2 and not is_own(right):
        return _dense(step, left, right, None, True)
    require(min(left.ndim, right.ndim) >= 2)
    dimensions = max(left.ndim, right.ndim)
    return aligned(step.values(left), dimensions) @ aligned(step.values(right), dimensions)
