"""One step's loss on the grid, and its Fourier transform."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fldp_audit.accountants.losses import ROUNDING, PrivacyLoss
from fldp_audit.accountants.prv.grid import Grid, distinct
from fldp_audit.common.arrays import Floats

LOG_VANISHED = -60.0  # frequencies weaker than this are counted as error, not computed


@dataclass
class Spectrum:
    """The transform of a composition, in logarithms, so that composing is adding.

    Row 0 is the rounded loss under P, tilted by `grid.tilt`. Row 1, where a lower bound is
    wanted, is the same rounded loss under Q, tilted by one more.
    """

    # Axis 0 holds the log magnitude, the phase, and the relative error of their exponential.
    # The last axis ends where all higher frequencies have vanished.
    transform: Floats
    log_scale: Floats  # for each row, the log of the tilted mass that was divided out
    log_flanks: Floats  # the cumulant generating function under P, at the grid's two flanks
    log_finite: float  # log P(no step is rounded up to infinity)
    infinite_under_q: float
    mass_error: float
    loss_error: float

    def __iadd__(self, other: Self) -> Self:
        band = min(self.transform.shape[-1], other.transform.shape[-1])
        self.transform = self.transform[..., :band]
        for name, value in vars(other).items():
            vars(self)[name] += value[..., :band] if name == "transform" else value
        return self

    def __imul__(self, count: int) -> Self:
        """In place, like `+=`, since fresh arrays of this size cost more than the arithmetic."""
        for name in vars(self):
            vars(self)[name] *= count
        return self


def transform_error(size: int) -> float:
    """Each output of an FFT is off by at most this times the sum of the inputs' magnitudes."""
    return ROUNDING * math.log2(size)


def _log_sum(exponents: Floats) -> Floats:
    peak = exponents.max(axis=-1, keepdims=True)
    return np.asarray(peak[..., 0] + np.log(np.exp(exponents - peak).sum(axis=-1)))


def _cuts(loss: PrivacyLoss, grid: Grid) -> Floats:
    marks = loss.landmarks(grid.spacing, grid.tail, grid.mesh) / grid.mesh
    marks = marks[: marks.searchsorted(grid.ceiling / grid.mesh) + 1]
    return distinct(
        np.concatenate((np.floor(marks[:1]), np.rint(marks[1:-1]), np.ceil(marks[-1:])))
    )


def spectrum_of(loss: PrivacyLoss, grid: Grid, count: int = 1, *, with_lower: bool) -> Spectrum:
    """Of `count` steps, each rounded to the grid so that the rounded pair dominates the true one.

    Each piece's mass goes to the cuts on either side of it, in the shares that keep its mass under
    both P and Q (Doroshenko et al. 2022). Merging the two again gives back the true pair, so the
    true pair is a post-processing of the rounded one. Round-off only ever moves mass upwards.
    """
    cuts = _cuts(loss, grid)
    pieces = loss.pieces(cuts * grid.mesh)
    ends = np.concatenate((cuts[:1] - 1, cuts, [np.inf]))
    below, above = ends[pieces.cell], ends[pieces.cell + 1]
    offset = np.maximum(pieces.loss - below * grid.mesh + pieces.loss_error, 0)
    up = np.minimum(np.expm1(-offset) / np.expm1((below - above) * grid.mesh) * (1 + ROUNDING), 1)
    up[pieces.cell == 0] = 1

    points = np.concatenate((below, above))
    with np.errstate(divide="ignore"):
        log_p = pieces.log_mass + np.array((np.log1p(-up), np.log(up)))
    log_p, log_q = log_p.ravel(), (log_p - (pieces.loss - pieces.loss_error)).ravel()
    infinite = np.isinf(points)
    infinite_p, infinite_q = np.exp(log_p[infinite]).sum(), np.exp(log_q[infinite]).sum()
    kept = ~infinite & np.isfinite(log_p)
    points, log_p, log_q = points[kept], log_p[kept], log_q[kept]

    values = points * grid.mesh
    tilted = np.array([log_p + grid.tilt * values, log_q + (grid.tilt + 1) * values])
    tilted = tilted[: 2 if with_lower else 1]
    log_scale = _log_sum(tilted)
    slots = np.mod(points, grid.size).astype(np.intp)
    rows = np.arange(len(tilted))[:, None]
    weights = np.exp(tilted - log_scale[:, None]).ravel()
    masses = np.bincount((slots + rows * grid.size).ravel(), weights, rows.size * grid.size)
    fourier = np.fft.rfft(masses.reshape(-1, grid.size))

    error = transform_error(grid.size)
    magnitude = np.abs(fourier)
    magnitude += error
    # Other steps can raise a magnitude only by their round-off, for which the extra 1 is ample.
    is_alive = magnitude.max(axis=0) > math.exp((LOG_VANISHED - 1) / count)
    band = len(is_alive) - int(is_alive[::-1].argmax())
    fourier, magnitude = fourier[:, :band], magnitude[:, :band]
    transform = np.empty((3, *fourier.shape))
    np.log(magnitude, out=transform[0])
    np.arctan2(fourier.imag, fourier.real, out=transform[1])
    np.divide(3 * error, magnitude, out=transform[2])
    largest = float(np.abs(values).max())
    exponent_error = ROUNDING * (8 - log_p.min() + grid.flanks[1] * largest)
    spectrum = Spectrum(
        transform=transform,
        log_scale=log_scale,
        log_flanks=_log_sum(log_p + np.array(grid.flanks)[:, None] * values),
        log_finite=math.log1p(-min(infinite_p, 1 - ROUNDING)),
        infinite_under_q=float(infinite_q),
        mass_error=float(pieces.mass_error.max() + exponent_error),
        loss_error=float(pieces.loss_error.max() + ROUNDING * largest),
    )
    spectrum *= count
    return spectrum
