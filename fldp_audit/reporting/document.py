"""A report, as blocks."""

from collections.abc import Iterator

from fldp_audit.presentation.blocks import (
    Banner,
    Block,
    Figures,
    Heading,
    Paragraph,
    Table,
)
from fldp_audit.presentation.plain_text import counted
from fldp_audit.presentation.rounding import rounded_down, rounded_up
from fldp_audit.reporting.bounds import members_allowed
from fldp_audit.reporting.evidence import evidence
from fldp_audit.reporting.federation import who_held_the_rows
from fldp_audit.reporting.first_page import VERDICTS, first_page, is_weak, verdict_banner, weakness
from fldp_audit.reporting.questions import questions
from fldp_audit.reporting.report import NOT_PRIVATE, Report, RunReport
from fldp_audit.reporting.signing import signing
from fldp_audit.reporting.statement import statement
from fldp_audit.reporting.sweep_figures import Varied, against, axis_of
from fldp_audit.scoring.metrics import METRICS
from fldp_audit.study import OBSERVERS, flag

CONFIDENTIAL = "CONFIDENTIAL. This edition has exact measurements on real rows. Do not publish it."


def title_of(report: Report) -> str:
    return report.runs[0].description.disclosure.title or "Privacy audit report"


def names_in(report: Report) -> Iterator[str]:
    """What users have named, and the document may put into its own sentences."""
    for run in report.runs:
        about, task = run.description, run.schema.task
        yield from (about.disclosure.title or "", about.disclosure.organisation or "")
        yield from (task.label, getattr(task, "event", ""), *getattr(task, "class_names", ()))
        parts = *run.quality_by, *(run.measurements.scorecard if run.measurements else ())
        yield from (name for each in parts for name in (each.by, each.name))
        yield from (code.name for code in run.training.codes)
        yield from (client.name for client in run.plan.clients)
        yield from run.measurements.site_names if run.measurements else ()
        for value in _settings(run).values():
            yield from map(str, value if isinstance(value, list) else [value])


def _settings(run: RunReport) -> dict[str, object]:
    return {"data": run.description.data, "model": run.description.model} | run.description.options


def _varied(runs: list[RunReport]) -> Varied:
    settings = [_settings(run) for run in runs]
    values = {name: [each.get(name) for each in settings] for own in settings for name in own}
    return {name: own for name, own in values.items() if len(set(map(str, own))) > 1}


def _what_differs(varied: Varied, run: int) -> str:
    own = {name: values[run] for name, values in varied.items() if values[run] is not None}
    words = (
        flag(name) if value is True else f"{flag(name)} {value}" for name, value in own.items()
    )
    return " ".join(words) or "–"


def _combined(report: Report) -> Iterator[Block]:
    yield Heading("All runs together")
    if report.disjoint:
        yield Paragraph(
            "The data curator states that nobody is in more than one of these runs, so each run's"
            " own guarantee stands. This report cannot check that."
        )
    for each in report.combined:
        if each.unit is None:
            yield Paragraph(
                "No joint figure is given, because these runs protect different units: rows in one"
                " and people in another, or sites that were formed in different ways. What is one"
                " unit in one run may be many in another. Their privacy losses still add up."
            )
            continue
        yield Paragraph(
            f"Runs add up. This is the guarantee for a {each.unit} that is in all of them, against"
            " someone who sees them all, as anyone does who picks the best. If nobody is in more"
            " than one, say so with --disjoint."
        )
        runs = (
            "All"
            if len(each.runs) == len(report.runs)
            else ", ".join(str(i + 1) for i in each.runs)
        )
        cells = [f"ε = {rounded_up(each.epsilon[observer])}" for observer in OBSERVERS]
        yield Table(
            ["Runs", "Against the server", "Against another site", "Against the public", "δ"],
            [[runs, *cells, rounded_up(each.delta)]],
        )


def _overview(report: Report) -> Iterator[Block]:
    runs = report.runs
    yield Paragraph(" ".join(dict.fromkeys(map(who_held_the_rows, runs))), small=True)
    weak = {number: run for number, run in enumerate(runs, start=1) if is_weak(run)}
    if weak:
        worst = max(weak, key=lambda number: members_allowed(weak[number]))
        subject = f"The guarantee of run {worst}"
        if len(weak) > 1:
            subject = f"Runs {', '.join(map(str, weak))} have weak guarantees. That of run {worst}"
        yield weakness(weak[worst], subject)
    text = f"This is the worst verdict among {len(runs)} runs. Each has its own pages below."
    yield verdict_banner(report.verdict, text, is_weak=bool(weak))
    metric = METRICS[runs[0].schema.task.headline]
    # Runs of another task have no score that could stand beside the first one's.
    values = [e.score if e.schema.task.type == runs[0].schema.task.type else None for e in runs]
    varied = _varied(runs)
    canaries = [run.audit.headline if run.audit else None for run in runs]
    rows = [
        [
            str(number),
            _what_differs(varied, number - 1),
            VERDICTS[run.audit.verdict if run.audit else None][0],
            rounded_up(run.analysis.epsilon) if run.analysis else "∞",
            rounded_down(canary.epsilon_lower_bound if canary else None),
            metric.show(values[number - 1]),
        ]
        for number, (run, canary) in enumerate(zip(runs, canaries, strict=True), start=1)
    ]
    yield Table(["Run", "Settings", "Verdict", "Claimed ε", "ε at least", metric.title], rows, 3)
    if not all(run.measurements for run in runs):
        note = f"{metric.title} comes from noisy counts. Each run's own page gives its interval."
        yield Paragraph(note, small=True)
    yield from _combined(report)
    success: dict[str, list[float | None]] = {
        "Most that the claim allows": [
            run.analysis.tpr_at_1pct_fpr if run.analysis else 1.0 for run in runs
        ],
        "Canaries": [canary.tpr_at_1pct_fpr if canary else None for canary in canaries],
        "Real rows": [
            best.tpr_at_1pct_fpr if (best := e.best_membership()) else None for e in runs
        ],
    }
    axis = axis_of(runs, varied)
    caption = f"{metric.title} against {axis.title}, by run number."
    yield Figures(
        [
            against(
                axis,
                {metric.title: values},
                f"{metric.title}, held out",
                caption,
                is_share=metric.is_share,
            ),
            against(
                axis,
                success,
                "Members found at 1% FPR",
                f"The best attack's success against {axis.title}.",
            ),
        ]
    )


def document(report: Report) -> Iterator[Block]:
    if report.warning:
        yield Banner(NOT_PRIVATE, report.warning.removeprefix(f"{NOT_PRIVATE}. "), "bad")
    yield Heading(title_of(report), level=1)
    first = report.runs[0]
    subject = (
        f"{first.description.model} on {first.description.data},"
        f" {counted(len(first.plan.clients), 'site')}"
        if len(report.runs) == 1
        else f"{len(report.runs)} runs"
    )
    organisation = first.description.disclosure.organisation
    curator = [organisation] if organisation else []
    yield Paragraph(" · ".join([*curator, subject, report.written[:10]]), small=True)
    if len(report.runs) == 1:
        yield from (*first_page(first), *signing(report), *questions(first))
        yield from (*evidence(first), *statement(first))
        return
    yield from (*_overview(report), *signing(report))
    for number, run in enumerate(report.runs, start=1):
        yield Heading(f"Run {number}", level=1, new_page=True)
        yield from (*first_page(run), *questions(run))
        # A run's own report has its figures; drawing them all here would be slow.
        yield from (*evidence(run, with_figures=False), *statement(run))
