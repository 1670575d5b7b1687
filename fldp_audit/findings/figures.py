"""The figures of findings. Users' names never enter one: they stay text, in captions and tables."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.image import imread

from fldp_audit.findings.base import Roc
from fldp_audit.presentation import plotting
from fldp_audit.presentation.blocks import Figure

_GAP_PARTS = "Measured", "Limits of the sample", "Unseen by this observer", "Accountant's slack"
_GAP_COLOURS = "#0072B2", "#9fd3f2", "#f5d38a", "#ffffff"
_GAP_HATCHES = "", "///", "...", "xx"


@plotting.drawn_once
def rocs(curves: Mapping[str, Roc], allowed: Roc | None, caption: str) -> Figure:
    lowest = max(min((roc.fpr[0] for roc in curves.values()), default=1e-4) * 3, 1e-5)

    def draw(axes: Axes) -> None:
        if allowed:
            label = "Most that the claim allows"
            axes.plot(allowed.fpr, allowed.tpr, color="black", linewidth=2, label=label)
            axes.fill_between(allowed.fpr, allowed.tpr, 1, color="#eeeeee")
        axes.plot([lowest, 1], [lowest, 1], color="grey", linewidth=0.8, label="Chance")
        for index, (label, roc) in enumerate(curves.items()):
            style = plotting.series(index, marker=True)
            axes.plot(roc.fpr, roc.tpr, label=label, markevery=0.15, **style)
        plotting.log_scale(axes, "xy")
        axes.set(
            xlim=(min(lowest, 0.1), 1),
            ylim=(min(lowest, 0.1), 1.1),
            xlabel="False positive rate",
            ylabel="True positive rate",
        )
        axes.legend(loc="lower right")

    return plotting.report_figure(draw, caption)


@plotting.drawn_once
def gap(parts: Mapping[str, tuple[float, float, float, float]]) -> Figure:
    """A bar for each observer, from nothing up to the claim."""

    def draw(axes: Axes) -> None:
        left = [0.0] * len(parts)
        for widths, name, colour, hatch in zip(
            zip(*parts.values(), strict=True), _GAP_PARTS, _GAP_COLOURS, _GAP_HATCHES, strict=True
        ):
            axes.barh(
                list(parts),
                widths,
                0.6,
                left,
                color=colour,
                hatch=hatch,
                label=name,
                edgecolor="#333333",
                linewidth=0.6,
            )
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set(xlabel="ε, up to the claim", ylim=(len(parts) - 0.5, -0.5 - 0.3 * len(parts)))
        axes.grid(axis="y", visible=False)
        axes.legend(ncols=2, loc="upper left", columnspacing=0.8)

    return plotting.report_figure(
        draw,
        "From the measured bound to the claim. Only the accountant's slack could be taken off the"
        " claim as it stands.",
    )


def side_by_side(examples: Sequence[Mapping[str, str]], caption: str) -> Figure:
    """A column for each example, and a row for each of its versions, which are PNG files in base 64."""
    with plotting.new_figure(0.6 * len(examples) + 1, 0.65 * len(examples[0])) as figure:
        grid = figure.subplots(len(examples[0]), len(examples), squeeze=False)
        for column, versions in zip(grid.T, examples, strict=True):
            for axes, (name, image) in zip(column, versions.items(), strict=True):
                axes.imshow(imread(io.BytesIO(base64.b64decode(image))))
                axes.set(xticks=[], yticks=[])
                if versions is examples[0]:
                    axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=8)
        return Figure(plotting.image_of(figure), caption)
