"""Canary games on twins of the run, and what their scores prove."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fldp_audit.accountants import PrvAccountant, SampledGaussian, TradeOff
from fldp_audit.accountants.prv.compose import epsilon_bracket
from fldp_audit.auditing.checks import check_clipping, check_noise
from fldp_audit.auditing.estimators.independent import Tally
from fldp_audit.auditing.estimators.mechanism import epsilon_from_rates, margins, refutes
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.games import Allowance, Game, PublicRun, Result
from fldp_audit.auditing.power import detectable_shortfall, roc_of
from fldp_audit.auditing.twin import Twin, twin_trainer
from fldp_audit.findings.canary import CanaryFinding, Gap
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.privacy.ledger import Guarantee, Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.study import Observer

_TRIALS, _THOROUGH_TRIALS = 8_000_000, 40_000_000  # the scores of the larger take 160 MB
_TRIALS_WITHOUT_CLAIM = 0.01  # as a fraction of those
# What one core of the benchmark machine does in a second. It turns seconds into a number of runs,
# which is published, and so must not follow from how long anything took on private rows.
_TWIN_STEPS_A_SECOND = 7e7
_MOST_CLIENTS = 4
_LARGEST_BLOCK = 1 << 15  # runs a side in one task
_SMALLEST_BLOCK = 1 << 6
_MAIN_FRACTION = 0.7
_NOISE_CHECK_FRACTION = 0.1  # of the false-alarm rate


@dataclass(frozen=True)
class _Match:
    client: int
    observer: Observer
    fraction: float  # of the time, and of the error budget


def _unlike_clients(ledger: Ledger) -> list[int]:
    """The worst-off client, and then those whose training differs most from the ones before."""
    chosen: dict[tuple[int, ...], int] = {}
    for client in ledger.by_exposure:
        event = ledger.accounts[client].trained.training_event
        if event.steps:
            numbers = event.sample_rate, event.steps, event.noise_multiplier or 1
            chosen.setdefault(tuple(round(math.log(number, 1.5)) for number in numbers), client)
    return list(chosen.values())[:_MOST_CLIENTS]


def _matches(plan: Plan, ledger: Ledger, observers: tuple[Observer, ...]) -> list[_Match]:
    """Most goes to the strongest observer against whom the worst-off client has a guarantee."""
    clients = _unlike_clients(ledger)
    if not clients:
        return []
    strongest, *weaker = sorted(
        observers, key=lambda each: (each in ledger.trusted, plan.trust.strongest_first.index(each))
    )
    others = [(k, strongest) for k in clients[1:]] + [(clients[0], each) for each in weaker]
    main = _Match(clients[0], strongest, _MAIN_FRACTION if others else 1.0)
    return [main, *(_Match(*pair, (1 - _MAIN_FRACTION) / len(others)) for pair in others)]


def _play(twin: Twin, most_trials: float, allowance: Allowance) -> Scores:
    """The number of runs is fixed beforehand, so it cannot depend on their scores."""
    cores = allowance.workers.cores
    affordable = allowance.seconds * cores * _TWIN_STEPS_A_SECOND / twin.work_a_run
    pairs = max(int(min(affordable, most_trials)) // 2, _SMALLEST_BLOCK)
    tasks = cores * math.ceil(pairs / _LARGEST_BLOCK / cores)
    blocks = []
    for block in allowance.workers.map(twin.play, [math.ceil(pairs / tasks)] * tasks):
        blocks.append(block)
        note = f"{2 * block.shape[1] * len(blocks):,} runs"
        allowance.progress(f"Canaries seen by the {twin.observer}", len(blocks), tasks, note)
    absent, present = np.nan_to_num(np.concatenate(blocks, axis=1), copy=False)
    return Scores.of(present, absent)


def _gap(twin: Twin, event: SampledGaussian, claim: Guarantee, measured: float) -> Gap:
    tight = min(PrvAccountant().epsilon([event], claim.delta).epsilon, claim.training_epsilon)
    visible = epsilon_bracket(twin.signal().parts(twin.observations), claim.delta, 0.01)[1]
    visible = min(max(visible, measured), tight)
    return Gap(claim.training_epsilon - tight, tight - visible, visible - measured)


def _shortfall(twin: Twin, stated: TradeOff, runs_a_side: int, alpha: float) -> float | None:
    signal = twin.signal()

    def is_caught(kept: float) -> bool:
        curve = replace(signal, noise=signal.noise * kept).curve(twin.observations)
        tally = Tally.unlucky(curve.tpr, runs_a_side)
        return refutes(tally.rates(alpha), stated)

    return detectable_shortfall(is_caught)


def _promising_tests(twin: Twin, runs_a_side: int, delta: float) -> list[int]:
    """For each of the two bounds, the test that will do best if the twin is honest."""
    signal = twin.signal()
    honest, noisier = (
        replace(signal, noise=signal.noise * factor).curve(twin.observations)
        for factor in (1, 1.05)
    )
    expected = Tally.unlucky(honest.tpr, runs_a_side).rates(0.5)
    return [
        int(((expected.tpr - delta) / expected.fpr).argmax()),
        int(margins(expected, noisier).argmin()),
    ]


def _judge(twin: Twin, scores: Scores, claim: Guarantee, allowance: Allowance) -> CanaryFinding:
    tally, trials = Tally.of(scores), len(scores.present) + len(scores.absent)
    if math.isfinite(claim.training_epsilon):
        tally = tally.favouring(_promising_tests(twin, len(scores.absent), claim.delta))
    shown = tally.rates(allowance.alpha)
    lower_bound, claimed = shown.epsilon(claim.delta), claim.training_epsilon
    finding = CanaryFinding(
        attack="canary",
        observer=claim.observer,
        client=claim.client,
        summary=(
            f"There is no guarantee against this observer, and {trials:,} runs show that epsilon is"
            f" at least {rounded_down(lower_bound)}."
        ),
        trials=trials,
        auc=scores.auc,
        tpr_at_1pct_fpr=float(scores.tpr(0.01)),
        claimed_epsilon=claimed,
        epsilon_lower_bound=lower_bound,
        roc=roc_of(scores),
    )
    if math.isinf(claimed):
        return finding

    event = SampledGaussian(claim.sample_rate, claim.noise_multiplier, claim.steps)
    stated, false_alarm_rate = TradeOff.of([event]), allowance.false_alarm_rate
    # The same limits decide all three tests, so the error is spent once.
    certain = tally.rates(false_alarm_rate)
    mechanism_bound = epsilon_from_rates(shown, event, claim.delta)
    summary = f"In {trials:,} separate runs, the leak stayed within what the claim allows."
    violation = True
    if certain.epsilon(claim.delta) > claimed:
        summary = (
            f"The {claim.observer} learns more than the claimed epsilon of {claimed:.3g} allows any"
            " mechanism to leak."
        )
    elif refutes(certain, stated):
        summary = (
            f"The {claim.observer} learns more than the stated noise and sampling would let"
            " through."
        )
    elif mechanism_bound > claimed and epsilon_from_rates(certain, event, claim.delta) > claimed:
        summary = f"The stated mechanism leaks more than the claimed epsilon of {claimed:.3g}."
    else:
        violation = False
    return replace(
        finding,
        summary=summary,
        violation=violation,
        epsilon_mechanism_bound=mechanism_bound,
        assumption=(
            f"{claim.steps} Gaussian steps on Poisson batches at rate {claim.sample_rate:.4g}, with"
            " unknown noise"
        ),
        detectable_noise_shortfall=(
            None if violation else _shortfall(twin, stated, len(scores.present), false_alarm_rate)
        ),
        gap=None if lower_bound > claimed else _gap(twin, event, claim, lower_bound),
    )


class Canaries(Game[PublicRun]):
    """Guarantee: on honest training, a violation has at most the allowance's false-alarm rate, and
    all the bounds hold together except with chance `alpha`.
    """

    family = "canary"
    time_fraction = 0.48
    alpha_fraction = 1.0

    def play(self, run: PublicRun, allowance: Allowance) -> Result:
        result, device = Result(), str(run.final.device)
        if run.has_claim:
            for_noise = _NOISE_CHECK_FRACTION * allowance.false_alarm_rate
            result.checks += [check_noise(run, for_noise), check_clipping(run)]
            allowance = replace(allowance, false_alarm_rate=allowance.false_alarm_rate - for_noise)
        trainer = twin_trainer(device)
        trials = (
            _THOROUGH_TRIALS if self.options.thorough or self.options.audit_seconds else _TRIALS
        )
        for match in _matches(run.plan, run.ledger, self.observers):
            account, own = run.ledger.accounts[match.client], allowance.part(match.fraction)
            claim, rounds = (
                run.ledger.guarantee(account, match.observer),
                account.trained.training.count,
            )
            twin = Twin.of(run.plan, match.client, rounds, match.observer, trainer, device)
            fraction = match.fraction if math.isfinite(claim.epsilon) else _TRIALS_WITHOUT_CLAIM
            result.findings.append(_judge(twin, _play(twin, trials * fraction, own), claim, own))
        return result
