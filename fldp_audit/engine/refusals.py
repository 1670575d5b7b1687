"""Models that DP-SGD cannot protect.

These checks catch mistakes. What keeps one record from affecting another is the backend.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.copies import copy_of
from fldp_audit.engine.probes import tried

State = dict[str, Tensor]

_ALONE = 3


def refuse_by_name(model: nn.Module) -> None:
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise Refusal(f"The model's state {name!r} is not a tensor, so it cannot be stored.")
    for path, layer in model.named_modules():
        name = f"The model's layer {path or 'itself'!r} ({type(layer).__name__})"
        if isinstance(layer, torch.jit.ScriptModule):
            raise Refusal(
                f"{name} is TorchScript, which cannot be examined. Give its Python class."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (
            layer.max_norm is not None or layer.scale_grad_by_freq
        ):
            raise Refusal(f"{name} uses max_norm or scale_grad_by_freq, which leak past clipping.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise Refusal(f"The parameter {name!r} is lazy. Give its layer explicit sizes.")
        if parameter.dtype != torch.float32:
            raise Refusal(f"The parameter {name!r} is {parameter.dtype}; it must be torch.float32.")
    if not any(parameter.requires_grad and parameter.numel() for parameter in model.parameters()):
        raise Refusal("The model has no trainable parameters.")


def state_of(model: nn.Module) -> State:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _is_same(left: Tensor, right: Tensor) -> bool:
    return left is right or left.equal(right) or left.nan_to_num().equal(right.nan_to_num())


def refuse_state(before: State, model: nn.Module, *, repeats: bool = True) -> None:
    altered = [
        name
        for name, value in state_of(model).items()
        if name not in before or not _is_same(value, before[name])
    ]
    if altered or not repeats:
        culprit = f" ({altered[0]!r})" if altered else ""
        raise Refusal(
            f"The model keeps state from one batch to the next{culprit}. "
            "Such state, as in a buffer, would leak past clipping and noise."
        )


def _close(left: Tensor, right: Tensor) -> bool:
    return bool((left - right).norm() <= 1e-3 * right.norm() + 1e-12)


def _keeps_others(model: nn.Module, features: Tensor, outputs: Tensor) -> bool:
    """Whether the other records' outputs stay as they are when the first record changes."""
    # On a GPU, a lookup that is out of range would end the process.
    for factor in (0.5, 1e4, math.nan) if features.is_cpu else (0.5,):
        with suppress(Exception):
            # Padding stays as it is, since a new length would shift what dropout draws.
            odd_one = features[:1].where(features[:1] < 1, 1 + (features[:1] - 1) * factor)
            changed = tried(model, torch.cat((odd_one, features[1:])))
            if not _close(changed[1:], outputs[1:]):
                return False
    return True


def refuse_by_behaviour(fresh: nn.Module, features: Tensor) -> None:
    model, other = copy_of(fresh, shares_frozen=False).train(), copy_of(fresh).train()
    first = tried(model, features)
    refuse_state(state_of(fresh), model)
    # A second copy starts on other records, in case the model remembers the first that it saw.
    tried(other, features[-2:])
    repeats = all(_close(tried(each, features), first) for each in (model, other))
    refuse_state(state_of(fresh), model, repeats=repeats)
    others_kept = _keeps_others(model, features, first)
    alone = torch.cat([tried(model.eval(), record[None]) for record in features[:_ALONE]])
    if not (others_kept and _close(alone, tried(model, features)[:_ALONE])):
        raise Refusal(
            "The model mixes the records of a batch: one record's output depends on the others, or"
            " on how long the longest is. Clipping cannot bound that record's influence."
        )
