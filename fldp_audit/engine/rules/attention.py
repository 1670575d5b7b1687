"""Attention, with masks and dropout."""

import math
from typing import Any

import torch
from torch import Tensor

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Shared
from fldp_audit.engine.rules.dropout import dropped
from fldp_audit.engine.rules.table import Rules, aligned, require, unfolded

rules = Rules()


def _with_dropout(
    step: Lockstep, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, chance: float
) -> Tensor:
    scores = query @ key.mT
    if mask is None:
        return dropped(step, scores.softmax(dim=-1), chance) @ value
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    # As in torch, a query that may attend to nothing gives zeros.
    attends = (mask != -torch.inf).any(dim=-1, keepdim=True)
    shares = (scores + mask.where(attends, 0)).softmax(dim=-1)
    return (dropped(step, shares, chance) @ value) * attends


@rules.of("scaled_dot_product_attention")
def _attention(
    step: Lockstep,
    function: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    for each in query, key, value:
        step.values(each)  # which settles a ragged one's shape
    dimensions, first = query.ndim, query.shape[0]
    require(dimensions >= 3 + enable_gqa and first)
    require(all(each.ndim == dimensions and each.shape[0] == first for each in (key, value)))
    require(attn_mask is None or (attn_mask.ndim <= dimensions and not is_causal))

    def folded(tensor: Tensor) -> Tensor:
        values = aligned(step.values(tensor), dimensions)
        return values.expand(-1, first, *values.shape[2:]).flatten(0, 1)

    query, key, value = map(folded, (query, key, value))
    mask = None if attn_mask is None else folded(attn_mask)
    if not (dropout_p and query.is_cpu) or enable_gqa:
        if dropout_p:
            step.draws()
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return unfolded(step, function(query, key, value, mask, dropout_p, is_causal, **settings))
    if is_causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    query = query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    return unfolded(step, _with_dropout(step, query, key, value, mask, dropout_p))


@rules.of("multi_head_attention_forward")
def _through_its_parts(step: Lockstep, function: Function, *args: Any, **kwargs: Any) -> Shared:
    """Torch writes it in Python, of functions that have rules."""
    require(hasattr(torch.overrides, "redispatch_function"))  # from torch 2.13 on
    with step:
        return Shared(torch.overrides.redispatch_function(function, step.types, args, kwargs))
