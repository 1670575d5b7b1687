"""What the counts of the twin's game prove. `recheck` derives each finding again with these."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial

import numpy as np

from fldp_audit.accountants import PrvAccountant, SampledGaussian, TradeOff
from fldp_audit.accountants.prv.compose import epsilon_bracket
from fldp_audit.attacks.canary import Signal
from fldp_audit.auditing.estimators.independent import Rates, Tally
from fldp_audit.auditing.estimators.mechanism import (
    epsilon_from_rates,
    margins,
    refutes,
)
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.power import detectable_shortfall, roc_of
from fldp_audit.auditing.twin import Twin
from fldp_audit.common.arrays import Floats
from fldp_audit.findings.canary import CanaryFinding, Gap, OneRunCounts, TwinCounts
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.privacy.ledger import Guarantee

MOST_JUDGED_EPSILON = 50  # beyond this, no number of runs could test a claim's curve
_SLIGHTLY_MORE = 1.05  # noise, which the mechanism bound of an honest twin should refute
LESS_NOISE = "learns more than the stated noise and sampling would let through."


def event_of(claim: Guarantee) -> SampledGaussian:
    return SampledGaussian(claim.sample_rate, claim.noise_multiplier, claim.steps)


def assumption_of(claim: Guarantee) -> str:
    return (
        f"{claim.steps} Gaussian steps on Poisson batches at rate {claim.sample_rate:.4g}, with"
        " unknown noise"
    )


def _gap(twin: Twin, event: SampledGaussian, claim: Guarantee, measured: float) -> Gap:
    tight = min(PrvAccountant().epsilon([event], claim.delta).epsilon, claim.training_epsilon)
    visible = epsilon_bracket(twin.signal().parts(twin.observations), claim.delta, 0.01)[1]
    visible = min(max(visible, measured), tight)
    return Gap(claim.training_epsilon - tight, tight - visible, visible - measured)


def _best_tpr(signal: Signal, observations: int, *, quick: bool) -> Callable[[Floats], Floats]:
    return partial(signal.gaussian_tpr, observations) if quick else signal.curve(observations).tpr


def _shortfall(twin: Twin, stated: TradeOff, runs_a_side: int, alpha: float) -> float | None:
    signal, fpr = twin.signal(), Tally.unlucky(stated.tpr, runs_a_side).most_fpr(alpha)

    def is_caught(kept: float, *, quick: bool = False) -> bool:
        tpr = _best_tpr(replace(signal, noise=signal.noise * kept), twin.observations, quick=quick)
        return refutes(Rates(fpr, Tally.unlucky(tpr, runs_a_side).least_tpr(alpha)), stated)

    guess = partial(is_caught, quick=True) if signal.is_gaussian else None
    return detectable_shortfall(is_caught, guess)


def _promising_tests(twin: Twin, honest: TradeOff, runs_a_side: int, delta: float) -> list[int]:
    """For each of the two bounds, the test that will do best if the twin is honest."""
    signal = twin.signal()
    noisier = replace(signal, noise=signal.noise * _SLIGHTLY_MORE).curve(twin.observations)
    expected = Tally.unlucky(honest.tpr, runs_a_side).rates(0.5)
    return [
        int(((expected.tpr - delta) / expected.fpr).argmax()),
        int(margins(expected, noisier).argmin()),
    ]


def summarise_twin(
    twin: Twin, scores: Scores, claim: Guarantee, alpha: float, false_alarm_rate: float
) -> CanaryFinding:
    """Of the thousands of tests that share the error, only those that decide anything are kept."""
    tally, curves = Tally.of(scores), []
    if claim.training_epsilon < MOST_JUDGED_EPSILON:
        curves = [twin.signal().curve(twin.observations), TradeOff.of([event_of(claim)])]
        tally = tally.favouring(_promising_tests(twin, curves[0], len(scores.absent), claim.delta))
    decisive = set()
    for rates in map(tally.rates, (alpha, false_alarm_rate)):
        decisive.add(int(rates.odds(claim.delta).argmax()))
        decisive |= {int(margins(rates, curve).argmin()) for curve in curves}
    kept = (column[sorted(decisive)].tolist() for column in astuple(tally))
    ranks, _, hits, _, shares = kept
    counts = TwinCounts(len(scores.absent), ranks, hits, shares, alpha, false_alarm_rate)
    return replace(
        unjudged("canary", claim, counts, 2 * counts.runs_a_side, scores),
        measured_on=f"{2 * counts.runs_a_side:,} separate runs of a twin with one weight",
    )


def unjudged(
    attack: str, claim: Guarantee, counts: TwinCounts | OneRunCounts, trials: int, scores: Scores
) -> CanaryFinding:
    return CanaryFinding(
        attack=attack,
        observer=claim.observer,
        client=claim.client,
        summary="",
        trials=trials,
        auc=scores.auc,
        tpr_at_1pct_fpr=float(scores.tpr(0.01)),
        roc=roc_of(scores),
        counts=counts,
    )


def judge_twin(finding: CanaryFinding, claim: Guarantee, twin: Twin) -> CanaryFinding:
    counts, claimed = finding.counts, claim.training_epsilon
    assert isinstance(counts, TwinCounts)
    each, trials = np.full(len(counts.ranks), counts.runs_a_side), 2 * counts.runs_a_side
    tally = Tally(
        np.array(counts.ranks), each, np.array(counts.hits), each, np.array(counts.shares)
    )
    # The same limits decide all three tests, so the error is spent once.
    shown, certain = tally.rates(counts.alpha), tally.rates(counts.false_alarm_rate)
    lower_bound = shown.epsilon(claim.delta)
    finding = replace(
        finding,
        trials=trials,
        claimed_epsilon=claimed,
        epsilon_lower_bound=lower_bound,
        violation=False,
    )
    if claimed >= MOST_JUDGED_EPSILON:
        summary = (
            f"There is no {'useful ' * math.isfinite(claimed)}guarantee against this observer, and"
            f" {trials:,} runs show that epsilon is at least {rounded_down(lower_bound)}."
        )
        return replace(finding, summary=summary)

    event, problem = event_of(claim), None
    stated, mechanism_bound = TradeOff.of([event]), epsilon_from_rates(shown, event, claim.delta)
    if certain.epsilon(claim.delta) > claimed:
        problem = (
            f"The {claim.observer} learns more than the claimed epsilon of {claimed:.3g} allows any"
            " mechanism to leak."
        )
    elif refutes(certain, stated):
        problem = f"The {claim.observer} {LESS_NOISE}"
    elif mechanism_bound > claimed and epsilon_from_rates(certain, event, claim.delta) > claimed:
        problem = f"The stated mechanism leaks more than the claimed epsilon of {claimed:.3g}."
    return replace(
        finding,
        summary=problem
        or f"In {trials:,} separate runs, the leak stayed within what the claim allows.",
        violation=bool(problem),
        epsilon_mechanism_bound=mechanism_bound,
        assumption=assumption_of(claim),
        detectable_noise_shortfall=(
            None
            if problem or not twin.is_linear
            else _shortfall(twin, stated, counts.runs_a_side, counts.false_alarm_rate)
        ),
        gap=None
        if lower_bound > claimed or not twin.is_linear
        else _gap(twin, event, claim, lower_bound),
    )
