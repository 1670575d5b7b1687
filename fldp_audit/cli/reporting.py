"""The commands that write a report and check one."""

from pathlib import Path

import click

from fldp_audit.cli.frame import DONE, FAILED, Answer, command
from fldp_audit.cli.options import PATH


@command
@click.argument("folders", nargs=-1, required=True, type=PATH, metavar="DIR...")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["html", "md", "pdf", "json"]),
    help="By default that of --out, or html.",
)
@click.option(
    "--out",
    type=PATH,
    metavar="FILE",
    help="By default in the run folder, or here for several runs.",
)
def report(folders: tuple[Path, ...], kind: str | None, out: Path | None) -> Answer:
    """Write the report on one run, or on several together."""
    from fldp_audit import reporting
    from fldp_audit.cli import terminal

    path = reporting.write_report(*folders, format=kind, out=out)
    return Answer({"report": str(path)}, lambda: terminal.say(f"Report: {path}"))


@command
@click.argument("file", type=PATH, metavar="REPORT.json")
def recheck(file: Path) -> Answer:
    """Recompute every ε in a report from its ledger, without the data."""
    from fldp_audit import reporting
    from fldp_audit.cli import terminal

    result = reporting.recheck(file)

    def show() -> None:
        for problem in result.problems:
            terminal.say(f"- {problem}")
        if result.passed:
            terminal.say(
                f"Every ε follows from the ledger, by {' and '.join(result.accountants)}.",
                "bold green",
            )
        else:
            terminal.say("This report's numbers do not all follow from its ledger.", "bold red")

    return Answer(result, show, DONE if result.passed else FAILED)
