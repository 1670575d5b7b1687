"""A run as a notebook shows it."""

import math
from html import escape
from typing import TYPE_CHECKING

from fldp_audit.presentation.blocks import Table
from fldp_audit.presentation.plain_text import counted, visible
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.scoring.tables import metrics_table, parts_table

if TYPE_CHECKING:
    from fldp_audit.api.results import Run


def _text(text: str) -> str:
    # A notebook would set whatever lies between two dollar signs as mathematics.
    return escape(visible(text)).replace("$", "<span>$</span>")


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        sides = ("left" if place < table.text_columns else "right" for place in range(len(cells)))
        each = (
            f'<{tag} style="text-align:{side}">{_text(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(each)}</tr>"

    return f"<table>{row(table.header, 'th')}{''.join(row(cells, 'td') for cells in table.rows)}</table>"


def as_html(run: "Run") -> str:
    plan = run.plan
    privacy = f"ε = {rounded_up(run.epsilon)} at δ = {rounded_up(plan.delta)} for each {plan.unit}"
    lines = [
        f"Predicts {run.task.describe()}, from {counted(len(plan.clients), 'site')}.",
        f"{privacy}. {plan.describe_trust(is_real=bool(run.federation))}"
        if math.isfinite(run.epsilon)
        else "Not private.",
        f"Audit: {run.audit.verdict}. {run.audit.summary}" if run.audit else "Not audited.",
    ]
    exactness = (
        "are exact, and as confidential as the data" if run.is_exact else "come from noisy counts"
    )
    tables = [metrics_table(run.scores[0]), parts_table(run.scores)]
    return "".join(
        [
            f"<div><p>{'<br>'.join(map(_text, lines))}</p>",
            *(f"<p><strong>{_text(each)}</strong></p>" for each in run.warnings),
            *(_table(each) for each in tables if each.rows),
            f"<p><small>These figures {exactness}. The run is in"
            f" {_text(str(run.folder))}.</small></p></div>",
        ]
    )
