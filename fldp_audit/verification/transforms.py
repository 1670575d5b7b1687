"""Watching a model that runs inside `torch.func`, where a tensor's values cannot be read as usual.

An `autograd.Function` is torch's way out of its transforms: `forward` is handed plain tensors.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function

Reading = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class _Outside(Function):
    @staticmethod
    def forward(read: Reading, records: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return read(records, weights)

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(_: Any, axes: Any, read: Reading, *tensors: Tensor) -> tuple[Any, int | None]:
        records, weights = (
            each if axis is None else each.movedim(axis, 0)
            for each, axis in zip(tensors, axes[1:], strict=True)
        )
        return outside_transforms(read, records, weights), None if axes[1] is None else 0


def outside_transforms(read: Reading, records: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """`read(records, weights)` on their plain values, with any axis that `vmap` hides put first.

    Each tensor that `read` returns must begin with the batch axes of the records that it got.
    """
    return tuple(_Outside.apply(read, records.detach(), weights.detach()))


class _Watched(Function):
    @staticmethod
    def forward(tensor: Tensor, _: Callable[[], None]) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
        context.notify = inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        context.notify()
        return gradients[0], None

    @staticmethod
    def jvp(_: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]

    @staticmethod
    def vmap(_: Any, axes: Any, tensor: Tensor, notify: Any) -> tuple[Tensor, int]:
        return watched(tensor, notify), axes[0]


def watched(tensor: Tensor, notify: Callable[[], None]) -> Tensor:
    """The same values, which call `notify` when a gradient flows back through them."""
    if tensor.requires_grad:  # a hook is quicker, but `vmap` hides the tensor that would take it
        tensor.register_hook(lambda _: notify())
        return tensor
    same: Tensor = _Watched.apply(tensor, notify)
    return same
