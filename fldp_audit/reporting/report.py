"""The report as data. Its JSON form is this, and every other format is drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fldp_audit.auditing.findings import Audit, Roc, Verdict
from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.federation.ledger import Guarantee, Ledger
from fldp_audit.federation.plan import Plan
from fldp_audit.reporting.analysis import Analysis, Combined, analyse, combine
from fldp_audit.store.contents import Description, Manifest, Origin, Outcome
from fldp_audit.store.folder import RunFolder

REPORT_FORMAT = 1
NOT_PRIVATE = "NOT PRIVATE"
_WORST_FIRST: tuple[Verdict | None, ...] = (
    "violation",
    "no-claim",
    None,
    "inconclusive",
    "no-violation-found",
)


@dataclass(frozen=True)
class RunReport:
    description: Description
    plan: Plan
    ledger: Ledger
    guarantees: list[Guarantee]
    analysis: Analysis | None
    training: Outcome
    audit: Audit | None

    @property
    def allowed_roc(self) -> Roc | None:
        return self.analysis.allowed_roc if self.analysis else None


@dataclass(frozen=True)
class Report:
    warning: str | None  # set if any run is not private
    verdict: Verdict | None  # the worst of the runs'; None if that one was not audited
    format: int
    written: str
    runs: list[RunReport]
    combined: list[Combined]


def _run_report(folder: RunFolder) -> RunReport:
    outcome, manifest, ledger = folder.read(Outcome), folder.read(Manifest), folder.read(Ledger)
    audit = folder.read(Audit) if folder.has(Audit) else None
    return RunReport(
        manifest.description,
        manifest.plan,
        ledger,
        ledger.guarantees(),
        analyse(ledger),
        outcome,
        audit,
    )


def _same_data(folders: Sequence[RunFolder], runs: list[RunReport]) -> list[tuple[list[int], bool]]:
    """Groups of runs with the same source or content. In doubt, equal names count as the same."""
    origins = [folder.read(Origin) if folder.has(Origin) else None for folder in folders]

    def same(first: int, second: int) -> bool:
        one, other = origins[first], origins[second]
        if one and other:
            return (
                one.study.data == other.study.data or one.data_fingerprint == other.data_fingerprint
            )
        return runs[first].description.data == runs[second].description.data

    groups: list[list[int]] = []
    for index in range(len(runs)):
        linked = [group for group in groups if any(same(index, other) for other in group)]
        groups = [group for group in groups if group not in linked] + [sorted(sum(linked, [index]))]

    def same_split(group: list[int]) -> bool:
        splits = {
            origin and (origin.data_fingerprint, origin.split_fingerprint)
            for origin in (origins[i] for i in group)
        }
        return len(splits) == 1 and None not in splits

    return [(group, same_split(group)) for group in sorted(groups) if len(group) > 1]


def assemble(runs: list[RunReport], groups: list[tuple[list[int], bool]], written: str) -> Report:
    exposed = [str(number) for number, run in enumerate(runs, start=1) if run.analysis is None]
    which = "This run gives" if len(runs) == 1 else f"Run {', '.join(exposed)} of {len(runs)} gives"
    return Report(
        warning=f"{NOT_PRIVATE}. {which} no privacy guarantee against anyone." if exposed else None,
        verdict=min(
            (run.audit.verdict if run.audit else None for run in runs), key=_WORST_FIRST.index
        ),
        format=REPORT_FORMAT,
        written=written,
        runs=runs,
        combined=[combine([run.ledger for run in runs], *group) for group in groups],
    )


def build_report(*paths: str | Path) -> Report:
    if not paths:
        raise Refusal("Name at least one run folder.")
    folders = [RunFolder(path) for path in paths]
    runs = [_run_report(folder) for folder in folders]
    if len({run.description.run_id for run in runs}) < len(runs):
        raise Refusal("The same run is named twice.")
    return assemble(
        runs, _same_data(folders, runs), datetime.now(UTC).isoformat(timespec="seconds")
    )


def _with_infinity(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_infinity(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "number":
        return {"$ref": "#/$defs/Number"}
    return {
        key: _with_infinity(each)
        for key, each in schema.items()
        if not (key == "title" and isinstance(each, str))
    }


def json_schema() -> dict[str, Any]:
    """What docs/report.schema.json publishes."""
    schema: dict[str, Any] = _with_infinity(serial.adapter(Report).json_schema())
    schema["$defs"]["Number"] = {"anyOf": [{"type": "number"}, {"const": "inf"}]}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "fldp-audit report",
    } | schema
