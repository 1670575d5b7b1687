"""Adaptive clipping (Andrew et al. 2021): the clip norm follows a quantile of the units' norms."""

import math
from dataclasses import dataclass

from fldp_audit.privacy.mechanisms import NoisyCounts

MOST_UNITS_ASKED = 4096
PASSES = 16
_AT_THE_START = 6  # of those passes


@dataclass(frozen=True)
class AdaptiveClipping:
    """In each pass, every `stride`-th unit of each client adds 1 if it is within the clip norm, else -1."""

    quantile: float
    counts: NoisyCounts
    stride: int
    asked: float  # what those units' weights add up to

    def round_of(self, number: int, rounds: int) -> int:
        """The round before which that pass is made. The first few find the scale before any training."""
        later = self.counts.passes - _AT_THE_START + 1
        return max(number - _AT_THE_START + 1, 0) * rounds // later

    def next_norm(self, clip_norm: float, number: int, noisy: float) -> float:
        """The first step is at most a factor of e either way, and later ones shrink."""
        within = min(max((1 + noisy / self.asked) / 2, 0), 1)
        room = self.quantile if within < self.quantile else 1 - self.quantile
        step = (self.quantile - within) / room / math.sqrt(number + 1)
        return float(f"{clip_norm * math.exp(step):.4g}")

    def describe(self) -> str:
        return (
            f"That is where the clip norm starts. It then follows the {self.quantile:g} quantile of the"
            f" norms, by {self.counts.passes} noisy counts with σ = {self.counts.noise_multiplier:.4g},"
            " which the ε includes."
        )
