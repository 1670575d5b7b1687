"""The user's model as the attacks need it. It is never trained privately, so no layer is refused."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.outputs import as_logits
from fldp_audit.external.labels import Labels
from fldp_audit.external.weights import load_weights
from fldp_audit.models import build_model, get_factory
from fldp_audit.models.building import with_optional_arguments
from fldp_audit.schema import Classification, Task

Source = nn.Module | Callable[..., nn.Module] | str
Kind = Literal["logits", "probabilities", "numbers"]

_VALUES_AT_ONCE = 1 << 17
_ROWS_PROBED = 512
_LEAST_CHANCE = 1e-30


def _own_copy(model: nn.Module) -> nn.Module:
    try:
        model = deepcopy(model)
    except Exception as failure:
        raise Refusal(
            f"The model cannot be copied ({type(failure).__name__}: {failure}). Save its weights,"
            " and pass them with a function that builds it."
        ) from failure
    unwrap = getattr(model, "to_standard_module", None)  # Opacus's hooks would disturb the attacks
    return unwrap() if unwrap else model


def load_model(
    source: Source, weights: Path | None, input_shape: tuple[int, ...], outputs: int
) -> nn.Module:
    """A module of our own, on the CPU. A factory is called without arguments if it can be."""
    if isinstance(source, nn.Module):
        model = _own_copy(source)
    elif not callable(source) and not isinstance(source, str):
        raise Refusal(f"The model must be a torch.nn.Module, not a {type(source).__name__}.")
    elif weights is None:
        raise Refusal("A model that is built anew needs its trained weights. Give `weights`.")
    else:
        factory = with_optional_arguments(get_factory(source))
        model = build_model(factory, input_shape, outputs, seed=0)
    model = model.cpu().float().eval()
    if weights is not None:
        load_weights(model, weights)
    if next(model.parameters(), None) is None:
        raise Refusal("The model has no parameters.")
    return model.requires_grad_()


def probe(model: nn.Module, inputs: Tensor) -> tuple[Tensor, bool]:
    """The outputs (rows, outputs) for some rows, and whether the model takes whole numbers."""
    some, failures = inputs[:: len(inputs) // _ROWS_PROBED + 1], []
    for takes_whole in (False, True) if some.equal(some.round()) else (False,):
        try:
            with torch.no_grad():
                outputs = as_logits(model(some.long() if takes_whole else some.clone()))
        except Exception as failure:
            failures.append(f"{type(failure).__name__}: {failure}")
            continue
        if outputs.ndim > 2 or outputs.shape[:1] != (len(some),):
            raise Refusal(
                f"For {len(some):,} rows the model returns shape {tuple(outputs.shape)}. It must"
                " return shape (rows, outputs)."
            )
        if outputs.isnan().any():
            raise Refusal("The model returns NaN for some rows. Check their preprocessing.")
        return outputs.reshape(len(some), -1), takes_whole
    raise Refusal(
        f"The model fails on rows of shape {tuple(inputs.shape[1:])} ({failures[0]}). Give --drop"
        " for a column that it does not take, or --preprocess to make its inputs as training did."
    )


def kind_of(outputs: Tensor, task: Task) -> Kind:
    """The logarithms of probabilities are logits too."""
    if not isinstance(task, Classification):
        return "numbers"
    adds_up = outputs.shape[1] == 1 or (outputs.sum(dim=1) - 1).abs().max() < 1e-4
    return "probabilities" if adds_up and outputs.min() >= 0 and outputs.max() <= 1 else "logits"


class Adapted(nn.Module):
    """Gives a logit for each class, or a number on the scale of the `labels`."""

    def __init__(self, own: nn.Module, kind: Kind, labels: Labels, takes_whole: bool) -> None:
        super().__init__()
        self.own, self.kind, self.takes_whole = own, kind, takes_whole
        self._centre, self._scale = labels.centre, labels.scale

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = as_logits(self.own(inputs.long() if self.takes_whole else inputs))
        outputs = outputs.reshape(len(inputs), -1)
        if self.kind == "numbers":
            return (outputs - self._centre) / self._scale
        if outputs.shape[1] == 1:
            other = 0 * outputs if self.kind == "logits" else 1 - outputs
            outputs = torch.cat((other, outputs), dim=1)
        return outputs if self.kind == "logits" else outputs.clamp(min=_LEAST_CHANCE).log()


class TheirModel:
    """A `Predictor`. Parameters that need no gradient, and all buffers, keep their final values."""

    def __init__(self, model: Adapted, task: Task) -> None:
        self.model, self.layout, self.task = model.eval(), Layout(model), task
        self.final, self.output_gradient = self.layout.weights_of(model), task.output_gradient
        self._spare = deepcopy(model)

    def flatten(self, tensors: dict[str, Tensor]) -> Tensor:
        """From tensors under the user's names."""
        own = {name: tensors[name.removeprefix("own.")].float() for name in self.layout.shapes}
        return self.layout.flatten(own)

    @torch.no_grad()
    def predict(self, weights: Tensor, features: Tensor) -> Tensor:
        chunks, found = features.split(max(_VALUES_AT_ONCE // features[0].numel(), 2)), []
        for each in weights:
            self.layout.load(self._spare, each)
            try:
                found.append(torch.cat([self._spare(chunk.clone()) for chunk in chunks]))
            except Exception as failure:
                raise Refusal(
                    f"The model fails on some rows: {type(failure).__name__}: {failure}"
                ) from failure
        return torch.stack(found)

    def gradient(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """The sum over these records."""
        self.layout.load(self._spare, weights)
        parameters = [self._spare.get_parameter(name) for name in self.layout.shapes]
        loss = self.task.losses(self._spare(features.clone()), labels).sum()
        found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return self.layout.flatten(dict(zip(self.layout.shapes, found, strict=True)))
