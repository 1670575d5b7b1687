"""The membership game: real training rows against rows that the same lottery left out."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fldp_audit.attacks import Knowledge, MembershipAttack, Shadows, View
from fldp_audit.attacks.registry import membership_attacks
from fldp_audit.attacks.views import coalition_of, view_of
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.games import Allowance, Result, Skipped
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame, rows_from
from fldp_audit.auditing.power import roc_of
from fldp_audit.auditing.shadow_models import Candidates, plan_effort, train_shadows
from fldp_audit.common.arrays import Floats, Indices, Mask
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.findings.membership import Membership, MembershipFinding, Rate, Subgroup
from fldp_audit.presentation.plain_text import as_cell
from fldp_audit.schema import Task
from fldp_audit.sites.local_training import LocalTraining
from fldp_audit.study import AuditOptions, Observer

_FEWEST_A_SIDE = 10
_FALSE_POSITIVE_RATES = 0.01, 0.001
_MOST_SUBGROUPS = 20
_MOST_EXPOSED = 100
_SHADOWS_TIME_FRACTION = 0.4


class _Exposure(NamedTuple):
    """The members that an attack is surest of."""

    rows: Indices
    scores: Floats


class Groups(NamedTuple):
    """Each candidate's class or site, as a place in `names`."""

    places: Indices
    names: Sequence[str]


class Promise(NamedTuple):
    """The claimed ε, and the highest true positive rate that it allows at a false positive rate."""

    epsilon: float | None
    allowed_tpr: Callable[[float], Floats | None]


def pick_candidates(run: OwnedRun, a_side: int, game: str) -> Candidates:
    """As many members as non-members from each client whose updates were kept, in random order."""
    holdings, random = run.holdings, np.random.default_rng(run.plan.seed)
    client_of = run.client_of(run.outsiders)
    watched = np.unique(np.concatenate([kept.clients for kept in run.rounds] or [client_of]))
    available = {k: run.outsiders[client_of == k] for k in watched.tolist()}
    # A client keeps one unit out of the game, so that no shadow of it is empty.
    most = {k: min(len(own), len(holdings.trained[k]) - 1) for k, own in available.items()}
    if sum(most.values()) < _FEWEST_A_SIDE:
        raise Skipped(
            f"{game} needs at least {_FEWEST_A_SIDE} rows that were held out of training at random."
        )
    fraction = min(a_side / sum(most.values()), 1)
    sides = [
        random.choice(pool, math.ceil(most[k] * fraction), replace=False)
        for k in available
        for pool in (available[k], holdings.trained[k])
    ]
    is_member = np.repeat(np.arange(len(sides)) % 2 == 1, [len(side) for side in sides])
    order = random.permutation(len(is_member))
    units = np.concatenate(sides)[order]
    return Candidates(units, run.rows_of(units), run.client_of(units), is_member[order])


def _measurable(scores: Scores, fpr: float) -> bool:
    return len(scores.absent) * fpr >= 1


def _subgroups(scores: Floats, is_member: Mask, by: Groups) -> list[Subgroup]:
    """The most exposed groups."""
    group_of, names = by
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


def _rate(promise: Promise, scores: Scores, fpr: float) -> Rate:
    allowed = promise.allowed_tpr(fpr)
    limit = None if allowed is None else float(allowed)
    if not _measurable(scores, fpr):
        return Rate(fpr, None, None, limit)
    return Rate(fpr, float(scores.tpr(fpr)), scores.tpr_interval(fpr), limit)


def checked_scores(name: str, attack: MembershipAttack, view: View, knowledge: Knowledge) -> Floats:
    scores = np.asarray(attack.scores(view, knowledge), dtype=float)
    if scores.shape != knowledge.sites.shape or np.isnan(scores).any():
        raise Failure(f"The attack {name!r} must return one number for each candidate.")
    return scores


