"""Adding up what the sites release, and stepping the global model."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Floats
from fldp_audit.engine.vectors import noise_like
from fldp_audit.federation.messages import Release
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Plan


class Server:
    """FedAvg. Under central trust it adds the noise, and nothing leaves it without that."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.on_noise: Callable[[Tensor], None] | None = None  # for the witness alone

    @staticmethod
    def total(releases: Sequence[Release]) -> np.ndarray:
        first, *others = (release.values for release in releases)
        return sum(others, first.copy())

    def pool(self, counts: NoisyCounts, total: Floats, histograms: int) -> Floats:
        return counts.add_noise(total, self.plan.counts_noise(counts).server, histograms)

    def _gain(self, index: int) -> float:
        return self.plan.server_learning_rate / self.plan.total_weight(index)

    def step(self, weights: Tensor, total: Tensor, index: int) -> Tensor:
        """The next weights, from the weighted sum of the round's updates. Each row is a federation."""
        if self.plan.server_noise_std:
            noise = noise_like(total, self.plan.server_noise_std)
            if self.on_noise:
                self.on_noise(noise)
            total = total + noise
        return torch.add(weights, total, alpha=self._gain(index))

    def total_behind(self, before: Tensor, after: Tensor, index: int) -> Tensor:
        """The noisy sum that `step` was given, as anyone who sees both models can work it out."""
        return (after - before) / self._gain(index)
