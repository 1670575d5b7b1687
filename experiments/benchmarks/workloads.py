"""Models of the kinds that users bring, with made-up records of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fldp_audit.models import BUILT_IN, Factory

CLASSES = 10
_VOCABULARY, _WIDTH, _HEADS = 2000, 64, 4


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.GroupNorm(4, outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.GroupNorm(4, outputs),
        )
        self.shortcut = (
            nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


def resnet(input_shape: tuple[int, ...], n_classes: int) -> nn.Module:
    stem = nn.Conv2d(input_shape[0], 16, 3, padding=1, bias=False), nn.GroupNorm(4, 16), nn.ReLU()
    blocks = _Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)
    return nn.Sequential(
        *stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, n_classes)
    )


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(
            functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )
        mixed: Tensor = x + self.feed(x)
        return mixed


class Transformer(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.words, self.places = (
            nn.Embedding(_VOCABULARY, _WIDTH),
            nn.Embedding(input_shape[0], _WIDTH),
        )
        self.blocks = nn.Sequential(_Attention(), _Attention(), nn.LayerNorm(_WIDTH))
        self.head = nn.Linear(_WIDTH, n_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        logits: Tensor = self.head(
            self.blocks(self.words(tokens.long()) + self.places(places)).mean(dim=1)
        )
        return logits


def conv1d(input_shape: tuple[int, ...], n_classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(input_shape[0], 32, 7, padding=3),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(8),
        nn.Flatten(),
        nn.Linear(512, n_classes),
    )


@dataclass(frozen=True)
class Workload:
    factory: Factory
    shape: tuple[int, ...]
    steps: int  # a client, in the round that is timed
    draw: Callable[[tuple[int, ...]], Tensor] = torch.randn


_IMAGE = 1, 28, 28
WORKLOADS = {
    "cnn": Workload(BUILT_IN["cnn"], _IMAGE, 4),
    "small-cnn": Workload(BUILT_IN["small-cnn"], _IMAGE, 24),
    "mlp": Workload(BUILT_IN["mlp"], _IMAGE, 47),
    "resnet": Workload(resnet, (3, 32, 32), 3),
    "transformer": Workload(
        Transformer, (32,), 8, lambda shape: torch.randint(_VOCABULARY, shape).float()
    ),
    "conv1d": Workload(conv1d, (8, 256), 12),
}
