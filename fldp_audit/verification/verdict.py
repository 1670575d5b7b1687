"""The verdict on a function, and what would settle one that is inconclusive."""

from dataclasses import dataclass, field, replace

from fldp_audit.findings import Verdict
from fldp_audit.findings.audit import CONCLUSIVE_SHORTFALL
from fldp_audit.verification.claim import Claim
from fldp_audit.verification.judging import WEIGHS, Standing
from fldp_audit.verification.replay import SECRET_NOISE
from fldp_audit.verification.result import Verification

_STATE_IT = (
    "State the mechanism with --sample-rate, --noise-multiplier and --steps-per-round, which"
    " makes a sharper test possible."
)


@dataclass
class Evidence:
    claim: Claim
    seconds: float
    must_detect: float | None
    found: Verification
    obstacle: tuple[str, str] | None = None  # why no game could be played, and what to do
    suspicions: list[str] = field(default_factory=list)
    is_well_inside: bool = False
    is_far_below: bool = False
    rounds_seen: int = 0
    may_send_other_weights: bool = False

    def take(self, standings: list[Standing]) -> None:
        differences = []
        self.is_far_below = standings[0].is_far_below
        for each in standings:
            differences += each.differences
            self.suspicions += [each.suspicion] if each.suspicion else []
            self.is_well_inside |= each.is_well_inside and not self.claim.mechanism
        weights = [each for each in differences if each.startswith(WEIGHS)]
        self.found.differences.extend(dict.fromkeys(e for e in differences if e not in weights[1:]))

    def more_time(self, factor: float) -> str:
        seconds = self.seconds * min(max(factor, 2), 1000)
        return f"Give it more time, such as --seconds {float(f'{seconds * 1.05:.2g}'):.0f}."


def _too_weak(
    evidence: Evidence, shortfall: float | None, demanded: float
) -> tuple[str, list[str]]:
    claim, state_it = evidence.claim, [] if evidence.claim.mechanism else [_STATE_IT]
    if evidence.rounds_seen < claim.rounds:
        why = f"The time allowed only {evidence.rounds_seen:,} of the {claim.rounds:,} rounds of a run."
        return why, [evidence.more_time(claim.rounds / max(evidence.rounds_seen, 1)), *state_it]
    why = f"It would not have detected {demanded:.0%} of the noise missing."
    if evidence.is_far_below:
        advice = (
            "The function has more noise than is claimed, or damps large gradients. Claim the"
            " noise and epsilon that it really has."
        )
        return f"The canaries leak far less than is claimed. {why}", [advice]
    return why, [evidence.more_time(((shortfall or 1) / demanded) ** 2), *state_it]


def _without_the_model(found: Verification) -> Verification | None:
    """If all that refutes the claim is the model as it was left, which may not be sent."""
    if not found.problems or any(not e.passed and e.name != SECRET_NOISE for e in found.checks):
        return None
    return replace(
        found,
        verdict="inconclusive",
        summary="The model that the function leaves behind does not keep the claim, but it also"
        " returns arrays that may be sent in its place.",
        findings=[],
        checks=[each for each in found.checks if each.passed],
        causes=[],
        differences=[],
        to_settle=[
            "Return the weights or their change as whole tensors or arrays, decoded as the server"
            " would. If the model is what is sent, return nothing large."
        ],
    )


def conclude(evidence: Evidence) -> Verification:
    if evidence.may_send_other_weights and (doubted := _without_the_model(evidence.found)):
        return doubted
    found, demanded = evidence.found, evidence.must_detect or CONCLUSIVE_SHORTFALL
    powers = {
        e.attack: e.detectable_noise_shortfall
        for e in found.findings
        if e.detectable_noise_shortfall
    }
    game = min(powers, key=powers.__getitem__, default=None)
    shortfall = powers[game] if game else None
    verdict: Verdict = "inconclusive"
    to_settle = list(found.to_settle)
    power = (
        f"With {shortfall:.0%} less noise planted in the game {game!r}, the audit detects it."
        if shortfall
        else ""
    )
    if found.problems:
        verdict, to_settle, shortfall = "violation", [], None
        summary = (
            "Epsilon is refuted. Honest code gets this verdict at most once in"
            f" {1 / found.false_alarm_rate:,.0f} audits."
        )
    elif evidence.obstacle:
        summary, to_settle = evidence.obstacle[0], [evidence.obstacle[1]]
    elif found.differences:
        differs = "Epsilon is not refuted, but the mechanism differs from the one stated."
        summary, shortfall = " ".join([differs, *evidence.suspicions[:1]]), None
        to_settle.append(
            "Mend the function, or state the mechanism that it has. Noise that changes from step"
            " to step is stated with --noise-schedule."
        )
    elif evidence.suspicions:
        summary = f"Epsilon is not refuted. {evidence.suspicions[0]}"
        to_settle.append(evidence.more_time(4))
    elif to_settle:
        summary = "Epsilon is not refuted, but the audit cannot stand behind it."
    elif shortfall and shortfall <= demanded and evidence.rounds_seen == evidence.claim.rounds:
        verdict, summary = "no-violation-found", f"No violation was found. {power}"
    elif evidence.is_well_inside and not evidence.must_detect:
        verdict = "no-violation-found"
        summary = "No violation was found, and the canaries leak clearly less than is claimed."
        summary = f"{summary} {power}".strip()
    else:
        why, to_settle = _too_weak(evidence, shortfall, demanded)
        summary = f"No violation was found, but the audit was too weak. {why}"
    return replace(
        found,
        verdict=verdict,
        summary=summary,
        to_settle=to_settle,
        detectable_noise_shortfall=shortfall,
        power_from=f"the game {game!r}" if shortfall else None,
    )
