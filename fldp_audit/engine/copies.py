"""Copies of a model, and keeping a copy free of what one pass leaves behind."""

from copy import copy, deepcopy
from typing import Any

from torch import Tensor, nn

_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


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


class Snapshot:
    """A model's attributes and buffers, in which a record could leave a trace for the next."""

    def __init__(self, model: nn.Module) -> None:
        self._containers: list[tuple[Any, Any]] = []
        for layer in model.modules():
            own = (value for name, value in vars(layer).items() if name not in _TORCHS_OWN)
            self._containers += [
                (each, copy(each))
                for each in (vars(layer), *own)
                if isinstance(each, dict | list | set)
            ]
        self._buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]

    def restore_attributes(self) -> None:
        for container, contents in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    def restore_buffers(self) -> None:
        for buffer, initial in self._buffers:
            buffer.copy_(initial)
