"""One parameter's gradient for each record, in forms that avoid writing it out.

Axis 0 is the record. Flat values are in the layout's storage order.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fldp_audit.engine.backend import clip_factors
from fldp_audit.engine.products import add_product, summed_outer_products

_GRAM_ROUND_OFF = 3e-7
_BLOCK = 1024
_UNDERFLOW = torch.finfo(torch.float32).tiny  # the most that one square can lose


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


def prefers_gram(positions: int, rows: int, columns: int) -> bool:
    """Whether a record's norm is cheaper from its positions' inner products than from its gradient."""
    return positions == 1 or positions * (rows + columns) < rows * columns / 2


class Explicit(NamedTuple):
    values: Tensor  # (records, size)

    def squared_norms(self) -> Tensor:
        return squared_lengths(self.values)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmv_(self.values.T, factors)

    def written_out(self) -> Tensor:
        return self.values

    def cheapest(self) -> "RecordGradients":
        return self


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
        outputs, inputs = self
        if outputs.shape[2] <= inputs.shape[2]:
            outputs = outputs * factors[:, None, None]
        else:
            inputs = inputs * factors[:, None, None]
        add_product(total.view(outputs.shape[2], -1), outputs.flatten(0, 1).T, inputs.flatten(0, 1))

    def written_out(self) -> Tensor:
        return summed_outer_products(self.outputs, self.inputs).flatten(1)

    def cheapest(self) -> "RecordGradients":
        _, positions, rows = self.outputs.shape
        is_cheap = prefers_gram(positions, rows, self.inputs.shape[2])
        return self if is_cheap else Explicit(self.written_out())


class Lookups(NamedTuple):
    """Each position adds its `outputs` to one row of a table."""

    outputs: Tensor  # (records, positions, width)
    rows: Tensor  # (records, positions)
    table: Tensor  # for its shape

    def squared_norms(self) -> Tensor:
        if self.rows.shape[1] == 1:
            return squared_lengths(self.outputs[:, 0])
        same_row = self.rows[:, :, None] == self.rows[:, None, :]
        return _gram_norms(self.outputs @ self.outputs.mT, same_row, self.outputs.shape[2])

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        scaled = (self.outputs * factors[:, None, None]).flatten(0, 1)
        total.view(self.table.shape).index_add_(0, self.rows.flatten(), scaled)

    def written_out(self) -> Tensor:
        tables = self.outputs.new_zeros(len(self.rows), *self.table.shape)
        places = self.rows[:, :, None].expand_as(self.outputs)
        return tables.scatter_add_(1, places, self.outputs).flatten(1)

    def cheapest(self) -> "RecordGradients":
        is_small = self.table.numel() <= max(self.rows.shape[1] ** 2, _BLOCK)
        return Explicit(self.written_out()) if is_small else self


RecordGradients = Explicit | Products | Lookups


class Part(NamedTuple):
    span: slice | Tensor  # its places among the weights
    gradients: RecordGradients


def combined(uses: Sequence[RecordGradients]) -> RecordGradients:
    """The gradient of a weight that was used several times: the norm is of the sum."""
    first = uses[0]
    if len(uses) == 1:
        return first
    if all(isinstance(use, Products) for use in uses):
        return Products(*(torch.cat(each, dim=1) for each in zip(*uses, strict=True)))
    return Explicit(sum((use.written_out() for use in uses[1:]), first.written_out()))


@lru_cache(maxsize=16)
def _places(spans: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(*span, device=device) for span in spans])


def _with_small_ones_joined(parts: Sequence[Part]) -> list[Part]:
    """For biases and the like, on which each call of torch costs more than its work."""
    kept, spans, small = [], [], []
    for span, gradients in parts:
        assert isinstance(span, slice)
        if isinstance(gradients, Explicit) and span.stop - span.start <= _BLOCK:
            spans.append((span.start, span.stop))
            small.append(gradients.written_out())
        else:
            kept.append(Part(span, gradients))
    if small:
        kept.append(Part(_places(tuple(spans), small[0].device), Explicit(torch.cat(small, dim=1))))
    return kept


def squared_norms_of(parts: Sequence[Part], like: Tensor) -> Tensor:
    """Of each record, over all parts together."""
    each = [part.gradients.squared_norms() for part in parts]
    return torch.stack(each).sum(dim=0) if each else torch.zeros_like(like)


def add_clipped(
    total: Tensor, parts: Sequence[Part], shares: Tensor, clip_norm: float | None
) -> None:
    """Guarantee: each record adds a vector of norm at most its share of `clip_norm`."""
    factors = shares
    if clip_norm is not None:
        parts = _with_small_ones_joined([Part(span, each.cheapest()) for span, each in parts])
        squared_norms = squared_norms_of(parts, shares)
        factors = clip_factors(squared_norms, clip_norm) * shares
        if not math.isfinite(squared_norms.sum().item()):  # a factor of 0 would not remove a NaN
            parts = [
                Part(span, type(gradients)(*(each.nan_to_num(0, 0, 0) for each in gradients)))
                for span, gradients in parts
            ]
    for span, gradients in parts:
        if isinstance(span, slice):
            gradients.add_to(total[span], factors)
        else:
            total.index_add_(0, span, factors @ gradients.written_out())
