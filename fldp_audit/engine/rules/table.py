"""What the rules have in common."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Rule, is_own
from fldp_audit.engine.obstacles import NoRule


class Rules(dict[Function, Rule]):
    def of(self, names: str) -> Callable[[Rule], Rule]:
        """For the functions and methods of these names. A name that torch lacks is passed over."""

        def register(rule: Rule) -> Rule:
            for name in names.split():
                for space in (Tensor,) if name.endswith("__") else (torch, Tensor, functional):
                    if callable(function := getattr(space, name, None)):
                        self[function] = rule
            return rule

        return register


def require(holds: object) -> None:
    if not holds:
        raise NoRule


def require_shared(*weights: Tensor | None) -> None:
    """Float32 weights that are the same for all records."""
    require(
        all(each is None or (not is_own(each) and each.dtype == torch.float32) for each in weights)
    )


def is_trained(weight: Tensor | None) -> bool:
    return weight is not None and weight.requires_grad


def axis(dim: object, dimensions: int) -> int:
    """The model's axis among the values behind a stand-in. It is never 0, which is the record."""
    require(type(dim) is int and -dimensions <= dim < dimensions)
    assert isinstance(dim, int)
    return dim % dimensions + 1


def aligned(values: Tensor, dimensions: int) -> Tensor:
    """With that many axes after the record's, so that broadcasting leaves the records apart."""
    missing = dimensions + 1 - values.ndim
    return values[(slice(None), *(None,) * missing)] if missing else values


def folded(step: Lockstep, tensor: Tensor) -> Tensor:
    """With the records folded into the model's own first axis, along which a layer does nothing."""
    values = step.values(tensor)
    require(values.ndim > 1 and values.shape[1])
    return values.flatten(0, 1)


def unfolded(step: Lockstep, values: Tensor) -> Tensor:
    return torch.unflatten(values, 0, (step.records, -1))
