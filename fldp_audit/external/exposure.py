"""What the attacks on a model from elsewhere found, and what may be concluded from it."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from fldp_audit.external.case import Played
from fldp_audit.external.fit import Fit
from fldp_audit.external.shift import Shift
from fldp_audit.findings import AnyFinding, AttributeFinding, Finding, MembershipFinding

Outcome = Literal["leak", "nothing-found", "inconclusive"]
Family = TypeVar("Family", bound=Finding)

FALSE_ALARM_RATE = 0.01  # of a leak, for all the attacks together
_FAMILIES = "membership", "attribute", "reconstruction"


@dataclass(frozen=True, kw_only=True)
class Exposure:
    """Exact measurements on real rows, for their owner only. No outcome confirms or refutes an ε."""

    outcome: Outcome = "inconclusive"
    summary: str = ""
    findings: list[AnyFinding] = field(default_factory=list)
    exceeds_claim: bool = False
    warnings: list[str]
    not_examined: list[str]
    shift: Shift
    fit: Fit
    members: int
    non_members: int
    rows_in_both: int
    updates: int
    claimed_epsilon: float | None
    claimed_delta: float | None
    reading: dict[str, str]  # how the rows reached the model, and how its outputs were taken
    false_alarm_rate: float = FALSE_ALARM_RATE
    report: str | None = None

    def of_family(self, family: type[Family]) -> list[Family]:
        return [each for each in self.findings if isinstance(each, family)]


def _sentence(finding: AnyFinding) -> str:
    who = "With the updates" if finding.observer == "server" else "With the model alone"
    if isinstance(finding, MembershipFinding):
        return f"{who}, {finding.attack} tells members from non-members with an AUC of {finding.auc_text}."
    if isinstance(finding, AttributeFinding):
        return (
            f"{who}, {finding.column} is inferred for {finding.success:.0%} of members and"
            f" {finding.baseline:.0%} of non-members."
        )
    shares = f"{finding.success:.0%} right, where unrelated rows get {finding.baseline:.0%}"  # type: ignore[union-attr]
    return f"Rows that were rebuilt from the updates fit the members better than others: {shares}."


def _best_of_each_family(played: list[Played]) -> str:
    best = {e.finding.family: e.finding for e in sorted(played, key=lambda e: -e.p_value)}
    return " ".join(_sentence(best[family]) for family in _FAMILIES if family in best)


def _favours_non_members(played: Played) -> bool:
    finding = played.finding
    if not (isinstance(finding, MembershipFinding) and finding.auc and finding.auc_interval):
        return False
    return 0.5 - finding.auc > 2 * (finding.auc_interval[1] - finding.auc)  # four standard errors


def concluded(exposure: Exposure, played: list[Played], *, updates_seem_misread: bool) -> Exposure:
    """Guarantee: if the model and the updates are independent of which rows are in which table, and
    the rows are exchangeable, the outcome is a leak with a chance of about `FALSE_ALARM_RATE` at most.
    """
    differ = exposure.shift.tables_differ
    clear = [e for e in played if e.is_proof or e.p_value * len(played) <= FALSE_ALARM_RATE]
    leaks = [each for each in clear if each.is_proof or not differ]
    exceeds = not differ and any(each.passes_claim for each in played)
    outcome: Outcome = "inconclusive"
    if leaks:
        outcome, summary = "leak", _best_of_each_family(leaks)
        is_noiseless = any(each.is_proof for each in leaks)
        if is_noiseless:
            summary += " Some came back exactly, so those updates had next to no noise."
        if exceeds:
            summary += (
                f" That is more than ε = {exposure.claimed_epsilon:g} allows, unless the tables differ"
                " in a way that was not detected. Audit the training code with fldp-audit verify."
            )
        elif exposure.claimed_epsilon is not None and not is_noiseless:
            summary += " A guarantee limits a leak and does not rule it out, so see what it allows."
    elif differ:
        summary = (
            f"{_best_of_each_family(clear) or 'No attack clearly beat its baseline.'} But the tables"
            " can be told apart without the model, which may feign a leak or hide one. Take the"
            " non-members from the same random split as the members."
        )
    elif any(map(_favours_non_members, played)):
        summary = "The model knows the non-members better than the members. The two tables may be swapped."
    elif exposure.fit.is_poor:
        summary = (
            "No attack clearly beat its baseline, but the model does not fit its own members. It may"
            " not have been given its rows as in training."
        )
    elif updates_seem_misread:
        summary = (
            "No attack clearly beat its baseline, but the updates may not be what --sent says."
        )
    else:
        outcome = "nothing-found"
        summary = (
            "No attack beat its baseline by more than the luckiest of them might. That does not show"
            " that the model is private: a stronger attack may find more."
        )
    findings = [each.finding for each in played]
    return replace(
        exposure, outcome=outcome, summary=summary, findings=findings, exceeds_claim=exceeds
    )
