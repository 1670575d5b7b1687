"""What every way of computing clipped gradients has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import cache

import torch
from torch import Tensor, nn

from fldp_audit.engine.layout import Layout
from fldp_audit.engine.sampling import Batch

# A loss is given as the gradient of each record's own loss with respect to its own outputs.
# There is no batch loss, so no mean or class weight can tie one record's gradient to another's.
OutputGradient = Callable[[Tensor, Tensor], Tensor]

_CLIP_MARGIN = 1 - 1e-5  # float32 norms are off by far less than this


@cache
def _one_hot_rows(classes: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.func.debug_unwrap(torch.eye(classes, device=device))


def cross_entropy_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.softmax(dim=-1) - torch.embedding(
        _one_hot_rows(logits.shape[-1], logits.device), labels
    )


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """What to multiply each gradient by. It is 0 for one whose norm is NaN or infinite."""
    return squared_norms.rsqrt().mul_(clip_norm * _CLIP_MARGIN).clamp_(max=1).nan_to_num_(nan=0)


class Backend(ABC):
    """Sums per-record gradients. One instance serves one thread."""

    stacks = False  # whether it takes several models, and padding, at once
    runs_batches = False  # whether the model's own code sees several records at once

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        self.model = deepcopy(model)
        self.layout = Layout(self.model)
        self.output_gradient = output_gradient

    @abstractmethod
    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        """Add to each row of `total` the batch's gradients at that row of `weights`.

        Guarantee: each record adds a vector of norm at most its share of `clip_norm`, whatever its
        values, and changes no other record's. Assumes a model that passed `vetting` and, if this
        backend `runs_batches`, that `Separation` sees no obstacle for the length of any chunk.
        """

    @abstractmethod
    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        """The outputs (models, records, outputs) of each row of `weights` on the same records."""


class OneModelBackend(Backend):
    """Works through one model's batch in chunks, which bounds memory and stays in cache."""

    chunk = 32
    # Set by the trainer: the backend for a chunk of that length, if it must be another.
    stand_in: Callable[[int], "OneModelBackend | None"] = staticmethod(lambda _: None)

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        self.use(weights[0])
        for chunk in zip(*(tensor[0].split(self.chunk) for tensor in batch), strict=True):
            if clip_norm is None:
                self.add_plain(total[0], Batch(*chunk))
            elif other := self.stand_in(len(chunk[0])):
                other.use(weights[0])
                other.add_clipped(total[0], Batch(*chunk), clip_norm)
            else:
                self.add_clipped(total[0], Batch(*chunk), clip_norm)

    def use(self, weights: Tensor) -> None:
        self.layout.load(self.model, weights)

    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        outputs = []
        for row in weights:
            self.use(row)
            outputs.append(self.model(features.clone()))  # the model may change its input in place
        return torch.stack(outputs)

    def plain_gradients(self, chunk: Batch) -> dict[str, Tensor]:
        outputs = self.model(chunk.features)
        parameters = [self.model.get_parameter(name) for name in self.layout.shapes]
        seeds = self.output_gradient(outputs.detach(), chunk.labels) * chunk.shares[:, None]
        gradients = torch.autograd.grad(outputs, parameters, seeds, materialize_grads=True)
        return dict(zip(self.layout.shapes, gradients, strict=True))

    def add_plain(self, total: Tensor, chunk: Batch) -> None:
        views = self.layout.views(total)
        for name, gradient in self.plain_gradients(chunk).items():
            views[name] += gradient

    @abstractmethod
    def add_clipped(self, total: Tensor, chunk: Batch, clip_norm: float) -> None:
        """`add_gradients` for a chunk without the models' axis, at the weights last in `use`."""
