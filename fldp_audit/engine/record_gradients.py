"""One parameter's gradient for each record, in forms that avoid writing it out.

Axis 0 is the record. Flat values are in the layout's storage order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fldp_audit.engine.backend import clip_factors
from fldp_audit.engine.products import product

_GRAM_ROUND_OFF = 3e-7
_BLOCK = 1024
_UNDERFLOW = torch.finfo(torch.float32).tiny  # the most that one square can lose
_VECTOR_WIDTH = 16  # a product with fewer columns than this is slow


def _squared_norm(values: Tensor) -> Tensor:
    if values.shape[-1] == 1:
        return values[..., 0].square()
    norm: Tensor = torch.linalg.vector_norm(values, dim=-1)
    return norm.square_()


def squared_lengths(values: Tensor) -> Tensor:
    """Along the last axis. A long one goes in blocks, since torch adds a norm's terms naively."""
    if values.shape[-1] <= 2 * _BLOCK:
        return _squared_norm(values)
    whole = values.shape[-1] // _BLOCK * _BLOCK
    blocks = _squared_norm(values[..., :whole].unflatten(-1, (-1, _BLOCK)))
    return blocks.sum(dim=-1) + _squared_norm(values[..., whole:])


def squared_factor(values: Tensor) -> Tensor:
    """Never too small, for a factor whose underflow the other factor could make large again."""
    return squared_lengths(values).add_(values.shape[-1] * _UNDERFLOW)


def _gram_norms(left: Tensor, right: Tensor, width: int) -> Tensor:
    """From the positions' inner products, which are sums of up to `width` terms."""
    terms = left * right
    # Positions may cancel each other, so the round-off is relative to their separate norms.
    separate = terms.diagonal(dim1=1, dim2=2).sqrt().sum(dim=1).square_()
    traces = sum(each.diagonal(dim1=1, dim2=2).sum(dim=1) for each in (left, right))
    lost = (
        _GRAM_ROUND_OFF * math.sqrt(width + 16) * separate
        + _UNDERFLOW * width * terms.shape[1] * traces
    )
    return terms.sum(dim=(1, 2)).clamp_(min=0) + lost


class Explicit(NamedTuple):
    values: Tensor  # (records, size)

    def squared_norms(self) -> Tensor:
        return squared_lengths(self.values)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmv_(self.values.T, factors)

    def written_out(self) -> Tensor:
        return self.values


class Products(NamedTuple):
    """The sum over positions of the outer product of `outputs` and `inputs`."""

    outputs: Tensor  # (records, positions, rows)
    inputs: Tensor  # (records, positions, columns)

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[1] == 1:
            return squared_factor(self.outputs[:, 0]) * squared_factor(self.inputs[:, 0])
        return _gram_norms(
            self.outputs @ self.outputs.mT,
            self.inputs @ self.inputs.mT,
            self.inputs.shape[2] + self.outputs.shape[2],
        )

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        scaled = (self.outputs * factors[:, None, None]).flatten(0, 1)
        total += product(scaled.T, self.inputs.flatten(0, 1)).view(-1)

    def written_out(self) -> Tensor:
        if self.inputs.shape[2] < _VECTOR_WIDTH <= self.outputs.shape[2]:
            return (self.inputs.mT @ self.outputs).mT.flatten(1)
        return (self.outputs.mT @ self.inputs).flatten(1)

    def cheapest(self) -> "RecordGradients":
        _, positions, rows = self.outputs.shape
        columns = self.inputs.shape[2]
        gram_is_smaller = positions * (rows + columns) < rows * columns / 2
        return self if positions == 1 or gram_is_smaller else Explicit(self.written_out())


class Lookups(NamedTuple):
    """Each position adds its `outputs` to one row of a table."""

    outputs: Tensor  # (records, positions, width)
    rows: Tensor  # (records, positions)
    table: Tensor  # for its shape

    def squared_norms(self) -> Tensor:
        same_row = self.rows[:, :, None] == self.rows[:, None, :]
        return _gram_norms(self.outputs @ self.outputs.mT, same_row, self.outputs.shape[2])

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        scaled = (self.outputs * factors[:, None, None]).flatten(0, 1)
        total.view(self.table.shape).index_add_(0, self.rows.flatten(), scaled)

    def written_out(self) -> Tensor:
        tables = self.outputs.new_zeros(len(self.rows), *self.table.shape)
        places = self.rows[:, :, None].expand_as(self.outputs)
        return tables.scatter_add_(1, places, self.outputs).flatten(1)


RecordGradients = Explicit | Products | Lookups


def combined(uses: Sequence[RecordGradients]) -> RecordGradients:
    """The gradient of a parameter that was used several times: the norm is of the sum."""
    if len(uses) == 1:
        return uses[0]
    return Explicit(torch.stack([use.written_out() for use in uses]).sum(dim=0))


def add_clipped(
    parts: Sequence[tuple[Tensor, RecordGradients]], shares: Tensor, clip_norm: float
) -> None:
    """Add each part's gradients to its total, with each record clipped over all parts together."""
    squared_norms = torch.stack([gradients.squared_norms() for _, gradients in parts]).sum(dim=0)
    factors = clip_factors(squared_norms, clip_norm) * shares
    all_finite = bool(squared_norms.isfinite().all())
    for total, gradients in parts:
        if all_finite:
            gradients.add_to(total, factors)
        else:  # a factor of 0 would not remove a NaN
            cleaned = (tensor.nan_to_num(0, 0, 0) for tensor in gradients)
            type(gradients)(*cleaned).add_to(total, factors)
