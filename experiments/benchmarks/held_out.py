"""Models that were chosen after the engine was tuned. Tune on one, and it moves to `workloads`."""

import torch
from torch import Tensor, nn

from fldp_audit.experiments.benchmarks.workloads import VOCABULARY, Workload, sentences

Shape = tuple[int, ...]


class _Skip(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = x + super().forward(x)
        return total


class _Words(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, width)

    def forward(self, tokens: Tensor) -> Tensor:
        vectors: Tensor = self.table(tokens.long())
        return vectors


class _Steps(nn.Module):
    """A recurrent layer's outputs at all steps."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.layer(x)[0]
        return outputs


class _Swapped(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2)


class _Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(dim=1)


class _AttentionPool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.sum(self.score(x).softmax(dim=1) * x, dim=1)


class _LowRank(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.added = nn.Sequential(nn.Linear(inputs, 8, False), nn.Linear(8, outputs, False))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.frozen(x) + self.added(x)
        return total


def vgg(shape: Shape, classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        first, second = nn.Conv2d(inputs, outputs, 3, 1, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(2))

    head = nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, classes)
    return nn.Sequential(stage(shape[0], 16), stage(16, 32), stage(32, 64), *head)


def conv3d(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv3d(shape[0], 8, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2)),
        *(nn.Conv3d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool3d(2)),
        *(nn.Flatten(), nn.Linear(1024, classes)),
    )


def tcn(shape: Shape, classes: int) -> nn.Module:
    blocks = (
        _Skip(nn.Conv1d(48, 48, 3, padding=gap, dilation=gap), nn.ReLU(), nn.Dropout(0.1))
        for gap in (1, 2, 4, 8)
    )
    return nn.Sequential(
        nn.Conv1d(shape[0], 48, 1), *blocks, _Swapped(), _Mean(), nn.Linear(48, classes)
    )


def text_cnn(_: Shape, classes: int) -> nn.Module:
    body = _Words(64), _Swapped(), nn.Conv1d(64, 100, 5), nn.ReLU(), nn.AdaptiveMaxPool1d(1)
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.5), nn.Linear(100, classes))


def bilstm(shape: Shape, classes: int) -> nn.Module:
    layer = nn.LSTM(shape[1], 48, num_layers=2, batch_first=True, bidirectional=True)
    return nn.Sequential(_Steps(layer), _Mean(), nn.Linear(96, classes))


def rnn(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        _Steps(nn.RNN(shape[1], 96, batch_first=True)), _Mean(), nn.Linear(96, classes)
    )


def gru_attention(_: Shape, classes: int) -> nn.Module:
    layer = nn.GRU(48, 96, batch_first=True)
    return nn.Sequential(_Words(48), _Steps(layer), _AttentionPool(96), nn.Linear(96, classes))


def vit(shape: Shape, classes: int) -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(96, 4, 192, batch_first=True) for _ in range(3))
    patches = nn.Conv2d(shape[0], 96, 7, stride=7), nn.Flatten(2), _Swapped()
    return nn.Sequential(*patches, *blocks, _Mean(), nn.Linear(96, classes))


def dense_resnet(shape: Shape, classes: int) -> nn.Module:
    blocks = (
        _Skip(nn.LayerNorm(128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
        for _ in range(3)
    )
    return nn.Sequential(nn.Linear(shape[0], 128), *blocks, nn.Linear(128, classes))


def code_bag(_: Shape, classes: int) -> nn.Module:
    return nn.Sequential(_Words(96), _Mean(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, classes))


def lora(_: Shape, classes: int) -> nn.Module:
    blocks = (_Skip(_LowRank(192, 384), nn.GELU(), _LowRank(384, 192)) for _ in range(2))
    return nn.Sequential(
        _Words(192).requires_grad_(False), *blocks, _Mean(), nn.Linear(192, classes)
    )


HELD_OUT = {
    "vgg": Workload(vgg, (3, 32, 32), 2, batch_size=64),
    "conv3d": Workload(conv3d, (1, 16, 16, 16), 2, batch_size=32),
    "tcn": Workload(tcn, (12, 96), 4, batch_size=64),
    "text-cnn": Workload(text_cnn, (64,), 5, sentences, 64),
    "bilstm": Workload(bilstm, (24, 12), 2, batch_size=64),
    "rnn": Workload(rnn, (30, 10), 8, batch_size=64),
    "gru-attention": Workload(gru_attention, (24,), 3, sentences, 64),
    "vit": Workload(vit, (1, 28, 28), 2, batch_size=64),
    "dense-resnet": Workload(dense_resnet, (60,), 12),
    "code-bag": Workload(code_bag, (40,), 15, sentences),
    "lora": Workload(lora, (32,), 3, sentences, 64),
}
