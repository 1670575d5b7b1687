"""Dropout from the secure generator, which is also several times faster than torch's."""

import numpy as np
import torch
from torch import Tensor, nn

from fldp_audit.engine.randomness import SecureRandom

_LEVELS = 1 << 16


class SecureDropout(nn.Module):
    def __init__(self, chance: float) -> None:
        super().__init__()
        self._dropped = round(chance * _LEVELS)
        self._random = SecureRandom()

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        draws = self._random.words(values.numel() // 2 + 1, np.uint32).view(np.uint16)[
            : values.numel()
        ]
        mask = np.multiply(draws >= self._dropped, np.float32(_LEVELS / (_LEVELS - self._dropped)))
        return values * torch.from_numpy(mask).view(values.shape)


def replace_dropout(model: nn.Module) -> None:
    """In place, for plain dropout layers of a model on the CPU."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Dropout and 0 < layer.p < 0.99:
                setattr(parent, name, SecureDropout(layer.p).train(layer.training))
