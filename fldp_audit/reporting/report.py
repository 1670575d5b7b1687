"""The report as data. Its JSON form is this, and every other format is drawn from it.

Guarantee: `build_report` reads `shared/` alone. This module cannot import what reads `private/`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np

from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import added
from fldp_audit.findings import Audit, MembershipFinding, Verdict
from fldp_audit.findings.audit import Family
from fldp_audit.findings.testimony import Testimony, digest
from fldp_audit.privacy.counts_planning import held_out_units
from fldp_audit.privacy.ledger import Guarantee, Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting.analysis import Analysis, Combined, analyse, combine
from fldp_audit.schema import Schema
from fldp_audit.schema.estimates import Estimate
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.scoring.metrics import Scores
from fldp_audit.store.contents import (
    ATTACKS,
    FORMAT,
    MEASUREMENTS,
    MODEL_FILE,
    OUTCOME,
    Description,
    Measurements,
    Outcome,
)
from fldp_audit.store.files import Files, damaged
from fldp_audit.store.shared import SharedFolder
from fldp_audit.study import SplitOptions

Edition = Literal["public", "confidential"]

NOT_PRIVATE = "NOT PRIVATE"
_WORST_FIRST: tuple[Verdict | None, ...] = (
    "violation",
    "no-claim",
    None,
    "inconclusive",
    "no-violation-found",
)


@dataclass(frozen=True, kw_only=True)
class RunReport:
    description: Description
    schema: Schema
    plan: Plan
    ledger: Ledger
    guarantees: list[Guarantee]
    analysis: Analysis | None
    training: Outcome
    model_sha256: str | None = added(None)  # of the weights file; None in reports before format 4
    quality: dict[str, Estimate] | None  # from the noisy tallies
    quality_by: tuple[Scores, ...] = added(())  # the same, by site and by group
    audit: Audit | None
    testimony: Testimony | None = None  # None for a run of release 0.1.0
    # These are there only if the edition is confidential or the data is public.
    measurements: Measurements | None = None

    @property
    def score(self) -> float | None:
        """The headline metric: exact if this edition may have that."""
        headline = self.schema.task.headline
        if self.measurements:
            return self.measurements.history[-1].metrics[headline]
        estimate = self.quality and self.quality.get(headline)
        return estimate.value if estimate and estimate.high - estimate.low < 1 else None

    @property
    def published_scores(self) -> Scores | None:
        return (
            Scores("", "All", held_out_units(self.schema), self.quality) if self.quality else None
        )

    def on_real_rows(self, family: type[Family]) -> list[Family]:
        """None, unless this edition may have them."""
        return self.audit.of_family(family) if self.audit and self.measurements else []

    def best_membership(self, *, by_trusted: bool = False) -> MembershipFinding | None:
        findings = self.on_real_rows(MembershipFinding)
        return MembershipFinding.best(findings, self.plan.trusted, by_trusted=by_trusted)


@dataclass(frozen=True, kw_only=True)
class Report:
    edition: Edition
    warning: str | None  # set if any run is not private
    verdict: Verdict | None  # the worst of the runs'; None if that one was not audited
    format: int = FORMAT
    written: str  # the day alone, since the hour would tell how long the rows took
    runs: list[RunReport]
    disjoint: bool  # the user's word that no unit is in two of the runs
    combined: list[Combined]


def published_scores(schema: Schema, plan: Plan, outcome: Outcome) -> list[Scores]:
    """From the noisy tallies: of all held-out units, and then by site and by group."""
    if plan.evaluation is None or outcome.held_out_tallies is None:
        return []
    noise, tallies = plan.counts_noise(plan.evaluation), np.array(outcome.held_out_tallies)
    breakdown = Breakdown(schema, outcome.encoding(schema), plan.detail)
    return list(breakdown.scores(tallies, noise.in_sum(len(plan.clients)), noise.client))


def with_measurements(run: RunReport, measured: Files) -> RunReport:
    measured.refuse_measurements_of_other_runs(run.description.run_id)
    audit, attacks = run.audit, measured.read_if_present(ATTACKS)
    return replace(
        run,
        measurements=measured.read(MEASUREMENTS),
        audit=audit.including(attacks) if audit and attacks else audit,
    )


def _model_sha256(shared: SharedFolder, testimony: Testimony | None) -> str:
    if testimony:  # whose digests have just been held against the files
        return testimony.digests[MODEL_FILE]
    try:
        return digest((shared.path / MODEL_FILE).read_bytes())
    except OSError as problem:
        raise damaged(shared.path / MODEL_FILE, problem) from problem


def _run_report(shared: SharedFolder) -> RunReport:
    manifest, ledger, outcome = shared.manifest, shared.final_ledger(), shared.read(OUTCOME)
    quality = published_scores(manifest.schema, manifest.plan, outcome)
    testimony = shared.testimony()
    run = RunReport(
        description=manifest.description,
        schema=manifest.schema,
        plan=manifest.plan,
        ledger=ledger,
        guarantees=ledger.guarantees(),
        analysis=analyse(ledger),
        training=outcome,
        model_sha256=_model_sha256(shared, testimony),
        quality=quality[0].metrics if quality else None,
        quality_by=tuple(quality[1:]),
        audit=shared.standing_audit(),
        testimony=testimony,
    )
    return with_measurements(run, shared) if manifest.schema.public_data else run


def _what_makes_a_unit(run: RunReport) -> tuple[object, ...]:
    """Equal for two runs only if, by their public settings, a unit of one is a unit of the other."""
    about, schema = run.description, run.schema
    options = vars(SplitOptions()) | about.options
    if not UNITS[schema.unit].is_whole_site:
        return schema.unit, options.get("person_column") if schema.unit == "person" else None
    sites = schema.unit, len(schema.clients), options.get("client_column")
    if schema.clients_are_sites:
        return sites
    if not schema.public_data:  # one more row deals all of them anew, and rows are not compared
        return (about.run_id,)
    dealing = "person_column", "partition", "dirichlet_alpha", "seed"
    return *sites, about.data, *map(options.get, dealing)


def assemble(
    runs: list[RunReport],
    *,
    written: str,
    disjoint: bool = False,
    groups: Sequence[list[int]] | None = None,
) -> Report:
    """Runs overlap unless they are said to be `disjoint`. Nothing about their rows is consulted."""
    exposed = [str(number) for number, run in enumerate(runs, start=1) if run.analysis is None]
    which = "This run gives" if len(runs) == 1 else f"Run {', '.join(exposed)} of {len(runs)} gives"
    verdicts = (run.audit.verdict if run.audit else None for run in runs)
    if groups is None:
        groups = [] if disjoint or len(runs) == 1 else [list(range(len(runs)))]
    ledgers = [run.ledger for run in runs]
    exact = any(run.measurements and not run.schema.public_data for run in runs)
    return Report(
        edition="confidential" if exact else "public",
        warning=f"{NOT_PRIVATE}. {which} no privacy guarantee against anyone." if exposed else None,
        verdict=min(verdicts, key=_WORST_FIRST.index),
        written=written,
        runs=runs,
        disjoint=disjoint,
        combined=[
            combine(
                ledgers, group, same_units=len({_what_makes_a_unit(runs[i]) for i in group}) == 1
            )
            for group in groups
        ],
    )


def build_report(folders: Sequence[SharedFolder], *, disjoint: bool = False) -> Report:
    """The edition that may be published."""
    if not folders:
        raise Refusal("Name at least one run folder.")
    if len({each.manifest.description.run_id for each in folders}) < len(folders):
        raise Refusal("The same run is named twice.")
    today = datetime.now(UTC).date().isoformat()
    return assemble(list(map(_run_report, folders)), written=today, disjoint=disjoint)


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


def json_schema(kind: Any = Report) -> dict[str, Any]:
    """By default, what docs/report.schema.json publishes."""
    schema: dict[str, Any] = _with_infinity(serial.adapter(kind).json_schema())
    schema.setdefault("$defs", {})["Number"] = {"anyOf": [{"type": "number"}, {"const": "inf"}]}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": f"fldp-audit {kind.__name__.lower()}"} | schema
