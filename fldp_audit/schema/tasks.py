"""What the model predicts: the loss of one record, the metrics, and the membership signal.

Reports read a task without torch, so this module imports it only for types.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from fldp_audit.common.serial import tag
from fldp_audit.schema.estimates import Estimate, estimate_share

if TYPE_CHECKING:
    from torch import Tensor

    from fldp_audit.engine.backend import OutputGradient

_LARGEST_SIGNAL = 1e4


@dataclass(frozen=True)
class Task(ABC):
    label: str

    headline: ClassVar[str]  # the metric that summaries show, a share where more is better
    loss_name: ClassVar[str]

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the model gives for a record."""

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
    def metrics(self, outputs: "Tensor", labels: "Tensor") -> dict[str, float]:
        """Exact, and so confidential. They include the headline and the `loss`."""

    @abstractmethod
    def tallies(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """(records, bins): what each record adds to the counts behind the published metrics.

        Guarantee: each row depends on its own record alone, and has an L2 norm of at most 1.
        """

    @abstractmethod
    def estimates(
        self, counts: Sequence[float], units: float, noise_std: float
    ) -> dict[str, Estimate]:
        """The metrics, from the noisy sum of the `tallies` of that many units."""

    @abstractmethod
    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """(models, records): how well each model fits each record, close to normal across models."""

    @abstractmethod
    def group_names(self) -> Sequence[str]:
        """The groups that labels number, by which attacks' results are broken down."""


@dataclass(frozen=True)
class Classification(Task):
    classes: tuple[str, ...]
    type: Literal["classification"] = tag("classification")

    headline = "accuracy"
    loss_name = "cross-entropy"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def output_gradient(self) -> "OutputGradient":
        from fldp_audit.engine.backend import cross_entropy_gradient

        return cross_entropy_gradient

    def losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return -outputs.log_softmax(dim=1).gather(1, labels[:, None])[:, 0]

    def describe(self) -> str:
        return f"{self.label} ({len(self.classes)} classes)"

    def metrics(self, outputs: "Tensor", labels: "Tensor") -> dict[str, float]:
        losses = -outputs.log_softmax(dim=1).gather(1, labels[:, None])
        return {
            "accuracy": int(self.tallies(outputs, labels)[:, 0].sum()) / len(labels),
            "loss": losses.mean().nan_to_num(math.inf, math.inf).item(),
        }

    def tallies(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Right in the first bin, wrong in the second."""
        right = (outputs.argmax(dim=1) == labels) & ~outputs.isnan().any(dim=1)
        return right[:, None] == right.new_tensor([True, False])

    def estimates(
        self, counts: Sequence[float], units: float, noise_std: float
    ) -> dict[str, Estimate]:
        right, wrong = counts
        return {"accuracy": estimate_share(right, wrong, units, noise_std)}

    def membership_signal(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """log p / (1 - p) of the true class (Carlini et al. 2022)."""
        place = labels.expand(len(outputs), -1)[:, :, None]
        others = outputs.scatter(2, place, -math.inf).logsumexp(dim=2)
        log_odds = outputs.gather(2, place)[:, :, 0] - others
        return log_odds.nan_to_num(0, _LARGEST_SIGNAL, -_LARGEST_SIGNAL)

    def group_names(self) -> Sequence[str]:
        return self.classes


AnyTask = Classification
