"""Scores as tables, for the terminal, notebooks, reports and the model card."""

from collections.abc import Mapping, Sequence

from fldp_audit.presentation.blocks import Table
from fldp_audit.scoring.metrics import METRICS, Scores, metric_of

_BY_PART = "auroc", "accuracy", "recall", "mean_risk", "event_rate", "r2", "mae", "c_index"
_MOST_PARTS = 40


def metrics_table(
    scores: Scores,
    heading: str | None = None,
    beside: Mapping[str, Mapping[str, float]] | None = None,
) -> Table:
    """Each metric with its interval, beside the trivial predictor's and those of other models."""
    others, rows = beside or {}, []
    for name, metric in METRICS.items():
        # The observed rate is the trivial predictor's mean risk.
        if (estimate := scores.metrics.get(name)) and name != "event_rate":
            values = [scores.trivial(name), *(each.get(name) for each in others.values())]
            shown = map(metric.show, values)
            rows.append(
                [metric.title, metric.show(estimate.value), metric.show_interval(estimate), *shown]
            )
    heading = heading or f"On {scores.size:,.0f} held-out rows"
    return Table([heading, "This model", "95% interval", "Trivial predictor", *others], rows)


def parts_table(
    scores: Sequence[Scores], size: str = "Rows", *, with_intervals: bool = False
) -> Table:
    """A row for each site and group. Noisy figures are shown as their intervals alone."""
    parts = [each for each in scores if each.by][:_MOST_PARTS]
    names = [name for name in _BY_PART if any(name in each.metrics for each in parts)]
    if with_intervals:
        names = [name for name in names if name not in ("mean_risk", "event_rate")]
    titles = [METRICS[name].title for name in names]
    if baseline := next((name for name in ("mae", "accuracy") if name in names), None):
        names.append(f"trivial_{baseline}")
        titles.append(f"Trivial {METRICS[baseline].title.lower()}")

    def cell(part: Scores, name: str) -> str:
        if with_intervals and name in part.metrics:
            return metric_of(name).show_interval(part.metrics[name])
        return metric_of(name).show(part.value(name))

    rows = [
        [f"{each.by}: {each.name}", f"{each.size:,.0f}", *(cell(each, name) for name in names)]
        for each in parts
    ]
    return Table(["Part", size, *titles], rows)
