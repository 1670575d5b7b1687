"""The commands for a budget that lasts across runs."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fldp_audit.cli.frame import Answer, command
from fldp_audit.cli.options import PATH
from fldp_audit.presentation.rounding import rounded_down, rounded_up

if TYPE_CHECKING:
    from fldp_audit.store.balances import Balance


def show_balance(balance: "Balance", *, with_runs: bool = True) -> None:
    from fldp_audit.cli.terminal import say, show_table

    rows = [
        [
            each.entry.day,
            each.entry.folder,
            each.entry.what,
            each.entry.trust,
            rounded_up(each.epsilon),
            rounded_up(each.total),
        ]
        for each in balance.runs
    ]
    if rows and with_runs:
        show_table(["Day", "Folder", "Run", "Trust", "ε alone", "ε so far"], rows, left=range(4))
    say(
        f"Spent: ε = {rounded_up(balance.epsilon)} of {balance.cap:g}, at δ = {balance.delta:g}."
        f" That leaves room for one run of about ε = {rounded_down(balance.left)}."
    )
    entries = [each.entry for each in balance.runs]
    if any(each.trust == "central" for each in entries):
        say("The cap does not hold against a server that a run trusted.", "yellow")
    if any(each.trust == "distributed" for each in entries):
        say(
            "Under distributed trust it relies on secure aggregation, and on few sites colluding.",
            "dim",
        )
    if any(each.unit == "record" for each in entries):
        say("Runs that protect rows are charged as if nobody had more than one.", "dim")
    if any(each.unit == "client" for each in entries):
        say("Runs that protect sites are charged as if nobody were at more than one.", "dim")


@command
@click.argument("file", type=PATH)
@click.option("--epsilon", type=float, required=True, help="The cap, for all runs together.")
@click.option(
    "--delta", type=float, required=True, help="Well below one over the number of people."
)
def init(file: Path, epsilon: float, delta: float) -> Answer:
    """Start a budget in a new file."""
    from fldp_audit.store.balances import init_cohort

    balance = init_cohort(file, epsilon=epsilon, delta=delta)
    return Answer(balance, lambda: show_balance(balance))


@command
@click.argument("file", type=PATH)
def show(file: Path) -> Answer:
    """List what was spent on what, and what is left."""
    from fldp_audit.store.balances import show_cohort

    balance = show_cohort(file)
    return Answer(balance, lambda: show_balance(balance))


cohort = click.Group(
    "cohort", [init, show], help="Keep a budget for a group of people across runs."
)
