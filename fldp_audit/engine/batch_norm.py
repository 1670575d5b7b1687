"""Layers that keep statistics of the data. They may use stored ones, but never learn any."""

import math
from typing import Any

from torch import nn

from fldp_audit.common.errors import Refusal

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TRIAL_PASSES = 10  # a factory may run the model a few times to find a layer's size
_MOST_GROUPS, _SMALLEST_GROUP = 32, 4


def _hold(layer: nn.Module, _: object) -> None:
    layer.training = False


def _is_pretrained(layer: Any) -> bool:
    is_untouched = not layer.running_mean.any() and bool((layer.running_var == 1).all())
    return not is_untouched and not 0 < layer.num_batches_tracked < _TRIAL_PASSES


def hold_statistics(model: nn.Module) -> None:
    """In place. Guarantee: whatever the model's mode, no such layer takes statistics of a batch."""
    for path, layer in model.named_modules():
        has_statistics = getattr(layer, "track_running_stats", False)
        if not (has_statistics or isinstance(layer, _BATCH_NORMS)):
            continue
        if not has_statistics or (layer.training and not _is_pretrained(layer)):
            raise Refusal(
                f"The model's layer {path or 'itself'!r} ({type(layer).__name__}) would learn statistics"
                " of the data, which would leak past clipping and noise. To use GroupNorm in its place,"
                " return fldp_audit.replace_batch_norm(model) from the factory. To hold it at its stored"
                " statistics, put it in evaluation mode there."
            )
        layer.register_forward_pre_hook(_hold)


def _group_norm(layer: Any) -> nn.GroupNorm:
    channels = layer.num_features
    groups = math.gcd(_MOST_GROUPS, channels)
    # Without positions, as after a dense layer, a group of one or two channels keeps nothing.
    while groups > 1 and channels // groups < _SMALLEST_GROUP:
        groups //= 2
    return nn.GroupNorm(groups, channels, layer.eps, layer.affine)


def replace_batch_norm(model: nn.Module) -> nn.Module:
    """The same model with a new GroupNorm in the place of each of torch's BatchNorm layers.

    GroupNorm takes its statistics within one record, so it can learn under differential privacy.
    InstanceNorm layers stop keeping running statistics. The model is changed in place.

    >>> model = replace_batch_norm(nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)))
    """
    if type(model) in _BATCH_NORMS:
        return _group_norm(model)
    if isinstance(model, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
        return type(model)(model.num_features, model.eps, affine=model.affine)
    for name, child in model.named_children():
        setattr(model, name, replace_batch_norm(child))
    return model
