"""Shadow models without the user's recipe: their architecture, trained by Adam on halves of the rows."""

import math
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fldp_audit.attacks import Shadows
from fldp_audit.attacks.shadows import inclusions
from fldp_audit.auditing.games import Skipped
from fldp_audit.common.progress import Progress
from fldp_audit.external.model import TheirModel

_BATCH, _LEARNING_RATE = 64, 3e-3
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 200
# Work in seconds, so that the result does not depend on the clock.
_SECONDS_A_SHADOW = 2.5
_SECONDS_A_STEP, _SECONDS_A_FLOP, _SECONDS_A_WEIGHT = 6e-4, 3e-11, 5e-9


def _affordable_steps(target: TheirModel, features: Tensor, labels: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        target.gradient(target.final, features[:_BATCH], labels[:_BATCH])
    work = _SECONDS_A_FLOP * counter.get_total_flops() + _SECONDS_A_WEIGHT * len(target.final)
    return int(_SECONDS_A_SHADOW / (_SECONDS_A_STEP + work))


def _fit(target: TheirModel, weights: Tensor, features: Tensor, labels: Tensor) -> float:
    outputs = target.predict(weights[None], features)
    return float(target.task.membership_signal(outputs, labels).median())


def _trained(
    target: TheirModel, features: Tensor, labels: Tensor, fit: float, epochs: int
) -> Tensor:
    """It stops when it fits its own rows as the target fits all of them."""
    model = deepcopy(target.model).train()
    for layer in model.modules():
        own = list(layer.parameters(recurse=False))
        if next(layer.buffers(recurse=False), None) is not None:
            layer.training = False  # its predictions will use the target's buffers
        elif own and all(e.requires_grad for e in own) and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    optimiser = torch.optim.Adam([e for e in model.parameters() if e.requires_grad], _LEARNING_RATE)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(math.ceil(len(labels) / _BATCH)):
            optimiser.zero_grad()
            target.task.losses(model(features[batch]), labels[batch]).mean().backward()
            optimiser.step()
        weights = target.layout.weights_of(model).nan_to_num(0, 0, 0)
        if _fit(target, weights, features, labels) >= fit:
            break
    return weights


def train_shadows(
    target: TheirModel,
    features: Tensor,
    labels: Tensor,
    count: int,
    random: np.random.Generator,
    progress: Progress,
) -> Shadows:
    """They are not told who is a member, so a poor recipe weakens an attack and never makes a leak."""
    epochs = _affordable_steps(target, features, labels) // math.ceil(len(labels) / 2 / _BATCH)
    if epochs < _FEWEST_EPOCHS:
        raise Skipped("The model is too large to train shadow models of it here.")
    included, finals = inclusions(count, len(labels), random), []
    fit = _fit(target, target.final, features, labels)
    for done, own in enumerate(torch.from_numpy(included)):
        progress("Training shadow models", done, count, "")
        own = own if own.any() else ~own
        finals.append(_trained(target, features[own], labels[own], fit, min(epochs, _MOST_EPOCHS)))
    progress("Training shadow models", count, count, "")
    return Shadows(included, torch.stack(finals), {})
