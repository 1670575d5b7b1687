"""Opacus's recurrent layers loop in Python. Torch's own compute the same, and have rules here."""

from dataclasses import dataclass
from typing import Any

from torch import nn

_TORCHS = {"DPRNN": nn.RNN, "DPGRU": nn.GRU, "DPLSTM": nn.LSTM}
_SETTINGS = "input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional"


@dataclass
class _Forward:
    """It hides the layer from `modules()`, so that the weights keep their names."""

    layer: nn.Module

    def __call__(self, input: Any, state_init: Any = None) -> Any:
        return self.layer(input, state_init)


def use_torchs_recurrent_layers(model: nn.Module) -> None:
    """In place. A layer with dropout is left alone, since Opacus applies that otherwise."""
    for layer in model.modules():
        kind = type(layer)
        if (
            kind.__module__ == "opacus.layers.dp_rnn"
            and kind.__name__ in _TORCHS
            and not layer.dropout
        ):
            settings = {name: getattr(layer, name) for name in _SETTINGS}
            if kind.__name__ == "DPRNN":
                settings["nonlinearity"] = layer.get_submodule("l0").nonlinearity
            same = _TORCHS[kind.__name__](**settings)
            for name, _ in list(same.named_parameters()):
                setattr(same, name, getattr(layer, name))
            layer.forward = _Forward(same)
