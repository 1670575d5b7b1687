"""Opacus's own per-record gradients and clipping, as the reference for our backends."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fldp_audit.engine.backend import OutputGradient
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.sampling import Batch

# Opacus provokes this on every model whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")


class OpacusReference(RecordByRecord):
    """Assumes that the model keeps the records of a batch apart, as `vetting` requires of it."""

    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self.chunk = 128
        for layer in self.model.modules():
            if getattr(layer, "inplace", False):
                setattr(layer, "inplace", False)  # noqa: B010 (Opacus's hooks cannot take it)
        self._hooked = GradSampleModule(self.model, loss_reduction="sum", strict=False)
        self._hooked.disable_hooks()

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.model(features)
        return outputs

    @torch.enable_grad()
    def addition(self, chunk: Batch, clip_norm: float | None) -> Callable[[Tensor], object]:
        added = chunk.shares.new_zeros(self.layout.size)
        views = self.layout.views(added)
        # Opacus has one clip norm for a batch, so records with different shares go separately.
        for share in chunk.shares.unique().tolist():
            features, labels, _ = (tensor[chunk.shares == share] for tensor in chunk)
            sums = (
                self._plain_sums(features, labels)
                if clip_norm is None
                else self._clipped_sums(features, labels, clip_norm)
            )
            for name, summed in sums.items():
                views[name].add_(summed, alpha=share)
        return lambda total: total.add_(added)

    def _plain_sums(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        outputs, parameters = self.model(features), list(self.parameters.values())
        seeds = self.output_gradient(outputs.detach(), labels)
        found = torch.autograd.grad(outputs, parameters, seeds, materialize_grads=True)
        return dict(zip(self.parameters, found, strict=True))

    def _clipped_sums(
        self, features: Tensor, labels: Tensor, clip_norm: float
    ) -> dict[str, Tensor]:
        for layer in self.model.modules():  # its hooks pass over a layer in evaluation mode
            layer.training |= next(layer.parameters(recurse=False), None) is not None
        self._hooked.enable_hooks()
        outputs = self._hooked(features)
        outputs.backward(self.output_gradient(outputs.detach(), labels) / clip_norm)
        self._hooked.disable_hooks()
        parameters: dict[str, Any] = self.parameters
        used = {name: p for name, p in parameters.items() if p.grad_sample is not None}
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