def membership_finding(
    name: str,
    observer: Observer,
    values: Floats,
    is_member: Mask,
    *,
    promise: Promise,
    classes: Groups | None,
    clients: Groups | None,
    holders: Indices | None,
    shadow_models: int,
) -> MembershipFinding:
    """From an attack's score for each candidate, and the client that it takes to hold each."""
    scores = Scores.of(values[is_member], values[~is_member])
    rates = [_rate(promise, scores, fpr) for fpr in _FALSE_POSITIVE_RATES]
    if rates[0].tpr is None:
        summary = (
            f"AUC {scores.auc:.2f}. With {len(scores.absent)} non-members, a rate of 1 in 100"
            " cannot be measured."
        )
    else:
        summary = (
            f"At 1 false accusation in 100, it identifies {100 * rates[0].tpr:.1f} of 100 members."
        )
    holder_accuracy = holder_chance = None
    if holders is not None and clients:
        holder_accuracy = float((holders == clients.places)[is_member].mean())
        holder_chance = float(np.bincount(clients.places).max() / len(values))
    details = Membership(
        members=len(scores.present),
        non_members=len(scores.absent),
        shadow_models=shadow_models,
        rates=rates,
        by_class=_subgroups(values, is_member, classes) if classes else [],
        by_client=_subgroups(values, is_member, clients) if clients else [],
        holder_accuracy=holder_accuracy,
        holder_chance=holder_chance,
    )
    return MembershipFinding(
        attack=name,
        observer=observer,
        summary=summary,
        trials=len(values),
        auc=scores.auc,
        auc_interval=scores.auc_interval(),
        tpr_at_1pct_fpr=rates[0].tpr,
        claimed_epsilon=promise.epsilon,
        roc=roc_of(scores),
        membership=details,
    )


class _Answer(NamedTuple):
    """What an attack says of each candidate."""

    attack: str
    scores: Floats
    holders: Indices | None
    shadow_models: int


@dataclass(frozen=True)
class _Attacker:
    """One observer. It knows which rows are candidates, and not which of them are members."""

    task: Task
    training: LocalTraining
    rows: Indices
    clients: Indices
    shadows: Shadows
    view: View
    attacks: dict[str, MembershipAttack]
    is_first: bool

    def answers(self, allowance: Allowance) -> list[_Answer]:
        """Of as many of the attacks as there is time for. The first observer has time for one."""
        training, mechanism = self.training, self.training.plan.mechanism
        features, labels = rows_from(training.records, self.rows)
        clip_norm = mechanism.clip_norm if mechanism.clips_each_record else None
        knowledge = Knowledge(
            self.task, training.trainer, features, labels, self.clients, clip_norm, self.shadows
        )
        answers: list[_Answer] = []
        for name, attack in self.attacks.items():
            if allowance.is_long_over and (answers or not self.is_first):
                break
            scores = checked_scores(name, attack, self.view, knowledge)
            shadows = len(self.shadows.final) if attack.shadows_needed else 0
            answers.append(_Answer(name, scores, attack.holders(self.view, knowledge), shadows))
        return answers


def _judge(
    run: OwnedRun, observer: Observer, answer: _Answer, candidates: Candidates
) -> tuple[MembershipFinding, _Exposure]:
    name, raw, holders, shadow_models = answer
    # Curious clients know their own records.
    judged = ~np.isin(candidates.clients, coalition_of(run.plan) if observer == "client" else ())
    if (judged & candidates.is_member).sum() < _FEWEST_A_SIDE:
        raise Skipped(
            "Membership inference by a client needs more held-out rows at the other clients."
        )
    values, is_member, rows = raw[judged], candidates.is_member[judged], candidates.rows[judged]
    labels = run.holdings.dataset.labels
    finding = membership_finding(
        name,
        observer,
        values,
        is_member,
        promise=Promise(
            run.ledger.worst_guarantee(observer).epsilon,
            partial(run.ledger.allowed_tpr, observer),
        ),
        classes=Groups(labels.codes[rows].astype(np.int64), labels.keys),
        clients=Groups(candidates.clients[judged], run.holdings.names),
        holders=None if holders is None else holders[judged],
        shadow_models=shadow_models,
    )
    top = np.argsort(-values[is_member])[:_MOST_EXPOSED]
    return finding, _Exposure(rows[is_member][top], values[is_member][top])


def _has_shadows(attack: MembershipAttack, shadows: Shadows) -> bool:
    return len(shadows.final) >= attack.shadows_needed and all(
        len(views) >= attack.shadow_views_needed for views in shadows.views.values()
    )


