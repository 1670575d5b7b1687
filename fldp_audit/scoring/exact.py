"""Metrics on held-out rows, without noise. They are confidential unless the data is public."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from scipy import special

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.schema import Classification, Encoding, Regression, Task
from fldp_audit.schema.estimates import Estimate, estimate_share
from fldp_audit.scoring import curves
from fldp_audit.scoring.metrics import Scores, metric_of

_CALIBRATION_BINS = 10
_RESAMPLES, _RESAMPLED_VALUES = 100, 4000
_Z = 1.96  # deviations on each side of a 95% interval
_MOST_GROUPS = 50  # of one kind, the largest first

# Each row's place among some names, or -1, and those names.
Partition = tuple[Indices, Sequence[str]]


def concordance(risks: Floats, times: Floats, is_event: np.ndarray) -> float:
    """Harrell's C: of the pairs whose order is known, the share in which the earlier has more risk."""
    # At equal times, a censored record has outlived an event.
    later = 2 * np.unique(times, return_inverse=True)[1] + ~is_event
    rank, span = np.unique(risks, return_inverse=True)[1], 2 * len(times)

    def pairs(own: Indices, other: Indices, counted: np.ndarray) -> int:
        """Of an event that is `counted` and a later record, whose `other` equals the event's `own`."""
        keys, chosen = np.sort(other * span + later), is_event & counted
        ends = (
            np.searchsorted(keys, own[chosen] * span + e, "right")
            for e in (later[chosen], span - 1)
        )
        return int(np.diff([each.sum() for each in ends])[0])

    # A lower rank has the same leading bits, and then a 0 where this one has a 1.
    leading = (rank >> bit for bit in range(int(rank.max()).bit_length()))
    lower = sum(pairs(each - 1, each, each % 2 == 1) for each in leading)
    any_rank = np.zeros_like(rank)
    known = pairs(any_rank, any_rank, is_event)
    return (lower + pairs(rank, rank, is_event) / 2) / known if known else math.nan


def _by_risk(risks: Floats, is_positive: np.ndarray) -> tuple[Floats, Floats]:
    rank = np.unique(risks, return_inverse=True)[1]
    return np.bincount(rank, is_positive), np.bincount(rank, ~is_positive)  # type: ignore[return-value]


def _calibration_error(chances: Floats, is_true: np.ndarray) -> float:
    """The mean gap between the predicted and the observed rate, over tenths of the rows by chance."""
    edges = np.quantile(chances, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    return float(
        np.abs(np.bincount(np.searchsorted(edges, chances), chances - is_true)).sum() / len(chances)
    )


def _of_classes(outputs: Floats, labels: Indices) -> dict[str, float]:
    """With two classes the second is the positive one. With more, each is in turn, and they are averaged."""
    is_binary, counts = outputs.shape[1] == 2, np.bincount(labels, minlength=outputs.shape[1])
    has_failed = np.isnan(outputs).any(axis=1)
    outputs = np.nan_to_num(outputs, posinf=1e30, neginf=-1e30)
    log_chances = special.log_softmax(outputs, axis=1)
    is_right = (outputs.argmax(axis=1) == labels) & ~has_failed
    scored = [k for k in ([1] if is_binary else range(len(counts))) if counts[k]]
    metrics = {"accuracy": is_right.mean(), "trivial_accuracy": counts.max() / len(labels)}
    if scored:
        metrics["recall"] = np.mean([is_right[labels == k].mean() for k in scored])
        metrics["trivial_recall"] = (counts.argmax() in scored) / len(scored)
    if scored and counts.max() < len(labels):
        risks = outputs[:, 1:] - outputs[:, :1] if is_binary else log_chances[:, scored]
        ranked = [_by_risk(own, labels == k) for own, k in zip(risks.T, scored, strict=True)]
        metrics["auroc"] = np.mean([curves.auroc(*each) for each in ranked])
        metrics["average_precision"] = np.mean([curves.average_precision(*each) for each in ranked])
        metrics["trivial_average_precision"] = counts[scored].mean() / len(labels)
    chances = np.exp(log_chances[:, 1] if is_binary else log_chances.max(axis=1))
    if is_binary:
        metrics |= {"mean_risk": chances.mean(), "event_rate": labels.mean()}
    metrics["calibration_error"] = _calibration_error(chances, labels if is_binary else is_right)
    return metrics


def _of_numbers(predicted: Floats, labels: Floats, unit: float) -> dict[str, float]:
    errors = np.nan_to_num(predicted, posinf=1e30, neginf=-1e30) - labels
    deviations = labels - labels.mean()
    return {
        "r2": 1 - (errors @ errors) / (deviations @ deviations),
        "mae": unit * np.abs(errors).mean(),
        "trivial_mae": unit * np.abs(deviations).mean(),
    }


def metrics_of(
    task: Task, encoding: Encoding, outputs: np.ndarray, labels: np.ndarray
) -> dict[str, float]:
    """The trivial predictor gives each of these rows their commonest class, or their mean."""
    outputs = outputs.astype(float)
    with np.errstate(all="ignore"):
        if isinstance(task, Classification):
            metrics = _of_classes(outputs, labels)
        elif isinstance(task, Regression):
            assert encoding.label
            metrics = _of_numbers(
                outputs[:, 0], labels.astype(float), task.unit_of(encoding.label)[1]
            )
        else:
            metrics = {
                "c_index": concordance(np.nan_to_num(outputs[:, 0]), np.abs(labels), labels > 0)
            }
    return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}


