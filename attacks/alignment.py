"""How much of each candidate's gradient is in an update.

Gradients of different records point in much the same few directions, and a plain inner product
sees little else. So both are whitened first, which brings out what is peculiar to one record. The
covariance is taken in each linear layer's Kronecker eigenbasis (George et al. 2018), and the
privacy noise is added to it.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fldp_audit.attacks.predictor import Predictor
from fldp_audit.attacks.views import SeenRound

_WIDEST_ROTATION = 1100  # beyond this, coordinates are scaled but not decorrelated
_DAMPING = 1e-3
_ROWS_AT_ONCE = 512


class _Rotated(NamedTuple):
    original: Tensor
    basis: Tensor | None
    values: Tensor


def _rotate(values: Tensor) -> _Rotated:
    if values.shape[1] > _WIDEST_ROTATION:
        return _Rotated(values, None, values)
    moment = (values.T @ values).double()
    basis = torch.linalg.eigh(moment / moment.trace().clamp(min=1e-300)).eigenvectors.float()
    return _Rotated(values, basis, values @ basis)


class Aligner:
    """Covers the linear layers that are applied once to each record."""

    def __init__(
        self, trainer: Predictor, features: Tensor, labels: Tensor, clip_norm: float | None
    ) -> None:
        self._model, self._layout = deepcopy(trainer.model).eval(), trainer.layout
        # A record on which the model fails has no gradient, and another takes its place in the batch.
        weights = self._layout.weights_of(self._model)[None]
        self._works = ~trainer.predict(weights, features)[0].isnan().any(dim=1)
        if not self._works.all():
            features = features.clone()
            features[~self._works] = features[self._works.int().argmax()].clone()
        self._features, self._labels, self._clip_norm = features, labels, clip_norm
        self._output_gradient = trainer.output_gradient
        self._inputs: dict[str, _Rotated] = {}
        self._calls: dict[str, list[tuple[Tensor, torch.autograd.graph.GradientEdge]]] = {}
        for name, layer in self._model.named_modules():
            prefix = f"{name}." if name else ""
            if type(layer) is nn.Linear and f"{prefix}weight" in self._layout.shapes:
                layer.register_forward_hook(
                    lambda _, inputs, output, prefix=prefix: self._note(prefix, inputs[0], output),
                    prepend=True,  # before any hook that reshapes the whole model's outputs
                )

    def _note(self, prefix: str, inputs: Tensor, output: Tensor) -> None:
        if inputs.ndim == 2 and output.requires_grad:
            self._calls.setdefault(prefix, []).append((inputs.detach(), get_gradient_edge(output)))

    def _factors(self, weights: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's inputs and output gradients, whose outer product is a record's gradient."""
        self._layout.load(self._model, weights)
        found: dict[str, list[tuple[Tensor, Tensor]]] = {}
        rows = self._features, self._labels, self._works
        for features, labels, works in zip(*(e.split(_ROWS_AT_ONCE) for e in rows), strict=True):
            self._calls = {}
            logits = self._model(features.clone())
            calls = {
                name: each[0]
                for name, each in self._calls.items()
                if len(each) == 1 and len(each[0][0]) == len(labels)
            }
            if calls:
                seeds = self._output_gradient(logits.detach(), labels) * works[:, None]
                gradients = torch.autograd.grad(
                    logits, [edge for _, edge in calls.values()], seeds, allow_unused=True
                )
                for (name, (inputs, _)), gradient in zip(calls.items(), gradients, strict=True):
                    if gradient is not None:
                        found.setdefault(name, []).append(
                            (inputs.nan_to_num(0, 0, 0), gradient.nan_to_num(0, 0, 0))
                        )
        whole = {
            name: parts
            for name, parts in found.items()
            if sum(len(a) for a, _ in parts) == len(self._labels)
        }
        return {
            name: (torch.cat([a for a, _ in parts]), torch.cat([g for _, g in parts]))
            for name, parts in whole.items()
        }

    def _layers(self, seen: SeenRound, updates: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Inputs, output gradients and updates of each layer, in its eigenbasis."""
        factors, named = self._factors(seen.before), self._layout.views(updates)
        if self._clip_norm and factors:
            squares = torch.stack(
                [a.square().sum(1) * g.square().sum(1) for a, g in factors.values()]
            )
            scale = (self._clip_norm / squares.sum(dim=0).sqrt()).clamp(max=1)[:, None]
            factors = {name: (a, g * scale) for name, (a, g) in factors.items()}
        for name, (inputs, gradients) in factors.items():
            if name not in self._inputs or not self._inputs[name].original.equal(inputs):
                self._inputs[name] = _rotate(inputs)  # the first layer's never change
            right, left, change = self._inputs[name], _rotate(gradients), named[f"{name}weight"]
            change = change if right.basis is None else change @ right.basis
            yield right.values, left.values, change if left.basis is None else left.basis.T @ change

    def evidence(self, seen: SeenRound) -> tuple[Tensor, Tensor]:
        """The whitened inner products (updates, candidates), and each candidate's whitened squared length.

        Each update is first compared with the mean of the round's others, as in FedMIA (Zhu et al. 2024).
        """
        updates = seen.updates - seen.updates.mean(dim=0) if len(seen.updates) > 2 else seen.updates
        products, lengths = (
            updates.new_zeros(len(updates), len(self._labels)),
            updates.new_zeros(len(self._labels)),
        )
        for inputs, gradients, change in self._layers(seen, updates):
            squared_inputs, squared_gradients = inputs.square(), gradients.square()
            shape = squared_gradients.T @ squared_inputs
            from_data = (change.square().mean() - seen.noise**2).clamp(min=0)
            variance = (
                from_data * (shape / shape.mean().clamp(min=1e-30) + _DAMPING)
                + seen.noise**2
                + 1e-30
            )
            for row, whitened in enumerate(change / variance):
                products[row] -= ((inputs @ whitened.T) * gradients).sum(dim=1)
            lengths += ((squared_inputs @ variance.reciprocal().T) * squared_gradients).sum(dim=1)
        return products.nan_to_num(0, 0, 0), lengths.nan_to_num(0, 0, 0)
