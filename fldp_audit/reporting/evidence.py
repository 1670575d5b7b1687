"""The evidence behind page one, for an expert."""

from collections.abc import Iterator

from fldp_audit.findings import Audit, Context
from fldp_audit.presentation.blocks import Block, Bullets, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent, rounded_up
from fldp_audit.reporting.accounting_figures import epsilon_by_round
from fldp_audit.reporting.report import RunReport
from fldp_audit.reporting.training_figures import learning

_MOST_ROWS = 20


def _sites(run: RunReport) -> Table:
    header, rows = ["Site", "Units", "Sample rate", "σ", "Steps", "ε"], []
    baselines = run.audit.baselines if run.audit else None
    alone = {each.name: each.score for each in baselines.sites_alone} if baselines else {}
    if alone:
        header.append(f"{run.schema.task.headline.capitalize()} alone")
    for index in run.ledger.by_exposure[:_MOST_ROWS]:
        client = run.plan.clients[index]
        claim = run.ledger.guarantee(run.ledger.accounts[index], "public")
        own_name = run.measurements.site_names[index] if run.measurements else client.name
        row = [
            client.name if own_name == client.name else f"{client.name} ({own_name})",
            f"{client.units:,}",
            f"{claim.sample_rate:.4g}",
            f"{claim.noise_multiplier:.4g}",
            f"{claim.steps:,}",
            rounded_up(claim.epsilon, 4),
        ]
        rows.append([*row, percent(alone.get(own_name))] if alone else row)
    return Table(header, rows)


def _training(run: RunReport, with_figures: bool) -> Iterator[Block]:
    yield Heading("Training and accounting", new_page=True)
    if with_figures:
        figures = learning(run, run.measurements.history) if run.measurements else []
        if run.analysis and run.analysis.by_round:
            figures.append(epsilon_by_round(run.analysis.by_round))
        yield Figures(figures)
    yield _sites(run)
    if len(run.plan.clients) > _MOST_ROWS:
        yield Paragraph(
            f"These are the {_MOST_ROWS} worst-off of {len(run.plan.clients):,} sites. The JSON"
            " report has them all.",
            small=True,
        )


def _audit(run: RunReport, audit: Audit, with_figures: bool) -> Iterator[Block]:
    context = Context(
        allowed_roc=run.analysis.allowed_roc if run.analysis else None,
        trusted=run.plan.trust.trusted,
        checks=audit.checks,
        confidence=audit.confidence,
        false_alarm_rate=audit.false_alarm_rate,
        with_figures=with_figures,
    )
    for family, findings in audit.by_family():
        yield from family.in_report(findings, context)
    notes = list(audit.skipped)
    if audit.earlier_verdicts:
        notes.append(f"Earlier audits of this run said: {', '.join(audit.earlier_verdicts)}.")
    if notes:
        yield Heading("Notes on the audit")
        yield Bullets(notes)


def evidence(run: RunReport, *, with_figures: bool = True) -> Iterator[Block]:
    yield from _training(run, with_figures)
    if run.audit:
        yield from _audit(run, run.audit, with_figures)
