"""The models on which the engine was tuned."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from fldp_audit.experiments.benchmarks.blocks import (
    VOCABULARY,
    AttentionPool,
    LowRank,
    Mean,
    Shape,
    Skip,
    Steps,
    Swapped,
    Words,
)

_WIDTH, _HEADS = 64, 4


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


def resnet(shape: Shape, classes: int) -> nn.Module:
    stem = nn.Conv2d(shape[0], 16, 3, padding=1, bias=False), nn.GroupNorm(4, 16), nn.ReLU()
    blocks = _Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)
    return nn.Sequential(
        *stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)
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
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.words, self.places = (
            nn.Embedding(VOCABULARY, _WIDTH),
            nn.Embedding(shape[0], _WIDTH),
        )
        self.blocks = nn.Sequential(_Attention(), _Attention(), nn.LayerNorm(_WIDTH))
        self.head = nn.Linear(_WIDTH, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        logits: Tensor = self.head(
            self.blocks(self.words(tokens.long()) + self.places(places)).mean(dim=1)
        )
        return logits


def conv1d(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(shape[0], 32, 7, padding=3),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Conv1d(32, 64, 5, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(8),
        nn.Flatten(),
        nn.Linear(512, classes),
    )


def lenet(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def dense(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(shape[0], 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1)),
        *(nn.Linear(256, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1)),
        nn.Linear(128, classes),
    )


class Gru(nn.Module):
    def __init__(self, _: Shape, classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 16)
        self.recurrent, self.head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.recurrent(self.words(tokens.long()))[0][:, -1])
        return logits


class PackedLstm(nn.Module):
    def __init__(self, _: Shape, classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.recurrent, self.head = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens.long() != 0).sum(dim=1).cpu()
        packed = pack_padded_sequence(
            self.words(tokens.long()), lengths, batch_first=True, enforce_sorted=False
        )
        logits: Tensor = self.head(self.recurrent(packed)[1][0][-1])
        return logits


class Bert(nn.Module):
    def __init__(self, _: Shape, classes: int) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes: dict[str, Any] = {"num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_labels": classes}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs positions and types with a row for each record.
        words = tokens.long()
        places = torch.arange(words.shape[1], device=words.device).repeat(len(words), 1)
        logits: Tensor = self.bert(
            words, (words != 0).long(), torch.zeros_like(words), places
        ).logits
        return logits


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
        Skip(nn.Conv1d(48, 48, 3, padding=gap, dilation=gap), nn.ReLU(), nn.Dropout(0.1))
        for gap in (1, 2, 4, 8)
    )
    return nn.Sequential(
        nn.Conv1d(shape[0], 48, 1), *blocks, Swapped(), Mean(), nn.Linear(48, classes)
    )


def text_cnn(_: Shape, classes: int) -> nn.Module:
    body = Words(64), Swapped(), nn.Conv1d(64, 100, 5), nn.ReLU(), nn.AdaptiveMaxPool1d(1)
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(0.5), nn.Linear(100, classes))


def bilstm(shape: Shape, classes: int) -> nn.Module:
    layer = nn.LSTM(shape[1], 48, num_layers=2, batch_first=True, bidirectional=True)
    return nn.Sequential(Steps(layer), Mean(), nn.Linear(96, classes))


def rnn(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        Steps(nn.RNN(shape[1], 96, batch_first=True)), Mean(), nn.Linear(96, classes)
    )


def gru_attention(_: Shape, classes: int) -> nn.Module:
    layer = nn.GRU(48, 96, batch_first=True)
    return nn.Sequential(Words(48), Steps(layer), AttentionPool(96), nn.Linear(96, classes))


def vit(shape: Shape, classes: int) -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(96, 4, 192, batch_first=True) for _ in range(3))
    patches = nn.Conv2d(shape[0], 96, 7, stride=7), nn.Flatten(2), Swapped()
    return nn.Sequential(*patches, *blocks, Mean(), nn.Linear(96, classes))


def dense_resnet(shape: Shape, classes: int) -> nn.Module:
    blocks = (
        Skip(nn.LayerNorm(128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))
        for _ in range(3)
    )
    return nn.Sequential(nn.Linear(shape[0], 128), *blocks, nn.Linear(128, classes))


def code_bag(_: Shape, classes: int) -> nn.Module:
    return nn.Sequential(Words(96), Mean(), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, classes))


def lora(_: Shape, classes: int) -> nn.Module:
    blocks = (Skip(LowRank(192, 384), nn.GELU(), LowRank(384, 192)) for _ in range(2))
    return nn.Sequential(Words(192).requires_grad_(False), *blocks, Mean(), nn.Linear(192, classes))
