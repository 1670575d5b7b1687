"""What the guesses on many canaries in one training prove. `recheck` derives each finding again."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fldp_audit.accountants import TradeOff
from fldp_audit.auditing.estimators.betting import Bets
from fldp_audit.auditing.estimators.mechanism import epsilon_at_noise, least_refuted_noise
from fldp_audit.auditing.estimators.one_run import (
    Guesses,
    gaussian_epsilon,
    guesses_of,
    steinke_epsilon,
)
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.judging import (
    LESS_NOISE,
    MOST_JUDGED_EPSILON,
    assumption_of,
    event_of,
    unjudged,
)
from fldp_audit.common.arrays import Mask
from fldp_audit.findings.canary import CanaryFinding, OneRunCounts
from fldp_audit.presentation.plain_text import counted
from fldp_audit.privacy.ledger import Guarantee

# Parts of the error. The bound for a Gaussian curve gains most from a larger one.
_FOR_ANY_MECHANISM, _FOR_STATED_MECHANISM, _FOR_GAUSSIAN_CURVE = 0.05, 0.25, 0.7

Bound = Callable[[list[Guesses], float, float], float]


def _most_promising(
    tests: list[Guesses], bound: Bound, claim: Guarantee, alpha: float
) -> tuple[int, int]:
    """The guesses that will do best if training is honest. The choice does not see how many were wrong."""
    advantage = (
        TradeOff.of([event_of(claim)]).advantage
        if claim.training_epsilon < MOST_JUDGED_EPSILON
        else 1
    )
    half_mu, thresholds = special.ndtri((1 + min(advantage, 0.999)) / 2), np.linspace(9, 0, 400)
    right, wrong = (
        tests[0].canaries * special.ndtr(side * half_mu - thresholds) for side in (1, -1)
    )

    def expected(test: Guesses) -> float:
        mistakes = np.interp(test.each, right + wrong, wrong)
        return bound(
            [replace(test, wrong=min(round(mistakes + mistakes**0.5), test.each))],
            claim.delta,
            alpha,
        )

    best = max(tests[len(tests) // 2 :], key=expected)  # these guess from both ends
    return best.each, best.wrong


def summarise_one_run(
    scores: NDArray[np.floating],
    present: Mask,
    rows: int,
    claim: Guarantee,
    alpha: float,
    false_alarm_rate: float,
) -> CanaryFinding:
    """Both arrays have a row for each training. Together those are one mechanism, with one guess."""
    bets, guesses = (
        Bets.of(scores, present),
        guesses_of(scores.reshape(1, -1), present.reshape(1, -1)),
    )
    counts = OneRunCounts(
        canaries=scores.size,
        right=bets.right.tolist(),
        wrong=bets.wrong.tolist(),
        guesses=[
            _most_promising(guesses, steinke_epsilon, claim, _FOR_ANY_MECHANISM * alpha),
            _most_promising(guesses, gaussian_epsilon, claim, _FOR_GAUSSIAN_CURVE * alpha),
        ],
        alpha=alpha,
        false_alarm_rate=false_alarm_rate,
    )
    measured_on = (
        f"{counted(len(scores), 'training')} of the real model, with {scores.shape[1]:,} canaries"
        f" and {rows:,} made-up rows{' each' * (len(scores) > 1)}"
    )
    finding = unjudged(
        "one-run", claim, counts, scores.size, Scores.of(scores[present], scores[~present])
    )
    return replace(finding, measured_on=measured_on)


def judge_one_run(finding: CanaryFinding, claim: Guarantee) -> CanaryFinding:
    """The curve need not be Gaussian, so the bound that assumes it accuses nobody."""
    counts, event = finding.counts, event_of(claim)
    assert isinstance(counts, OneRunCounts)
    bets = Bets(counts.canaries, np.array(counts.right), np.array(counts.wrong), favours_even=True)
    for_any, for_gaussian = ([Guesses(counts.canaries, 1, *each)] for each in counts.guesses)
    alpha = _FOR_STATED_MECHANISM * counts.alpha

    def margin_at(sigma: float) -> float:
        return bets.margin(TradeOff.of([replace(event, noise_multiplier=sigma)]), alpha)

    mechanism_bound, violation = None, False
    if claim.training_epsilon < MOST_JUDGED_EPSILON:
        is_found = (bets.right > bets.wrong).any() and bets.refutes(
            TradeOff.of_guarantee(0, 0), alpha
        )
        refuted = least_refuted_noise(margin_at, event.noise_multiplier) if is_found else None
        mechanism_bound = epsilon_at_noise(event, refuted, claim.delta)
        violation = bets.refutes(TradeOff.of([event]), counts.false_alarm_rate)
    summary = f"With {counts.canaries:,} canaries in the real model, the {claim.observer} "
    return replace(
        finding,
        summary=summary + (LESS_NOISE if violation else "learns no more than the claim allows."),
        violation=violation,
        trials=counts.canaries,
        claimed_epsilon=claim.training_epsilon,
        epsilon_lower_bound=steinke_epsilon(
            for_any, claim.delta, _FOR_ANY_MECHANISM * counts.alpha
        ),
        epsilon_mechanism_bound=mechanism_bound,
        epsilon_gaussian_bound=gaussian_epsilon(
            for_gaussian, claim.delta, _FOR_GAUSSIAN_CURVE * counts.alpha
        ),
        assumption=assumption_of(claim),
    )
