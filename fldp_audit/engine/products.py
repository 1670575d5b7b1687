"""Matrix products. Large ones go to oneDNN, which on AMD processors is twice as fast as torch's BLAS."""

from typing import Any

import torch
from torch import Tensor

_LARGE = 1 << 21  # multiplications
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)


def is_large(left: Tensor, columns: int) -> bool:
    return (
        _HAS_ONEDNN
        and left.is_cpu
        and left.numel() * columns >= _LARGE
        and min(columns, left.shape[-1]) >= 16
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` for a matrix `right`, in full float32 and without autograd."""
    if not is_large(left, right.shape[1]):
        return torch.nn.functional.linear(left, right.T, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")
    return result


def products(left: Tensor, right: Tensor) -> Tensor:
    """One product for each index of the first axis."""
    if left.shape[2] == 1:
        return left * right
    if is_large(left[0], right.shape[2]):
        each = [product(*pair) for pair in zip(left, right, strict=True)]
        return each[0][None] if len(each) == 1 else torch.stack(each)
    return torch.bmm(left, right)


class LinearOfInput(torch.autograd.Function):
    """A linear layer that passes a gradient back to its input alone."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight.detach()
        return product(inputs, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        return product(gradient, ctx.weight) if ctx.needs_input_grad[0] else None, None, None
