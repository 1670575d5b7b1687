"""The one function that decides a verdict, for the terminal, the exit status, reports and `recheck`."""

from collections.abc import Sequence
from dataclasses import replace

from fldp_audit.findings.audit import CONCLUSIVE_SHORTFALL, Audit, Verdict
from fldp_audit.findings.base import Check, Finding
from fldp_audit.findings.testimony import Testimony

UNWITNESSED = (
    "This run is from release 0.1.0 and was never witnessed, so an audit can examine the code and the"
    " plan, but not the training that took place."
)
_WITNESS = "the witness's test of the real run's noise"
_TWIN = "the canary game on a twin of the run"


def _power(audit: Audit) -> tuple[float | None, str | None]:
    """A check of the run that took place comes before any on a stand-in."""

    def source(each: Finding | Check) -> str:
        if isinstance(each, Check):
            return _WITNESS if each.of_real_run else f"the check {each.name!r}"
        return _TWIN if each.client else f"the game {each.attack!r}"

    evidence: list[Finding | Check] = [*audit.findings, *audit.checks]
    powers = {source(each): 1.0 for each in evidence}
    for each in evidence:
        powers[source(each)] = min(powers[source(each)], each.detectable_noise_shortfall or 1.0)
    real = [source(each) for each in audit.checks if each.of_real_run]
    for names in [name for name in real if powers[name] <= CONCLUSIVE_SHORTFALL], powers:
        if names and powers[best := min(names, key=powers.__getitem__)] < 1:
            return powers[best], best
    return None, None


def conclude(audit: Audit, *, has_claim: bool) -> Audit:
    """The audit with the verdict, summary and power that its evidence gives."""
    verdict: Verdict
    shortfall, source = _power(audit)
    if not has_claim:
        verdict, summary = "no-claim", "This run claims no privacy, so there is nothing to violate."
    elif audit.problems:
        verdict = "violation"
        summary = (
            "The training does not keep its claim. Honest training gets this verdict at most once"
            f" in {1 / audit.false_alarm_rate:,.0f} audits."
        )
    elif shortfall is None or shortfall > CONCLUSIVE_SHORTFALL:
        verdict = "inconclusive"
        summary = (
            "No violation was found, but this audit was too weak to detect even half the noise"
            " missing."
        )
    else:
        verdict = "no-violation-found"
        summary = (
            f"No violation was found. Noise {shortfall:.0%} below the stated level would have been"
            f" detected by {source}."
        )
    return replace(
        audit,
        verdict=verdict,
        summary=summary,
        detectable_noise_shortfall=shortfall,
        power_from=source,
    )


def standing(audits: Sequence[Audit], testimony: Testimony | None) -> Audit | None:
    """The last of a run's audits, with the problems of all. Without one, what the witness found."""
    witnessed = testimony.checks() if testimony else []
    if not audits and all(check.passed for check in witnessed):
        return None
    latest = audits[-1] if audits else Audit(seal=testimony.seal if testimony else None)
    own = [check for check in latest.checks if not check.of_real_run]
    latest = replace(latest, checks=witnessed + own)
    found = (problem for each in audits for problem in each.problems)
    earlier = [*latest.earlier_problems, *(e for e in found if e not in latest.problems)]
    latest = replace(latest, earlier_problems=list(dict.fromkeys(earlier)))
    latest = conclude(latest, has_claim=latest.verdict != "no-claim")
    if testimony or latest.verdict == "no-claim":
        return latest
    return replace(latest, summary=f"{latest.summary} {UNWITNESSED}")
