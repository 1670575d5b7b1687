"""Canaries for a model that is not ours: inputs whose gradients are as far apart as they come."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.outputs import as_logits
from fldp_audit.models.building import build_model, get_factory, with_optional_arguments
from fldp_audit.verification.directions import GAIN, Aims, Directions
from fldp_audit.verification.probe import GatedLayers, Probe
from fldp_audit.verification.rig import leading_shape
from fldp_audit.verification.rows import Rows
from fldp_audit.verification.subject import Crash, crash

Model = str | nn.Module | Callable[..., nn.Module]

_MOST_STORED = 20_000_000  # entries of all candidates' gradients
_CANDIDATES, _KEPT, _AT_ONCE = 128, 32, 8
_INTERFERENCE = 0.15  # the squared cosines of one canary with all the others, added up
_FAINT_GAINS = np.geomspace(1e-2, 1e3, 6)


def built(model: Model, rows: Rows) -> nn.Module:
    """A factory takes the input shape and the number of outputs, or nothing."""
    if isinstance(model, nn.Module):
        return copy.deepcopy(model)
    return build_model(with_optional_arguments(get_factory(model)), rows.shape, rows.outputs[0], 0)


def input_shape(model: nn.Module) -> tuple[int, ...] | None:
    """It is known only where the first layer is dense."""
    first = next((e for e in model.modules() if next(e.parameters(False), None) is not None), None)
    return (first.in_features,) if isinstance(first, nn.Linear) else None


def capture(call: Callable[[], object], rows: Rows) -> tuple[nn.Module, tuple[int, ...]] | None:
    """A plain copy of the first model other than the probe that `call` gives records, and their shape."""
    found: list[tuple[nn.Module, tuple[int, ...]]] = []

    def look(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        lead = leading_shape(arguments, rows.shape)
        is_ours = any(isinstance(each, Probe | GatedLayers) for each in module.modules())
        if not (found or is_ours or lead is None) and next(module.parameters(), None) is not None:
            with suppress(RuntimeError, TypeError):  # weights under `torch.func` cannot be copied
                found.append((copy.deepcopy(module), tuple(arguments[0].shape[len(lead) :])))

    with register_module_forward_pre_hook(look), suppress(Crash):
        call()
    if not found:
        return None
    module, shape = found[0]
    unwrap = getattr(module, "to_standard_module", lambda: module)  # Opacus's wrapper
    return unwrap().cpu(), shape


class Gradients:
    """The model's own gradients at its first weights, without dropout."""

    def __init__(self, model: nn.Module, rows: Rows, shape: tuple[int, ...]) -> None:
        self._model, self._shape = copy.deepcopy(model).eval(), shape
        self._features, self._random = rows.features.flatten(1), np.random.default_rng()
        self._weights = list(self._model.parameters())
        try:
            with torch.no_grad():
                outputs = self._outputs(self._features[0])
        except Exception as failure:
            reason = str(crash(failure)).replace("The function", "The model", 1)
            raise Refusal(
                f"{reason} Its records have the shape {shape}, which --data sets."
            ) from failure
        if not any(each.requires_grad for each in self._weights):
            raise Refusal("The model has no weights to train.")
        self.output_shape = tuple(outputs.shape[1:])

    def _outputs(self, flat: Tensor) -> Tensor:
        """On a batch of two, since a model may squeeze a batch of one."""
        return as_logits(self._model(flat.reshape(self._shape).expand(2, *self._shape).clone()))

    def _direction(self, flat: Tensor, pattern: Tensor) -> Tensor | None:
        """None for an input that the model cannot take, such as a token out of range."""
        trained = [each for each in self._weights if each.requires_grad]
        try:
            with torch.enable_grad():
                value = self._outputs(flat)[0].flatten() @ pattern
                parts = iter(torch.autograd.grad(value, trained, materialize_grads=True))
        except (RuntimeError, IndexError, ValueError):
            return None
        gradient = torch.cat(
            [
                (next(parts).to_dense() if e.requires_grad else torch.zeros_like(e)).flatten()
                for e in self._weights
            ]
        )
        return gradient / gradient.norm() if 0 < gradient.norm() < torch.inf else None

    def _candidates(self, inputs: Tensor) -> tuple[Aims, Tensor]:
        width = int(np.prod(self.output_shape))
        patterns = torch.from_numpy(self._random.standard_normal((len(inputs), width), np.float32))
        patterns /= patterns.norm(dim=1, keepdim=True)
        directions = [self._direction(*each) for each in zip(inputs, patterns, strict=True)]
        kept = [place for place, each in enumerate(directions) if each is not None]
        size = sum(each.numel() for each in self._weights)
        stacked = (
            torch.stack([e for e in directions if e is not None]) if kept else torch.zeros(0, size)
        )
        return Aims(inputs[kept], patterns[kept]), stacked

    def _family(self, name: str, aims: Aims, directions: Tensor, at_once: int) -> Directions:
        matrix = directions.numpy().T
        return Directions(
            name,
            len(directions),
            lambda indices: Aims(aims.inputs[indices], aims.patterns[indices]),
            lambda updates: (updates.astype(np.float32) @ matrix).astype(float),
            False,
            at_once,
        )

    def far_apart(self) -> Directions:
        """From real rows and random inputs, each next one least like those chosen."""
        size = sum(each.numel() for each in self._weights)
        count = int(np.clip(_MOST_STORED // size, 2, _CANDIDATES))
        inputs = self._features[self._random.integers(len(self._features), size=count)].clone()
        noise = self._random.standard_normal(inputs[1::2].shape, np.float32)
        inputs[1::2] = torch.from_numpy(noise) * 3 * self._features.std()
        aims, directions = self._candidates(inputs)
        if not len(directions):
            raise Refusal("No record gives the model a gradient.")
        overlap, chosen = ((directions @ directions.T) ** 2).numpy(), [0]
        while len(chosen) < min(_KEPT, max(len(directions) // 2, 1)):
            total = overlap[chosen].sum(axis=0)
            total[chosen] = np.inf
            chosen.append(int(total.argmin()))
        among = overlap[np.ix_(chosen, chosen)]
        mean = (among.sum() - len(chosen)) / max(among.size - len(chosen), 1)
        at_once = int(np.clip(1 + _INTERFERENCE / max(mean, 1e-9), 1, min(_AT_ONCE, len(chosen))))
        kept = Aims(aims.inputs[chosen], aims.patterns[chosen]).times(GAIN)
        return self._family("gradients", kept, directions[chosen], at_once)

    def faint(self) -> list[Directions]:
        """An input of zeros at several gains. Only biases get a gradient, whose norm may be misjudged."""
        aims, directions = self._candidates(torch.zeros_like(self._features[:1]))
        gains = _FAINT_GAINS.tolist() if len(directions) else []
        return [self._family("faint-gradient", aims.times(each), directions, 1) for each in gains]
