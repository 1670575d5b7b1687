"""An audit as a whole, and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import Discriminator

from fldp_audit.findings.base import Check, Finding
from fldp_audit.findings.canary import CanaryFinding
from fldp_audit.findings.membership import MembershipFinding
from fldp_audit.findings.properties import PropertyFinding

Verdict = Literal["violation", "no-violation-found", "inconclusive", "no-claim"]
_Families = CanaryFinding | MembershipFinding | PropertyFinding
AnyFinding = Annotated[_Families, Discriminator("family")]
Family = TypeVar("Family", bound=Finding)

CONFIDENCE = 0.95  # of all the bounds shown in one audit, together
FALSE_ALARM_RATE = 0.001  # of the verdict
CONCLUSIVE_SHORTFALL = 0.5


@dataclass(frozen=True)
class Baseline:
    name: str
    score: float


@dataclass(frozen=True)
class Baselines:
    """The headline metric of models that were trained without privacy, and then discarded."""

    without_privacy: float
    sites_alone: list[Baseline]


@dataclass(frozen=True)
class RealRowResults:
    """The confidential part of an audit: exact measurements, which no ledger paid for."""

    findings: list[AnyFinding]
    skipped: list[str]
    baselines: Baselines | None = None


@dataclass(frozen=True, kw_only=True)
class Audit:
    verdict: Verdict
    summary: str
    findings: list[AnyFinding]
    checks: list[Check]
    detectable_noise_shortfall: float | None
    confidence: float = CONFIDENCE
    false_alarm_rate: float = FALSE_ALARM_RATE
    skipped: list[str] = field(default_factory=list)
    baselines: Baselines | None = None
    earlier_verdicts: list[Verdict] = field(default_factory=list)
    earlier_problems: list[str] = field(default_factory=list)

    def of_family(self, family: type[Family]) -> list[Family]:
        return [each for each in self.findings if isinstance(each, family)]

    def by_family(self) -> list[tuple[type[Finding], list[Finding]]]:
        families = ((family, self.of_family(family)) for family in get_args(_Families))
        return [(family, findings) for family, findings in families if findings]

    @property
    def headline(self) -> CanaryFinding | None:
        """The canary game against the strongest observer of the worst-off client."""
        return next(iter(self.of_family(CanaryFinding)), None)

    @property
    def problems(self) -> list[str]:
        failed = [check.summary for check in self.checks if not check.passed]
        found = [finding.summary for finding in self.findings if finding.violation]
        return list(dict.fromkeys(failed + found + self.earlier_problems))

    @property
    def uses_real_rows(self) -> bool:
        return bool(self.baselines) or any(each.on_real_rows for each in self.findings)

    def including(self, results: RealRowResults) -> Self:
        return replace(
            self,
            findings=self.findings + results.findings,
            skipped=self.skipped + results.skipped,
            baselines=results.baselines,
        )


def conclude(
    findings: Sequence[AnyFinding],
    checks: list[Check],
    *,
    has_claim: bool,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    earlier: Audit | None = None,
) -> Audit:
    """The verdict on the evidence. A violation that an `earlier` audit found still stands."""
    evidence: list[Finding | Check] = [*findings, *checks]
    shortfalls = (each.detectable_noise_shortfall for each in evidence)
    shortfall = min(filter(None, shortfalls), default=None)
    audit = Audit(
        verdict="violation",
        summary=(
            "The training does not keep its claim. Honest training gets this verdict at most once"
            f" in {1 / false_alarm_rate:,.0f} audits."
        ),
        findings=list(findings),
        checks=checks,
        detectable_noise_shortfall=shortfall,
        false_alarm_rate=false_alarm_rate,
        earlier_verdicts=[*earlier.earlier_verdicts, earlier.verdict] if earlier else [],
        earlier_problems=earlier.problems if earlier else [],
    )
    if not has_claim:
        summary = "This run claims no privacy, so there is nothing to violate."
        return replace(audit, verdict="no-claim", summary=summary)
    if audit.problems:
        return audit
    if shortfall is None or shortfall > CONCLUSIVE_SHORTFALL:
        summary = (
            "No violation was found, but this audit was too weak to detect even half the noise"
            " missing."
        )
        return replace(audit, verdict="inconclusive", summary=summary)
    summary = (
        f"No violation was found. This audit would have detected noise {shortfall:.0%} below the"
        " stated level."
    )
    return replace(audit, verdict="no-violation-found", summary=summary)
