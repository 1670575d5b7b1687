"""What the attacks on real rows found, each in a sentence and beside its baseline."""

from collections.abc import Iterable
from typing import TypeVar

from fldp_audit.findings import (
    AttributeFinding,
    PropertyFinding,
    ReconstructionFinding,
    RecoveryFinding,
)
from fldp_audit.reporting.report import RunReport
from fldp_audit.study import Observer

Recovery = TypeVar("Recovery", bound=RecoveryFinding)


def best(findings: Iterable[Recovery]) -> Recovery | None:
    return max(findings, key=lambda each: each.strength, default=None)


def best_property(run: RunReport) -> PropertyFinding | None:
    """The surest leak, so that a lucky result never hides a real one."""
    findings = run.on_real_rows(PropertyFinding)
    return max(findings, key=lambda each: each.auc_interval or (0, 0), default=None)


def who(run: RunReport, observer: Observer) -> str:
    if observer in run.plan.trusted:
        return "a trusted site" if observer == "client" else "the trusted server"
    return "another site" if observer == "client" else f"the {observer}"


_MEANINGS = {
    "a leak": "which is a leak",
    "chance": "which is within chance",
    "too few rows": "but the rows are too few to tell a leak from luck",
}


def reconstruction(run: RunReport, finding: ReconstructionFinding) -> str:
    how = ", by crafting the model in a simulation," if finding.is_active else ""
    end = f", {_MEANINGS[finding.result]}."
    if finding.gain_interval[0] <= 0 and finding.exact:
        end = f". {finding.exactly[:-1]}{end}"
    elif finding.gain_interval[0] <= 0 and not finding.is_chance:
        end = f", but its guesses fit the real rows better than others{end}"
    return (
        f"{who(run, finding.observer).capitalize()}{how} rebuilt {finding.success:.0%} of"
        f" {finding.what} attacked, against {finding.baseline:.0%} by guessing{end} {finding.caveat}"
    ).rstrip()


def attribute(run: RunReport, finding: AttributeFinding) -> str:
    return (
        f"{who(run, finding.observer).capitalize()} inferred the column {finding.column} for"
        f" {finding.success:.0%} of members, against {finding.baseline:.0%} of non-members,"
        f" {_MEANINGS[finding.result]}."
    )


def site_property(run: RunReport, finding: PropertyFinding) -> str:
    leak, is_chance = finding.property, not finding.auc_interval or finding.auc_interval[0] <= 0.5
    return (
        f"Asked which of two sites had {leak.low:.0%} of {leak.group} and which {leak.high:.0%},"
        f" {who(run, finding.observer)} was right {finding.auc:.0%} of the time, against 50% by"
        f" guessing, {_MEANINGS['chance' if is_chance else 'a leak']}."
    )
