"""What an audit found, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from fldp_audit.study import Observer

Verdict = Literal["violation", "no-violation-found", "inconclusive", "no-claim"]
Family = Literal["canary", "membership", "property"]
Interval = tuple[float, float]

CONFIDENCE = 0.95  # of all the bounds shown in one audit, together
FALSE_ALARM_RATE = 0.001  # of the verdict


@dataclass(frozen=True)
class Roc:
    fpr: list[float]
    tpr: list[float]


@dataclass(frozen=True)
class Gap:
    """These add up to the claimed ε less `epsilon_lower_bound`. They are estimates."""

    accountant_slack: float
    unseen_by_observer: float
    limits_of_sample: float


@dataclass(frozen=True)
class Rate:
    """`tpr` is None where there are too few non-members to measure so small an `fpr`."""

    fpr: float
    tpr: float | None
    interval: Interval | None
    allowed: float | None  # by the guarantee


@dataclass(frozen=True)
class Subgroup:
    name: str
    members: int
    auc: float
    tpr_at_1pct_fpr: float | None


@dataclass(frozen=True)
class Membership:
    members: int
    non_members: int
    shadow_models: int
    rates: list[Rate]
    by_class: list[Subgroup]
    by_client: list[Subgroup]
    holder_accuracy: float | None = None  # of naming the client that holds a member
    holder_chance: float | None = None


@dataclass(frozen=True)
class PropertyLeak:
    group: str
    low: float
    high: float
    share_error: float  # the mean absolute error of the estimated share
    share_error_by_chance: float
    onset_accuracy: float | None  # of naming the round in which the group appeared
    onset_chance: float | None
    auc_allowed: float | None  # only a guarantee for whole clients limits it


@dataclass(frozen=True, kw_only=True)
class Finding:
    attack: str
    family: Family
    observer: Observer
    client: str | None = None
    summary: str
    violation: bool = False
    trials: int = 0
    auc: float | None = None
    auc_interval: Interval | None = None
    tpr_at_1pct_fpr: float | None = None
    claimed_epsilon: float | None = None
    epsilon_lower_bound: float | None = None  # holds for any mechanism
    epsilon_mechanism_bound: float | None = None  # holds under `assumption`
    assumption: str | None = None
    detectable_noise_shortfall: float | None = None
    gap: Gap | None = None
    roc: Roc | None = None
    membership: Membership | None = None
    property: PropertyLeak | None = None


@dataclass(frozen=True)
class Check:
    """A direct test of one part of the mechanism."""

    name: str
    passed: bool
    summary: str
    detectable_noise_shortfall: float | None = None


@dataclass(frozen=True)
class Baseline:
    """A model trained without privacy for comparison, and then discarded."""

    name: str
    accuracy: float


@dataclass(frozen=True)
class Baselines:
    without_privacy: float
    sites_alone: list[Baseline]


@dataclass(frozen=True, kw_only=True)
class Audit:
    verdict: Verdict
    summary: str
    findings: list[Finding]
    checks: list[Check]
    detectable_noise_shortfall: float | None
    confidence: float = CONFIDENCE
    false_alarm_rate: float = FALSE_ALARM_RATE
    skipped: list[str] = field(default_factory=list)
    baselines: Baselines | None = None
    earlier_verdicts: list[Verdict] = field(default_factory=list)

    @property
    def headline(self) -> Finding | None:
        """The canary game against the strongest observer of the worst-off client."""
        return next((each for each in self.findings if each.family == "canary"), None)

    @property
    def problems(self) -> list[str]:
        failed = [check.summary for check in self.checks if not check.passed]
        found = [finding.summary for finding in self.findings if finding.violation]
        return list(dict.fromkeys(failed + found))
