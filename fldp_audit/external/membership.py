"""Membership inference on the two tables."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from fldp_audit.attacks import Knowledge, PublicView, Shadows, View
from fldp_audit.attacks.registry import membership_attacks
from fldp_audit.auditing.estimators.independent import Tally
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.games import Skipped
from fldp_audit.auditing.membership import Groups, Promise, checked_scores, membership_finding
from fldp_audit.common.arrays import Floats, Indices, Mask
from fldp_audit.external.case import Case, Played
from fldp_audit.external.shadows import train_shadows
from fldp_audit.findings import FALSE_ALARM_RATE
from fldp_audit.schema import Classification

FEWEST_A_SIDE = 10
_TAILS = 0.001, 0.01, 0.1  # of all scores, in which members may crowd although the AUC is chance


def _p_value(values: Floats, is_member: Mask) -> float:
    """The least of the rank-sum test and of exact tests on the highest scores, times their number."""
    found = [
        stats.mannwhitneyu(values[is_member], values[~is_member], alternative="greater").pvalue
    ]
    for tail in _TAILS:
        top = values > np.quantile(values, 1 - tail, method="lower")
        hits = (top & is_member).sum()
        found.append(stats.hypergeom.sf(hits - 1, len(values), is_member.sum(), top.sum()))
    return min(float(np.nanmin(found)) * len(found), 1.0)


def _played(
    case: Case, view: View, knowledge: Knowledge, rows: Indices, judged: Mask
) -> Iterator[Played]:
    attacks, claim, task = membership_attacks(), case.claim, case.labels.task
    is_member, classes, clients = case.tables.is_member[rows][judged], None, None
    if isinstance(task, Classification):
        classes = Groups(knowledge.labels.numpy()[judged], task.classes)
    if case.client_names:
        clients = Groups(knowledge.sites[judged], case.client_names)
    for name, attack in attacks.items():
        has_shadows = attack.shadows_needed <= len(knowledge.shadows.final)
        if view.observer not in attack.observers or attack.shadow_views_needed or not has_shadows:
            continue
        values = checked_scores(name, attack, view, knowledge)[judged]
        holders = attack.holders(view, knowledge)
        finding = membership_finding(
            name,
            view.observer,
            values,
            is_member,
            promise=Promise(case.claimed_epsilon, claim.allowed if claim else lambda _: None),
            classes=classes,
            clients=clients,
            holders=None if holders is None else holders[judged],
            shadow_models=len(knowledge.shadows.final) if attack.shadows_needed else 0,
        )
        tally = Tally.of(Scores.of(values[is_member], values[~is_member]))
        rates = tally.rates(FALSE_ALARM_RATE / (2 * len(attacks)))
        passes = claim is not None and rates.epsilon(claim.delta) > claim.epsilon
        yield Played(finding, _p_value(values, is_member), passes)


def infer_membership(
    case: Case, rows: Indices, shadow_count: int, skipped: list[str]
) -> list[Played]:
    """By anyone who has the model, and by the server if there are updates."""
    model, features, labels = case.model, case.inputs.values[rows], case.labels.values[rows]
    shadows = Shadows.none(len(rows), model.final)
    try:
        if not shadow_count:
            raise Skipped("No shadow models were asked for.")
        shadows = train_shadows(model, features, labels, shadow_count, case.random, case.progress)
    except (Skipped, RuntimeError) as reason:  # not every model can be trained
        lost = "The attacks lira and rmia, which often find more than loss, were not run."
        skipped.append(f"{lost} {reason}")
    knowledge = Knowledge(
        model.task, model, features, labels, case.client_of[rows], case.clip_norm, shadows
    )
    case.progress("Membership inference", 0, 1, "")
    found = list(_played(case, PublicView(model.final), knowledge, rows, np.ones(len(rows), bool)))
    watched = case.are_watched(rows)
    if np.bincount(case.tables.is_member[rows][watched], minlength=2).min() >= FEWEST_A_SIDE:
        found += _played(case, case.server_view, knowledge, rows, watched)
    elif case.updates:
        skipped.append(
            f"Membership inference on the updates needs {FEWEST_A_SIDE} members and as many"
            " non-members at the clients that sent them."
        )
    case.progress("Membership inference", 1, 1, "")
    return found
