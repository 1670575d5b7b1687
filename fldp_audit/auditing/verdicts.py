"""From findings to a verdict, and to what the audit could have caught."""

import math
from collections.abc import Callable

import numpy as np

from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.findings import FALSE_ALARM_RATE, Audit, Check, Finding, Roc, Verdict

_MOST_SHORTFALL = 0.98
_CONCLUSIVE_SHORTFALL = 0.5


def roc_of(scores: Scores) -> Roc:
    fpr = np.geomspace(min(1 / len(scores.absent), 0.1), 1, 48)
    return Roc(fpr.tolist(), np.append(scores.tpr(fpr[:-1]), 1).tolist())


def detectable_shortfall(is_caught: Callable[[float], bool]) -> float | None:
    """The least share of missing noise, rounded up, at which `is_caught(share kept)`."""
    if not is_caught(1 - _CONCLUSIVE_SHORTFALL):
        if not is_caught(1 - _MOST_SHORTFALL):
            return None
        missed, caught = _CONCLUSIVE_SHORTFALL, _MOST_SHORTFALL
    else:
        missed, caught = 0.0, _CONCLUSIVE_SHORTFALL
    while caught - missed > max(0.008, caught / 10):
        middle = (missed + caught) / 2
        missed, caught = (missed, middle) if is_caught(1 - middle) else (middle, caught)
    return math.ceil(caught * 100) / 100


def conclude(
    findings: list[Finding],
    checks: list[Check],
    *,
    has_claim: bool,
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> Audit:
    evidence: list[Finding | Check] = [*findings, *checks]
    shortfall = min(
        filter(None, (each.detectable_noise_shortfall for each in evidence)), default=None
    )
    verdict: Verdict
    if not has_claim:
        verdict, summary = "no-claim", "This run claims no privacy, so there is nothing to violate."
    elif any(finding.violation for finding in findings) or not all(
        check.passed for check in checks
    ):
        verdict = "violation"
        summary = (
            "The training does not keep its claim. "
            f"Honest training gets this verdict at most once in {1 / false_alarm_rate:,.0f} audits."
        )
    elif shortfall is None or shortfall > _CONCLUSIVE_SHORTFALL:
        verdict = "inconclusive"
        summary = (
            "No violation was found, but this audit was too weak to catch even half the noise"
            " missing."
        )
    else:
        verdict = "no-violation-found"
        summary = f"No violation was found. Noise {shortfall:.0%} short would have been."
    return Audit(
        verdict=verdict,
        summary=summary,
        findings=findings,
        checks=checks,
        detectable_noise_shortfall=shortfall,
        false_alarm_rate=false_alarm_rate,
    )
