"""Matrix products. With AVX-512, large ones go to oneDNN, since torch's BLAS uses it on Intel alone."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_LARGE = 1 << 21  # multiplications
_LONG = 1 << 17  # values
_NARROWEST = 16  # the libraries work on so many of a result's columns at once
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


def _is_narrow(left: Tensor, columns: int, other_side: int) -> bool:
    """As for a low-rank adapter. Such a product is up to four times as fast when transposed."""
    return 2 < columns < _NARROWEST and left.shape[0] * other_side >= _LONG and left.is_cpu


def beats_torch(rows: Tensor, matrix: Tensor) -> bool:
    """Whether `LinearOfInput` is quicker than torch's linear layer, forwards or backwards."""
    return suits_onednn(rows, matrix.shape[0]) or _is_narrow(rows, *sorted(matrix.shape))


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for a matrix `right`, in full float32 and without autograd."""
    if suits_onednn(left, right.shape[1]):
        return _onednn_product(left, right, bias)
    if left.ndim == 2 and _is_narrow(left, right.shape[1], right.shape[0]):
        result = (right.T @ left.T).T.contiguous()
        return result if bias is None else result.add_(bias)
    return torch.nn.functional.linear(left, right.T, bias)


def _filling(columns: int) -> float:
    return columns / (columns + -columns % _NARROWEST)


def summed_outer_products(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left.mT @ right` for each index of the first axis, transposed if that suits the vectors better."""
    rows, columns = left.shape[2], right.shape[2]
    if rows >= _NARROWEST and columns < 4 * _NARROWEST and _filling(rows) > _filling(columns):
        result = torch.bmm(right.mT, left).mT
        return result if out is None else out.copy_(result)
    return torch.bmm(left.mT, right, out=out)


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
