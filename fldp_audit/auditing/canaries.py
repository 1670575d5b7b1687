"""Canary games on twins of the run."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fldp_audit.auditing.checks import check_clipping, check_noise
from fldp_audit.auditing.cost import overhead_of_a_round
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.games import Allowance, Game, PublicRun, Result
from fldp_audit.auditing.judging import judge_twin, summarise_twin
from fldp_audit.auditing.twin import Twin, turns_of, twin_trainer
from fldp_audit.engine import Trainer
from fldp_audit.privacy.ledger import Guarantee, Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.study import Observer

_TRIALS, _THOROUGH_TRIALS = 10_000_000, 50_000_000  # the scores of the larger take 200 MB
_TRIALS_WITHOUT_CLAIM = 0.01  # as a fraction of those
# What one core of the benchmark machine does in a second. It turns seconds into a number of runs,
# which is published, and so must not follow from how long anything took on private rows.
_TWIN_STEPS_A_SECOND = 7e7
_MOST_CLIENTS = 4
_LARGEST_BLOCK = 1 << 18  # runs a side in one task, for a twin of one client
_LONGEST_TASK_SECONDS = 2.0  # of work, since a deadline is heeded only between tasks
_SMALLEST_BLOCK, _SHARED_BLOCK = 1 << 6, 1 << 12
_NEGLIGIBLE_SECONDS = 0.1
_MAIN_FRACTION = 0.7
_NOISE_CHECK_FRACTION = 0.1  # of the false-alarm rate


class Match(NamedTuple):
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


def matches(plan: Plan, ledger: Ledger, observers: tuple[Observer, ...]) -> list[Match]:
    """Most goes to the strongest observer against whom the worst-off client has a guarantee."""
    clients = [each for each in _unlike_clients(ledger) if turns_of(plan, each)]
    if (
        not plan.mechanism.is_linear
    ):  # no one client can stand for what Adam makes of the others' noise
        observers = tuple(each for each in observers if each == "server")
    if not clients or not observers:
        return []
    strongest, *weaker = sorted(
        observers, key=lambda each: (each in ledger.trusted, plan.trust.strongest_first.index(each))
    )
    others = [(k, strongest) for k in clients[1:]] + [(clients[0], each) for each in weaker]
    main = Match(clients[0], strongest, _MAIN_FRACTION if others else 1.0)
    return [main, *(Match(*pair, (1 - _MAIN_FRACTION) / len(others)) for pair in others)]


class _SharedRuns(NamedTuple):
    """Observers who get equally many runs of the same twin, and so are given the same ones."""

    twins: list[Twin]
    claims: list[Guarantee]
    fraction: float  # of each observer
    most_trials: float


def _grouped(run: PublicRun, observers: tuple[Observer, ...], trials: int) -> list[_SharedRuns]:
    """The errors of all findings are added up, so their scores need not be independent."""
    groups: list[_SharedRuns] = []
    for client, observer, fraction in matches(run.plan, run.ledger, observers):
        claim = run.ledger.guarantee(run.ledger.accounts[client], observer)
        twin = Twin.of(run.plan, run.ledger, client, observer)
        most = trials * (fraction if math.isfinite(claim.epsilon) else _TRIALS_WITHOUT_CLAIM)
        last = groups[-1] if groups else None
        if not (
            last
            and (last.fraction, last.most_trials) == (fraction, most)
            and last.claims[0].client == claim.client
            and last.twins[0].has_runs_of(twin)
        ):
            groups.append(_SharedRuns([], [], fraction, most))
        groups[-1].twins.append(twin)
        groups[-1].claims.append(claim)
    return groups


def _play(group: _SharedRuns, trainer: Trainer, allowance: Allowance) -> list[Scores]:
    """The number of runs never depends on their scores: work sets it, or the deadline cuts it."""
    twin, *others = group.twins
    cores, overhead = allowance.workers.cores, _overhead(twin)
    a_run = twin.work_a_run / _TWIN_STEPS_A_SECOND + overhead / (2 * _LARGEST_BLOCK)
    affordable = (allowance.seconds - overhead) * cores / a_run
    pairs = max(int(min(affordable, group.most_trials)) // 2, _SMALLEST_BLOCK)
    # The overhead is Python's, which threads cannot share.
    in_time = _LONGEST_TASK_SECONDS / (2 * a_run)
    largest = max(min(_LARGEST_BLOCK / len(twin.plan.clients), in_time), _SHARED_BLOCK)
    tasks = cores * math.ceil(pairs / largest / cores) if pairs > _SHARED_BLOCK else 1
    blocks = []
    for block in allowance.workers.map(
        partial(twin.play_with, others, trainer), [math.ceil(pairs / tasks)] * tasks
    ):
        blocks.append(block)
        note = f"{block[0].size * len(blocks):,} runs"
        for each in group.twins:
            allowance.progress(f"Canaries seen by the {each.observer}", len(blocks), tasks, note)
        if allowance.is_over:
            break
    scores = np.nan_to_num(np.concatenate(blocks, axis=2), copy=False)
    return [Scores.of(present, absent) for absent, present in scores]


def _overhead(twin: Twin) -> float:
    return twin.plan.rounds * overhead_of_a_round(twin.plan.clients[0].steps)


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
        for place, group in enumerate(_grouped(run, self.observers, trials)):
            own = allowance.part(group.fraction)
            if place and (
                own.is_long_over
                or _overhead(group.twins[0]) > max(own.seconds, _NEGLIGIBLE_SECONDS)
            ):
                result.skipped = [
                    "The audit's work did not cover every observer and site with canaries."
                ]
                continue
            played = _play(group, trainer, own)
            for twin, claim, scores in zip(group.twins, group.claims, played, strict=True):
                found = summarise_twin(twin, scores, claim, own.alpha, own.false_alarm_rate)
                result.findings.append(judge_twin(found, claim, twin))
        return result
