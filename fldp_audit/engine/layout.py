"""A model's trainable parameters as one flat vector, which is all that a client ever sends."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def in_storage_order(values: Tensor, leading: int = 0) -> Tensor:
    """Flatten all but the `leading` axes. Convolution kernels are stored channels-last."""
    if values.ndim - leading >= 3:
        values = values.movedim(leading + 1, -1)
    return values.reshape(*values.shape[:leading], -1)


def from_storage_order(flat: Tensor, shape: torch.Size) -> Tensor:
    """A view in which the last axis has that shape."""
    leading = flat.shape[:-1]
    if len(shape) < 3:
        return flat.view((*leading, *shape))
    return flat.view(*leading, shape[0], *shape[2:], shape[1]).movedim(-1, len(leading) + 1)


class Layout:
    def __init__(self, model: nn.Module) -> None:
        self.shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.spans[name] = slice(self.size, self.size + shape.numel())
            self.size += shape.numel()

    def flatten(self, tensors: Mapping[str, Tensor], leading: int = 0) -> Tensor:
        return torch.cat([in_storage_order(tensors[name], leading) for name in self.shapes], dim=-1)

    def weights_of(self, model: nn.Module) -> Tensor:
        return self.flatten(dict(model.named_parameters())).detach()

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter in its own shape, sharing memory with `flat`, whose last axis is split."""
        return {
            name: from_storage_order(flat[..., self.spans[name]], shape)
            for name, shape in self.shapes.items()
        }

    @torch.no_grad()
    def load(self, model: nn.Module, flat: Tensor) -> None:
        for name, values in self.views(flat).items():
            model.get_parameter(name).copy_(values)
