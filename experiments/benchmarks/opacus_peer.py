"""FedAvg on Opacus at its best, with no data loader and torch's own fast noise; or on plain PyTorch."""

import warnings
from collections.abc import Sequence
from copy import deepcopy

import torch
from opacus import GradSampleModule, layers
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from opacus.validators import ModuleValidator
from torch import Tensor, nn

_RECURRENT = {nn.RNN: layers.DPRNN, nn.GRU: layers.DPGRU, nn.LSTM: layers.DPLSTM}
_SETTINGS = "num_layers", "bias", "batch_first", "dropout", "bidirectional"


def _for_opacus(layer: nn.Module) -> nn.Module:
    """With its own layers in the place of those that it cannot take."""
    if isinstance(layer, nn.RNNBase):
        settings = {name: getattr(layer, name) for name in _SETTINGS}
        layer = _RECURRENT[type(layer)](layer.input_size, layer.hidden_size, **settings)
    elif isinstance(layer, nn.MultiheadAttention):
        layer = ModuleValidator.fix(layer)
    elif isinstance(layer, nn.ReLU):
        layer.inplace = False  # its hooks cannot take it
    else:
        for name, child in layer.named_children():
            setattr(layer, name, _for_opacus(child))
    return layer


class OpacusFederation:
    """`mode` is hooks, ghost or plain, which has no privacy."""

    def __init__(self, model: nn.Module, mode: str, batch_size: int) -> None:
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        device, model = next(model.parameters()).device, deepcopy(model)
        self.model = self.private = model if mode == "plain" else _for_opacus(model).to(device)
        self.batch_size, self.loss = batch_size, nn.CrossEntropyLoss()
        self.optimiser = torch.optim.SGD(
            [p for p in model.parameters() if p.requires_grad], lr=0.01
        )
        settings = {
            "noise_multiplier": 1.0,
            "max_grad_norm": 1.0,
            "expected_batch_size": batch_size,
        }
        if mode == "hooks":
            self.private = GradSampleModule(model, strict=False)
            self.optimiser = DPOptimizer(self.optimiser, **settings)
        elif mode == "ghost":
            self.private = GradSampleModuleFastGradientClipping(
                model, strict=False, max_grad_norm=1.0
            )
            self.optimiser = DPOptimizerFastGradientClipping(self.optimiser, **settings)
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
