"""FedAvg on Opacus at its best: no data loader, and torch's own fast noise."""

import warnings
from collections.abc import Sequence
from copy import deepcopy

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn


class OpacusFederation:
    def __init__(self, model: nn.Module, mode: str, batch_size: int) -> None:
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        self.model, self.batch_size = deepcopy(model), batch_size
        for layer in self.model.modules():
            if isinstance(layer, nn.ReLU):
                layer.inplace = False  # Opacus's hooks cannot take it
        settings = {
            "noise_multiplier": 1.0,
            "max_grad_norm": 1.0,
            "expected_batch_size": batch_size,
        }
        plain, self.loss = torch.optim.SGD(self.model.parameters(), lr=0.01), nn.CrossEntropyLoss()
        if mode == "hooks":
            self.private, self.optimiser = (
                GradSampleModule(self.model),
                DPOptimizer(plain, **settings),
            )
        else:
            self.private = GradSampleModuleFastGradientClipping(self.model, max_grad_norm=1.0)
            self.optimiser = DPOptimizerFastGradientClipping(plain, **settings)
            self.loss = DPLossFastGradientClipping(self.private, self.optimiser, self.loss)

    def round(
        self, features: Tensor, labels: Tensor, holdings: Sequence[Tensor], steps: int
    ) -> None:
        start = deepcopy(self.model.state_dict())
        mean = {name: torch.zeros_like(value) for name, value in start.items()}
        self.model.train()
        for own in holdings:
            self.model.load_state_dict(start)
            for _ in range(steps):
                batch = own[torch.rand(len(own), device=own.device) < self.batch_size / len(own)]
                if len(batch):
                    self.optimiser.zero_grad()
                    self.loss(self.private(features[batch]), labels[batch]).backward()
                    self.optimiser.step()
            for name, value in self.model.state_dict().items():
                mean[name] += value / len(holdings)
        self.model.load_state_dict(mean)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([self.model.eval()(chunk) for chunk in features.split(256)])
