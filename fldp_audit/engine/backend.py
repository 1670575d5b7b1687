"""What every way of computing clipped gradients has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fldp_audit.engine.copies import copy_of
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.sampling import Batch

# A loss is given as the gradient of each record's own loss with respect to its own outputs.
# There is no batch loss, so no mean or class weight can tie one record's gradient to another's.
OutputGradient = Callable[[Tensor, Tensor], Tensor]

_CLIP_MARGIN = 1 - 1e-5  # float32 norms are off by far less than this
_FEW_CLASSES = 8


def cross_entropy_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    one_hot = torch.embedding(torch.eye(logits.shape[-1], device=logits.device), labels)
    if logits.ndim > 2 and logits.shape[-1] < _FEW_CLASSES:  # torch is slow along a short last axis
        return one_hot.neg() + logits.mT.softmax(dim=-2).mT
    return logits.softmax(dim=-1) - one_hot


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """What to multiply each gradient by. It is 0 for one whose norm is NaN or infinite."""
    return squared_norms.rsqrt().mul_(clip_norm * _CLIP_MARGIN).clamp_(max=1).nan_to_num_(nan=0)


class Backend(ABC):
    """Sums per-record gradients. One instance serves one thread."""

    stacks = False  # whether it takes several models at once

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        self.model = copy_of(model)
        self.layout = Layout(self.model)
        self.output_gradient = output_gradient

    @abstractmethod
    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        """Add to each row of `total` the batch's gradients at that row of `weights`.

        Guarantee: each record adds a vector of norm at most its share of `clip_norm`, whatever its
        values, and changes no other record's. One on which the model fails adds nothing. Assumes that
        `vetting` chose this backend for the model.
        """

    @abstractmethod
    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        """The outputs (models, records, outputs) of each row of `weights` on the same records.

        Guarantee: no record affects another's outputs. They are NaN where the model fails.
        """


def clipped_sum(backend: Backend, weights: Tensor, batch: Batch, clip_norm: float | None) -> Tensor:
    total = torch.zeros_like(weights)
    backend.add_gradients(total, weights, batch, clip_norm)
    return total
