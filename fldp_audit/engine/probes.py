"""Made-up records, and a model made ready by trying it on them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.copies import copy_of
from fldp_audit.engine.generators import host_seeded, torch_seeded
from fldp_audit.engine.outputs import OutputRows, as_logits

_FEW = 3
_ONE_VALUE_EACH = (_FEW,), (_FEW, 1)


def probe_features(
    records: int, input_shape: tuple[int, ...], generator: torch.Generator | None = None
) -> Tensor:
    """From 0 to 2, so valid even as token numbers. None is all padding, since its first is over 1."""
    features = 2 * torch.rand(records, *input_shape, generator=generator)
    first = features.view(records, -1)[:, 0] if records else features
    first.div_(2).add_(1).clamp_(max=1.999)
    return features


def padded(features: Tensor) -> Tensor:
    """With zeros after a different length in each record."""
    length = features.shape[1]
    lengths = length - torch.arange(len(features)) * max(length // 6, 1) % length
    kept = (torch.arange(length) < lengths[:, None]).to(features.device)
    return features * kept.view(*kept.shape, *(1,) * (features.ndim - 2))


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), Tensor()).device


def tried(model: nn.Module, features: Tensor) -> Any:
    """The outputs, with the same random choices on every call."""
    with torch_seeded(0), host_seeded(0):
        outputs = model(features.clone())
    return outputs.detach() if isinstance(outputs, Tensor) else outputs


def _on_a_few(model: nn.Module, input_shape: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """Some records, and the shape of the model's logits for them."""
    features = probe_features(_FEW, input_shape, torch.Generator().manual_seed(0))
    features = features.to(device_of(model))
    try:
        return features, tuple(as_logits(tried(copy_of(model).eval(), features)).shape)
    except Exception as failure:
        raise Refusal(
            f"The model fails on input of shape {tuple(features.shape)}: {failure}"
        ) from failure


def gives_one_value(model: nn.Module, input_shape: tuple[int, ...]) -> bool:
    return _on_a_few(model, input_shape)[1] in _ONE_VALUE_EACH


def give_output_rows(model: nn.Module, input_shape: tuple[int, ...], outputs: int) -> None:
    """In place, hooks with which the model returns a tensor (records, outputs) for any batch."""
    features, given = _on_a_few(model, input_shape)
    trial, hook = copy_of(model).eval(), OutputRows(outputs)
    expected = _FEW, outputs
    if given != expected and not (outputs <= 2 and given in _ONE_VALUE_EACH):
        raise Refusal(
            f"For {_FEW} records the model must return outputs of shape {expected}, not {given}."
        )
    with suppress(Exception):
        alone = tried(trial, features[:1])
        if isinstance(alone, Tensor) and alone.shape == (1, outputs):
            return
        if hook(trial, (features[:1],), alone).shape == (1, outputs):
            model.register_forward_hook(hook)
            return
    model.register_forward_pre_hook(hook.double_a_lone_record)
    model.register_forward_hook(hook)
