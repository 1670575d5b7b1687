"""Counts with Gaussian noise: the histograms of preprocessing, and the tallies of evaluation."""

import math
from dataclasses import dataclass

import numpy as np

from fldp_audit.accountants import Gaussian
from fldp_audit.common.arrays import Floats

_GRID_POINTS_A_DEVIATION = 16


@dataclass(frozen=True)
class NoisyCounts:
    """Each of `passes` releases some histograms, summed over all clients.

    Guarantee: a pass is `event`, if each unit adds at most 1 in L2 norm to each histogram over all
    its sites, and the noise that the trust model shares out is added by `add_noise`.
    """

    noise_multiplier: float
    passes: int = 1

    @property
    def event(self) -> Gaussian:
        return Gaussian(self.noise_multiplier)

    @staticmethod
    def noise_std(noise_multiplier: float, histograms: int) -> float:
        """One unit reaches every histogram, so the L2 sensitivity is the root of their number."""
        return noise_multiplier * math.sqrt(histograms)

    @classmethod
    def add_noise(
        cls,
        counts: Floats,
        noise_multiplier: float | Floats,
        histograms: int,
        *,
        rounds: bool = True,
    ) -> Floats:
        """With one multiplier, or each bin's. The result is rounded, lest its last bits show the noise.

        A share that is masked must be rounded in the way that secure aggregation's proof covers.
        """
        from fldp_audit.engine.randomness import SecureRandom

        stds = np.atleast_1d(noise_multiplier * cls.noise_std(1.0, histograms))
        if not stds.any():
            return counts
        grid = 2.0 ** math.floor(math.log2(stds[stds > 0].min() / _GRID_POINTS_A_DEVIATION))
        noisy = counts + stds * SecureRandom().normal(counts.shape).astype(float)
        if rounds:
            noisy = grid * np.rint(noisy / grid) + 0.0  # adding 0.0 drops the sign of a zero
        return np.asarray(noisy)
