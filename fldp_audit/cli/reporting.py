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
    type=click.Choice(["html", "md", "pdf", "json", "registry"]),
    help="By default that of --out, or html. A registry record is YAML, for the OpenDP registry.",
)
@click.option(
    "--out",
    type=PATH,
    metavar="FILE",
    help="By default in the run folder, or here for several runs.",
)
@click.option(
    "--confidential",
    is_flag=True,
    help="Write the full edition, with measurements on real rows. By default it goes to private/.",
)
@click.option("--disjoint", is_flag=True, help="State that nobody is in two of the runs.")
def report(
    folders: tuple[Path, ...],
    kind: str | None,
    out: Path | None,
    confidential: bool,
    disjoint: bool,
) -> Answer:
    """Write the report on one run, or on several together, such as those in a sweep's folder."""
    from fldp_audit import reporting
    from fldp_audit.cli import terminal

    path = reporting.write_report(
        *folders, format=kind, out=out, confidential=confidential, disjoint=disjoint
    )
    readers = "for the data's owner only" if confidential else "which may be published"
    return Answer({"report": str(path)}, lambda: terminal.say(f"Report, {readers}: {path}"))


@command
@click.argument("folders", nargs=-1, required=True, type=PATH, metavar="DIR...")
def upgrade(folders: tuple[Path, ...]) -> Answer:
    """Rewrite run folders of an earlier release, so that shared/ may be published."""
    from fldp_audit.api import upgrading
    from fldp_audit.cli import terminal

    done = [str(upgrading.upgrade(folder)) for folder in folders]
    return Answer(
        {"folders": done}, lambda: terminal.say(f"Now in the current format: {', '.join(done)}")
    )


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
        for note in result.notes:
            terminal.say(note, "yellow")
        if result.passed:
            terminal.say(
                f"Every ε follows from the ledger, by {' and '.join(result.accountants)}.",
                "bold green",
            )
        else:
            terminal.say("This report's numbers do not all follow from its ledger.", "bold red")

    return Answer(result, show, DONE if result.passed else FAILED)