def headline_of(task: Task, encoding: Encoding, outputs: np.ndarray, labels: np.ndarray) -> float:
    """Quick enough for every round. Where these rows cannot tell it, it is the trivial predictor's."""
    if isinstance(task, Classification):
        return float(((outputs.argmax(axis=1) == labels) & ~np.isnan(outputs).any(axis=1)).mean())
    found = metrics_of(task, encoding, outputs, labels)
    return found.get(task.headline, metric_of(task.headline).trivial or 0.0)


def _with_intervals(
    measure: Callable[[Indices], dict[str, float]], rows: int, outputs: int
) -> dict[str, Estimate]:
    """By the bootstrap, on samples that may be smaller than the whole and are scaled to it."""
    size, random = min(rows, max(_RESAMPLED_VALUES // outputs, 200)), np.random.default_rng(0)
    repeats = max(_RESAMPLES * min(10, outputs) // outputs, 10)
    samples = [measure(random.integers(rows, size=size)) for _ in range(repeats)]
    estimates = {}
    for name, value in measure(np.arange(rows)).items():
        lowest, highest = metric_of(name).limits
        seen = [each[name] for each in samples if name in each]
        reach = _Z * float(np.std(seen or [0, 1])) * math.sqrt(size / rows)
        estimates[name] = Estimate(
            value, min(max(value - reach, lowest), value), min(value + reach, highest)
        )
    if "accuracy" in estimates:
        hits = round(estimates["accuracy"].value * rows)
        estimates["accuracy"] = estimate_share(hits, rows - hits, rows)
    return estimates


def scorecard(
    task: Task,
    encoding: Encoding,
    outputs: np.ndarray,
    labels: np.ndarray,
    partitions: Mapping[str, Partition],
) -> Iterator[Scores]:
    """All rows first, with 95% intervals that take rows as independent. The parts have none."""

    def measure(rows: Indices) -> dict[str, float]:
        return metrics_of(task, encoding, outputs[rows], labels[rows])

    yield Scores("", "All", len(labels), _with_intervals(measure, len(labels), task.outputs))
    for by, (part_of, names) in partitions.items():
        sizes = np.bincount(part_of[part_of >= 0], minlength=len(names))
        for part in np.sort(np.argsort(-sizes, kind="stable")[:_MOST_GROUPS]):
            if sizes[part]:
                found = measure(np.flatnonzero(part_of == part))
                metrics = {name: Estimate(each, each, each) for name, each in found.items()}
                yield Scores(by, names[part], int(sizes[part]), metrics)
