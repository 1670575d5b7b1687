"""Several runs, drawn against the option that was varied. Users' names never enter a figure."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from fldp_audit.presentation import plotting
from fldp_audit.presentation.blocks import Figure
from fldp_audit.reporting.report import RunReport
from fldp_audit.study import flag

_SETS_EPSILON = {"epsilon", "noise_multiplier", "no_privacy", "stop_at_epsilon"}
_PLAIN_WORD = re.compile(r"[a-z]+(-[a-z]+)?")
_USERS_TEXT = {"data", "label", "event", "client_column", "person_column", "cohort", "start_from"}
_MOST_TICKS, _MOST_LINES = 7, 6

Varied = Mapping[str, Sequence[object]]  # each option's value in each run


class Axis(NamedTuple):
    title: str
    places: list[float]
    ticks: dict[float, str]
    is_logarithmic: bool
    is_ordered: bool
    others: list[str]  # for each run, the values of the other options that vary


def _words(name: str, values: Sequence[object]) -> list[str]:
    """A value that the user chose freely goes by the first run that has it."""

    def word(value: object) -> str:
        if isinstance(value, int | float):
            return f"{value:g}"
        if value is None:
            return "default"
        is_ours = name not in _USERS_TEXT and _PLAIN_WORD.fullmatch(str(value))
        return str(value) if is_ours else f"as run {values.index(value) + 1}"

    return list(map(word, values))


def _others(varied: Varied, runs: int, *shown: str) -> list[str]:
    columns = [
        [f"{flag(name)} {each}" for each in _words(name, own)]
        for name, own in varied.items()
        if name not in shown
    ]
    return [" ".join(each) for each in zip(*columns, strict=True)] or [""] * runs


def _epsilon_axis(runs: Sequence[RunReport], varied: Varied) -> Axis:
    """Runs without privacy stand at the right edge."""
    finite = [e.analysis.epsilon for e in runs if e.analysis and e.analysis.epsilon > 0] or [1.0]
    places = [
        max(e.analysis.epsilon, min(finite) / 3) if e.analysis else 3 * max(finite) for e in runs
    ]
    rounded = sorted({float(f"{place:.2g}") for place in places})
    ticks = {tick: "no DP" if tick > 2 * max(finite) else f"{tick:g}" for tick in rounded}
    return Axis("ε", places, ticks, True, True, _others(varied, len(runs), *_SETS_EPSILON))


def axis_of(runs: Sequence[RunReport], varied: Varied) -> Axis:
    """ε if that was varied, and else the option with the most values."""
    if not varied or varied.keys() & _SETS_EPSILON:
        return _epsilon_axis(runs, varied)
    name = max(varied, key=lambda each: len(set(map(str, varied[each]))))
    words, others = _words(name, varied[name]), _others(varied, len(runs), name)
    numbers = [float(each) for each in varied[name] if isinstance(each, int | float)]
    if len(numbers) == len(runs):
        is_wide = 0 < 10 * min(numbers) <= max(numbers)
        return Axis(
            flag(name),
            numbers,
            dict(sorted(zip(numbers, words, strict=True))),
            is_wide,
            True,
            others,
        )
    order = list(dict.fromkeys(words))
    places = [float(order.index(word)) for word in words]
    return Axis(flag(name), places, dict(zip(places, words, strict=True)), False, False, others)


def against(
    axis: Axis,
    series: dict[str, list[float | None]],
    label: str,
    caption: str,
    *,
    is_share: bool = True,
) -> Figure:
    """A single series gets a line for each value of the other options."""
    lines, numbered = series, next(iter(series.values())) if len(series) == 1 else []
    if numbered and 1 < len(set(axis.others)) <= _MOST_LINES:
        lines = {
            name: [
                value if own == name else None
                for value, own in zip(numbered, axis.others, strict=True)
            ]
            for name in dict.fromkeys(axis.others)
        }

    def draw(axes: Axes) -> None:
        for index, (name, values) in enumerate(lines.items()):
            points = sorted(
                (e, value)
                for e, value in zip(axis.places, values, strict=True)
                if value is not None
            )
            style = plotting.series(index, marker=True)
            if not axis.is_ordered or len({f"{place:.2g}" for place, _ in points}) < len(points):
                style |= {"linestyle": "none"}  # these runs differ in more than the axis shows
            if points:
                axes.plot(*zip(*points, strict=True), label=name, **style)
        for number, (place, value) in enumerate(zip(axis.places, numbered, strict=False), start=1):
            if value is not None:
                axes.annotate(
                    str(number), (place, value), (4, -9), textcoords="offset points", fontsize=7
                )
        if axis.is_logarithmic:
            plotting.log_scale(axes, "x")
        ticks = list(axis.ticks)[:: -math.ceil(len(axis.ticks) / _MOST_TICKS)]
        axes.set_xticks(ticks, [axis.ticks[tick] for tick in ticks])
        axes.margins(x=0.08 if axis.is_ordered else 0.3, y=0.12)
        if len(lines) > 1 and axes.lines:
            low, high = axes.get_ylim()
            axes.set_ylim(top=high + (high - low) * len(axes.lines) / 8)
            axes.legend(loc="upper left")
        axes.set(xlabel=axis.title, ylabel=label)
        if is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            # The room that the legend takes is no share of anything.
            low, high = axes.get_ylim()
            axes.set_yticks(
                [each for each in axes.get_yticks() if low <= each <= min(high, 1.0001)]
            )

    return plotting.report_figure(draw, caption)
