"""The command that audits a run folder."""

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
