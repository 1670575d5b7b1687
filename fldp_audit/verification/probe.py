"""A linear model in which one record's gradient can be aimed at any direction."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import special
from scipy.linalg import hadamard
from torch import Tensor, nn

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.directions import GAIN, TINY, Aims, Directions

SHAPE = LAYERS, OUTPUTS, WIDTH = 4, 2, 256  # the last of each row is its bias
ROWS = LAYERS * OUTPUTS
SIZE = ROWS * WIDTH
SECRET_SIZE = LAYERS * (WIDTH - 1)

_DOMINANT = 1e3  # leaves the bias a negligible part of a single weight's canary
_ACROSS_ROWS, _ALONG_ROW = hadamard(ROWS, float), hadamard(WIDTH, float)[:, ::-1].copy()


class GatedLayers(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        """`x` has a gate for each row, and then each layer's own inputs."""
        gates, inputs = x[..., :ROWS], x[..., ROWS:].split(WIDTH - 1, dim=-1)
        outputs = torch.cat([layer(own) for layer, own in zip(self, inputs, strict=True)], dim=-1)
        return (outputs * gates).sum(dim=-1, keepdim=True)


class Probe(nn.Module):
    """It takes records of any shape only under the `Rig`, which gives its layers their inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = GatedLayers(
            nn.utils.skip_init(nn.Linear, WIDTH - 1, OUTPUTS) for _ in range(LAYERS)
        )
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layers(x)
        return outputs


def _flat_places() -> Indices:
    """Where each entry of `SHAPE` is among the flat parameters."""
    by_layer = np.arange(SIZE).reshape(LAYERS, -1)
    weights, biases = np.split(by_layer, [OUTPUTS * (WIDTH - 1)], axis=1)
    parts = weights.reshape(LAYERS, OUTPUTS, -1), biases[..., None]
    return np.concatenate(parts, axis=2).reshape(-1)


_PLACES = _flat_places()
_ENTRIES = np.argsort(_PLACES)


def _aims(gates: Floats, inputs: np.ndarray) -> Aims:
    both = np.hstack((gates, inputs.reshape(len(gates), -1)), dtype=np.float32)
    return Aims(torch.from_numpy(both), torch.full((len(both), 1), GAIN))


def gradients(aims: Aims) -> Tensor:
    """The flat gradient of each canary, for a server that is sent updates and no records."""
    gates, inputs = aims.inputs[:, :ROWS] * aims.patterns, aims.inputs[:, ROWS:]
    inputs = nn.functional.pad(inputs.reshape(-1, LAYERS, 1, WIDTH - 1), (0, 1), value=1)
    return (gates.reshape(-1, LAYERS, OUTPUTS, 1) * inputs).flatten(1)[:, _ENTRIES]


def _aim_spread(indices: Indices) -> Aims:
    row, column = np.divmod(indices, WIDTH)
    return _aims(_ACROSS_ROWS[row], np.tile(_ALONG_ROW[column, :-1], LAYERS))


def _read_spread(updates: Floats) -> Floats:
    along = (updates[:, _PLACES].reshape(-1, WIDTH) @ _ALONG_ROW.T).reshape(-1, ROWS, WIDTH)
    return np.asarray((_ACROSS_ROWS @ along).reshape(updates.shape) / np.sqrt(SIZE))


def _aim_single(indices: Indices) -> Aims:
    row, column = np.divmod(_ENTRIES[indices], WIDTH)
    return _aims(
        np.eye(ROWS)[row], np.tile(_DOMINANT * (column[:, None] == np.arange(WIDTH - 1)), LAYERS)
    )


SPREAD = Directions("spread", SIZE, _aim_spread, _read_spread, True, SIZE // 8)
SINGLE_WEIGHTS = Directions("single-weights", SIZE, _aim_single, np.asarray, True, SIZE // 8)


def random_aims(count: int, random: np.random.Generator) -> tuple[Aims, Callable[[Floats], Floats]]:
    """Canaries in secret directions, and how far an update leans towards each.

    Guarantee: the lean is standard normal, or smaller, for any update that does not depend on that
    canary. The secret is uniform on a sphere, so its cosine with the update follows Student's t.
    """
    gates = random.choice([-1.0, 1.0], (count, ROWS))
    secrets = random.standard_normal((count, LAYERS, WIDTH - 1), dtype=np.float32)

    def lean(update: Floats) -> Floats:
        weights = update[_PLACES].reshape(SHAPE)[..., :-1].astype(np.float32)
        seen = gates.reshape(count, LAYERS, OUTPUTS).swapaxes(0, 1).astype(np.float32) @ weights
        along = np.einsum("lci,cli->c", seen, secrets).astype(float)
        squares = np.einsum("lci,lci->c", seen, seen) * np.einsum("cli,cli->c", secrets, secrets)
        across = np.sqrt(np.maximum(squares - along**2, 1e-6 * squares) + TINY)
        t = np.sqrt(SECRET_SIZE - 1) * along / across
        tail = np.maximum(special.stdtr(SECRET_SIZE - 1, -np.abs(t)), TINY)
        return np.asarray(-np.sign(t) * special.ndtri(tail))

    return _aims(gates, secrets), lean
