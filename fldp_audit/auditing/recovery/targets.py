"""The updates that an observer attacks, and the rows that are really in them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.attacks.views import PublicView, coalition_of, view_of
from fldp_audit.auditing.owned_run import OwnedRun, rows_from
from fldp_audit.common.arrays import Indices
from fldp_audit.federation.exhibits import BatchLog, Exhibit
from fldp_audit.federation.server import Server
from fldp_audit.federation.transcript import MOST_CLIENTS, Coverage, Transcript
from fldp_audit.sites.local_training import LocalTraining, StackedClients
from fldp_audit.study import Observer


class Target(NamedTuple):
    """The attacker is not given `rows`."""

    weights: Tensor
    gradient: Tensor  # about the sum over the rows
    expected: int  # how many rows
    is_scaled: bool
    rows: Indices


def replayed(run: OwnedRun) -> Exhibit:
    """The first kept round, trained anew by the real client code."""
    plan, (index, before) = replace(run.plan, server=None), run.rounds[0][:2]
    transcript, batches = Transcript(Coverage(frozenset([index]), MOST_CLIENTS)), BatchLog()
    clients = StackedClients(run.training, run.holdings.trained, plan.everyone)
    total = clients.weighted_sum(before[None], index, transcript, None, batches)
    (kept,) = transcript.close(index, before[None], Server(plan).step(before[None], total, index))
    return Exhibit(kept, batches.draws)


def _target(
    run: OwnedRun, before: Tensor, update: Tensor, clients: Indices, rows: Indices
) -> Target:
    """Several steps are taken as one, from the middle of their way."""
    plan, mechanism = run.plan, run.plan.mechanism
    cohort = run.training.cohort([run.holdings.trained[k] for k in clients], clients)
    rows_a_unit = (
        len(run.records.labels) / len(run.records.people.counts) if run.records.people else 1
    )
    drawn = cohort.sizes * (1 - (1 - cohort.sample_rates) ** cohort.steps) * plan.client_sample_rate
    steps, gain = (
        float(cohort.steps.mean()),
        np.mean(mechanism.step_gains(plan.clients[clients[0]])),
    )
    scale = -drawn.sum() / (steps * mechanism.learning_rate * gain)
    is_plain = steps == 1 and np.ptp(cohort.sample_rates) == 0 and rows_a_unit == 1
    return Target(
        (before + update * (steps - 1) / (2 * steps)).cpu(),
        (update * float(scale)).cpu().nan_to_num(0, 0, 0),
        max(round(drawn.sum() * rows_a_unit), 1),
        not is_plain or bool(mechanism.clip_norm),
        rows,
    )


def targets(run: OwnedRun, observer: Observer, exhibits: list[Exhibit]) -> Iterator[Target]:
    """Each client's update, the smallest batches first, or else the sum of those that are not its own."""
    plan = run.plan
    for kept, draws in exhibits:
        view = view_of(observer, plan, run.final, [kept])
        for seen in [] if isinstance(view, PublicView) else view.rounds:
            if seen.senders is None:
                known = coalition_of(plan) if observer == "client" else ()
                groups = [np.setdiff1d(plan.present(kept.number), known).astype(np.int64)]
            else:
                groups = list(seen.senders[:, None])
            found = [
                _target(run, seen.before, update, clients, rows)
                for update, clients in zip(seen.updates, groups, strict=True)
                if len(clients) and len(rows := draws[1, np.isin(draws[0], clients)])
            ]
            yield from sorted(found, key=lambda each: each.expected)


def plain_gradient(training: LocalTraining, weights: Tensor, rows: Indices) -> Tensor:
    """Of one step on these rows, with neither clipping nor noise."""
    features, labels = rows_from(training.records, rows)
    batch = features, labels, torch.ones(len(rows), device=features.device)
    total = training.trainer.sum_without_dropout(weights.to(features.device), batch, None)
    return total.cpu().clone()


def without_privacy(run: OwnedRun, target: Target) -> Target:
    gradient = plain_gradient(run.training, target.weights, target.rows)
    return target._replace(gradient=gradient, is_scaled=False)
