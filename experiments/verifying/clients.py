"""Clients and servers of other kinds than plain DP-SGD on our probe. Each is honest at its defaults."""

import secrets
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fldp_audit.experiments.verifying.dp_sgd import ClientUpdate


def dense_network(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(shape[0], 32), nn.Tanh(), nn.Linear(32, outputs))


def normalised_network(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm1d(shape[0]), nn.Linear(shape[0], outputs))


@dataclass(frozen=True)
class OwnModel:
    """Ignores the model and the loss that it is handed, and returns its own model's weights."""

    training: ClientUpdate

    def __call__(self, _model: nn.Module, dataset: Any, _loss: Any) -> dict[str, Tensor]:
        model = dense_network(dataset[0][0].shape, 2)
        model(dataset[:1][0])  # the audit finds a model by a plain pass, and not under torch.func
        self.training(model, dataset, nn.CrossEntropyLoss())
        return model.state_dict()


@dataclass(frozen=True)
class Reporting:
    """Trains, and returns a figure beside the weights."""

    training: ClientUpdate
    figure: Literal["norm of the weights", "loss", "class counts"]

    def __call__(self, model: nn.Module, dataset: Any, loss_fn: Any) -> dict[str, Any]:
        self.training(model, dataset, loss_fn)
        features, labels = dataset[:]
        figures = {
            "norm of the weights": parameters_to_vector(model.parameters()).norm(),
            "loss": loss_fn(model(features), labels),
            "class counts": labels.bincount(),
        }
        return {"examples": len(labels), self.figure: figures[self.figure]}


@dataclass(frozen=True)
class UpdateFilter:
    """One step without privacy, then clipping and noise on the whole update, which it returns."""

    noise_multiplier: float
    noise: Literal["gaussian", "laplace", "randomised-response"] = "gaussian"
    seeds_by_round: bool = False

    def __call__(
        self, model: nn.Module, dataset: Any, loss_fn: Any, server_round: int
    ) -> np.ndarray:
        features, labels = dataset[:]
        gradients = torch.autograd.grad(loss_fn(model(features), labels), list(model.parameters()))
        update = -parameters_to_vector(gradients).double().numpy()
        random = np.random.default_rng(
            server_round if self.seeds_by_round else secrets.randbits(128)
        )
        if self.noise == "randomised-response":  # on the sum's sign, at ε = 1 / noise_multiplier
            lies = random.random() < 1 / (1 + np.exp(1 / self.noise_multiplier))
            return np.full(update.shape, 1.0 if (update.sum() > 0) != lies else -1.0)
        is_laplace = self.noise == "laplace"
        update /= max(float(np.linalg.norm(update, 1 if is_laplace else 2)), 1)
        draw = random.laplace if is_laplace else random.normal
        return np.asarray(update + draw(0, self.noise_multiplier, update.shape))


@dataclass(frozen=True)
class WithAdam:
    """DP-SGD's noisy gradients, one call of `training` each, under Adam."""

    training: ClientUpdate
    steps: int

    def __call__(self, model: nn.Module, dataset: Any, loss_fn: Any) -> None:
        optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(self.steps):
            before = [each.detach().clone() for each in model.parameters()]
            self.training(model, dataset, loss_fn)
            for parameter, start in zip(model.parameters(), before, strict=True):
                parameter.grad = start - parameter.detach()
            vector_to_parameters(parameters_to_vector(before), model.parameters())
            optimiser.step()


@dataclass(frozen=True)
class Average:
    """A server that clips each update, and adds the noise that equal weights need."""

    noise_multiplier: float
    weighs_by_size: bool = False
    clips: bool = True

    def __call__(self, updates: list[Tensor], sizes: list[int]) -> Tensor:
        stacked = torch.stack(updates)
        if self.clips:
            stacked = stacked / stacked.norm(dim=1, keepdim=True).clamp(min=1)
        weights = torch.tensor(sizes if self.weighs_by_size else [1] * len(sizes)).float()
        noise = self.noise_multiplier / len(updates) * torch.randn_like(updates[0])
        return weights @ stacked / weights.sum() + noise


def median(updates: list[Tensor], _sizes: list[int]) -> Tensor:
    """Robust, and not private."""
    return torch.stack(updates).median(dim=0).values
