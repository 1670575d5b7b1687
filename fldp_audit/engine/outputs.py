"""What a model returns, as one row of outputs for each record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_IS_DOUBLED = "_fldp_audit_is_doubled"


def as_logits(returned: Any) -> Tensor:
    """A tensor, the `logits` of an object or a mapping, or the first of a tuple."""
    logits = returned
    if isinstance(returned, Mapping):
        logits = returned.get("logits")
    elif hasattr(returned, "logits"):
        logits = returned.logits
    elif isinstance(returned, tuple | list) and returned:
        logits = returned[0]
    if not isinstance(logits, Tensor):
        raise TypeError(f"it returned a {type(returned).__name__}, which has no tensor of logits")
    return logits


def with_zero_logit(logits: Tensor) -> Tensor:
    """One logit is the log odds of the second class, so the first class has 0."""
    return functional.pad(logits, (1, 0))


@dataclass(frozen=True)
class OutputRows:
    """Forward hooks, which leave the model's class and the names of its weights as they are."""

    outputs: int

    def __call__(self, _: nn.Module, inputs: tuple[Tensor], returned: Any) -> Tensor:
        logits, (features,) = as_logits(returned), inputs
        if logits.ndim < 2:
            logits = logits.reshape(len(features), -1)
        if getattr(features, _IS_DOUBLED, False):
            logits = logits[:1]
        is_one_logit = self.outputs == 2 and logits.shape[1:] == (1,)
        return with_zero_logit(logits) if is_one_logit else logits

    @staticmethod
    def double_a_lone_record(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        """For a model that fails on a batch of one, as it may after `squeeze()`."""
        (features,) = inputs
        if len(features) == 1:
            features = torch.cat((features, features))
            setattr(features, _IS_DOUBLED, True)
        return (features,)
