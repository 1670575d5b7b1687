"""The membership game: real training rows against rows that the same lottery left out."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fldp_audit.attacks import Knowledge, MembershipAttack, Shadows, View
from fldp_audit.attacks.shadows import ShadowFactory, inclusions
from fldp_audit.attacks.views import coalition_of, view_of
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.evidence import FinishedRun, Skipped
from fldp_audit.auditing.findings import Finding, Membership, Rate, Subgroup
from fldp_audit.auditing.verdicts import roc_of
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Failure
from fldp_audit.common.progress import Progress
from fldp_audit.engine.workers import Workers
from fldp_audit.federation.watching import KeptRound, Watcher, evenly
from fldp_audit.study import Observer

_FEWEST_A_SIDE, _USEFUL_A_SIDE, _MOST_A_SIDE = 10, 500, 10_000
_MOST_SHADOWS, _SHADOW_VIEWS = 64, 4
_VALUES_IN_A_TASK = 1 << 25
_VALUES_IN_VIEWS = 1 << 28
_FALSE_POSITIVE_RATES = 0.01, 0.001
_MOST_SUBGROUPS = 20
_MOST_EXPOSED = 100


class Exposure(NamedTuple):
    """Private: the members that the best attack is surest of."""

    attack: str
    observer: Observer
    rows: Indices
    scores: Floats


@dataclass(frozen=True)
class _Candidates:
    units: Indices
    rows: Indices
    clients: Indices
    is_member: NDArray[np.bool_]


def _pick(run: FinishedRun, a_side: int, random: np.random.Generator) -> _Candidates:
    """As many members as non-members from each client whose updates were kept, in random order."""
    setup = run.bench.setup
    outsiders = setup.units_of(setup.split.outsiders)
    client_of = setup.split.client_of[run.rows_of_units(outsiders)]
    watched = np.unique(np.concatenate([kept.clients for kept in run.rounds] or [client_of]))
    available = {k: outsiders[client_of == k] for k in watched.tolist()}
    # A client keeps one unit out of the game, so that no shadow of it is empty.
    most = {k: min(len(own), len(setup.holdings[k]) - 1) for k, own in available.items()}
    share = min(a_side / max(sum(most.values()), 1), 1)
    sides = [
        random.choice(pool, math.ceil(most[k] * share), replace=False)
        for k in available
        for pool in (available[k], setup.holdings[k])
    ]
    is_member = np.repeat(np.arange(len(sides)) % 2 == 1, [len(side) for side in sides])
    if is_member.sum() < _FEWEST_A_SIDE:
        raise Skipped(
            f"Membership inference needs at least {_FEWEST_A_SIDE} rows that were held out of"
            " training at random."
        )
    order = random.permutation(len(is_member))
    units = np.concatenate(sides)[order]
    rows = run.rows_of_units(units)
    return _Candidates(units, rows, setup.split.client_of[rows], is_member[order])


class _Effort(NamedTuple):
    a_side: int
    rounds: list[KeptRound]
    shadow_views: int


def _effort(
    run: FinishedRun,
    attacks: list[MembershipAttack],
    observers: tuple[Observer, ...],
    seconds: float,
    cores: float,
) -> _Effort:
    """What the signals of the rounds may cost: first fewer candidates, then fewer rounds."""
    updates = max((len(kept.clients) for kept in run.rounds), default=0)
    # A pass for each update and each signal, and several for the gradients and their covariance.
    passes = (2 * updates + 14) * ("server" in observers) + 16 * ("client" in observers)
    pair = 2 * passes * run.seconds_a_prediction * len(run.rounds) + 1e-9
    size = len(run.rounds) * (updates + 3) * len(run.final)
    shadows_fit = (
        _SHADOW_VIEWS * run.training_seconds / cores < seconds
        and _SHADOW_VIEWS * size < _VALUES_IN_VIEWS
    )
    wanted = (
        any(attack.shadow_views_needed for attack in attacks)
        and shadows_fit
        and passes
        and run.rounds
    )
    views = _SHADOW_VIEWS if wanted and (1 + _SHADOW_VIEWS) * pair * _USEFUL_A_SIDE < seconds else 0
    a_side = seconds / pair / (1 + views)
    count = math.ceil(len(run.rounds) * min(a_side / _USEFUL_A_SIDE, 1))
    return _Effort(
        int(np.clip(a_side, _USEFUL_A_SIDE, _MOST_A_SIDE)),
        [run.rounds[i] for i in evenly(count, len(run.rounds))],
        views,
    )


def _factory(run: FinishedRun, candidates: _Candidates, rounds: list[KeptRound]) -> ShadowFactory:
    setup, clients = run.bench.setup, run.bench.clients
    everyone = np.concatenate([*setup.holdings, setup.units_of(setup.split.outsiders)])
    spare = np.setdiff1d(everyone, candidates.units)
    client_of = setup.split.client_of[run.rows_of_units(spare)]
    by_client = np.split(
        spare[np.argsort(client_of, kind="stable")], np.cumsum(np.bincount(client_of))[:-1]
    )
    watcher = Watcher(
        frozenset(kept.number for kept in rounds),
        max((len(kept.clients) for kept in rounds), default=0),
    )
    return ShadowFactory(
        replace(run.plan, dropout_rate=0.0),
        clients.trainer,
        clients.records,
        run.bench.initial_weights(),
        [len(own) for own in setup.holdings],
        candidates.units,
        candidates.clients,
        by_client,
        watcher,
    )


def _train_shadows(
    run: FinishedRun,
    candidates: _Candidates,
    effort: _Effort,
    observers: tuple[Observer, ...],
    seconds: float,
    workers: Workers,
    progress: Progress,
) -> Shadows:
    """A first few, and then as many more as their speed allows."""
    factory, random = _factory(run, candidates, effort.rounds), np.random.default_rng()
    included = inclusions(_MOST_SHADOWS, len(candidates.units), random)
    at_once = max(
        _VALUES_IN_A_TASK
        // (len(run.final) * len(run.plan.clients) + len(run.bench.setup.training_rows)),
        1,
    )
    finals, transcripts = [run.final[None][:0]], []

    def train(first: int, count: int, watched: bool) -> None:
        size = min(at_once, math.ceil(count / workers.machines))
        jobs = [
            (included[at : min(at + size, first + count)], watched)
            for at in range(first, first + count, max(size, 1))
        ]
        for final, rounds in workers.map(factory.train, jobs, fills_cores=True):
            finals.append(final)
            transcripts.extend(rounds)
            progress("Shadow models", sum(map(len, finals)), first + count, "")

    affordable = seconds * workers.machines / max(run.training_seconds, 1e-3)
    first = (
        _SHADOW_VIEWS
        if effort.shadow_views or affordable >= _SHADOW_VIEWS
        else 2 * (affordable >= 2)
    )
    started = time.monotonic()
    train(0, first, bool(effort.shadow_views))
    if first:
        spent = time.monotonic() - started
        train(
            first,
            int(np.clip((seconds - spent) / spent * first, 0, _MOST_SHADOWS - first)) // 2 * 2,
            False,
        )
    final = torch.cat(finals)
    views = {
        each: [view_of(each, run.plan, *shadow) for shadow in zip(final, transcripts, strict=False)]
        for each in observers
    }
    return Shadows(included[: len(final)], final, views)


def _measurable(scores: Scores, fpr: float) -> bool:
    return len(scores.absent) * fpr >= 1


def _subgroups(
    scores: Floats, is_member: NDArray[np.bool_], group_of: Indices, names: list[str]
) -> list[Subgroup]:
    """The most exposed groups."""
    groups = []
    for group in np.unique(group_of):
        members, others = (
            scores[(group_of == group) & (is_member == side)] for side in (True, False)
        )
        if min(len(members), len(others)) >= _FEWEST_A_SIDE:
            own = Scores.of(members, others)
            groups.append(
                Subgroup(
                    names[group],
                    len(members),
                    own.auc,
                    float(own.tpr(0.01)) if _measurable(own, 0.01) else None,
                )
            )
    return sorted(groups, key=lambda group: -group.auc)[:_MOST_SUBGROUPS]


def _rate(run: FinishedRun, observer: Observer, scores: Scores, fpr: float) -> Rate:
    allowed = run.allowed_tpr(observer, fpr)
    limit = None if allowed is None else float(allowed)
    if not _measurable(scores, fpr):
        return Rate(fpr, None, None, limit)
    return Rate(fpr, float(scores.tpr(fpr)), scores.tpr_interval(fpr), limit)


def _judge(
    run: FinishedRun,
    name: str,
    attack: MembershipAttack,
    view: View,
    knowledge: Knowledge,
    candidates: _Candidates,
) -> tuple[Finding, Exposure]:
    raw = np.asarray(attack.scores(view, knowledge), dtype=float)
    if raw.shape != candidates.units.shape or np.isnan(raw).any():
        raise Failure(f"The attack {name!r} must return one number for each candidate.")
    # Curious clients know their own records.
    judged = ~np.isin(
        candidates.clients, coalition_of(run.plan) if view.observer == "client" else ()
    )
    if (judged & candidates.is_member).sum() < _FEWEST_A_SIDE:
        raise Skipped(
            "Membership inference by a client needs more held-out rows at the other clients."
        )
    values, is_member, clients, rows = (
        raw[judged],
        candidates.is_member[judged],
        candidates.clients[judged],
        candidates.rows[judged],
    )
    scores, dataset = Scores.of(values[is_member], values[~is_member]), run.bench.setup.dataset
    rates = [_rate(run, view.observer, scores, fpr) for fpr in _FALSE_POSITIVE_RATES]
    holders = attack.holders(view, knowledge)
    if rates[0].tpr is None:
        summary = (
            f"AUC {scores.auc:.2f}. With {len(scores.absent)} non-members, a rate of 1 in 100"
            " cannot be measured."
        )
    else:
        summary = (
            f"At 1 false accusation in 100, it identifies {100 * rates[0].tpr:.1f} of 100 members."
        )
    details = Membership(
        members=len(scores.present),
        non_members=len(scores.absent),
        shadow_models=len(knowledge.shadows.final) if attack.shadows_needed else 0,
        rates=rates,
        by_class=_subgroups(
            values, is_member, dataset.labels.codes[rows].astype(np.int64), dataset.labels.keys
        ),
        by_client=_subgroups(values, is_member, clients, run.bench.setup.split.names),
        holder_accuracy=(
            None if holders is None else float((holders[judged] == clients)[is_member].mean())
        ),
        holder_chance=None if holders is None else float(np.bincount(clients).max() / len(clients)),
    )
    finding = Finding(
        attack=name,
        family="membership",
        observer=view.observer,
        summary=summary,
        trials=len(values),
        auc=scores.auc,
        auc_interval=scores.auc_interval(),
        tpr_at_1pct_fpr=rates[0].tpr,
        claimed_epsilon=run.worst_guarantee(view.observer).epsilon,
        roc=roc_of(scores),
        membership=details,
    )
    top = np.argsort(-values[is_member])[:_MOST_EXPOSED]
    return finding, Exposure(name, view.observer, rows[is_member][top], values[is_member][top])


def audit_membership(
    run: FinishedRun,
    attacks: dict[str, MembershipAttack],
    observers: tuple[Observer, ...],
    *,
    seconds: float,
    workers: Workers,
    progress: Progress,
) -> tuple[list[Finding], Exposure | None, list[str]]:
    """The findings, the most exposed rows, and why any attack was skipped.

    Real records are not independent trials, so these findings bound no ε and raise no violation.
    """
    observers = tuple(
        each for each in observers if any(each in attack.observers for attack in attacks.values())
    )
    if len(run.plan.clients) == 1:
        observers = tuple(each for each in observers if each != "client")
    effort = _effort(run, list(attacks.values()), observers, 0.6 * seconds, workers.machines)
    candidates = _pick(run, effort.a_side, np.random.default_rng(run.bench.setup.study.seed))
    shadow_seconds = 0.4 * seconds * any(attack.shadows_needed for attack in attacks.values())
    shadows = _train_shadows(run, candidates, effort, observers, shadow_seconds, workers, progress)
    clip_norm = None if run.plan.unit == "client" else run.plan.clip_norm
    knowledge = Knowledge(
        run.bench.clients.trainer,
        *run.take(candidates.rows),
        candidates.clients,
        clip_norm,
        shadows,
    )

    views = {
        observer: view_of(observer, run.plan, run.final, effort.rounds) for observer in observers
    }
    games = [
        (name, each)
        for each in observers
        for name, attack in attacks.items()
        if each in attack.observers
    ]
    results, skipped = [], set()
    unaffordable: dict[str, None] = {}  # a set that keeps its order
    for done, (name, observer) in enumerate(games):
        progress("Membership inference", done, len(games), name)
        attack = attacks[name]
        if (
            len(shadows.final) < attack.shadows_needed
            or len(shadows.views[observer]) < attack.shadow_views_needed
        ):
            unaffordable[name] = None
            continue
        try:
            results.append(_judge(run, name, attack, views[observer], knowledge, candidates))
        except Skipped as reason:
            skipped.add(str(reason))
    progress("Membership inference", len(games), len(games), "")
    if unaffordable:
        skipped.add(
            f"There was no time for the shadow models of {', '.join(unaffordable)}. Use --thorough"
            " or --audit-seconds."
        )
    best = max(
        results,
        key=lambda result: (result[0].tpr_at_1pct_fpr or 0, result[0].auc or 0),
        default=None,
    )
    return [finding for finding, _ in results], best and best[1], sorted(skipped)
