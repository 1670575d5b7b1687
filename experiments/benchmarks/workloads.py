"""Models of the kinds that users bring, with made-up records of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fldp_audit.experiments.benchmarks import held_out, networks
from fldp_audit.experiments.benchmarks.blocks import VOCABULARY
from fldp_audit.models import BUILT_IN, Factory

CLASSES = 10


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
    "lenet": Workload(networks.lenet, _IMAGE, 6),
    "resnet": Workload(networks.resnet, (3, 32, 32), 2),
    "conv1d": Workload(networks.conv1d, (8, 256), 3),
    "mlp": Workload(BUILT_IN["mlp"], _IMAGE, 30),
    "dense": Workload(networks.dense, (100,), 20),
    "gru": Workload(networks.Gru, (12,), 15, sentences, 64),
    "packed-lstm": Workload(networks.PackedLstm, (32,), 6, sentences, 64),
    "transformer": Workload(networks.Transformer, (32,), 2, sentences),
    "bert": Workload(networks.Bert, (12,), 4, sentences, 64),
    "vgg": Workload(networks.vgg, (3, 32, 32), 2, batch_size=64),
    "conv3d": Workload(networks.conv3d, (1, 16, 16, 16), 2, batch_size=32),
    "tcn": Workload(networks.tcn, (12, 96), 4, batch_size=64),
    "text-cnn": Workload(networks.text_cnn, (64,), 5, sentences, 64),
    "bilstm": Workload(networks.bilstm, (24, 12), 2, batch_size=64),
    "rnn": Workload(networks.rnn, (30, 10), 8, batch_size=64),
    "gru-attention": Workload(networks.gru_attention, (24,), 3, sentences, 64),
    "vit": Workload(networks.vit, (1, 28, 28), 2, batch_size=64),
    "dense-resnet": Workload(networks.dense_resnet, (60,), 12),
    "code-bag": Workload(networks.code_bag, (40,), 15, sentences),
    "lora": Workload(networks.lora, (32,), 3, sentences, 64),
}
HELD_OUT = {
    "separable": Workload(held_out.separable, (3, 32, 32), 2, batch_size=64),
    "squeeze-excite": Workload(held_out.squeeze_excite, (3, 32, 32), 2, batch_size=64),
    "strided-cnn": Workload(held_out.strided_cnn, (3, 64, 64), 2, batch_size=64),
    "ecg-resnet": Workload(held_out.ecg_resnet, (12, 500), 2, batch_size=32),
    "cnn-lstm": Workload(held_out.cnn_lstm, (6, 128), 4, batch_size=64),
    "deep-gru": Workload(held_out.deep_gru, (48, 17), 2, batch_size=64),
    "text-lstm": Workload(held_out.text_lstm, (40,), 3, sentences, 64),
    "categories": Workload(held_out.categories, (12,), 20, sentences),
    "wide-mlp": Workload(held_out.wide_mlp, (300,), 8),
    "mixer": Workload(held_out.mixer, _IMAGE, 3, batch_size=64),
    "series-encoder": Workload(held_out.series_encoder, (24, 8), 3, batch_size=64),
    "bag-attention": Workload(held_out.bag_attention, (20, 256), 5, batch_size=32),
}
