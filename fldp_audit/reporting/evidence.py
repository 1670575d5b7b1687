"""The evidence behind page one, for an expert."""

from collections.abc import Iterator

from fldp_audit.findings import Audit, Context
from fldp_audit.presentation.blocks import Block, Bullets, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.reporting.accounting_figures import epsilon_by_round
from fldp_audit.reporting.federation import sites_words
from fldp_audit.reporting.quality import quality_by_part
from fldp_audit.reporting.report import RunReport
from fldp_audit.reporting.training_figures import learning
from fldp_audit.scoring.metrics import METRICS
from fldp_audit.witness.parties import rounds_to_examine

_MOST_ROWS = 20


def _sites(run: RunReport) -> Table:
    header, rows = ["Site", "Units", "Sample rate", "σ", "Steps", "ε"], []
    metric = METRICS[run.schema.task.headline]
    baselines = run.audit.baselines if run.audit else None
    alone = {each.name: each.score for each in baselines.sites_alone} if baselines else {}
    if alone:
        header.append(f"{metric.title} alone")
    for index in run.ledger.by_exposure[:_MOST_ROWS]:
        client = run.plan.clients[index]
        claim = run.ledger.guarantee(run.ledger.accounts[index], run.ledger.strongest)
        own_name = run.measurements.site_names[index] if run.measurements else client.name
        row = [
            client.name if own_name == client.name else f"{client.name} ({own_name})",
            f"{client.units:,}",
            f"{claim.sample_rate:.4g}",
            f"{claim.noise_multiplier:.4g}",
            f"{claim.steps:,}",
            rounded_up(claim.epsilon, 4),
        ]
        rows.append([*row, metric.show(alone.get(own_name))] if alone else row)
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
        trusted=run.plan.trusted,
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


def _witness(run: RunReport) -> Iterator[Block]:
    if not (run.testimony and (seen := run.testimony.examination)):
        return
    released = rounds_to_examine(run.plan, run.description.site)
    yield Heading("The run that took place")
    yield Paragraph(
        f"While the sites trained, separate code held {seen.rounds:,} of the {released:,} rounds against"
        " the plan: the noise on some weights and the size of the batch in every step, and a sample"
        " of steps record by record. It gives only pass or fail, since more would reveal the noise."
        + (" An interruption kept it from examining the rest." if seen.rounds < released else "")
    )
    checks = run.testimony.checks()
    yield Bullets(
        [f"{'Passed' if e.passed else 'FAILED'}: {e.summary}" for e in checks] + seen.limits
    )
    yield from sites_words(run)
    yield Paragraph(
        f"Its false alarms take {run.ledger.witness_delta:.2g} of δ. Hashes bind it to this run's plan,"
        f" ledger and model, and to the code {run.testimony.code[:22]}.",
        small=True,
    )


def evidence(run: RunReport, *, with_figures: bool = True) -> Iterator[Block]:
    yield from _training(run, with_figures)
    yield from quality_by_part(run)
    yield from _witness(run)
    if run.audit:
        yield from _audit(run, run.audit, with_figures)
