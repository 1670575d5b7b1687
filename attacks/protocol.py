"""What a membership attack is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.attacks.predictor import Predictor
from fldp_audit.attacks.views import View
from fldp_audit.common.arrays import Floats
from fldp_audit.schema import Task
from fldp_audit.study import OBSERVERS, Observer

Value = TypeVar("Value")


@dataclass(frozen=True)
class Shadows:
    """Federations that trained as the target did, on candidates picked by the attacker's own coins."""

    included: NDArray[np.bool_]  # (shadows, candidates); each candidate is in half of them
    final: Tensor  # (shadows, parameters)
    views: dict[Observer, list[View]]  # of the first few shadows

    @classmethod
    def none(cls, candidates: int, final: Tensor) -> Self:
        return cls(np.zeros((0, candidates), bool), final[None][:0], {})


@dataclass(frozen=True)
class Knowledge:
    """What every attacker has besides its view. Nothing here says who was a member."""

    task: Task
    trainer: Predictor
    features: Tensor  # of the candidates
    labels: Tensor
    sites: NDArray[np.int64]  # the client that holds each, if it is a member
    clip_norm: float | None  # of each record's gradient
    shadows: Shadows
    _remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def signal(self, weights: Tensor) -> Floats:
        """(models, candidates): the task's membership signal for each row of `weights`."""
        outputs = self.trainer.predict(weights, self.features)
        return self.task.membership_signal(outputs, self.labels).double().cpu().numpy()

    def remember(self, name: str, about: object, compute: Callable[[], Value]) -> Value:
        """Lets attacks share a signal about the same view or weights."""
        if (name, id(about)) not in self._remembered:
            self._remembered[name, id(about)] = about, compute()  # holding it keeps its id unique
        value: Value = self._remembered[name, id(about)][1]
        return value


class MembershipAttack(ABC):
    name: str
    observers: tuple[Observer, ...] = OBSERVERS
    shadows_needed = 0
    shadow_views_needed = 0

    @abstractmethod
    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        """One score for each candidate; higher means more likely a member."""

    def holders(self, view: View, knowledge: Knowledge) -> NDArray[np.int64] | None:
        """For each candidate the client most likely to hold it, if this attack can tell."""
        return None
