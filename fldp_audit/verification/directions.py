"""Where a canary's gradient can be aimed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Floats, Indices

GAIN = 1e5  # puts a gradient far above any clip norm
TINY = 1e-300  # keeps a divisor above zero


class Aims(NamedTuple):
    """A canary's gradient is that of the model's outputs on its input, weighted by its pattern."""

    inputs: Tensor
    patterns: Tensor

    def times(self, factors: np.ndarray | float) -> "Aims":
        scale = torch.as_tensor(factors, dtype=self.patterns.dtype).reshape(-1, 1)
        return Aims(self.inputs, self.patterns * scale)


@dataclass(frozen=True, eq=False)
class Directions:
    """A family of `count` unit vectors among the flat weights."""

    name: str
    count: int
    aims: Callable[[Indices], Aims]
    read: Callable[[Floats], Floats]  # from rows of flat weights to their lengths along each
    are_orthogonal: bool
    most_at_once: int

    def only(self, name: str, chosen: Indices) -> "Directions":
        return Directions(
            name,
            len(chosen),
            lambda indices: self.aims(chosen[indices]),
            lambda updates: self.read(updates)[:, chosen],
            self.are_orthogonal,
            min(self.most_at_once, len(chosen)),
        )


def unit_noise(updates: Floats) -> Floats:
    """Each row over its root mean square, which is the noise where there is any."""
    return np.asarray(updates / (np.sqrt(np.mean(updates**2, axis=-1, keepdims=True)) + TINY))


def innovations(steps: Floats) -> Floats:
    """Each step less what the one before predicts of it, as with momentum, in deviations of noise."""
    fresh = unit_noise(steps)
    carried = np.mean(fresh[1:] * fresh[:-1], axis=1, keepdims=True)
    fresh[1:] -= carried * fresh[:-1]
    return unit_noise(fresh)
