"""How much work the membership attacks can afford, and the shadow federations that they share."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from fldp_audit.attacks import MembershipAttack, Shadows
from fldp_audit.attacks.shadows import ShadowFactory, inclusions
from fldp_audit.attacks.views import view_of
from fldp_audit.auditing.cost import overhead_of_a_round
from fldp_audit.auditing.games import Allowance
from fldp_audit.auditing.owned_run import OwnedRun
from fldp_audit.common.arrays import Indices, Mask
from fldp_audit.data.split import grouped
from fldp_audit.federation.transcript import Coverage, KeptRound, evenly
from fldp_audit.sites.local_training import LocalTraining
from fldp_audit.study import Observer

_USEFUL_A_SIDE, _MOST_A_SIDE = 500, 10_000
_MOST_SHADOWS, _SHADOW_VIEWS = 64, 4
_VALUES_IN_A_TASK = 1 << 25
_VALUES_IN_VIEWS = 1 << 28
# The cost of a round's signals in forward passes: one for each of the two signals on each update
# seen, and the rest for the gradients and their covariance.
_PASSES_AN_UPDATE, _PASSES_A_ROUND = 2, 14
_VECTORS_A_ROUND = 3  # besides its updates: the weights before and after, and their difference


@dataclass(frozen=True)
class Candidates:
    units: Indices
    rows: Indices
    clients: Indices
    is_member: Mask


class Effort(NamedTuple):
    a_side: int
    rounds: list[KeptRound]
    shadow_views: int


def _most_updates(rounds: list[KeptRound]) -> int:
    return max((len(kept.clients) for kept in rounds), default=0)


def plan_effort(
    run: OwnedRun,
    attacks: list[MembershipAttack],
    observers: tuple[Observer, ...],
    allowance: Allowance,
) -> Effort:
    """What the signals of the rounds may cost: first fewer candidates, then fewer rounds."""
    seconds, updates = allowance.seconds, _most_updates(run.rounds)
    updates_seen = {"server": updates, "client": 1}
    passes = len(run.rounds) * sum(
        _PASSES_AN_UPDATE * count + _PASSES_A_ROUND
        for observer, count in updates_seen.items()
        if observer in observers
    )
    seconds_a_pair = 2 * passes * run.cost.a_prediction + 1e-9
    view_size = len(run.rounds) * (updates + _VECTORS_A_ROUND) * len(run.final)
    has_views = (
        passes
        and any(attack.shadow_views_needed for attack in attacks)
        and _SHADOW_VIEWS * run.training_seconds / allowance.workers.machines < seconds
        and _SHADOW_VIEWS * view_size < _VALUES_IN_VIEWS
        and (1 + _SHADOW_VIEWS) * seconds_a_pair * _USEFUL_A_SIDE < seconds
    )
    views = _SHADOW_VIEWS if has_views else 0
    a_side = seconds / seconds_a_pair / (1 + views)
    count = math.ceil(len(run.rounds) * min(a_side / _USEFUL_A_SIDE, 1))
    rounds = [run.rounds[index] for index in evenly(count, len(run.rounds))]
    return Effort(int(np.clip(a_side, _USEFUL_A_SIDE, _MOST_A_SIDE)), rounds, views)


def _factory(run: OwnedRun, candidates: Candidates, rounds: list[KeptRound]) -> ShadowFactory:
    spare = np.setdiff1d(run.all_units, candidates.units)
    return ShadowFactory(
        training=LocalTraining(replace(run.plan, dropout_rate=0.0), run.trainer, run.records),
        initial=run.trainer.layout.weights_of(run.trainer.model),
        sizes=[len(own) for own in run.holdings.trained],
        candidates=candidates.units,
        client_of_candidate=candidates.clients,
        background=grouped(spare, run.client_of(spare), len(run.plan.clients)),
        coverage=Coverage(frozenset(kept.number for kept in rounds), _most_updates(rounds)),
    )


def train_shadows(
    run: OwnedRun,
    candidates: Candidates,
    effort: Effort,
    observers: tuple[Observer, ...],
    allowance: Allowance,
) -> Shadows:
    """As many as the work allows, of which the first are watched. They come in pairs."""
    factory, workers = _factory(run, candidates, effort.rounds), allowance.workers
    included = inclusions(_MOST_SHADOWS, len(candidates.units), np.random.default_rng())
    values_a_shadow = len(run.final) * len(run.plan.clients) + sum(factory.sizes)
    at_once = max(_VALUES_IN_A_TASK // values_a_shadow, 1)
    finals, transcripts = [run.final[None][:0]], []

    def train(first: int, count: int, *, watched: bool) -> None:
        size = max(min(at_once, math.ceil(count / workers.slots)), 1)
        jobs = [
            (included[at : min(at + size, first + count)], watched)
            for at in range(first, first + count, size)
        ]
        for final, rounds in workers.map(factory.train, jobs, fills_cores=True):
            finals.append(final)
            transcripts.extend(rounds)
            allowance.progress("Shadow models", sum(map(len, finals)), first + count, "")

    # Shadows that train side by side share the overhead of each round.
    overhead = run.plan.rounds * overhead_of_a_round(max(each.steps for each in run.plan.clients))
    each = max(run.training_seconds - overhead, 0) + overhead / at_once
    affordable = (allowance.seconds * workers.machines - 2 * overhead) / each
    first = effort.shadow_views
    train(0, first, watched=True)
    if not allowance.is_over:
        train(first, int(np.clip(affordable, first, _MOST_SHADOWS) - first) // 2 * 2, watched=False)
    final = torch.cat(finals)
    # A row would take all of `final` along to a cluster.
    watched = [(own.clone(), rounds) for own, rounds in zip(final, transcripts, strict=False)]
    views = {each: [view_of(each, run.plan, *shadow) for shadow in watched] for each in observers}
    return Shadows(included[: len(final)], final, views)
