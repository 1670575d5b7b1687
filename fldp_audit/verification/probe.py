"""A model, loss and records with which one record's gradient can be aimed at any direction.

The loss is linear in the weights, so a canary's gradient is the same at every step.
"""

from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.func import debug_unwrap

from fldp_audit.common.arrays import Floats, Indices

# Directions are single weights, or are spread evenly over all layers and their biases.
Basis = Literal["spread", "coordinates"]

SHAPE = LAYERS, OUTPUTS, WIDTH = 4, 16, 32  # the last of each row is its bias
DIRECTIONS = LAYERS * OUTPUTS * WIDTH
FEATURES = LAYERS + WIDTH - 1  # a gate for each layer, and the inputs
TAG = 2  # before them: the record's number, and a copy that shows whether it was altered

_GATE = 1e3  # far above any clip norm
_INPUT = 1e4  # leaves the bias a negligible part of a single weight's canary
_ACROSS_LAYERS, _ALONG_ROW = hadamard(LAYERS), hadamard(WIDTH)[:, ::-1]


def aim(basis: Basis, directions: Indices) -> tuple[Floats, Indices]:
    """The features and the labels of canaries in these directions."""
    layer, output, column = np.unravel_index(directions, SHAPE)
    across, along = (
        (_ACROSS_LAYERS, _ALONG_ROW)
        if basis == "spread"
        else (np.eye(LAYERS), _INPUT * np.eye(WIDTH))
    )
    return np.hstack((_GATE * across[layer], along[column, :-1])), output


def tags(numbers: Tensor) -> Tensor:
    """For records numbered from 1; padding may be all zeros."""
    return torch.stack((numbers, -7 * numbers), dim=-1)


def along(basis: Basis, updates: Floats) -> Floats:
    """Rows of flat weights, as their lengths along each direction."""
    if basis == "coordinates":
        return updates
    by_row = (updates.reshape(-1, WIDTH) @ _ALONG_ROW.T).reshape(
        len(updates), LAYERS, OUTPUTS * WIDTH
    )
    return np.asarray((_ACROSS_LAYERS @ by_row).reshape(updates.shape) / np.sqrt(LAYERS * WIDTH))


def parameter_of() -> NDArray[np.str_]:
    """The name of the parameter that each coordinate is in."""
    layer, _, column = np.unravel_index(np.arange(DIRECTIONS), SHAPE)
    return np.array(
        [
            f"layers.{k}.{'bias' if i == WIDTH - 1 else 'weight'}"
            for k, i in zip(layer, column, strict=True)
        ]
    )


@dataclass(eq=False)
class Trace:
    """Each set of weights at which gradients were taken, and the records passed in there."""

    weights: list[Tensor] = field(default_factory=list)
    records: list[list[Tensor]] = field(default_factory=list)
    complete: bool = True

    def note(self, weights: Tensor, tagged: Tensor) -> None:
        if self.weights and weights.equal(self.weights[-1]):
            self.records[-1].append(tagged)
        elif not (self.weights and weights.equal(self.weights[0])):  # such as a copy of the start
            self.weights.append(weights)
            self.records.append([tagged])


# The model holds only a key, so that it can be copied or pickled and still report here.
_TRACES: WeakValueDictionary[int, Trace] = WeakValueDictionary()


class Probe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.utils.skip_init(nn.Linear, WIDTH - 1, OUTPUTS) for _ in range(LAYERS)
        )
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self._trace_key = 0

    def start_trace(self) -> Trace:
        """A copy of this model that was made earlier reports to the new trace too."""
        self._trace_key = self._trace_key or id(self)
        _TRACES[self._trace_key] = trace = Trace()
        return trace

    def packed(self) -> Tensor:
        parts = [
            debug_unwrap(getattr(layer, name)).detach().flatten()
            for name in ("weight", "bias")
            for layer in self.layers
        ]
        return debug_unwrap(torch.cat(parts))

    def _watch(self, trace: Trace, x: Tensor, outputs: Tensor) -> None:
        """Notes this pass once a gradient flows back through it, so an evaluation does not count."""
        while not outputs.requires_grad and debug_unwrap(outputs, recurse=False) is not outputs:
            outputs = debug_unwrap(outputs, recurse=False)
        if not outputs.requires_grad:
            return
        try:
            weights = self.packed().view(DIRECTIONS)
        except (RuntimeError, TypeError):  # weights that stand for a whole batch cannot be read
            trace.complete = False
            return
        seen = debug_unwrap(x[..., :TAG].clone())
        outputs.register_hook(lambda _: trace.note(weights, seen))

    def forward(self, x: Tensor) -> Tensor:
        gates, inputs = x[..., None, TAG : TAG + LAYERS], x[..., TAG + LAYERS :]
        outputs = (torch.stack([layer(inputs) for layer in self.layers], dim=-1) * gates).sum(
            dim=-1
        )
        if (trace := _TRACES.get(self._trace_key)) and trace.complete:
            self._watch(trace, x, outputs)
        return outputs


def unpacked(packed: list[Tensor]) -> Floats:
    """Results of `Probe.packed` as rows in the order of the directions."""
    values = (
        torch.stack([each.cpu() for each in packed]).double().nan_to_num(0, 1e30, -1e30).numpy()
    )
    weights, biases = np.split(values, [LAYERS * OUTPUTS * (WIDTH - 1)], axis=1)
    return np.concatenate(
        (weights.reshape(-1, LAYERS, OUTPUTS, WIDTH - 1), biases.reshape(-1, LAYERS, OUTPUTS, 1)),
        axis=3,
    ).reshape(len(packed), -1)


class ProbeLoss(nn.Module):
    """Minus the labelled output. It has a `reduction`, as torch's losses do."""

    def __init__(self) -> None:
        super().__init__()
        self.reduction = "mean"

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        losses = -outputs.gather(-1, labels.long().reshape(*outputs.shape[:-1], 1)).squeeze(-1)
        return (
            losses
            if self.reduction == "none"
            else losses.sum()
            if self.reduction == "sum"
            else losses.mean()
        )
