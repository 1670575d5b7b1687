"""The command that attacks a model which was trained elsewhere."""

from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli.frame import Answer, command
from fldp_audit.cli.options import PATH, given, study_options
from fldp_audit.presentation.blocks import Paragraph, Table
from fldp_audit.study import DataOptions

if TYPE_CHECKING:
    from fldp_audit.external import Exposure

_READING = "missing", "decimal", "encoding", "no_header", "header_row", "sheet"
_STYLES = {"leak": "bold red", "nothing-found": "bold", "inconclusive": "bold yellow"}


def _show(exposure: "Exposure") -> None:
    from fldp_audit.cli.terminal import say, show_table
    from fldp_audit.external import document

    for name, fact in document.facts(exposure):
        say(f"{name}: {fact}")
    for block in document.tables(exposure):
        if isinstance(block, Table):
            show_table(block.header, block.rows, left=range(block.text_columns), title=block.title)
        elif isinstance(block, Paragraph):
            say(block.text, "dim")
    say("Not examined", "bold")
    for remark in exposure.not_examined:
        say(f"- {remark}", "dim")
    say("")
    for warning in exposure.warnings:
        say(f"Warning: {warning}", "yellow")
    say(f"{exposure.outcome}: {exposure.summary}", _STYLES[exposure.outcome])
    if exposure.report:
        say(f"Confidential report, for the data's owner only: {exposure.report}")


@command
@click.argument("weights", type=PATH, metavar="WEIGHTS.safetensors")
@click.option(
    "--model",
    required=True,
    metavar="FILE.py:FACTORY",
    help="The class or function that builds it.",
)
@click.option("--members", required=True, metavar="PATH", help="Rows that it was trained on.")
@click.option(
    "--non-members", required=True, metavar="PATH", help="Rows of the same split that it never saw."
)
@click.option("--label", metavar="COLUMN", help="The column that it predicts.")
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="What the label is.  [default: classification]",
)
@click.option("--classes", multiple=True, metavar="VALUE", help="The class of each output in turn.")
@click.option(
    "--preprocess",
    metavar="FILE.py:FUNCTION",
    help="Turns a data frame into the model's inputs. Without it, the columns go in as they are.",
)
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column that it does not take.")
@click.option(
    "--sensitive", multiple=True, metavar="COLUMN", help="A column to infer from all the others."
)
@click.option("--updates", type=PATH, metavar="DIR", help="What the clients received and sent.")
@click.option("--client-column", metavar="COLUMN", help="The column that names each row's client.")
@click.option(
    "--sent",
    type=click.Choice(["weights", "difference", "gradient"]),
    help="What a client sends.  [default: weights]",
)
@click.option("--batch-size", type=int, help="The rows in one step of a client.")
@click.option("--local-steps", type=int, help="The steps in one update.  [default: 1]")
@click.option("--clip-norm", type=float, help="To which training clipped each row's gradient.")
@click.option("--epsilon", type=float, help="The claim, for one row.")
@click.option("--delta", type=float, help="The claim's delta.")
@click.option("--shadows", type=int, help="How many shadow models to train.  [default: 8]")
@click.option("--seed", type=int, help="Sets the attacks' coins.  [default: 0]")
@click.option("--out", type=PATH, metavar="FILE", help="A report: .html, .md or .pdf.")
@study_options(DataOptions, only=_READING)
def attack(**options: Any) -> Answer:
    """Attack a model that was trained elsewhere, and its saved updates."""
    from fldp_audit import external
    from fldp_audit.cli import terminal

    with terminal.progress_bars() as progress:
        exposure = external.attack(progress=progress, **given(options))
    return Answer(exposure, lambda: _show(exposure))
