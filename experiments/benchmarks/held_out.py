"""Models that were chosen after the engine was tuned. Tune on one, and it moves to `networks`."""

from torch import Tensor, nn

from fldp_audit.experiments.benchmarks.blocks import (
    AttentionPool,
    Mean,
    Shape,
    Skip,
    Steps,
    Swapped,
    Words,
)


class _Gate(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = x * super().forward(x.mean(dim=(2, 3))).sigmoid()[:, :, None, None]
        return gated


def _pooled_head(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def separable(shape: Shape, classes: int) -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs), nn.ReLU6()),
            *(nn.Conv2d(inputs, outputs, 1), nn.GroupNorm(8, outputs), nn.ReLU6()),
        )

    blocks = block(32, 64, 1), block(64, 128, 2), block(128, 128, 1)
    return nn.Sequential(nn.Conv2d(shape[0], 32, 3, 2, 1), *blocks, _pooled_head(128, classes))


def squeeze_excite(shape: Shape, classes: int) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        gate = _Gate(nn.Linear(outputs, 8), nn.SiLU(), nn.Linear(8, outputs))
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.SiLU(), gate, nn.AvgPool2d(2))

    return nn.Sequential(
        stage(shape[0], 24), stage(24, 48), stage(48, 96), _pooled_head(96, classes)
    )


def strided_cnn(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, classes)),
    )


def ecg_resnet(shape: Shape, classes: int) -> nn.Module:
    def stage() -> nn.Module:
        first, second = (nn.Conv1d(32, 32, 9, padding=4) for _ in range(2))
        block = Skip(first, nn.GroupNorm(4, 32), nn.ReLU(), nn.Dropout(0.2), second)
        return nn.Sequential(block, nn.ReLU(), nn.MaxPool1d(2))

    stem = nn.Conv1d(shape[0], 32, 15, 2, 7)
    return nn.Sequential(stem, stage(), stage(), stage(), Swapped(), Mean(), nn.Linear(32, classes))


def cnn_lstm(shape: Shape, classes: int) -> nn.Module:
    front = nn.Conv1d(shape[0], 32, 5, 2), nn.ReLU(), nn.Conv1d(32, 64, 5, 2), nn.ReLU(), Swapped()
    return nn.Sequential(
        *front, Steps(nn.LSTM(64, 64, batch_first=True)), Mean(), nn.Linear(64, classes)
    )


def deep_gru(shape: Shape, classes: int) -> nn.Module:
    layer = nn.GRU(shape[1], 64, num_layers=2, batch_first=True, dropout=0.2)
    return nn.Sequential(Steps(layer), Mean(), nn.Linear(64, classes))


def text_lstm(_: Shape, classes: int) -> nn.Module:
    layer = nn.LSTM(100, 128, batch_first=True)
    return nn.Sequential(Words(100), Steps(layer), Mean(), nn.Dropout(0.3), nn.Linear(128, classes))


def categories(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(
        *(Words(16), nn.Flatten(), nn.Linear(16 * shape[0], 200), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, classes)),
    )


def wide_mlp(shape: Shape, classes: int) -> nn.Module:
    hidden = nn.Linear(shape[0], 512), nn.ELU(), nn.Linear(512, 512), nn.ELU()
    return nn.Sequential(*hidden, nn.Linear(512, classes))


def mixer(shape: Shape, classes: int) -> nn.Module:
    def dense(width: int) -> nn.Module:
        return nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, width))

    def block() -> nn.Module:
        across = Skip(nn.LayerNorm(64), Swapped(), dense(16), Swapped())
        return nn.Sequential(across, Skip(nn.LayerNorm(64), dense(64)))

    patches = nn.Conv2d(shape[0], 64, 7, stride=7), nn.Flatten(2), Swapped()
    return nn.Sequential(*patches, block(), block(), Mean(), nn.Linear(64, classes))


def series_encoder(shape: Shape, classes: int) -> nn.Module:
    blocks = (
        nn.TransformerEncoderLayer(64, 8, 128, activation="gelu", batch_first=True, norm_first=True)
        for _ in range(2)
    )
    return nn.Sequential(nn.Linear(shape[1], 64), *blocks, Mean(), nn.Linear(64, classes))


def bag_attention(shape: Shape, classes: int) -> nn.Module:
    each = nn.Linear(shape[1], 128), nn.ReLU(), nn.Dropout(0.25)
    return nn.Sequential(*each, AttentionPool(128), nn.Linear(128, classes))
