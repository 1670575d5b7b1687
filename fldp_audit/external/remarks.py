"""What the owner is told beside the findings: how things were read, what is in doubt, what is left out."""

from collections.abc import Iterator

from fldp_audit.external.case import Case
from fldp_audit.external.fit import Fit
from fldp_audit.external.shift import Shift
from fldp_audit.external.updates import Recording
from fldp_audit.presentation.plain_text import counted, listed
from fldp_audit.schema import Classification


def reading(case: Case, *, is_preprocessed: bool) -> dict[str, str]:
    columns, task = list(case.inputs.used_columns), case.labels.task
    given = f"{counted(len(columns), 'column')} ({listed(columns)})" if columns else "Arrays"
    how = "through your function" if is_preprocessed else "in order and unscaled"
    shape = " × ".join(map(str, case.inputs.values.shape[1:]))
    outputs = f"The value of {task.label}."
    if isinstance(task, Classification):
        kind = case.model.model.kind.capitalize()
        outputs = (
            f"{kind} of {task.label}, with the classes in the order {listed(list(task.classes))}."
        )
    return {"inputs": f"{given}, {how}: {shape} values a row.", "outputs": outputs}


def warnings(case: Case, shift: Shift, fit: Fit, recording: Recording | None) -> Iterator[str]:
    if shift.tables_differ:
        where = f" They differ in {listed(shift.columns)}." if shift.columns else ""
        yield (
            f"The two tables can be told apart without the model.{where} An attack may score on that"
            f" difference alone. A random split gives this warning in at most {shift.false_alarm_rate:.0%}"
            " of cases."
        )
    if case.overlap.in_both:
        rows = f"{case.overlap.in_both:,} of the non-members"
        yield (
            f"{rows} equal a member, about as often as rows repeat within each table. One row of each"
            " kind was used."
            if case.overlap.is_chance
            else f"{rows} are among the members too. They were trained on, so they count as members only."
        )
    if unused := [name for name in case.tables.columns if name not in case.inputs.used_columns]:
        yield (
            f"The preprocessing gives the same inputs whatever is in {listed(unused)}. Check how their"
            " values are spelled, or give --drop if that is meant."
        )
    if fit.is_poor:
        yield (
            f"The model predicts its own members no better than a constant does ({fit.metric}"
            f" {fit.shown(fit.members)} against {fit.shown(fit.constant)}). Check the preprocessing,"
            " the order of the columns and of the classes, and the label's scale."
        )
    yield from recording.doubts if recording else ()


def not_examined(
    case: Case, recording: Recording | None, sensitive: list[str], tried: int
) -> Iterator[str]:
    if tried < (rows := len(case.overlap.distinct)):
        yield f"Of the {rows:,} different rows, {tried:,} were drawn at random for membership inference."
    if not sensitive:
        yield "No column was named with --sensitive, so no attribute was inferred."
    if recording is None:
        yield "No --updates were given, so what the server sees was not attacked or reconstructed."
    else:
        if len(recording.saved) < recording.total:
            yield f"Of the {recording.total:,} updates, {len(recording.saved):,} were attacked."
        if recording.others:
            yield (
                f"The clients also sent {listed(recording.others)}, which no attack used. Running"
                " statistics give away a site's means."
            )
        if not case.client_names and len({each.client for each in case.updates}) > 1:
            yield (
                "The tables do not say which client holds a row, so membership and attributes were"
                " inferred from each round's mean update. With --client-column the attacks are stronger."
            )
        yield "Counts and metrics that clients send, curious clients and an active server were not played."
    yield "The training code was not examined, so no ε is confirmed. fldp-audit verify tests that."
