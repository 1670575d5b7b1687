"""The metrics by name, and how people read them."""

import math
from dataclasses import dataclass

from fldp_audit.presentation.rounding import percent
from fldp_audit.schema.estimates import Estimate


@dataclass(frozen=True)
class Metric:
    title: str
    is_share: bool = False  # shown in per cent
    trivial: float | None = None  # what a model that ignores the record gets, where that is fixed
    limits: tuple[float, float] = 0.0, 1.0

    def show(self, value: float | None) -> str:
        if value is None or self.is_share:
            return percent(value)
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return f"{value:#.3g}" if abs(value) > 1 else f"{value:.3f}"

    def show_interval(self, estimate: Estimate) -> str:
        if self.is_share:
            return f"{percent(math.floor(1000 * estimate.low) / 1000)} to {percent(estimate.high, up=True)}"
        return f"{self.show(estimate.low)} to {self.show(estimate.high)}"


# In the order in which they are shown. "trivial_" before a name is the trivial predictor's value.
METRICS = {
    "auroc": Metric("AUROC", trivial=0.5),
    "average_precision": Metric("Average precision"),
    "accuracy": Metric("Accuracy", is_share=True),
    "recall": Metric("Recall", is_share=True),
    "mean_risk": Metric("Mean predicted risk", is_share=True),
    "event_rate": Metric("Observed rate", is_share=True),
    "calibration_error": Metric("Calibration error", is_share=True, trivial=0.0),
    "r2": Metric("R²", trivial=0.0, limits=(-9.0, 1.0)),
    "mae": Metric("Mean absolute error", limits=(0.0, math.inf)),
    "c_index": Metric("C-index", trivial=0.5),
}


def metric_of(name: str) -> Metric:
    return METRICS[name.removeprefix("trivial_")]


@dataclass(frozen=True)
class Scores:
    """The metrics of some held-out rows. One that cannot be told from them is left out."""

    by: str  # "site" or a column's name, and empty for all rows
    name: str
    size: float  # in rows where the metrics are exact, and else in units
    metrics: dict[str, Estimate]

    def value(self, name: str) -> float | None:
        return self.metrics[name].value if name in self.metrics else None

    def trivial(self, name: str) -> float | None:
        if name == "mean_risk":
            return self.value("event_rate")
        fixed = METRICS[name].trivial
        return self.value(f"trivial_{name}") if fixed is None else fixed
