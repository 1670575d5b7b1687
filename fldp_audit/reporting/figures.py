"""The report's figures. Users' names never enter one: they stay text, in captions and tables."""

import math
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fldp_audit.auditing.findings import Finding, Roc
from fldp_audit.presentation import plotting
from fldp_audit.presentation.blocks import Figure
from fldp_audit.reporting.accounting_figures import draw_epsilon
from fldp_audit.reporting.analysis import Analysis
from fldp_audit.reporting.report import RunReport

_GAP_PARTS = "Measured", "Limits of the sample", "Unseen by this observer", "Accountant's slack"
_HATCHES = "", "///", "...", "xx"


def _as_percent(share: float, _: object) -> str:
    return f"{100 * share:.4g}%"


def _figure(draw: Callable[[Axes], object], caption: str) -> Figure:
    # Fixed margins: fitting them costs a second drawing of each figure.
    with plotting.new_figure(4.2, 3.0, fit=False) as figure:
        figure.subplots_adjust(0.19, 0.15, 0.97, 0.96)
        draw(figure.subplots())
        return Figure(plotting.image_of(figure), caption)


def learning(run: RunReport) -> list[Figure]:
    history, baselines = run.training.history, run.audit and run.audit.baselines

    def curve(axes: Axes, values: list[float], label: str) -> None:
        axes.plot(
            [score.round for score in history],
            values,
            label="This run",
            **plotting.series(0, marker=len(history) < 12),
        )
        axes.set(xlabel="Round", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))

    def accuracy(axes: Axes) -> None:
        curve(axes, [score.accuracy for score in history], "Held-out accuracy")
        axes.yaxis.set_major_formatter(_as_percent)
        if baselines and run.analysis:
            axes.axhline(
                baselines.without_privacy, label="Without privacy, at the end", **plotting.series(1)
            )
            low, high = axes.get_ylim()
            axes.set_ylim(bottom=low - (high - low) / 4)
            axes.legend(loc="lower right")

    return [
        _figure(accuracy, "Accuracy on held-out rows, by round."),
        _figure(
            lambda axes: curve(axes, [score.loss for score in history], "Held-out loss"),
            "Cross-entropy loss on held-out rows, by round.",
        ),
    ]


def epsilon_by_round(analysis: Analysis) -> Figure:
    def draw(axes: Axes) -> None:
        draw_epsilon(axes, analysis.by_round)
        axes.set_ylabel("ε stated")
        axes.legend(ncols=3, loc="lower right", columnspacing=0.8)
        axes.set_ylim(bottom=axes.get_ylim()[0] / 2.5)

    return _figure(
        draw,
        "The worst-off client's ε after each round that it took part in. Every curve is a valid"
        " bound on the same training; lower is tighter.",
    )


def rocs(findings: Sequence[Finding], allowed: Roc | None, caption: str) -> Figure:
    curves = [(finding, finding.roc) for finding in findings if finding.roc]
    lowest = max(min((roc.fpr[0] for _, roc in curves), default=1e-4) * 3, 1e-5)

    def draw(axes: Axes) -> None:
        if allowed:
            axes.plot(
                allowed.fpr,
                allowed.tpr,
                color="black",
                linewidth=2,
                label="Most that the claim allows",
            )
            axes.fill_between(allowed.fpr, allowed.tpr, 1, color="#eeeeee")
        axes.plot([lowest, 1], [lowest, 1], color="grey", linewidth=0.8, label="Chance")
        for index, (finding, roc) in enumerate(curves):
            label = finding.observer.capitalize() + (
                "" if finding.family != "membership" else f": {finding.attack}"
            )
            axes.plot(
                roc.fpr, roc.tpr, label=label, markevery=0.15, **plotting.series(index, marker=True)
            )
        plotting.log_scale(axes, "xy")
        axes.set(
            xlim=(min(lowest, 0.1), 1),
            ylim=(min(lowest, 0.1), 1.1),
            xlabel="False positive rate",
            ylabel="True positive rate",
        )
        axes.legend(loc="lower right")

    return _figure(draw, caption)


def gap(findings: Sequence[Finding]) -> Figure:
    def draw(axes: Axes) -> None:
        for row, finding in enumerate(findings):
            assert finding.gap
            left = 0.0
            parts = (
                finding.epsilon_lower_bound or 0,
                finding.gap.limits_of_sample,
                finding.gap.unseen_by_observer,
                finding.gap.accountant_slack,
            )
            for name, width, colour, hatch in zip(
                _GAP_PARTS,
                parts,
                ("#0072B2", "#9fd3f2", "#f5d38a", "#ffffff"),
                _HATCHES,
                strict=True,
            ):
                axes.barh(
                    row,
                    width,
                    0.6,
                    left,
                    color=colour,
                    hatch=hatch,
                    edgecolor="#333333",
                    linewidth=0.6,
                    label=None if row else name,
                )
                left += width
        axes.set_yticks(
            range(len(findings)), [finding.observer.capitalize() for finding in findings]
        )
        axes.set(
            xlabel="ε, up to the claim", ylim=(len(findings) - 0.5, -0.5 - 0.3 * len(findings))
        )
        axes.grid(axis="y", visible=False)
        axes.legend(ncols=2, loc="upper left", columnspacing=0.8)

    return _figure(
        draw,
        "From the measured bound to the claim. Only the accountant's slack could be taken off the"
        " claim as it stands.",
    )


def against_epsilon(
    runs: Sequence[RunReport], series: dict[str, list[float | None]], label: str, caption: str
) -> Figure:
    """Runs without privacy stand at the right edge."""
    finite = [
        run.analysis.epsilon for run in runs if run.analysis and run.analysis.epsilon > 0
    ] or [1.0]
    beyond = 3 * max(finite)
    places = [
        max(run.analysis.epsilon, min(finite) / 3) if run.analysis else beyond for run in runs
    ]

    def draw(axes: Axes) -> None:
        for index, (name, values) in enumerate(series.items()):
            points = sorted(
                (place, value)
                for place, value in zip(places, values, strict=True)
                if value is not None
            )
            style = plotting.series(index, marker=True)
            # Runs that differ in more than ε are not joined.
            style |= (
                {"linestyle": "none"}
                if len({f"{place:.2g}" for place in places}) < len(places)
                else {}
            )
            if points:
                axes.plot(*zip(*points, strict=True), label=name, **style)
        if len(series) == 1:
            for number, point in enumerate(zip(places, *series.values(), strict=True), start=1):
                axes.annotate(str(number), point, (4, -9), textcoords="offset points", fontsize=7)
        else:
            axes.legend()
        plotting.log_scale(axes, "x")
        ticks = sorted({float(f"{place:.2g}") for place in places})
        ticks = ticks[:: -math.ceil(len(ticks) / 7)]
        axes.set_xticks(
            ticks, ["no DP" if tick > 2 * max(finite) else f"{tick:g}" for tick in ticks]
        )
        axes.set(xlabel="ε", ylabel=label)
        axes.yaxis.set_major_formatter(_as_percent)

    return _figure(draw, caption)
