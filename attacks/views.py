"""What each observer sees. What it may not see is not on its type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.watching import KeptRound
from fldp_audit.study import Observer


class SeenRound(NamedTuple):
    """Each row of `updates` is one client's update, or else (`senders` is None) a weighted mean of many."""

    before: Tensor
    updates: Tensor
    senders: Indices | None
    noise: float  # the standard deviation of privacy noise in a coordinate of an update


@dataclass(frozen=True)
class PublicView:
    final: Tensor
    observer: ClassVar[Observer] = "public"


@dataclass(frozen=True)
class ClientView:
    """The global models, as the mean update of everyone outside the curious `coalition`."""

    final: Tensor
    rounds: list[SeenRound]
    coalition: tuple[int, ...]
    observer: ClassVar[Observer] = "client"


@dataclass(frozen=True)
class ServerView:
    """Each client's update; under secure aggregation, only their mean."""

    final: Tensor
    rounds: list[SeenRound]
    observer: ClassVar[Observer] = "server"


View = PublicView | ClientView | ServerView


def coalition_of(plan: Plan) -> tuple[int, ...]:
    return tuple(range(min(plan.colluders, len(plan.clients) - 1)))


def _mean_of_others(plan: Plan, kept: KeptRound, coalition: tuple[int, ...]) -> SeenRound:
    weights = np.array([client.units for client in plan.clients])
    total = (kept.after - kept.before) * (
        plan.total_weight(kept.number) / plan.server_learning_rate
    )
    for client, update in zip(kept.clients, kept.updates, strict=True):
        if client in coalition:
            total = total - int(weights[client]) * update
    others = [k for k in plan.invited(kept.number) if k not in coalition]
    noise = np.linalg.norm(
        [plan.server_noise(), *(weights[k] * plan.update_noise(plan.clients[k]) for k in others)]
    )
    scale = max(float(weights[others].sum()) * plan.client_sample_rate, 1.0)
    return SeenRound(kept.before, total[None] / scale, None, float(noise) / scale)


def view_of(observer: Observer, plan: Plan, final: Tensor, rounds: Sequence[KeptRound]) -> View:
    """The part of a run's transcript that `observer` sees."""
    if observer == "public":
        return PublicView(final)
    if observer == "client":
        coalition = coalition_of(plan)
        return ClientView(
            final, [_mean_of_others(plan, kept, coalition) for kept in rounds], coalition
        )
    if plan.trust == "distributed":
        return ServerView(final, [_mean_of_others(plan, kept, ()) for kept in rounds])
    seen = [
        SeenRound(
            kept.before,
            kept.updates,
            kept.clients,
            float(np.mean([plan.update_noise(plan.clients[k]) for k in kept.clients])),
        )
        for kept in rounds
        if len(kept.clients)
    ]
    return ServerView(final, seen)
