"""What the model predicts: the label as a number, the loss of one record, and the membership signal.

Reports read a task without torch, so this module imports it only for types.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Discriminator

from fldp_audit.common.serial import added, tag
from fldp_audit.schema.codes import REACH, ColumnCode

if TYPE_CHECKING:
    from torch import Tensor

    from fldp_audit.engine.backend import OutputGradient

_LARGEST_SIGNAL = 1e4
_SMALLEST_LOSS = 1e-4  # that the membership signal tells from zero
# The expected events of one record beyond which its loss grows linearly, so that no step overflows.
_LOG_MOST_EVENTS = 3.0
_TYPICAL_TIMES_IN_RANGE = 3.5  # an exponential's mean, plus REACH deviations


@dataclass(frozen=True)
class Task(ABC):
    label: str
    _: KW_ONLY
    own_loss: str | None = added(None)  # the name of the user's, which trains in place of `losses`

    headline: ClassVar[str]  # the metric that summaries show, of which more is better
    loss_name: ClassVar[str]

    @property
    def outputs(self) -> int:
        """How many numbers the model gives for a record."""
        return 1

    @property
    @abstractmethod
    def output_gradient(self) -> "OutputGradient":
        """The gradient of each record's own loss with respect to its own outputs."""

    @abstractmethod
    def losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Each record's own loss. The witness differentiates it, and never uses `output_gradient`."""

    @abstractmethod
    def describe(self) -> str:
        """What the model predicts, as a noun phrase."""

    @abstractmethod
    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """(models, records): how well each model fits each record, close to normal across models."""

    @abstractmethod
    def strata(self, labels: "Tensor") -> "Tensor":
        """A few kinds of record, whose losses tend to move together."""

    def made_up_labels(self, numbers: "Tensor") -> "Tensor":
        """One for each of these whole numbers, such that a model which is near zero has a gradient."""
        sizes, signs = (1 + numbers % 3) / 2, 1 - 2 * (numbers % 2)
        return sizes * signs

    def for_own_loss(self, labels: "Tensor") -> "Tensor":
        """The labels as a user's loss gets them."""
        return labels


@dataclass(frozen=True)
class Classification(Task):
    """A label is its class's number."""

    classes: tuple[str, ...]
    spellings: tuple[str, ...] = added(())  # of the classes, where they are not in lower case
    type: Literal["classification"] = tag("classification")

    headline = "accuracy"
    loss_name = "cross-entropy"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.spellings or self.classes

    @property
    def output_gradient(self) -> "OutputGradient":
        from fldp_audit.engine.backend import cross_entropy_gradient

        return cross_entropy_gradient

    def losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return -outputs.log_softmax(dim=1).gather(1, labels[:, None])[:, 0]

    def describe(self) -> str:
        return f"{self.label} ({len(self.classes)} classes)"

    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """log p / (1 - p) of the true class (Carlini et al. 2022)."""
        place = labels.expand(len(outputs), -1)[:, :, None]
        others = outputs.scatter(2, place, -math.inf).logsumexp(dim=2)
        log_odds = outputs.gather(2, place)[:, :, 0] - others
        return log_odds.nan_to_num(0, _LARGEST_SIGNAL, -_LARGEST_SIGNAL)

    def strata(self, labels: "Tensor") -> "Tensor":
        return labels

    def made_up_labels(self, numbers: "Tensor") -> "Tensor":
        return numbers % self.outputs


def _as_signal(excess_loss: "Tensor") -> "Tensor":
    """As for a class, the log odds of exp(-loss), where a perfect fit has a loss of 0."""
    loss = excess_loss.clamp(min=0) + _SMALLEST_LOSS
    return (-loss - (-(-loss).expm1()).log()).nan_to_num(0, _LARGEST_SIGNAL, -_LARGEST_SIGNAL)


def _squared_error_gradient(outputs: "Tensor", labels: "Tensor") -> "Tensor":
    return outputs - labels[..., None]


@dataclass(frozen=True)
class Regression(Task):
    """A label is in the units of `unit_of`, so that it has a mean near 0 and a deviation near 1."""

    type: Literal["regression"] = tag("regression")

    headline = "r2"
    loss_name = "squared-error"

    @staticmethod
    def unit_of(label: ColumnCode) -> tuple[float, float]:
        """The label's value at 0, and how much more it is at 1."""
        low, high = label.range or (-REACH, REACH)
        return (low + high) / 2, (high - low) / (2 * REACH)

    @property
    def output_gradient(self) -> "OutputGradient":
        return _squared_error_gradient

    def losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return (outputs[:, 0] - labels).square() / 2

    def describe(self) -> str:
        return f"{self.label} (a number)"

    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return _as_signal((outputs[:, :, 0] - labels).square() / 2)

    def strata(self, labels: "Tensor") -> "Tensor":
        return labels.clamp(-2, 2).round()


def _hazard_gradient(outputs: "Tensor", labels: "Tensor") -> "Tensor":
    expected = (outputs + labels.abs().log()[..., None]).clamp(max=_LOG_MOST_EVENTS).exp()
    return expected - (labels > 0)[..., None].to(expected.dtype)


@dataclass(frozen=True)
class Survival(Task):
    """The model gives the logarithm of a constant hazard, since Cox's likelihood would couple records.

    A label is the time in units of `unit_of`, and is negative if the record was censored.
    """

    event: str
    type: Literal["survival"] = tag("survival")

    headline = "c_index"
    loss_name = "log-likelihood"

    @staticmethod
    def unit_of(label: ColumnCode) -> float:
        """About the mean time."""
        return max(map(abs, label.range)) / _TYPICAL_TIMES_IN_RANGE if label.range else 1.0

    @property
    def output_gradient(self) -> "OutputGradient":
        return _hazard_gradient

    def losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        log_hazard = outputs[..., 0]
        log_expected = log_hazard + labels.abs().log()
        beyond = (log_expected - _LOG_MOST_EVENTS).clamp(min=0)
        return (log_expected - beyond).exp() * (1 + beyond) - log_hazard * (labels > 0)

    def describe(self) -> str:
        return f"how soon {self.event} occurs, in the time {self.label}"

    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        least = (1 + labels.abs().log()) * (labels > 0)
        return _as_signal(self.losses(outputs, labels) - least)

    def strata(self, labels: "Tensor") -> "Tensor":
        return labels.sign()

    def for_own_loss(self, labels: "Tensor") -> "Tensor":
        """Each record's time, and 1 if its event was seen."""
        import torch

        return torch.stack((labels.abs(), (labels > 0).to(labels.dtype)), dim=-1)


AnyTask = Annotated[Classification | Regression | Survival, Discriminator("type")]
