"""An audit's bounds, allowed rates, power and verdict, derived again from its counts and the ledger."""

from collections.abc import Iterator
from dataclasses import replace

from fldp_audit.findings import (
    AnyFinding,
    AttributeFinding,
    Audit,
    CanaryFinding,
    MembershipFinding,
    RecoveryFinding,
    conclude,
)
from fldp_audit.findings.audit import CONFIDENCE, FALSE_ALARM_RATE
from fldp_audit.findings.canary import TwinCounts
from fldp_audit.findings.verdict import standing
from fldp_audit.privacy.risks import most_inferred, most_recovered_if_drawn
from fldp_audit.reporting.report import RunReport
from fldp_audit.witness.tails import noise_power

_SLACK = 1 + 1e-9
_IMPLAUSIBLE = 1.25  # times the claim, for a bound of a game that found no violation


def _canary(run: RunReport, finding: CanaryFinding) -> CanaryFinding:
    client = [each.client for each in run.ledger.accounts].index(finding.client or "")
    claim = run.ledger.guarantee(run.ledger.accounts[client], finding.observer)
    if finding.counts is None:
        return replace(finding, claimed_epsilon=claim.training_epsilon)
    from fldp_audit.auditing import judging, one_run_judging, twin  # these import torch

    if isinstance(finding.counts, TwinCounts):
        return judging.judge_twin(
            finding, claim, twin.Twin.of(run.plan, run.ledger, client, finding.observer)
        )
    return one_run_judging.judge_one_run(finding, claim)


def _finding(run: RunReport, finding: AnyFinding) -> AnyFinding:
    if isinstance(finding, CanaryFinding):
        return _canary(run, finding)
    ledger, observer = run.ledger, finding.observer
    if finding.claimed_epsilon is not None:
        finding = replace(finding, claimed_epsilon=ledger.worst_guarantee(observer).epsilon)
    finding = replace(finding, violation=False, detectable_noise_shortfall=None)
    if isinstance(finding, RecoveryFinding):
        bound = most_inferred if isinstance(finding, AttributeFinding) else most_recovered_if_drawn
        return replace(finding, allowed=float(bound(ledger, observer, finding.baseline_limit)))
    if not isinstance(finding, MembershipFinding):
        return replace(
            finding, property=replace(finding.property, auc_allowed=ledger.allowed_auc(observer))
        )
    limits = (ledger.allowed_tpr(observer, each.fpr) for each in finding.membership.rates)
    rates = [
        replace(rate, allowed=None if limit is None else float(limit))
        for rate, limit in zip(finding.membership.rates, limits, strict=True)
    ]
    return replace(finding, membership=replace(finding.membership, rates=rates))


def rederived(run: RunReport, *, is_old: bool) -> RunReport:
    """A report of format 1 keeps its own wording."""
    testimony, stated = run.testimony, run.audit
    if testimony:
        testimony = replace(
            testimony, detectable_noise_shortfall=noise_power(run.ledger, testimony.examination)
        )
    audits: list[Audit] = []
    if stated:
        found = replace(stated, findings=[_finding(run, each) for each in stated.findings])
        found = replace(
            found,
            seal=testimony.seal if testimony else None,
            confidence=CONFIDENCE,
            false_alarm_rate=FALSE_ALARM_RATE,
        )
        audits.append(conclude(found, has_claim=run.analysis is not None))
    audit = standing(audits, testimony)
    if is_old and audit and stated:
        audit = replace(audit, summary=stated.summary, power_from=stated.power_from)
    return replace(run, audit=audit, testimony=testimony)


def audit_problems(run: RunReport) -> Iterator[str]:
    """What no derivation shows: an overspent error, or a bound that has no counts behind it."""
    findings = run.audit.of_family(CanaryFinding) if run.audit else []
    counts = [each.counts for each in findings if each.counts]
    if (
        sum(each.alpha for each in counts) > (1 - CONFIDENCE) * _SLACK
        or sum(each.false_alarm_rate for each in counts) > FALSE_ALARM_RATE * _SLACK
        or any(sum(each.shares) > _SLACK for each in counts if isinstance(each, TwinCounts))
    ):
        yield "the games spend more error than the audit states."
    for finding in (each for each in findings if not each.counts):
        bound = max(finding.epsilon_lower_bound or 0, finding.epsilon_mechanism_bound or 0)
        if run.testimony:
            yield f"the finding {finding.attack!r} lacks its counts."
        elif bound > _IMPLAUSIBLE * (finding.claimed_epsilon or 0) and not finding.violation:
            yield f"a bound of {bound:.3g} is far above the claim, yet is called no violation."
