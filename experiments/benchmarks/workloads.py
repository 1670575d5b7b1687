"""Models of the kinds that users bring, with made-up records of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from fldp_audit.models import BUILT_IN, Factory

CLASSES = 10
VOCABULARY, _WIDTH, _HEADS = 2000, 64, 4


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
            nn.Embedding(VOCABULARY, _WIDTH),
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


def lenet(input_shape: tuple[int, ...], n_classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, n_classes)),
    )


def dense(input_shape: tuple[int, ...], n_classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(input_shape[0], 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1)),
        *(nn.Linear(256, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1)),
        nn.Linear(128, n_classes),
    )


class Gru(nn.Module):
    def __init__(self, _: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 16)
        self.recurrent, self.head = nn.GRU(16, 32, batch_first=True), nn.Linear(32, n_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.recurrent(self.words(tokens.long()))[0][:, -1])
        return logits


class PackedLstm(nn.Module):
    def __init__(self, _: tuple[int, ...], n_classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.recurrent, self.head = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, n_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = (tokens.long() != 0).sum(dim=1).cpu()
        packed = pack_padded_sequence(
            self.words(tokens.long()), lengths, batch_first=True, enforce_sorted=False
        )
        logits: Tensor = self.head(self.recurrent(packed)[1][0][-1])
        return logits


class Bert(nn.Module):
    def __init__(self, _: tuple[int, ...], n_classes: int) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        sizes: dict[str, Any] = {"num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_labels": n_classes}
        self.bert = BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs positions and types with a row for each record.
        words = tokens.long()
        places = torch.arange(words.shape[1], device=words.device).repeat(len(words), 1)
        logits: Tensor = self.bert(
            words, (words != 0).long(), torch.zeros_like(words), places
        ).logits
        return logits


def sentences(shape: tuple[int, ...]) -> Tensor:
    """Token numbers, with zeros after a length of a quarter or more."""
    count, longest = shape
    lengths = torch.randint(longest // 4, longest + 1, (count, 1))
    return torch.randint(1, VOCABULARY, shape).float() * (torch.arange(longest) < lengths)


@dataclass(frozen=True)
class Workload:
    factory: Factory
    shape: tuple[int, ...]
    steps: int  # of a client in a round, which then takes some tenths of a second
    draw: Callable[[tuple[int, ...]], Tensor] = torch.randn
    batch_size: int = 128


_IMAGE = 1, 28, 28
TUNED_ON = {
    "cnn": Workload(BUILT_IN["cnn"], _IMAGE, 2),
    "small-cnn": Workload(BUILT_IN["small-cnn"], _IMAGE, 6),
    "lenet": Workload(lenet, _IMAGE, 6),
    "resnet": Workload(resnet, (3, 32, 32), 2),
    "conv1d": Workload(conv1d, (8, 256), 3),
    "mlp": Workload(BUILT_IN["mlp"], _IMAGE, 30),
    "dense": Workload(dense, (100,), 20),
    "gru": Workload(Gru, (12,), 15, sentences, 64),
    "packed-lstm": Workload(PackedLstm, (32,), 6, sentences, 64),
    "transformer": Workload(Transformer, (32,), 2, sentences),
    "bert": Workload(Bert, (12,), 4, sentences, 64),
}
