"""Parts of the benchmark's models."""

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
VOCABULARY = 2000


class Skip(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = x + super().forward(x)
        return total


class Words(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, width)

    def forward(self, tokens: Tensor) -> Tensor:
        vectors: Tensor = self.table(tokens.long())
        return vectors


class Steps(nn.Module):
    """A recurrent layer's outputs at all steps."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layer(x)[0]
        return outputs


class Swapped(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(dim=1)


class AttentionPool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.sum(self.score(x).softmax(dim=1) * x, dim=1)


class LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.added = nn.Sequential(nn.Linear(inputs, 8, False), nn.Linear(8, outputs, False))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.frozen(x) + self.added(x)
        return total
