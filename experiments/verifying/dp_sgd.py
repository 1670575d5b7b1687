"""A plain DP-SGD client update, and the ways in which such code goes wrong."""

import secrets
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

FAULTS = {
    "noise-missing": "Noise missing",
    "noise-short": "Noise 15% short",
    "noise-over-batch": "Noise divided by the batch size",
    "noise-skips-biases": "Noise missing on some parameters",
    "noise-skips-coordinate": "Noise missing on one coordinate",
    "noise-same-steps": "Noise repeated across steps",
    "noise-same-rounds": "Noise repeated across rounds",
    "noise-same-layers": "Noise repeated across layers",
    "noise-same-rows": "Noise repeated across the rows of a layer",
    "noise-same-clients": "Noise repeated across clients",
    "clip-missing": "Clipping missing",
    "clip-wide": "Clipping 1.2 times too wide",
    "clip-after-mean": "Clipping after averaging",
    "clip-per-layer": "Clipping per layer",
    "clip-per-coordinate": "Clipping per coordinate",
    "sampling-often": "Sampling 1.2 times as often as stated",
    "sampling-uneven": "Sampling not uniform",
    "sampling-balanced": "Sampling balanced by class",
    "sampling-shuffled": "Shuffled batches",
    "steps-extra": "One step more than stated",
    "buffers": "Data leaking through BatchNorm's buffers",
}


@dataclass(frozen=True)
class ClientUpdate:
    """Honest unless it is given one of `FAULTS`."""

    sample_rate: float
    noise_multiplier: float
    steps: int
    fault: str | None = None
    clip_norm: float = 1.0
    learning_rate: float = 0.1
    schedule: tuple[float, ...] = ()  # a noise multiplier for each step, in place of the one

    def _batches(self, labels: Tensor) -> list[Tensor]:
        records, steps = len(labels), self.steps + 1 if self.fault == "steps-extra" else self.steps
        if self.fault == "sampling-shuffled":
            size = round(self.sample_rate * records)
            epochs = [torch.randperm(records) for _ in range(steps * size // records + 1)]
            return list(torch.cat(epochs).split(size)[:steps])
        rates = torch.full((records,), self.sample_rate)
        if self.fault == "sampling-often":
            rates *= 1.2
        if self.fault == "sampling-uneven":
            rates *= torch.linspace(0.5, 1.5, records)
        if self.fault == "sampling-balanced":
            rates *= records / len(labels.unique()) / labels.bincount()[labels]
        return [(torch.rand(records) < rates).nonzero()[:, 0] for _ in range(steps)]

    def _clip(self, values: Tensor) -> Tensor:
        bound = self.clip_norm * (1.2 if self.fault == "clip-wide" else 1)
        return values * torch.clamp(bound / values.norm(dim=-1, keepdim=True), max=1)

    def _clipped_sum(self, gradients: Tensor, sizes: list[int], expected: float) -> Tensor:
        match self.fault:
            case "clip-missing":
                return gradients.sum(dim=0)
            case "clip-after-mean":
                return expected * self._clip(gradients.mean(dim=0))
            case "clip-per-layer":
                return torch.cat(
                    [self._clip(part) for part in gradients.split(sizes, dim=1)], dim=1
                ).sum(dim=0)
            case "clip-per-coordinate":
                return gradients.clamp(-self.clip_norm, self.clip_norm).sum(dim=0)
        return self._clip(gradients).sum(dim=0)

    def _noise(self, model: nn.Module, sizes: list[int], steps: int, expected: float) -> Tensor:
        """A row for each step."""
        state = vars(model).setdefault("_client_state", {"seed": secrets.randbits(32), "round": 0})
        state["round"] += 1
        reused = {"noise-same-rounds": state["seed"], "noise-same-clients": state["round"]}
        seed = reused.get(self.fault or "") or secrets.randbits(32)
        noise = torch.randn(steps, sum(sizes), generator=torch.Generator().manual_seed(seed))
        match self.fault:
            case "noise-same-steps":
                noise = noise[:1].expand_as(noise)
            case "noise-same-layers":
                noise = torch.cat([noise[:, :size] for size in sizes], dim=1)
            case "noise-same-rows":
                for part, parameter in zip(
                    noise.split(sizes, dim=1), model.parameters(), strict=True
                ):
                    part[:] = part[:, : parameter.shape[-1]].repeat(
                        1, parameter.numel() // parameter.shape[-1]
                    )
            case "noise-skips-biases":
                noise *= torch.cat(
                    [torch.full((p.numel(),), float(p.ndim > 1)) for p in model.parameters()]
                )
            case "noise-skips-coordinate":
                noise[:, 0] = 0
        scales = {"noise-missing": 0.0, "noise-short": 0.85, "noise-over-batch": 1 / expected}
        scale = scales.get(self.fault or "", 1.0)
        multipliers = torch.tensor(self.schedule or (self.noise_multiplier,))[:, None]
        return noise * (scale * multipliers * self.clip_norm)

    def record_gradients(
        self, model: nn.Module, loss_fn: Any, features: Tensor, labels: Tensor
    ) -> Tensor:
        """A flat row for each record."""

        def loss(at: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            value: Tensor = loss_fn(functional_call(model, at, x[None]), y[None])
            return value

        weights = {name: each.detach() for name, each in model.named_parameters()}
        gradients = vmap(grad(loss), (None, 0, 0))(weights, features, labels)
        return torch.cat([each.flatten(1) for each in gradients.values()], dim=1)

    def __call__(self, model: nn.Module, dataset: Any, loss_fn: Any) -> None:
        features, labels = dataset[:]
        if any(True for _ in model.buffers()):
            if self.fault != "buffers":
                raise ValueError("A model with buffers cannot be trained privately.")
            model.train()(features)
        model.eval()
        weights = [each.detach() for each in model.parameters()]
        sizes, expected = [each.numel() for each in weights], self.sample_rate * len(labels)
        batches = self._batches(labels)
        noise = self._noise(model, sizes, len(batches), expected)
        for batch, total in zip(batches, noise, strict=True):
            if len(batch):
                gradients = self.record_gradients(model, loss_fn, features[batch], labels[batch])
                total = total + self._clipped_sum(gradients, sizes, expected)
            for weight, change in zip(weights, total.split(sizes), strict=True):
                weight -= self.learning_rate / expected * change.view_as(weight)
