"""A linear model's weights, in the columns' own units."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.schema import Classification, ColumnCode, Encoding, Regression, Survival, Task
from fldp_audit.schema.codes import REACH

# For each column, the values that are known to fall in each of its inputs.
Names = Mapping[str, Mapping[int, list[str]]]
Terms = Iterator[tuple[str, Floats]]

INTERCEPT = "(intercept)"


@dataclass(frozen=True)
class Coefficient:
    column: str
    term: str
    output: str  # a class, or the label
    value: float


def meaning_of_coefficients(task: Task) -> str:
    if isinstance(task, Classification):
        return (
            f"the log odds of {task.class_names[1]}"
            if task.outputs == 2
            else "each class's score before the softmax"
        )
    return task.label if isinstance(task, Regression) else "the logarithm of the hazard"


def _in_own_units(
    task: Task, encoding: Encoding, weights: Floats, bias: Floats
) -> tuple[list[str], Floats, Floats]:
    """The outputs' names, and their weights and bias on the inputs before any scaling."""
    if scaling := encoding.scaling:
        weights = weights * scaling.scale
        bias = bias - (weights @ scaling.centre if scaling.centre else 0)
    if isinstance(task, Classification):
        if task.outputs == 2:
            return [task.class_names[1]], np.diff(weights, axis=0), np.diff(bias)
        return list(task.class_names), weights - weights.mean(axis=0), bias - bias.mean()
    assert encoding.label
    if isinstance(task, Survival):
        return [task.event], weights, bias - np.log(task.unit_of(encoding.label))
    at_zero, unit = Regression.unit_of(encoding.label)
    return [task.label], weights * unit, bias * unit + at_zero


def _as_date(days: float) -> str:
    """An estimated range may reach beyond the years that Python's dates have."""
    return str(date(1970, 1, 1) + timedelta(np.clip(days, -7e5, 2e6)))


def _of_number(code: ColumnCode, weights: Floats) -> Terms:
    """The intercept takes what the column's first stretch would give at 0."""
    step = "day" if code.kind == "date" else "unit"
    at_zero = at_middle = np.zeros_like(weights[0])
    if code.kind == "yes/no":
        at_zero = -weights[0]
        yield "yes", 2 * weights[0]
    elif code.range is None:
        yield "per unit of asinh(value)", weights[0] / 2
    else:
        points = max(code.knots, 2)
        places, scaled = np.linspace(*code.range, points), np.linspace(-REACH, REACH, points)
        heights = scaled[:, None] * weights[0] + (weights[-code.knots :] if code.knots else 0)
        slopes = np.diff(heights, axis=0) / np.diff(places)[:, None]
        at_zero = heights[0] - slopes[0] * places[0]
        at_middle = (heights[(points - 1) // 2] + heights[points // 2]) / 2
        for stretch, slope in zip(pairwise(places), slopes, strict=True):
            low, high = map(_as_date if code.kind == "date" else "{:.4g}".format, stretch)
            yield f"per {step}, from {low} to {high}", slope
    yield "missing", at_middle + (weights[1] if code.flags_missing else 0) - at_zero
    yield INTERCEPT, at_zero


def _of_category(code: ColumnCode, weights: Floats, names: Mapping[int, list[str]]) -> Terms:
    if code.categories:
        yield from zip((*code.categories, "missing"), weights, strict=True)
        return
    for slot, weight in enumerate(weights):
        if slot in names:
            yield ", ".join(names[slot]), weight
        elif not names and slot < len(code.buckets):
            yield f"the value with hash {code.buckets[slot]}", weight
        elif not names and code.shared_slots == 1:
            yield "any other value", weight


def coefficients(
    task: Task, encoding: Encoding, weights: Floats, bias: Floats, names: Names | None = None
) -> list[Coefficient]:
    """Within the ranges, the intercept and one term of each column add up to the model's output.

    A text's inputs have no names, and are left out.
    """
    outputs, weights, intercept = _in_own_units(
        task, encoding, weights.astype(float), bias.astype(float)
    )
    found, ends = [], np.cumsum([code.width for code in encoding.columns])
    for code, own in zip(encoding.columns, np.split(weights.T, ends), strict=False):
        if code.encoder:
            continue
        known = (names or {}).get(code.name, {})
        for term, values in (
            _of_category(code, own, known) if code.kind == "category" else _of_number(code, own)
        ):
            if term == INTERCEPT and code.kind != "category":
                intercept = intercept + values
            else:
                found.append((code.name, term, values))
    return [
        Coefficient(column, term, output, float(values[place]))
        for place, output in enumerate(outputs)
        for column, term, values in [(INTERCEPT, "", intercept), *found]
    ]
