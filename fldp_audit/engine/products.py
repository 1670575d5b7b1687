"""Matrix products. With AVX-512, large ones go to oneDNN, since torch's BLAS uses it on Intel alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_LARGE = 1 << 21  # multiplications
_NARROWEST = 16
_HAS_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")
    return result


@cache
def onednn_works() -> bool:
    """The operation is private to torch, so it is used only if it is there and gives the right answer."""
    left, right, bias = (torch.arange(size * 1.0).sin() for size in (6, 12, 4))
    left, right = left.view(2, 3), right.view(3, 4)
    try:
        return _onednn_product(left, right, bias).allclose(left @ right + bias, 0, 1e-6)
    except (AttributeError, RuntimeError, TypeError):
        return False


def suits_onednn(left: Tensor, columns: int) -> bool:
    return (
        _HAS_WIDE_VECTORS
        and left.is_cpu
        and left.numel() * columns >= _LARGE
        and min(columns, left.shape[-1]) >= _NARROWEST
        and onednn_works()
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for a matrix `right`, in full float32 and without autograd."""
    if suits_onednn(left, right.shape[1]):
        return _onednn_product(left, right, bias)
    return torch.nn.functional.linear(left, right.T, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if suits_onednn(left, right.shape[1]):
        total += product(left, right)
    else:
        total.addmm_(left, right)


def products(left: Tensor, right: Tensor) -> Tensor:
    """One product for each index of the first axis."""
    if left.shape[2] == 1:
        return left * right
    if suits_onednn(left[0], right.shape[2]):
        each = [product(*pair) for pair in zip(left, right, strict=True)]
        return each[0][None] if len(each) == 1 else torch.stack(each)
    return torch.bmm(left, right)


def add_products(totals: Tensor, left: Tensor, right: Tensor) -> None:
    if totals.shape[0] == 1:
        add_product(totals[0], left[0], right[0])
    else:
        totals += products(left, right)


class LinearOfInput(torch.autograd.Function):
    """A linear layer that passes a gradient back to its input alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight.detach()
        return product(inputs, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return product(gradient, ctx.weight) if ctx.needs_input_grad[0] else None, None, None
