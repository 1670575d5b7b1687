"""Dropout from the secure generator, which is also several times faster than torch's."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.rules.table import Rules, folded, require, unfolded

rules = Rules()

_LEVELS = 1 << 16


def dropout_mask(random: SecureRandom, values: Tensor, chance: float) -> Tensor:
    """What to multiply the values by."""
    lowest_kept, count = round(chance * _LEVELS), values.numel()
    if not (values.is_cpu and values.dtype == torch.float32 and 0 <= lowest_kept < _LEVELS):
        return functional.dropout(torch.ones_like(values), chance)
    draws = random.words(count // 2 + 1, np.uint32).view(np.uint16)[:count]
    scale = np.float32(_LEVELS / (_LEVELS - lowest_kept))
    mask = torch.from_numpy(np.multiply(draws >= lowest_kept, scale))
    if values.is_contiguous():
        return mask.view(values.shape)
    # Laid out as the values are, since a product of unlike layouts is slow.
    return mask.as_strided(values.shape, torch.empty_like(values).stride())


def dropped(step: Lockstep, values: Tensor, chance: float, inplace: bool = False) -> Tensor:
    if not chance:
        return values
    mask = dropout_mask(step.draws(), values, chance)
    return values.mul_(mask) if inplace else values * mask


def _dropout(
    step: Lockstep, _: Function, source: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    return dropped(step, step.values(source), p, inplace) if training else step.values(source)


rules[functional.dropout] = _dropout


@rules.of("dropout1d dropout2d dropout3d")
def _of_channels(
    step: Lockstep, function: Function, source: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    require(not inplace)
    step.draws()
    return unfolded(step, function(folded(step, source), p, training))
