"""The most that any attacker can reach, in plain words."""

import math
from collections.abc import Iterator

from fldp_audit.presentation.blocks import Block, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent, rounded_down
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting.report import RunReport
from fldp_audit.reporting.results import who

NO_LIMIT = "no limit"


def of_100(share: float) -> int:
    return min(math.ceil(100 * share), 100)


def members_allowed(run: RunReport) -> int:
    """Of 100, at 1 false accusation in 100."""
    return of_100(run.analysis.tpr_at_1pct_fpr) if run.analysis else 100


def how_often(share: float) -> str:
    """Rounded up.

    >>> how_often(1e-6), how_often(4.11e-5), how_often(0.1), how_often(0.12341), how_often(0.9991)
    ('1 in 1,000,000', '1 in 24,000', '10%', '12.4%', 'no limit')
    """
    if share < 0.01:
        return f"1 in {float(rounded_down(1 / share, 2)):,.0f}"
    return NO_LIMIT if share > 0.999 else percent(share, up=True).replace(".0%", "%")


def insiders(run: RunReport) -> str:
    """Those who are trusted, if anyone is."""
    return "server and sites" if "client" in run.plan.trusted else "server"


def scope(run: RunReport) -> str:
    """Against whom the bounds hold."""
    if run.analysis is None:
        return "This run has no privacy guarantee, so there is no bound on any attack."
    text = (
        f"The bounds are against {who(run, run.ledger.strongest)}, the strongest observer who is"
        " not trusted, and under the conditions on the run's first page."
    )
    if run.plan.trusted:
        text += f" They do not hold against the trusted {insiders(run)}."
    if run.audit and run.audit.verdict == "violation":
        text += " The audit found a violation, so they are only claimed. Do not rely on them."
    return text


def bounds(run: RunReport) -> Iterator[Block]:
    if not (run.analysis and run.analysis.risks):
        return
    yield Heading("The most that any attacker can reach")
    yield Paragraph(
        "First judge how often an attacker would be right by a guess: the best guess from all that"
        " they know otherwise, without this training. That row says how often, at most, they are"
        " right with all that they see of the training. The figures hold for"
        f" {UNITS[run.plan.unit].covers}, taken one at a time, even if all the other data is known."
    )
    rows = [
        list(map(how_often, (e.chance, e.singling_out, e.attribute_inference, e.reconstruction)))
        for e in run.analysis.risks
    ]
    yield Table(["Right by a guess", "Singling out", "Attribute inference", "Reconstruction"], rows)
    yield Paragraph(
        "All are rounded up. Singling out and reconstruction compare training with and without the"
        " data in question (zero-out adjacency). Attribute inference compares it with other data in"
        " its place (swap adjacency), since the attacker already knows who is in the data. The"
        " bounds are those of Hayes et al. (2023) and Kulynych et al. (2025).",
        small=True,
    )
