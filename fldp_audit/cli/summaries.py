"""Runs and audits, for people at a terminal."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from fldp_audit.cli.terminal import VERDICT_STYLES, say, show_table
from fldp_audit.findings import Audit
from fldp_audit.presentation.blocks import Paragraph, Table
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up
from fldp_audit.privacy.ledger import Guarantee
from fldp_audit.privacy.plan import Plan
from fldp_audit.scoring.metrics import METRICS
from fldp_audit.scoring.tables import metrics_table, parts_table
from fldp_audit.study import OBSERVERS

if TYPE_CHECKING:
    from fldp_audit.api import Run
    from fldp_audit.data.review import Review

_MOST_CLIENTS = 12


def show_review(review: "Review") -> None:
    rows = [
        [
            each.name,
            (each.kind or "not read") if each.role == "feature" else each.role,
            each.values,
            "" if each.missing_share is None else percent(each.missing_share, up=True),
        ]
        for each in review.columns
    ]
    if rows:
        title = "How the columns were read. These are real values, for the data's owner only."
        show_table(["Column", "Read as", "Values", "Missing"], rows, left=(0, 1, 2), title=title)
    for remark in review.remarks:
        say(remark, "yellow")
    if review.remarks:
        say("")


def show_guarantees(guarantees: list[Guarantee], plan: Plan) -> None:
    """One line a client, the worst-off first. σ is what counts against the strongest observer."""
    observers = [each for each in OBSERVERS if each not in plan.trusted]
    claims = sorted(
        (e for e in guarantees if e.observer == observers[0]), key=lambda each: -each.epsilon
    )
    if math.isinf(claims[0].epsilon):
        say("Not private: there is no guarantee against anyone.", "bold red")
        return
    epsilons = {(each.client, each.observer): each.epsilon for each in guarantees}
    rows = [
        [
            each.client,
            *(rounded_up(epsilons[each.client, observer], 4) for observer in observers),
            rounded_up(each.delta),
            f"{each.noise_multiplier:.4g}",
            f"{each.sample_rate:.4g}",
            f"{each.steps:,}",
        ]
        for each in claims[:_MOST_CLIENTS]
    ]
    show_table(
        ["Client", *(f"ε: {each}" for each in observers), "δ", "σ", "Sample rate", "Steps"],
        rows,
        title=f"Each {claims[0].unit}, against each observer",
    )
    if len(claims) > _MOST_CLIENTS:
        say(
            f"The other {len(claims) - _MOST_CLIENTS:,} clients are no worse off. --json lists them all."
        )
    if "client" in plan.trusted:
        say(
            "The server and the clients saw every trial: against them, no ε is claimed.",
            "bold yellow",
        )
    elif plan.trusted:
        say("The server is trusted: against it, ε is ∞.", "bold yellow")
    if claims[0].training_epsilon < claims[0].epsilon:
        if plan.earlier:
            others = "the earlier run"
        elif plan.tuning:
            others = "all the trials"
        else:
            others = "noisy counts of the rows"
        say(
            f"This includes {others}. Training alone has ε = {rounded_up(claims[0].training_epsilon)}."
        )


def show_findings(audit: Audit) -> None:
    for family, findings in audit.by_family():
        for block in family.in_terminal(findings):
            if isinstance(block, Table):
                left = range(block.text_columns)
                show_table(block.header, block.rows, left=left, title=block.title)
            elif isinstance(block, Paragraph):
                say(block.text, "dim")
    for note in audit.skipped:
        say(note, "dim")


def show_verdict(audit: Audit) -> None:
    say(f"{audit.verdict}: {audit.summary}", VERDICT_STYLES[audit.verdict])
    for problem in audit.problems:
        say(f"- {problem}")
    if audit.earlier_problems:
        say("An earlier audit found a violation, which still stands.", VERDICT_STYLES["violation"])


def report_paths(folder: Path) -> dict[str, str | None]:
    confidential = folder / "private/report.html"
    return {
        "report": str(folder / "report.html"),
        "confidential_report": str(confidential) if confidential.exists() else None,
    }


def show_reports(folder: Path) -> None:
    paths = report_paths(folder)
    if paths["confidential_report"] is None:
        say(f"Report: {paths['report']}")
        return
    say(f"Report that may be published: {paths['report']}")
    say(f"Confidential report, for the data's owner only: {paths['confidential_report']}")
    say("What is printed above is measured on real rows, and is confidential too.", "dim")


def show_scores(run: "Run") -> None:
    for table in (
        metrics_table(run.scores[0]),
        parts_table(run.scores, with_intervals=not run.is_exact),
    ):
        if table.rows:
            show_table(table.header, table.rows)
    if not run.is_exact:
        say(
            "These figures come from the sites' noisy counts. Each site has its own exact ones.",
            "dim",
        )
    for warning in run.warnings:
        say(warning, "bold yellow")


def closing_header(run: "Run") -> list[str]:
    return [
        METRICS[run.task.headline].title,
        "Claimed ε",
        "Audited ε at least",
        "As stated mechanism",
        "Verdict",
    ]


def closing_cells(run: "Run", audit: Audit) -> list[str]:
    finding, name = audit.headline, run.task.headline
    bounds = (
        (finding.epsilon_lower_bound, finding.epsilon_mechanism_bound) if finding else (None, None)
    )
    return [
        METRICS[name].show(run.metrics.get(name)),
        rounded_up(run.epsilon),
        *map(rounded_down, bounds),
        audit.verdict,
    ]
