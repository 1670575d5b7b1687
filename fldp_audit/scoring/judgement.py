"""Whether a model beats the trivial predictor, in words."""

from collections.abc import Iterator
from typing import NamedTuple

from fldp_audit.schema import Classification, Task
from fldp_audit.scoring.metrics import METRICS, Scores

_MISCALIBRATED = 1.5  # times the observed rate, or as much below it
_MOST_DOUBT = 0.03  # beyond this, noisy counts cannot show that a model is no better
_LEAST_GAIN = 0.005  # in a metric from 0 to 1, below which nobody would call a model better


def trivial_predictor(task: Task) -> str:
    return {
        "accuracy": "always giving the commonest class",
        "r2": "always giving the mean",
        "c_index": "ordering the records by lot",
    }[task.headline]


class _Gain(NamedTuple):
    """Over the trivial predictor."""

    estimated: float
    at_least: float  # at the low end of the interval


def _gain(scores: Scores, name: str) -> _Gain | None:
    estimate, trivial = scores.metrics.get(name), scores.trivial(name)
    if estimate is None or trivial is None:
        return None
    return _Gain(estimate.value - trivial, estimate.low - trivial)


def warnings_on(task: Task, scores: Scores, *, is_noisy: bool = False) -> Iterator[str]:
    """What someone must know before they use the model."""
    name, ranking, gain = task.headline, _gain(scores, "auroc"), _gain(scores, task.headline)
    ranks_well = ranking and ranking.at_least > 0
    if gain:
        metric = METRICS[name]
        figures = f"{metric.show(scores.value(name))} against {metric.show(scores.trivial(name))}"
        subject = "The model's answers are" if ranks_well else "The model is"
        is_blurred = is_noisy and gain.estimated - gain.at_least > _MOST_DOUBT
        if gain.estimated < _LEAST_GAIN and not is_blurred:
            yield f"{subject} no better than the trivial predictor, {trivial_predictor(task)}: {figures}."
        elif gain.at_least <= 0:
            yield (
                f"{subject} not shown to be better than the trivial predictor,"
                f" {trivial_predictor(task)}: {figures}."
            )
    if not (isinstance(task, Classification) and task.outputs == 2):
        return
    if gain and gain.at_least <= 0 and ranks_well:
        yield "Its risks do rank better than chance, so use them with a threshold of your own."
    risk, rate = scores.metrics.get("mean_risk"), scores.metrics.get("event_rate")
    if not (risk and rate):
        return
    are_apart = risk.high < rate.low or risk.low > rate.high
    lower, higher = sorted((risk.value, rate.value))
    if are_apart and higher > _MISCALIBRATED * lower:
        show = METRICS["mean_risk"].show
        yield (
            f"Its risks are too {'low' if risk.value < rate.value else 'high'}: their mean is"
            f" {show(risk.value)}, where {show(rate.value)} have the class {task.class_names[1]}."
        )