def _most_exposed(run: OwnedRun, finding: MembershipFinding, exposure: _Exposure) -> str:
    holdings, names, text = run.holdings, run.holdings.names, io.StringIO()
    table = csv.writer(text)
    table.writerow(["row", "client", "attack", "observer", "score"])
    for row, score in zip(exposure.rows.tolist(), exposure.scores, strict=True):
        client = names[holdings.split.client_of[row]]
        cells = map(as_cell, (holdings.dataset.describe_row(row), client, finding.attack))
        table.writerow([*cells, finding.observer, f"{score:.4g}"])
    return text.getvalue()


class MembershipInference(RealRowGame):
    """Real records are not independent trials, so these findings bound no ε and raise no violation."""

    family = "membership"
    time_fraction = 0.4

    def __init__(self, options: AuditOptions) -> None:
        super().__init__(options)
        self._known = membership_attacks()
        named = self._known.keys() & set(options.attack)
        wants_all = not options.attack or self.family in options.attack
        self._attacks = {
            name: each for name, each in self._known.items() if wants_all or name in named
        }

    @property
    def names(self) -> list[str]:
        return [self.family, *self._known]

    def check(self, dataset: Dataset) -> None:
        seeing = {each for attack in self._attacks.values() for each in attack.observers}
        only_these = self.options.attack and set(self.options.attack) <= set(self.names)
        if only_these and not seeing & set(self.observers):
            raise Refusal(f"These attacks work from the view of: {', '.join(sorted(seeing))}.")

    def play(self, run: OwnedRun, allowance: Allowance) -> Result:
        attacks = self._attacks
        matches = [
            (name, observer)
            for observer in self.observers
            for name, attack in attacks.items()
            if observer in attack.observers and (observer != "client" or len(run.plan.clients) > 1)
        ]
        skipped = set()
        if not run.rounds and any(observer != "public" for _, observer in matches):
            matches = [each for each in matches if each[1] == "public"]
            skipped.add(
                "No round of this run could be kept, so the server and the clients were not played."
            )
        observers = tuple(dict.fromkeys(observer for _, observer in matches))
        for_signals = allowance.part(1 - _SHADOWS_TIME_FRACTION)
        effort = plan_effort(run, list(attacks.values()), observers, for_signals)
        candidates = pick_candidates(run, effort.a_side, "Membership inference")
        needs_shadows = any(attack.shadows_needed for attack in attacks.values())
        for_shadows = allowance.part(_SHADOWS_TIME_FRACTION if needs_shadows else 0)
        shadows = train_shadows(run, candidates, effort, observers, for_shadows)

        attackers: list[_Attacker] = []
        unaffordable: dict[str, None] = {}  # a set that keeps its order
        for observer in observers:
            own = replace(shadows, views={observer: shadows.views[observer]})
            names = [name for name, each in matches if each == observer]
            able = {name: attacks[name] for name in names if _has_shadows(attacks[name], own)}
            unaffordable |= dict.fromkeys(name for name in names if name not in able)
            view = view_of(observer, run.plan, run.final, effort.rounds)
            rows, clients, is_first = candidates.rows, candidates.clients, not attackers
            if able:
                attackers.append(
                    _Attacker(run.task, run.training, rows, clients, own, view, able, is_first)
                )

        judged: list[tuple[MembershipFinding, _Exposure]] = []
        started = [allowance.workers.start(partial(e.answers, allowance)) for e in attackers]
        for done, (attacker, answers_of) in enumerate(zip(attackers, started, strict=True)):
            observer = attacker.view.observer
            allowance.progress("Membership inference", done, len(attackers), observer)
            if len(answers := answers_of()) < len(attacker.attacks):
                skipped.add("--audit-seconds ran out during membership inference.")
            try:
                judged += [_judge(run, observer, answer, candidates) for answer in answers]
            except Skipped as reason:
                skipped.add(str(reason))
        allowance.progress("Membership inference", len(attackers), len(attackers), "")
        if unaffordable:
            skipped.add(
                f"The audit's work did not cover the shadow models of {', '.join(unaffordable)}. Use"
                " --thorough or --audit-seconds."
            )
        result = Result([finding for finding, _ in judged], skipped=sorted(skipped))
        if judged:
            best = max(judged, key=lambda each: each[0].strength)
            result.private_files["most-exposed.csv"] = _most_exposed(run, *best)
        return result
