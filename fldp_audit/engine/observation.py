"""What training shows of itself to a witness at the same site. None of it may leave the site."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fldp_audit.common.arrays import Indices


class Step(NamedTuple):
    """One noisy step of several models. Each tensor has a row for each, and is valid only during the call."""

    models: Indices
    number: int
    noise: Tensor
    total: Tensor  # the noise and the clipped contributions
    # Where records are clipped: the weights before the step, and the batch as rows with their shares.
    weights: Tensor | None = None
    rows: Tensor | None = None
    shares: Tensor | None = None

    def of_models(self, places: Indices) -> "Step":
        """A lasting copy for some of the models."""
        with torch.inference_mode(False):
            own = [None if each is None else each[torch.from_numpy(places)] for each in self[2:]]
        return Step(self.models[places], self.number, *own)  # type: ignore[arg-type]


StepObserver = Callable[[Step], None]


def together(first: StepObserver | None, second: StepObserver | None) -> StepObserver | None:
    if not (first and second):
        return first or second

    def both(step: Step) -> None:
        first(step)
        second(step)

    return both


def without_dropout(model: nn.Module) -> None:
    """For good. Recurrent layers stay in training mode, without which cuDNN has no backward pass."""
    for layer in model.eval().modules():
        if isinstance(layer, nn.RNNBase):
            layer.training, layer.dropout = True, 0.0
