"""Copies of a model."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn


def copy_of(model: nn.Module, *, shares_frozen: bool = True) -> nn.Module:
    """It shares the frozen parameters, which are most of a pretrained model."""
    ready: dict[int, Any] = {
        id(each): each for each in model.parameters() if shares_frozen and not each.requires_grad
    }
    # Weight normalisation keeps a computed weight, which torch refuses to copy.
    for layer in model.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                ready[id(value)] = value.detach().clone()
    return deepcopy(model, ready)
