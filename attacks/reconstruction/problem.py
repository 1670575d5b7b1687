"""One update as its observer has it, and the model's arithmetic on guessed records."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fldp_audit.attacks.reconstruction.domain import Domain
from fldp_audit.engine.layout import Layout
from fldp_audit.schema import Classification, Task


class Guesses(NamedTuple):
    records: Tensor  # flat
    labels: Tensor
    exact: int = 0  # how many of them the algebra vouches for
    failure: Exception | None = None  # of gradient matching, which left the other records unguessed


class DenseLayer(NamedTuple):
    name: str  # of its weight
    bias: str | None
    module: nn.Linear


@dataclass(frozen=True)
class Problem:
    """`gradient` is about the sum of the records' gradients at `weights`. Nothing here says who they are."""

    model: nn.Module
    task: Task
    domain: Domain
    weights: Tensor
    gradient: Tensor
    rows: int  # as expected
    is_scaled: bool  # each record's part, by clipping or otherwise

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.model)

    @cached_property
    def loaded(self) -> nn.Module:
        model = deepcopy(self.model).cpu().eval()
        self.layout.load(model, self.weights)
        return model

    @property
    def classes(self) -> int:
        return self.task.outputs if isinstance(self.task, Classification) else 0

    def outputs(self, records: Tensor) -> Tensor:
        outputs: Tensor = self.loaded(records.view(-1, *self.domain.shape).clone())
        return outputs

    def inputs_of(self, records: Tensor) -> list[tuple[DenseLayer, Tensor]]:
        """Each trained dense layer that sees a record once, in order, with what it sees."""
        seen: list[tuple[DenseLayer, Tensor]] = []
        hooks = []
        for name, layer in self.loaded.named_modules():
            weight, bias = (f"{name}.{each}".lstrip(".") for each in ("weight", "bias"))
            if type(layer) is nn.Linear and weight in self.layout.shapes:
                dense = DenseLayer(weight, bias if bias in self.layout.shapes else None, layer)
                hooks.append(
                    layer.register_forward_pre_hook(
                        lambda _, given, own=dense: seen.append((own, given[0]))
                    )
                )
        try:
            self.outputs(records)
        finally:
            for hook in hooks:
                hook.remove()
        names = [layer.name for layer, _ in seen]
        return [
            (layer, each) for layer, each in seen if each.ndim == 2 and names.count(layer.name) == 1
        ]

    def gradient_of(self, layer: DenseLayer) -> Tensor:
        """With the bias as one more input."""
        named = self.layout.views(self.gradient)
        return (
            torch.cat((named[layer.name], named[layer.bias][:, None]), 1)
            if layer.bias
            else named[layer.name]
        )

    @torch.enable_grad()
    def errors_at(self, layer: DenseLayer, records: Tensor, labels: Tensor) -> Tensor:
        """Each record's gradient with respect to that layer's outputs."""
        edges: list[GradientEdge] = []
        own = self.loaded.get_submodule(layer.name.rpartition(".")[0])
        with own.register_forward_hook(
            lambda *call: edges.append(get_gradient_edge(call[2])), prepend=True
        ):
            outputs = self.outputs(records)
        return torch.autograd.grad(
            outputs, edges, self.task.output_gradient(outputs.detach(), labels)
        )[0]

    @torch.enable_grad()
    def own_gradients(self, records: Tensor, labels: Tensor) -> Tensor:
        """A row for each record."""
        parameters, found = [self.loaded.get_parameter(name) for name in self.layout.shapes], []
        for record, label in zip(records, labels, strict=True):
            outputs = self.outputs(record)
            seeds = self.task.output_gradient(outputs.detach(), label[None])
            own = torch.autograd.grad(outputs, parameters, seeds, materialize_grads=True)
            found.append(self.layout.flatten(dict(zip(self.layout.shapes, own, strict=True))))
        return torch.stack(found)

    @torch.no_grad()
    def likely_labels(self, rows: int) -> Tensor:
        """From the last layer: its bias's gradient is the sum of the predicted chances less the labels."""
        if not self.classes:
            return self.task.made_up_labels(torch.arange(rows))
        sample = self.domain.sample[:512]
        counts = rows * self.outputs(sample).softmax(dim=1).mean(dim=0).nan_to_num(1 / self.classes)
        layers = self.inputs_of(sample[:2])
        if layers and (last := layers[-1][0]).bias:
            errors = self.gradient_of(last)[:, -1]
            if self.classes == 2 and len(errors) == 1:  # the log odds of the second class
                errors = torch.cat((-errors, errors))
            if len(errors) == self.classes:
                counts = (counts - errors).clamp(min=1e-6)
        shares = (counts / counts.sum()).cumsum(dim=0)
        return torch.searchsorted(shares, (torch.arange(rows) + 0.5) / rows).clamp(
            max=self.classes - 1
        )
