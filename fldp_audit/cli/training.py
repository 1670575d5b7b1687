"""The commands that prepare and train a study."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli.frame import DONE, VIOLATION, Answer, command
from fldp_audit.cli.options import PATH, given, study_file, study_options
from fldp_audit.common import serial
from fldp_audit.study import Study, flag
from fldp_audit.study.options import PARTS, TRAINING_PARTS

if TYPE_CHECKING:
    from fldp_audit.api import Run

_out = click.option(
    "--out", required=True, type=PATH, metavar="DIR", help="The run folder to make."
)
_resume = click.option("--resume", is_flag=True, help="Go on with the run in --out.")


def _values(result: "Run") -> dict[str, Any]:
    values = {
        "accuracy": result.accuracy,
        "metrics": result.metrics,
        "metrics_by": [
            {
                "by": e.by,
                "name": e.name,
                "rows": e.size,
                "metrics": {k: v.value for k, v in e.metrics.items()},
            }
            for e in result.scores[1:]
        ],
        "warnings": result.warnings,
        "epsilon": result.epsilon,
        "guarantees": result.guarantees,
        "folder": str(result.folder),
    }
    return values | (serial.plain(result.audit) if result.audit else {})


def _status(*results: "Run") -> int:
    is_violated = any(each.audit and each.audit.verdict == "violation" for each in results)
    return VIOLATION if is_violated else DONE


def _show_audited(result: "Run") -> None:
    from fldp_audit.cli import summaries, terminal

    assert result.audit
    summaries.show_guarantees(result.guarantees, result.plan)
    summaries.show_scores(result)
    summaries.show_findings(result.audit)
    terminal.show_table(
        summaries.closing_header(result), [summaries.closing_cells(result, result.audit)], left=(4,)
    )
    summaries.show_verdict(result.audit)
    summaries.show_reports(result.folder)


@command
@study_file
@_out
@_resume
@study_options(*PARTS)
def run(study: Path | None, out: Path, resume: bool, **options: Any) -> Answer:
    """Train, audit, and write DIR/report.html and the confidential DIR/private/report.html."""
    chosen = Study.of(study, given(options))
    from fldp_audit import api
    from fldp_audit.cli import summaries, terminal

    with terminal.progress_bars() as progress:
        result = api.run(chosen, out=out, resume=resume, progress=progress)

    return Answer(
        _values(result) | summaries.report_paths(out),
        lambda: _show_audited(result),
        _status(result),
    )


@command
@study_file
@_out
@_resume
@study_options(*TRAINING_PARTS)
def train(study: Path | None, out: Path, resume: bool, **options: Any) -> Answer:
    """Train into a run folder, without auditing."""
    chosen = Study.of(study, given(options))
    from fldp_audit import api
    from fldp_audit.cli import summaries, terminal

    with terminal.progress_bars() as progress:
        result = api.train(chosen, out=out, resume=resume, progress=progress)

    def show() -> None:
        summaries.show_guarantees(result.guarantees, result.plan)
        summaries.show_scores(result)
        if result.audit:
            summaries.show_verdict(result.audit)
        terminal.say(
            f"Next: fldp-audit audit {out}, or fldp-audit predict {out} --data FILE --out FILE.csv"
        )

    return Answer(_values(result), show, _status(result))


@command
@study_file
@study_options(*PARTS)
def check(study: Path | None, **options: Any) -> Answer:
    """Validate data, model and plan, without training."""
    chosen = Study.of(study, given(options))
    from fldp_audit import api
    from fldp_audit.cli import summaries, terminal

    preview = api.check(chosen)

    def show() -> None:
        plan, kinds = preview.plan, list(preview.columns.values())
        columns = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
        summaries.show_review(preview.review)
        terminal.say(
            f"{len(plan.clients):,} clients with {preview.training_rows:,} rows, and"
            f" {preview.test_rows:,} held out."
        )
        task = f"{len(preview.classes)} classes" if preview.classes else preview.task.capitalize()
        terminal.say(f"{task}. Columns: {columns}." if columns else f"{task}.")
        terminal.say(
            f"{plan.rounds:,} rounds of {preview.model} at a learning rate of"
            f" {plan.mechanism.learning_rate:g}."
        )
        summaries.show_guarantees(preview.guarantees, plan)
        terminal.say("Ready to train. No budget was spent.", "bold green")

    return Answer(preview, show)


@command
@click.argument("source", metavar="DATA")
@click.option(
    "--out",
    type=PATH,
    default="study.toml",
    metavar="FILE",
    show_default=True,
    help="The study file to write.",
)
@study_options(*TRAINING_PARTS)
def init(source: str, out: Path, **options: Any) -> Answer:
    """Write a commented study file, with no private value in it."""
    from fldp_audit.api.template import write_study_file
    from fldp_audit.cli import summaries, terminal

    review = write_study_file(Study.of(None, given(options) | {"data": source}), out)

    def show() -> None:
        summaries.show_review(review)
        terminal.say(f"Wrote {out}. Edit it, then: fldp-audit check {out}")

    return Answer({"study": str(out), "review": review}, show)


@command
@study_file
@click.option(
    "--out", required=True, type=PATH, metavar="DIR", help="Holds the runs and their joint report."
)
@click.option(
    "--resume", is_flag=True, expose_value=False, help="A sweep always goes on where it stopped."
)
@click.option(
    "--total-epsilon", type=float, help="Release only the best run, with this ε for all the trials."
)
@click.option(
    "--against",
    type=click.Choice(["everyone", "public"]),
    default="everyone",
    show_default=True,
    help="Whom the total holds against. The sites and the server see every trial.",
)
@study_options(*PARTS, as_lists=True)
def sweep(
    study: Path | None, out: Path, total_epsilon: float | None, against: Any, **options: Any
) -> Answer:
    """Make a run for each combination of values, as in --epsilon 1,3,8."""
    from fldp_audit.api import sweeping
    from fldp_audit.cli import summaries, terminal

    fixed = given(options)
    # Path.exists would raise for a list that is longer than a file's name may be.
    listed = [
        name
        for name, value in fixed.items()
        if isinstance(value, str) and "," in value and not os.path.exists(value)  # noqa: PTH110
    ]
    over = {name: [value.strip() for value in fixed.pop(name).split(",")] for name in listed}
    with terminal.progress_bars() as progress:
        points = sweeping.sweep(
            study,
            over=over,
            out=out,
            total_epsilon=total_epsilon,
            against=against,
            progress=progress,
            **fixed,
        )

    def show() -> None:
        if total_epsilon:
            chosen = " ".join(f"{flag(name)} {value}" for name, value in points[0].options.items())
            terminal.say(
                f"The best setting by its private score: {chosen or 'the only one'}.", "bold"
            )
            _show_audited(points[0].run)
            return
        rows = [
            [
                each.run.folder.name,
                *summaries.closing_cells(each.run, each.run.audit),
            ]
            for each in points
            if each.run.audit
        ]
        terminal.show_table(["Run", *summaries.closing_header(points[0].run)], rows, left=(0, 5))
        terminal.say("Together these runs spend more than any one. The report has the sum.")
        summaries.show_reports(out)

    runs = [{"options": each.options} | _values(each.run) for each in points]
    return Answer(
        {"runs": runs} | summaries.report_paths(out),
        show,
        _status(*(each.run for each in points)),
    )
