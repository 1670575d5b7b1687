"""The discrete Gaussian: exactly on a line, and through the continuous one in general."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fldp_audit.accountants.losses import FiniteLoss, Pieces
from fldp_audit.common.arrays import Floats

# Continuous noise of variance σ² - 5, rounded by a discrete Gaussian of variance 5, gives each
# integer the discrete Gaussian's chance to within a factor of 1 ± 1e-42 (by Poisson summation, as
# in Peikert 2010). Over any feasible number of coordinates and steps that is below round-off.
SMOOTHING_VARIANCE = 5.0
LEAST_SMOOTH_SIGMA = 3.0
MOST_EXACT_SIGMA = 300.0  # beyond, the smoothing costs under 0.01%

_REACH = 20.0  # standard deviations; the mass beyond is far less than the round-off of any δ


@dataclass(frozen=True)
class DiscreteGaussianLoss:
    """Discrete Gaussians with parameter `sigma`, a whole `shift` apart. It is its own reverse."""

    sigma: float
    shift: int
    highest: float = math.inf

    def reverse(self) -> Self:
        return self

    @cached_property
    def _atoms(self) -> FiniteLoss:
        reach = math.ceil(_REACH * self.sigma)
        noise = np.arange(-reach, reach + 1, dtype=float)
        log_p, log_q = (-((each / self.sigma) ** 2) / 2 for each in (noise, noise + self.shift))
        log_total = math.log(np.exp(log_p).sum())
        return FiniteLoss(log_p - log_total, log_q - log_total)

    def landmarks(self, spacing: float, tail: float, mesh: float) -> Floats:
        return self._atoms.landmarks(spacing, tail, mesh)

    def pieces(self, edges: Floats) -> Pieces:
        return self._atoms.pieces(edges)
