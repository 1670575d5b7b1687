"""What training and checking return. All of it is for the data's owner."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fldp_audit.data.review import Review
from fldp_audit.findings import Audit
from fldp_audit.prediction.released import Released
from fldp_audit.privacy.ledger import Guarantee
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Task
from fldp_audit.scoring.judgement import warnings_on
from fldp_audit.scoring.metrics import Scores
from fldp_audit.store.contents import Federation

if TYPE_CHECKING:
    from fldp_audit.prediction.estimator import Estimator


@dataclass(frozen=True, kw_only=True)
class Run:
    """Its metrics are exact and on held-out rows, and sites have their own names. A coordinator has no
    rows, so its metrics are the noisy, published ones.

    `report` may be published. `confidential_report` is None where the data is public, or elsewhere.
    """

    folder: Path
    scores: list[Scores] = field(repr=False)  # of all rows, and then by site and by group
    guarantees: list[Guarantee] = field(repr=False)
    plan: Plan = field(repr=False)
    released: Released = field(repr=False)
    federation: Federation | None = field(default=None, repr=False)  # None is a simulation
    # After `train`, there is an audit only if there is a violation.
    audit: Audit | None = field(default=None, repr=False)
    report: Path | None = None
    confidential_report: Path | None = None

    @property
    def is_exact(self) -> bool:
        return not (self.federation and self.federation.role == "coordinator")

    @property
    def task(self) -> Task:
        return self.released.schema.task

    @property
    def model(self) -> nn.Module:
        """It takes encoded input. `estimator` takes raw rows."""
        return self.released.module

    @cached_property
    def estimator(self) -> "Estimator":
        from fldp_audit.prediction.estimator import estimator_of  # scikit-learn is slow to import

        return estimator_of(self.released)

    def predict(self, data: Any) -> Any:
        return self.estimator.predict(data)

    @property
    def metrics(self) -> dict[str, float]:
        """A name that starts with `trivial_` is the trivial predictor's."""
        return {name: each.value for name, each in self.scores[0].metrics.items()}

    @property
    def accuracy(self) -> float | None:
        return self.metrics.get("accuracy")

    @property
    def warnings(self) -> list[str]:
        """On the model's quality."""
        return list(warnings_on(self.task, self.scores[0], is_noisy=not self.is_exact))

    @property
    def epsilon(self) -> float:
        """Of the worst-off client, against the observers who are not trusted."""
        trusted = self.plan.trusted
        return max(each.epsilon for each in self.guarantees if each.observer not in trusted)

    def _repr_html_(self) -> str:
        from fldp_audit.api.notebook import as_html

        return as_html(self)


@dataclass(frozen=True)
class Preview:
    """What a study would do. `guarantees` are those of the whole plan."""

    plan: Plan
    guarantees: list[Guarantee]
    task: str
    columns: dict[str, str]
    classes: list[str]
    model: str
    training_rows: int
    test_rows: int
    review: Review  # how each column was read; it holds real values
