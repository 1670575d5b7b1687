"""Group normalisation that gives each image's gradients of the scale and shift as a by-product.

Torch's kernel for channels last loses the variance of values that lie far from zero. This one centres
them first.
"""

from typing import Any

import torch
from torch import Tensor


def _mean_of_group(sums: Tensor, groups: int, positions: int) -> Tensor:
    """From each channel's sum over the positions. Both are (images, 1, channels)."""
    by_group = sums.view(len(sums), groups, -1)
    means = by_group.sum(dim=2, keepdim=True).div_(by_group.shape[2] * positions)
    return means.expand_as(by_group).contiguous().view(sums.shape)


def _summed(values: Tensor) -> Tensor:
    return values.sum(dim=1, keepdim=True)


class GroupNorm(torch.autograd.Function):
    """Of values (images, positions, channels), with a scale and a shift of (images, 1, channels)."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, scale: Tensor, shift: Tensor, groups: int, eps: float
    ) -> Tensor:
        ctx.sizes = groups, values.shape[1]
        centred = values - _mean_of_group(_summed(values), *ctx.sizes)
        squares = centred * centred
        inverse = _mean_of_group(_summed(squares), *ctx.sizes).add_(eps).rsqrt_()
        ctx.kept = centred, inverse, (gain := inverse * scale)
        return torch.addcmul(shift, centred, gain, out=squares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        centred, inverse, gain = ctx.kept
        terms = centred * gradient
        of_scale, of_shift = _summed(terms).mul_(inverse), _summed(gradient)
        if not ctx.needs_input_grad[0]:
            return None, of_scale, of_shift, None, None
        level = _mean_of_group(of_shift * gain, *ctx.sizes).neg_()
        slope = _mean_of_group(of_scale * gain, *ctx.sizes).mul_(inverse).neg_()
        of_values = torch.addcmul(level, centred, slope, out=terms).addcmul_(gradient, gain)
        return of_values, of_scale, of_shift, None, None
