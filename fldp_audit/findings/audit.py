"""An audit as a whole."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self, TypeVar, get_args

from pydantic import Discriminator

from fldp_audit.common.serial import added
from fldp_audit.findings.attributes import AttributeFinding
from fldp_audit.findings.base import Check, Finding
from fldp_audit.findings.canary import CanaryFinding
from fldp_audit.findings.membership import MembershipFinding
from fldp_audit.findings.properties import PropertyFinding
from fldp_audit.findings.reconstruction import ReconstructionFinding

Verdict = Literal["violation", "no-violation-found", "inconclusive", "no-claim"]
_Families = (
    CanaryFinding | MembershipFinding | ReconstructionFinding | AttributeFinding | PropertyFinding
)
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
    metrics: dict[str, float] | None = added(None)  # all those of the model without privacy


@dataclass(frozen=True)
class RealRowResults:
    """The confidential part of an audit: exact measurements, which no ledger paid for."""

    findings: list[AnyFinding]
    skipped: list[str]
    baselines: Baselines | None = None
    run_id: str | None = None  # format 1 did not say


@dataclass(frozen=True, kw_only=True)
class Audit:
    """Its first four fields follow from the rest, by `conclude`."""

    verdict: Verdict = "inconclusive"
    summary: str = ""
    detectable_noise_shortfall: float | None = None
    power_from: str | None = None  # the check that would have detected it
    findings: list[AnyFinding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    seal: str | None = None  # of the testimony on the run that was audited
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
