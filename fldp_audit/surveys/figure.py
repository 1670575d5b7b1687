"""A survey's error against ε and against the number of people."""

from pathlib import Path

from fldp_audit.presentation import plotting
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.surveys.conduct import Errors, Survey


def plot_errors(survey: Survey, path: Path) -> None:
    panels: list[tuple[str, str, list[tuple[float, Errors]]]] = [
        (
            "ε",
            f"{survey.people:,} people",
            [(each.epsilon, each) for each in survey.errors if each.people == survey.people],
        ),
        (
            "People",
            f"ε = {rounded_up(survey.epsilon)}",
            [(each.people, each) for each in survey.errors if each.epsilon == survey.epsilon],
        ),
    ]
    with plotting.new_figure(8, 3.3) as figure:
        for axes, (label, title, points) in zip(
            figure.subplots(1, 2, sharey=True), panels, strict=True
        ):
            points.sort(key=lambda point: point[0])
            for index, trust in enumerate(("local", "central")):
                axes.plot(
                    [x for x, _ in points],
                    [getattr(each, trust) for _, each in points],
                    label=f"{trust} noise",
                    **plotting.series(index, marker=True),
                )
            plotting.log_scale(axes, "xy")
            axes.set(xlabel=label, title=title)
        figure.axes[0].set_ylabel(f"RMSE of the {survey.statistic}")
        figure.axes[0].legend()
        plotting.save(figure, path)
