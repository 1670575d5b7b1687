"""Keeping a record from leaving a trace in a model, where it would reach the next."""

from collections import deque
from copy import copy
from logging import Logger
from operator import is_
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.aliases import memory_of
from fldp_audit.engine.calls import Function, kind_of, target_of

_NOT_THE_MODELS_OWN = type, FunctionType, ModuleType, Logger, nn.Parameter


def _slots(value: object) -> dict[str, Any]:
    """The attributes of an object that keeps them outside a dictionary."""
    return {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    }


def _reachable(model: nn.Module) -> list[Any]:
    """Each container, object and array in the model, however deep."""
    found: dict[int, Any] = {}
    waiting: list[Any] = [model]
    while waiting:
        each = waiting.pop()
        if id(each) in found or isinstance(each, _NOT_THE_MODELS_OWN):
            continue
        found[id(each)] = each
        if isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, list | tuple | set | deque):
            waiting += each
        elif hasattr(each, "__dict__") and not isinstance(each, Tensor):
            waiting.append(vars(each))
        waiting += _slots(each).values()
    return list(found.values())


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents) or not all(map(is_, container, contents)):
        return False
    return not isinstance(container, dict) or all(map(is_, container.values(), contents.values()))


class ModelState:
    """All that the model holds now. Its parameters are not put back, since it may not write to them."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters, parts = dict(model.named_parameters()), _reachable(model)
        self._containers = [(e, copy(e)) for e in parts if isinstance(e, dict | list | set | deque)]
        self._slotted = [(each, own) for each in parts if (own := _slots(each))]
        self._tensors = [
            (each, each.detach().clone()) for each in parts if isinstance(each, Tensor)
        ]
        self._arrays = [
            (each, each.copy())
            for each in parts
            if isinstance(each, np.ndarray) and each.flags.writeable
        ]

    def restore_containers(self) -> None:
        for owner, attributes in self._slotted:
            for name, value in attributes.items():
                object.__setattr__(owner, name, value)
        for container, contents in self._containers:
            # One that copies of the model share, such as an enum's, is in use by other threads.
            if (container or contents) and not _is_unchanged(container, contents):
                container.clear()
                if isinstance(container, list | deque):
                    container.extend(contents)
                else:
                    container.update(contents)

    def restore_values(self) -> None:
        for tensor, values in self._tensors:
            if not tensor.is_leaf:  # a write has tied it to that record's graph
                tensor.detach_()
            tensor.data = values.clone()
        for array, contents in self._arrays:
            array[...] = contents

    def refuse_write(self, target: Tensor) -> None:
        """The parameters are the trainer's weights, or are shared with the model's other copies."""
        memory = memory_of(target) if target.layout == torch.strided else 0
        for name, parameter in self._parameters.items():
            if memory and memory_of(parameter) == memory:
                raise Refusal(
                    f"The model writes to its own parameter {name!r}, which would leak past clipping"
                    " and noise. Compute a new tensor from the parameter instead."
                )


class ReadOnlyParameters(TorchFunctionMode):
    def __init__(self, state: ModelState) -> None:
        super().__init__()
        self._state = state

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (target := target_of(kind_of(func), args, kwargs or {})) is not None:
            self._state.refuse_write(target)
        return func(*args, **(kwargs or {}))
