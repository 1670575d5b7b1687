"""The command that audits somebody's training code."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli import accounting_options
from fldp_audit.cli.frame import DONE, INCONCLUSIVE, VIOLATION, Answer, command
from fldp_audit.cli.options import PATH, given

if TYPE_CHECKING:
    from fldp_audit.verification.result import Verification

_STATUSES = {"violation": VIOLATION, "inconclusive": INCONCLUSIVE}


def _show(found: "Verification", out: Path | None) -> None:
    from fldp_audit.cli.terminal import VERDICT_STYLES, say, show_table

    if found.findings:
        games = found.games()
        show_table(games.header, games.rows, title=games.title)
    say(f"Examined on {found.measured_on}: {found.calls:,} calls in {found.seconds:.0f} s.", "dim")
    say(f"{found.verdict}: {found.summary}", VERDICT_STYLES[found.verdict])
    for heading, items in found.lists():
        say(f"{heading}:", "bold")
        for item in items:
            say(f"- {item}")
    if out:
        say(f"Report: {out}")


@command
@click.argument("function", metavar="FILE.py:FUNCTION")
@click.option("--rounds", type=int, required=True, help="The rounds that the claim covers.")
@click.option("--epsilon", type=float, required=True, help="The claim.")
@click.option("--delta", type=float, required=True, help="The claim's delta, which may be 0.")
@click.option("--records", type=int, help="The size of the data set that it is given.")
@click.option(
    "--unit",
    type=click.Choice(["record", "client"]),
    help="What the claim protects.  [default: record]",
)
@click.option("--aggregator", is_flag=True, help="It is a server's FUNCTION(updates, sizes).")
@click.option("--clients", type=int, help="The number of updates that an aggregator is given.")
@click.option("--model", metavar="FILE.py:FACTORY", help="Your model, in place of our probe.")
@click.option("--data", metavar="NAME|PATH", help="Your records, in place of made-up ones.")
@click.option("--label", metavar="COLUMN", help="The column of --data to predict.")
@click.option(
    "--task", type=click.Choice(["classification", "regression"]), help="What the label is."
)
@click.option("--drop", metavar="COLUMN", multiple=True, help="Keep a column from the model.")
@click.option("--sample-rate", type=float, help="With the next two: test this mechanism too.")
@click.option("--noise-multiplier", type=float, help="The noise, in clip norms.")
@click.option("--steps-per-round", type=int, help="The steps in one call.")
@click.option(
    "--noise-schedule",
    type=PATH,
    metavar="FILE",
    help="In place of --noise-multiplier: one on a line, for each step of a round or of the run.",
)
@accounting_options.scheme_options
@click.option("--seconds", type=float, help="About how long it may take.  [default: 40]")
@click.option(
    "--false-alarm-rate", type=float, help="The most that honest code is accused.  [default: 0.001]"
)
@click.option(
    "--must-detect",
    type=float,
    metavar="SHARE",
    help="Pass only if this share of the noise missing would be detected.",
)
@click.option("--out", type=PATH, metavar="FILE", help="Write a report, as .html, .md or .pdf.")
def verify(function: str, noise_schedule: Path | None, **options: Any) -> Answer:
    """Audit your own client update, FUNCTION(model, dataset, loss_fn), or your server."""
    from fldp_audit.api import verifying
    from fldp_audit.cli import terminal

    if noise_schedule:
        options["noise_schedule"] = accounting_options.read_schedule(noise_schedule)
    with terminal.progress_bars() as progress:
        found = verifying.verify(function, progress=progress, **given(options))
    return Answer(found, lambda: _show(found, options["out"]), _STATUSES.get(found.verdict, DONE))
