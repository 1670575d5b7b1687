"""The commands that audit a run folder, or somebody's training code."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli.frame import DONE, VIOLATION, Answer, command
from fldp_audit.cli.options import PATH, given, study_options
from fldp_audit.study import AuditOptions

if TYPE_CHECKING:
    from fldp_audit.findings import Audit


def _answer(found: "Audit", folder: Path | None = None) -> Answer:
    from fldp_audit.cli import summaries

    def show() -> None:
        summaries.show_findings(found)
        summaries.show_verdict(found)
        if folder:
            summaries.show_reports(folder)

    return Answer(found, show, VIOLATION if found.verdict == "violation" else DONE)


@command
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--data", metavar="PATH", help="Where the run's data is now, if it has moved.")
@click.option(
    "--model", metavar="FILE.py:FACTORY", help="Where the run's model is now, if it has moved."
)
@study_options(AuditOptions)
def audit(folder: Path, **options: Any) -> Answer:
    """Attack a finished run, and hold what leaks against its claim."""
    from fldp_audit import api
    from fldp_audit.cli import terminal

    with terminal.progress_bars() as progress:
        found = api.audit(folder, progress=progress, **given(options))
    return _answer(found, folder)


@command
@click.argument("function", metavar="FILE.py:FUNCTION")
@click.option(
    "--records", type=int, required=True, help="The size of the data set that it is given."
)
@click.option("--rounds", type=int, required=True, help="The rounds that the claim covers.")
@click.option("--epsilon", type=float, required=True, help="The claim.")
@click.option("--delta", type=float, required=True, help="The claim's delta.")
@click.option("--sample-rate", type=float, help="With the next two: test this mechanism too.")
@click.option("--noise-multiplier", type=float, help="The noise, in clip norms.")
@click.option("--steps-per-round", type=int, help="The steps in one call.")
@click.option("--seconds", type=float, help="About how long it may take.  [default: 40]")
@click.option(
    "--false-alarm-rate", type=float, help="The most that honest code is accused.  [default: 0.001]"
)
def verify(function: str, **options: Any) -> Answer:
    """Audit your own client update, FUNCTION(model, dataset, loss_fn)."""
    from fldp_audit import verification
    from fldp_audit.cli import terminal
    from fldp_audit.common.user_code import load_function

    update = load_function(function)
    with terminal.progress_bars() as progress:
        return _answer(verification.verify(update, progress=progress, **given(options)))
