"""From a played game to a finding."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from fldp_audit.accountants import SampledGaussian, TradeOff
from fldp_audit.attacks.canary import Signal
from fldp_audit.auditing.estimators.betting import Bets
from fldp_audit.auditing.estimators.mechanism import epsilon_at_noise, least_refuted_noise
from fldp_audit.auditing.estimators.one_run import (
    Guesses,
    guess_counts,
    guesses_of,
    steinke_epsilon,
)
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.power import detectable_shortfall, roc_of
from fldp_audit.findings import CanaryFinding
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.verification.claim import Claim
from fldp_audit.verification.diagnosis import strength
from fldp_audit.verification.games import Played

_PASSED = "The leak stayed within what the claim allows."


def group_signal(mechanism: SampledGaussian, group: int, steps_seen: int) -> Signal:
    """One observed step, in clip norms. Steps that could not be told apart count as their sum."""
    merged = max(round(mechanism.steps / steps_seen), 1)
    return Signal.of_draws(
        mechanism.sample_rate, [1.0], group * merged, mechanism.noise_multiplier * math.sqrt(merged)
    )


def round_curve(mechanism: SampledGaussian, group: int) -> TradeOff:
    """The most that one round can reveal about `group` records together, if each step is seen."""
    return group_signal(mechanism, group, mechanism.steps).curve(mechanism.steps)


def _finding(
    name: str, played: Played, claim: Claim, violation: bool, summary: str
) -> CanaryFinding:
    scores, present = played.truth
    finding = CanaryFinding(
        attack=name,
        observer="server",
        summary=summary,
        violation=violation,
        trials=scores.size,
        claimed_epsilon=claim.epsilon,
    )
    if present.all() or not present.any():
        return finding
    sides = Scores.of(scores[present], scores[~present])
    return replace(
        finding, auc=sides.auc, tpr_at_1pct_fpr=float(sides.tpr(0.01)), roc=roc_of(sides)
    )


def against_mechanism(
    name: str, played: Played, claim: Claim, mechanism: SampledGaussian, error: float
) -> CanaryFinding:
    group = played.placement.group if played.placement else 1
    refuted = Bets.of(*played.truth).refutes(round_curve(mechanism, group), error)
    return _finding(
        name,
        played,
        claim,
        refuted,
        "More leaks than the stated mechanism allows." if refuted else _PASSED,
    )


def with_mechanism_bound(
    finding: CanaryFinding,
    played: Played,
    claim: Claim,
    mechanism: SampledGaussian,
    error: float,
    alarm: float,
) -> CanaryFinding:
    """Adds the least ε of any noise that the scores leave possible, and what would have been caught."""
    assert played.placement
    bets, group = Bets.of(*played.truth), played.placement.group
    measured = mechanism.noise_multiplier / max(strength(played, mechanism), 1e-3)
    refuted = least_refuted_noise(
        lambda sigma: bets.margin(
            round_curve(replace(mechanism, noise_multiplier=sigma), group), error
        ),
        1.05 * measured,
    )
    stated, steps_seen = (
        round_curve(mechanism, group),
        min(int(np.median(played.steps_seen)), mechanism.steps),
    )

    def is_caught(kept: float) -> bool:
        noise = min(max(measured, mechanism.noise_multiplier) * kept, 1e4)
        curve = group_signal(replace(mechanism, noise_multiplier=noise), group, steps_seen).curve(
            steps_seen
        )
        return Bets.unlucky(curve, bets.canaries).refutes(stated, alarm)

    return replace(
        finding,
        epsilon_mechanism_bound=epsilon_at_noise(claim.whole_run(mechanism), refuted, claim.delta),
        assumption=(
            f"every round is {mechanism.steps} Gaussian steps on Poisson batches at rate"
            f" {mechanism.sample_rate:.4g}, with one unknown noise"
        ),
        detectable_noise_shortfall=None if finding.violation else detectable_shortfall(is_caught),
    )


def _gaussian_guesses(mu: float, canaries: int, runs: int) -> list[Guesses]:
    """An unlucky outcome of guessing the top scores, if a present canary shifts its score by `mu`."""
    thresholds = np.linspace(mu + 8, -8, 4000)
    wrong = canaries / 2 * special.ndtr(-thresholds)
    guessed = wrong + canaries / 2 * special.ndtr(mu - thresholds)
    counts = guess_counts(canaries)
    expected = runs * np.interp(counts, guessed, wrong)
    return 2 * [
        Guesses(canaries, runs, int(k), int(mean + 1.65 * math.sqrt(mean)))
        for k, mean in zip(counts, expected, strict=True)
    ]


def against_claim(
    name: str, played: Played, claim: Claim, error: float, alarm: float
) -> CanaryFinding:
    """Assumes nothing about the function, but that its runs do not see each other's records."""
    scores, present = played.truth
    guesses = guesses_of(scores, present)
    shown, certain = (steinke_epsilon(guesses, claim.delta, each) for each in (error, alarm))
    violation = certain > claim.epsilon
    summary = (
        f"Epsilon is at least {rounded_down(certain)}, not {claim.epsilon:g}."
        if violation
        else _PASSED
    )
    mu = (
        max(float(np.mean(played.shifts)) / math.sqrt(np.median(played.steps_seen)), 0)
        if played.shifts
        else 0
    )

    def is_caught(kept: float) -> bool:
        return (
            steinke_epsilon(
                _gaussian_guesses(mu / kept, scores.shape[1], len(scores)), claim.delta, alarm
            )
            > claim.epsilon
        )

    shortfall = None if violation else detectable_shortfall(is_caught)
    return replace(
        _finding(name, played, claim, violation, summary),
        epsilon_lower_bound=shown,
        detectable_noise_shortfall=shortfall,
    )
