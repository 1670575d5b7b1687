"""How good the model is, and for whom."""

from collections.abc import Iterator
from statistics import median

from fldp_audit.presentation.blocks import Banner, Block, Heading, Paragraph
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting.federation import confidential_edition
from fldp_audit.reporting.report import RunReport
from fldp_audit.schema import Classification, Schema, Task
from fldp_audit.scoring.judgement import trivial_predictor, warnings_on
from fldp_audit.scoring.metrics import METRICS, Scores
from fldp_audit.scoring.tables import metrics_table, parts_table

HEADING = "How good the model is"


def counted_on(schema: Schema) -> str:
    unit, places = UNITS[schema.unit], sum(client.held_out for client in schema.clients)
    if unit.is_whole_site:
        return f"The mean over {places:,} sites' held-out rows"
    return f"On {places:,} held-out {unit.plural}" + (
        ", counted at each of their sites" if schema.sites_per_person > 1 else ""
    )


def terms_of(task: Task) -> str:
    text = f"The trivial predictor is {trivial_predictor(task)}."
    if isinstance(task, Classification) and task.outputs == 2:
        text += (
            f" Risk and recall are of the class {task.class_names[1]}, which is predicted from a"
            " risk of 50%. The trivial risk is its observed rate."
        )
    return text


def _warnings(task: Task, scores: Scores, *, is_noisy: bool = False) -> Iterator[Banner]:
    if warnings := list(warnings_on(task, scores, is_noisy=is_noisy)):
        yield Banner("Before you use the model", " ".join(warnings), "caution")


def _published(run: RunReport) -> Iterator[Block]:
    if not (scores := run.published_scores):
        cause = "The budget is too small for counts that would say anything"
        if run.description.first_format == 1:
            cause = "Release 0.1.0 made no noisy count of the held-out rows"
        yield Paragraph(
            f"{cause}, so {METRICS[run.schema.task.headline].title} and the other metrics are only"
            f" in {confidential_edition(run)}."
        )
        return
    yield from _warnings(run.schema.task, scores, is_noisy=True)
    yield metrics_table(scores, counted_on(run.schema))
    noise = ""
    if run.analysis:
        noise = (
            "The figures come from noisy counts that the guarantee covers, and the intervals"
            " include the noise. "
        )
    comparison = "Exact figures and other models are in the confidential edition."
    if not run.description.holds_rows or run.description.site is not None:
        comparison = "Each site has exact figures for its own rows."
    yield Paragraph(f"{terms_of(run.schema.task)} {noise}{comparison}", small=True)


def _exact(run: RunReport, scores: Scores) -> Iterator[Block]:
    task, baselines, beside = run.schema.task, run.audit and run.audit.baselines, {}
    if run.quality and run.analysis:
        beside["As published, with noise"] = {
            name: each.value for name, each in run.quality.items()
        }
    note = "To compare with training without privacy, audit with --baselines."
    if run.description.site is not None:
        note = (
            "This model's figures are for this site's rows, and the published ones for all sites'."
        )
    if baselines:
        metric, alone = METRICS[task.headline], [each.score for each in baselines.sites_alone]
        if run.analysis:
            beside["Without privacy"] = baselines.metrics or {
                task.headline: baselines.without_privacy
            }
        note = (
            f"{metric.title} without privacy is {metric.show(median(alone))} at a typical site alone, and"
            f" {metric.show(max(alone))} at the best. The comparison models were discarded, never released."
        )
    yield from _warnings(task, scores)
    yield metrics_table(scores, beside=beside)
    yield Paragraph(f"{terms_of(task)} {note}", small=True)


def quality(run: RunReport) -> Iterator[Block]:
    yield Heading(HEADING)
    if run.measurements:
        yield from _exact(run, run.measurements.overall(run.schema.task.headline))
    else:
        yield from _published(run)


def quality_by_part(run: RunReport) -> Iterator[Block]:
    if run.measurements:
        table = parts_table(run.measurements.scorecard)
        note = "Figures of a few dozen rows are uncertain."
    else:
        table = parts_table(
            run.quality_by, UNITS[run.plan.unit].plural.capitalize(), with_intervals=True
        )
        note = (
            "These are 95% intervals from noisy counts, and a group's size is noisy too. What the noise"
            " hides wholly is left out. Whoever holds the rows has exact figures."
        )
    if table.rows:
        yield from (Heading("Whom the model serves"), table, Paragraph(note, small=True))
