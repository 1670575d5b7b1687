"""Canary games on twins of the run, and what their scores prove."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np

from fldp_audit.accountants import PrvAccountant, SampledGaussian, TradeOff
from fldp_audit.accountants.prv.compose import epsilon_bracket
from fldp_audit.auditing.estimators.independent import Tally
from fldp_audit.auditing.estimators.mechanism import epsilon_from_rates, room_left, rooms
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.findings import CONFIDENCE, Finding, Gap
from fldp_audit.auditing.twin import Twin, twin_trainer
from fldp_audit.auditing.verdicts import detectable_shortfall, roc_of
from fldp_audit.common.progress import Progress
from fldp_audit.engine.workers import Workers
from fldp_audit.federation.ledger import Guarantee, Ledger
from fldp_audit.federation.plan import Plan
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.study import OBSERVERS, Observer

MAX_TRIALS = 40_000_000  # a game; their scores take 160 MB
_MOST_CLIENTS = 4
_LARGEST_BLOCK = 1 << 15  # runs a side in one task
_SMALLEST_BLOCK = 1 << 6
_MAIN_SHARE = 0.7


@dataclass(frozen=True)
class Game:
    client: int
    observer: Observer
    share: float  # of the time, and of the error budget


def _unlike_clients(ledger: Ledger) -> list[int]:
    """The worst-off client, and then those whose training differs most from the ones before."""
    chosen: dict[tuple[int, ...], int] = {}
    for client in ledger.by_exposure():
        event = ledger.accounts[client].spent.training
        if event.steps:
            numbers = event.sample_rate, event.steps, event.noise_multiplier or 1
            chosen.setdefault(tuple(round(math.log(number, 1.5)) for number in numbers), client)
    return list(chosen.values())[:_MOST_CLIENTS]


def choose_games(plan: Plan, ledger: Ledger, observers: tuple[Observer, ...]) -> list[Game]:
    """Most goes to the strongest observer against whom the worst-off client has a guarantee."""
    clients = _unlike_clients(ledger)
    if not clients:
        return []
    strongest_first = ("client", "server", "public") if plan.trust == "distributed" else OBSERVERS
    ranked = sorted(
        observers, key=lambda each: (each in ledger.trusted, strongest_first.index(each))
    )
    others = [(client, ranked[0]) for client in clients[1:]] + [
        (clients[0], each) for each in ranked[1:]
    ]
    main = Game(clients[0], ranked[0], _MAIN_SHARE if others else 1.0)
    return [main, *(Game(*pair, (1 - _MAIN_SHARE) / len(others)) for pair in others)]


def _play(
    twin: Twin, seconds: float, most_trials: int, workers: Workers, progress: Progress, task: str
) -> Scores:
    """The number of runs is fixed from a timing beforehand, so it cannot depend on their scores."""
    short = replace(
        twin,
        plan=replace(
            twin.plan, rounds=max(min(twin.plan.rounds, 12 // twin.plan.clients[0].steps), 1)
        ),
    )
    pilot = max(_LARGEST_BLOCK // max(twin.plan.clients[0].steps // 24, 1), _SMALLEST_BLOCK)
    started = time.monotonic()
    list(workers.map(short.play, [pilot] * workers.cores))
    per_pair = (
        (time.monotonic() - started) * twin.plan.rounds / short.plan.rounds / pilot / workers.cores
    )

    pairs = int(min(max(seconds / per_pair, _SMALLEST_BLOCK), most_trials // 2))
    tasks = workers.cores * math.ceil(pairs / _LARGEST_BLOCK / workers.cores)
    blocks = []
    for block in workers.map(twin.play, [math.ceil(pairs / tasks)] * tasks):
        blocks.append(block)
        progress(task, len(blocks), tasks, f"{2 * block.shape[1] * len(blocks):,} runs")
    absent, present = np.nan_to_num(np.concatenate(blocks, axis=1), copy=False)
    return Scores.of(present, absent)


def _gap(twin: Twin, event: SampledGaussian, claim: Guarantee, measured: float) -> Gap:
    tight = min(PrvAccountant().epsilon([event], claim.delta).epsilon, claim.training_epsilon)
    visible = epsilon_bracket(twin.signal().parts(twin.observations), claim.delta, 0.01)[1]
    visible = min(max(visible, measured), tight)
    return Gap(claim.training_epsilon - tight, tight - visible, visible - measured)


def _shortfall(twin: Twin, stated: TradeOff, runs_a_side: int, error: float) -> float | None:
    signal = twin.signal()

    def is_caught(kept: float) -> bool:
        curve = replace(signal, noise=signal.noise * kept).curve(twin.observations)
        tally = Tally.unlucky(curve.tpr, runs_a_side)
        return room_left(tally.rates(error), stated) < 1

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
        int(rooms(expected, noisier).argmin()),
    ]


def _judge(
    twin: Twin, scores: Scores, claim: Guarantee, share: float, false_alarm_rate: float
) -> Finding:
    tally, trials = Tally.of(scores), len(scores.present) + len(scores.absent)
    if math.isfinite(claim.training_epsilon):
        tally = tally.favouring(_promising_tests(twin, len(scores.absent), claim.delta))
    shown = tally.rates(share * (1 - CONFIDENCE))
    lower_bound, claimed = shown.epsilon(claim.delta), claim.training_epsilon
    finding = Finding(
        attack="canary",
        family="canary",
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
    stated, error = TradeOff.of([event]), share * false_alarm_rate
    # The same limits decide all three tests, so the error is spent once.
    certain = tally.rates(error)
    mechanism_bound = epsilon_from_rates(shown, event, claim.delta)
    summary = f"In {trials:,} separate runs, the leak stayed within what the claim allows."
    violation = True
    if certain.epsilon(claim.delta) > claimed:
        summary = (
            f"The {claim.observer} learns more than the claimed epsilon of {claimed:.3g} allows any"
            " mechanism to leak."
        )
    elif room_left(certain, stated) < 1:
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
            None if violation else _shortfall(twin, stated, len(scores.present), error)
        ),
        gap=None if lower_bound > claimed else _gap(twin, event, claim, lower_bound),
    )


def audit_canaries(
    plan: Plan,
    ledger: Ledger,
    observers: tuple[Observer, ...],
    *,
    seconds: float,
    most_trials: int,
    false_alarm_rate: float,
    device: str,
    workers: Workers,
    progress: Progress,
) -> list[Finding]:
    """Guarantee: on honest training, the chance of any violation is at most `false_alarm_rate`,
    and all the bounds hold together with 95% confidence.
    """
    trainer, findings = twin_trainer(device), []
    for game in choose_games(plan, ledger, observers):
        account = ledger.accounts[game.client]
        claim = ledger.guarantee(account, game.observer)
        twin = Twin.of(plan, game.client, account.spent.rounds, game.observer, trainer, device)
        trials = int(
            min(most_trials, MAX_TRIALS) * (game.share if math.isfinite(claim.epsilon) else 0.01)
        )
        scores = _play(
            twin,
            seconds * game.share,
            trials,
            workers,
            progress,
            f"Canaries seen by the {game.observer}",
        )
        findings.append(_judge(twin, scores, claim, game.share, false_alarm_rate))
    return findings
