"""The commands that run studies, demonstrations and benchmarks."""

from importlib import import_module
from pathlib import Path
from typing import Any

import click

from fldp_audit.cli.frame import Answer, command
from fldp_audit.cli.options import PATH, given
from fldp_audit.presentation.rounding import rounded_up

_EXPERIMENTS = {
    "paper": "paper",
    "trust": "trust_models",
    "attacks": "attack_table",
    "reconstruction": "reconstruction_table",
    "faults": "verifying.table",
    "mutations": "mutations",
    "validity": "validity",
    "accounting-speed": "benchmarks.accounting",
    "training-speed": "benchmarks.training",
    "flower-speed": "benchmarks.flower",
    "command-speed": "benchmarks.commands",
}


@command
@click.argument("name", type=click.Choice(list(_EXPERIMENTS)), default="paper")
@click.option(
    "--out", type=PATH, metavar="DIR", help="Where results are kept.  [default: runs/NAME]"
)
@click.option("--quick", is_flag=True, help="A small form, to try it.")
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Only the parts whose names match, such as 'acute*'.",
)
def experiment(name: str, out: Path | None, quick: bool, only: tuple[str, ...]) -> Answer:
    """Reproduce the paper, or run another study or a benchmark.

    Results are kept as they come, so the same command goes on where it stopped.
    """
    from fldp_audit.cli import terminal
    from fldp_audit.experiments.notebook import Notebook

    folder = out or Path("runs", name + ("-quick" if quick else ""))
    with terminal.progress_bars() as progress:
        notebook = Notebook(folder, quick, only, progress)
        tables = import_module(f"fldp_audit.experiments.{_EXPERIMENTS[name]}").conduct(notebook)
        notebook.write_tables(tables)

    def show() -> None:
        for table in tables:
            terminal.show_table(
                table.header, table.rows, left=range(table.text_columns), title=table.title
            )
        terminal.say(f"Results: {folder}")

    return Answer({"rows": notebook.results, "folder": str(folder)}, show)


@command
@click.option("--people", type=int, help="How many simulated people answer.")
@click.option("--epsilon", type=float, required=True)
@click.option("--share", type=float, help="The true share of yes among them.  [default: 0.3]")
@click.option(
    "--data", metavar="PATH", help="In place of simulated people: a table with one row a person."
)
@click.option(
    "--column", metavar="COLUMN[=VALUE]", help="Its yes/no or number column, or a value to count."
)
@click.option(
    "--range",
    "bounds",
    type=(float, float),
    metavar="LOW HIGH",
    help="Ask for a number, clipped to this public range.",
)
@click.option(
    "--plot",
    type=PATH,
    metavar="FILE",
    help="Draw the error against ε and against the number of people.",
)
def survey(plot: Path | None, **options: Any) -> Answer:
    """Local against central noise on one question, with each mechanism audited."""
    from fldp_audit import surveys
    from fldp_audit.cli import terminal
    from fldp_audit.presentation.rounding import rounded_down

    result = surveys.survey(**given(options))
    if plot:
        from fldp_audit.surveys.figure import plot_errors

        plot_errors(result, plot)

    def show() -> None:
        rows = [
            [
                row.mechanism,
                row.trust,
                (
                    "withheld"
                    if row.estimate is None
                    else f"{row.estimate:.5g}" + (f" ± {row.margin:.2g}" if row.margin else "")
                ),
                f"{row.rmse:.2g}",
                rounded_down(row.epsilon_lower_bound),
                row.verdict,
            ]
            for row in result.rows
        ]
        title = (
            f"The {result.statistic} among {result.people:,} people,"
            f" at ε = {rounded_up(result.epsilon, 4)}"
        )
        terminal.show_table(
            ["Mechanism", "Trust", "Estimate (95%)", "RMSE", "ε at least", "Verdict"],
            rows,
            left=(0, 1, 5),
            title=title,
        )
        errors = [
            [
                rounded_up(each.epsilon),
                f"{each.people:,}",
                f"{each.local:.2g}",
                f"{each.central:.2g}",
            ]
            for each in result.errors
        ]
        terminal.show_table(
            ["ε", "People", "Local RMSE", "Central RMSE"],
            errors,
            left=(),
            title="At other settings",
        )
        terminal.say(result.note)

    return Answer(result, show)
