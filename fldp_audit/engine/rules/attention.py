"""Attention, with masks and dropout."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Shared
from fldp_audit.engine.rules.dropout import dropped
from fldp_audit.engine.rules.table import Rules, aligned, require, unfolded

rules = Rules()

_ARGUMENTS = tuple(inspect.signature(functional.multi_head_attention_forward).parameters)
_OTHER_KINDS = "need_weights", "is_causal", "add_zero_attn", "use_separate_proj_weight"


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


def _self_attention(given: dict[str, Any]) -> Tensor:
    """Torch's code copies the queries, keys and values, and fills zeros for each in the backward pass."""
    heads, (length, batch, _) = given["num_heads"], given["query"].shape
    projected = functional.linear(given["query"], given["in_proj_weight"], given["in_proj_bias"])
    parts = projected.unflatten(2, (3, heads, -1)).unbind(2)
    mask = None
    if (padding := given["key_padding_mask"]) is not None:
        mask = padding.view(batch, 1, 1, length)
    if (pairs := given["attn_mask"]) is not None:
        mask = pairs if mask is None else mask + pairs
    chance = given["dropout_p"] if given["training"] else 0.0
    query, key, value = (each.permute(1, 2, 0, 3) for each in parts)
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, chance)
    merged = mixed.permute(2, 0, 1, 3).flatten(2)
    return functional.linear(merged, given["out_proj_weight"], given["out_proj_bias"])


def _is_plain_self_attention(given: dict[str, Any]) -> bool:
    query = given["query"]
    if not (query is given["key"] is given["value"] and query.ndim == 3):
        return False
    length, batch, _ = query.shape
    masks = (given["key_padding_mask"], (batch, length)), (given["attn_mask"], (length, length))
    return (
        all(mask is None or (mask.dtype, mask.shape) == (query.dtype, own) for mask, own in masks)
        and all(given[name] is None for name in ("bias_k", "bias_v", "static_k", "static_v"))
        and not any(given[name] for name in _OTHER_KINDS)
    )


@rules.of("multi_head_attention_forward")
def _through_its_parts(step: Lockstep, function: Function, *args: Any, **kwargs: Any) -> Shared:
    """Torch writes it in Python, of functions that have rules."""
    given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
    with step:
        if _is_plain_self_attention(given):
            return Shared((_self_attention(given), None))
    require(hasattr(torch.overrides, "redispatch_function"))  # from torch 2.13 on
    with step:
        return Shared(torch.overrides.redispatch_function(function, step.types, args, kwargs))
