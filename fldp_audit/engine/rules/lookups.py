"""Embeddings, and bags of them."""

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep
from fldp_audit.engine.record_gradients import Lookups
from fldp_audit.engine.rules.linear import Gradients
from fldp_audit.engine.rules.table import Rules, require, require_shared

rules = Rules()


def _looked_up(step: Lockstep, table: Tensor, rows: Tensor, padding: int | None) -> Tensor:
    require_shared(table)
    require(rows.numel() and rows.dtype in (torch.int32, torch.int64))
    # A GPU would not raise, but end all further work of this process.
    if not rows.is_cpu and ((rows < 0) | (rows >= len(table))).any():
        raise IndexError("index out of range in self")
    outputs = functional.embedding(rows.flatten(), table)
    by_record = rows.reshape(step.records, -1).to(torch.int64, copy=True)

    def gradients(gradient: Tensor) -> Gradients:
        gradient = gradient.reshape(*by_record.shape, -1)
        if padding is not None:
            gradient = gradient.where((by_record != padding % len(table))[:, :, None], 0)
        yield table, Lookups(gradient, by_record, table.detach())

    step.watch(outputs, gradients, table)
    return outputs.view(*rows.shape, -1)


def _embedding(
    step: Lockstep,
    _: Function,
    source: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor:
    require(max_norm is None and not scale_grad_by_freq)
    return _looked_up(step, weight, step.values(source), padding_idx)


def _bags(
    step: Lockstep, source: Tensor, offsets: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, Tensor]:
    """The rows (records, bags, places), and which of them are in their bag."""
    if source.ndim == 2 and offsets is None:
        rows = step.values(source)
        return rows, torch.ones_like(rows, dtype=torch.bool)
    require(source.ndim == 1 and offsets is not None and not include_last_offset)
    assert offsets is not None
    starts = step.values(offsets)
    require(starts.shape[1:] == (1,) and not starts.any())
    if ragged := step.ragged(source):
        return ragged.values.where(ragged.present, 0)[:, None], ragged.present[:, None]
    rows = step.values(source)[:, None]
    return rows, torch.ones_like(rows, dtype=torch.bool)


def _embedding_bag(
    step: Lockstep,
    _: Function,
    source: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    require(max_norm is None and not scale_grad_by_freq and mode in ("sum", "mean", "max"))
    require(per_sample_weights is None or (mode == "sum" and source.ndim == 2))
    rows, present = _bags(step, source, offsets, include_last_offset)
    if padding_idx is not None:
        present = present & (rows != padding_idx % len(weight))
    vectors, present = _looked_up(step, weight, rows, None), present[..., None]
    if mode == "max":
        largest = vectors.where(present, -torch.inf).max(dim=2).values
        return largest.where(present.any(dim=2), 0)
    factors = present.to(vectors.dtype)
    if mode == "mean":
        factors /= factors.sum(dim=2, keepdim=True).clamp(min=1)
    elif per_sample_weights is not None:
        factors = factors * step.values(per_sample_weights)[..., None]
    return (factors.mT @ vectors)[:, :, 0]


rules[functional.embedding] = _embedding
rules[functional.embedding_bag] = _embedding_bag
