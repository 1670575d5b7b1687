"""Opacus's own per-record gradients and clipping, as the reference for our backends."""

import warnings
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fldp_audit.engine.backend import OneModelBackend, OutputGradient
from fldp_audit.engine.sampling import Batch

# Opacus provokes this on every model whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")


class OpacusReference(OneModelBackend):
    runs_batches = True
    chunk = 128

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        for layer in self.model.modules():
            if getattr(layer, "inplace", False):
                setattr(layer, "inplace", False)  # noqa: B010 (Opacus's hooks cannot take it)
        self._hooked = GradSampleModule(self.model, loss_reduction="sum", strict=False)
        self._parameters: dict[str, Any] = {
            name: self.model.get_parameter(name) for name in self.layout.shapes
        }

    def add_plain(self, total: Tensor, chunk: Batch) -> None:
        self._hooked.disable_hooks()
        super().add_plain(total, chunk)

    def add_clipped(self, total: Tensor, chunk: Batch, clip_norm: float) -> None:
        # Opacus has one clip norm for a batch, so records with different shares go separately.
        for share in chunk.shares.unique().tolist():
            features, labels, shares = (tensor[chunk.shares == share] for tensor in chunk)
            if other := self.stand_in(len(labels)):
                other.use(self.layout.weights_of(self.model))
                other.add_clipped(total, Batch(features, labels, shares), clip_norm)
                continue
            views = self.layout.views(total)
            for name, summed in self._clipped_sums(features, labels, clip_norm).items():
                views[name].add_(summed, alpha=share)

    def _clipped_sums(
        self, features: Tensor, labels: Tensor, clip_norm: float
    ) -> dict[str, Tensor]:
        self._hooked.enable_hooks()
        outputs = self._hooked(features)
        outputs.backward(self.output_gradient(outputs.detach(), labels) / clip_norm)
        used = {name: p for name, p in self._parameters.items() if p.grad_sample is not None}
        # The optimiser only clips here. Noise comes from the trainer, as for every backend.
        optimiser = DPOptimizer(
            torch.optim.SGD(used.values()),
            noise_multiplier=0,
            max_grad_norm=1.0,  # it adds 1e-6 to each norm, which a tiny clip norm would feel
            expected_batch_size=None,
            loss_reduction="sum",
        )
        # Opacus lets one NaN spread to all weights, so such a record is blanked first.
        norms = torch.stack(
            [g.reshape(len(labels), -1).norm(dim=1) for g in optimiser.grad_samples]
        )
        for gradients in optimiser.grad_samples:
            gradients[~norms.norm(dim=0).isfinite()] = 0
        optimiser.clip_and_accumulate()
        sums = {
            name: clip_norm * parameter.summed_grad.detach() for name, parameter in used.items()
        }
        optimiser.zero_grad(set_to_none=True)
        return sums
