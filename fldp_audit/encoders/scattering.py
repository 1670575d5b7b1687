"""Images as normalised scattering coefficients."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fldp_audit.common.progress import Progress, quiet
from fldp_audit.encoders.pixels import squares
from fldp_audit.encoders.rows import in_batches, unit_rows
from fldp_audit.encoders.wavelets import ANGLES, PATHS, Transform

SIDE = 32
_CELLS = 5  # on each side; finer grids were no more accurate on MNIST
_MOST_FEATURES = 12_000  # images of many channels get a coarser grid
_PLANES_IN_A_BATCH = 24  # their maps stay in the processor's cache
_NEIGHBOURS_SHARE = 0.4  # of each neighbouring angle, which sharpening takes off
_FAINTEST_VARIANCE = 1e-8  # below it, rounding errors would be taken for edges


def _sharpened(maps: Tensor, axis: int) -> Tensor:
    """Neighbouring angles answer much alike, which slows gradient descent."""
    return maps - _NEIGHBOURS_SHARE * (maps.roll(1, axis) + maps.roll(-1, axis))


def _normalised(paths: Tensor) -> Tensor:
    """A group is the eight angles of one scale, or of one map of fine edges."""
    groups = _sharpened(paths[:, 1:].unflatten(1, (-1, ANGLES)), axis=2)
    groups = torch.cat([groups[:, :2], _sharpened(groups[:, 2:], axis=1)], dim=1)
    edges = functional.group_norm(groups, groups.shape[1], eps=_FAINTEST_VARIANCE)
    # Brightness keeps its scale, so that shades and colours differ. It weighs as much as a group.
    brightness = (2 * paths[:, 0] - 1) * math.sqrt(ANGLES)
    return torch.cat([brightness, edges.flatten(1)], dim=1)


class Scattering:
    """Every batch has the same shape, and no step looks beyond one channel of one image."""

    identity = "scattering-1"

    def __init__(self, channels: int) -> None:
        cells = max(1, min(_CELLS, math.isqrt(_MOST_FEATURES // (channels * PATHS))))
        self.width = channels * PATHS * cells**2
        self._transform = Transform(SIDE, cells)
        self._batch = max(1, _PLANES_IN_A_BATCH // channels)

    def __call__(self, inputs: NDArray[Any], progress: Progress = quiet) -> NDArray[np.float32]:
        def encode(records: slice) -> NDArray[np.float32]:
            count = records.stop - records.start
            batch = np.zeros((self._batch, *inputs.shape[1:]), inputs.dtype)
            batch[:count] = inputs[records]
            features = _normalised(self._transform(squares(batch, SIDE).flatten(0, 1)))
            return unit_rows(features.reshape(self._batch, self.width).numpy())[:count]

        shape = len(inputs), self.width
        return in_batches(encode, shape, self._batch, "Encoding images", progress)
