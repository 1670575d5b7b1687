"""Work, in the seconds that two cores of the benchmark machine need for it.

An audit is sized by this and never by a clock, so a busy machine takes longer and finds the same.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fldp_audit.engine import Trainer
from fldp_audit.engine.calls import tensors_in
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.probes import probe_features
from fldp_audit.privacy.plan import Plan

A_ROUND, A_STEP = 2.5e-4, 8e-5  # of a whole stack of models
A_NOISE_VALUE = 6e-9
_A_PRODUCT, _AN_ACTIVATION, _A_RECORD = 5e-11, 1.5e-9, 6e-8
_A_STEP_ALONE, _A_LAYER, _A_RECORD_ALONE = 1e-3, 1.5e-4, 5e-4
_SLOWER_WITHOUT_RULES = 4
_PREDICTIONS_A_STEP = 3


def _a_record(trainer: Trainer) -> float:
    """Each layer's weights are used once for each place in its output."""
    model, seconds = deepcopy(trainer.model).cpu().eval(), _A_RECORD

    def count(layer: nn.Module, _: object, output: object) -> None:
        nonlocal seconds
        first = next(iter(tensors_in([output], [])), Tensor())
        weights = [each for each in layer.parameters(recurse=False) if each.numel()]
        products = sum(
            each.numel() * max(first.numel() // len(each), 1) for each in weights if each.ndim > 1
        )
        if isinstance(layer, nn.RNNBase):
            products = sum(each.numel() for each in weights) * math.prod(first.shape[:-1])
        if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            seconds += _A_PRODUCT * products
        seconds += _AN_ACTIVATION * first.numel()

    for layer in model.modules():
        if next(layer.parameters(recurse=False), None) is not None:
            layer.register_forward_hook(count)
    with torch.no_grad():
        model(probe_features(1, trainer.input_shape))
    return seconds


@dataclass(frozen=True)
class Cost:
    """Of one model."""

    a_prediction: float
    a_record: float  # in a step
    a_step: float  # whatever its batch

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        a_record, a_step = _a_record(trainer), A_NOISE_VALUE * trainer.layout.size
        a_prediction = a_record / _PREDICTIONS_A_STEP
        if not trainer.backend.stacks:
            a_step += _A_STEP_ALONE + _A_LAYER * len(list(trainer.model.modules()))
        if trainer.backend is RecordByRecord:
            a_record = a_record * _SLOWER_WITHOUT_RULES + _A_RECORD_ALONE
            a_prediction = a_record / _PREDICTIONS_A_STEP
        return cls(a_prediction, a_record, a_step)

    def of_training(self, plan: Plan, steps: list[int], rows: list[float]) -> float:
        """Each client has that many steps a round, and rows in a batch."""
        everyone = sum(
            n * (self.a_step + self.a_record * r) for n, r in zip(steps, rows, strict=True)
        )
        share = plan.clients_per_round * plan.client_sample_rate / len(plan.clients)
        return plan.rounds * (overhead_of_a_round(max(steps)) + share * everyone)


def overhead_of_a_round(steps: int) -> float:
    return A_ROUND + A_STEP * steps
