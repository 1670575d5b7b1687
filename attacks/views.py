"""What each observer sees. What it may not see is not on its type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.federation.server import Server
from fldp_audit.federation.transcript import KeptRound
from fldp_audit.privacy.plan import Plan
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
    return tuple(range(min(plan.trust.colluders, len(plan.clients) - 1)))


def _mean_of_others(plan: Plan, kept: KeptRound, coalition: tuple[int, ...]) -> SeenRound:
    total = Server(plan).total_behind(kept.before, kept.after, kept.number)
    for client, update in zip(kept.clients, kept.updates, strict=True):
        if client in coalition:
            total = total - plan.clients[client].units * update
    others = [k for k in plan.invited(kept.number) if k not in coalition]
    scale = max(float(plan.client_weights[others].sum()) * plan.client_sample_rate, 1.0)
    return SeenRound(kept.before, total[None] / scale, None, plan.sum_noise_std(others) / scale)


def view_of(observer: Observer, plan: Plan, final: Tensor, rounds: Sequence[KeptRound]) -> View:
    """The part of a run's transcript that `observer` sees."""
    if observer == "public":
        return PublicView(final)
    if observer == "client":
        coalition = coalition_of(plan)
        return ClientView(
            final, [_mean_of_others(plan, kept, coalition) for kept in rounds], coalition
        )
    if not plan.trust.server_sees_updates:
        return ServerView(final, [_mean_of_others(plan, kept, ()) for kept in rounds])
    seen = [
        SeenRound(
            kept.before,
            kept.updates,
            kept.clients,
            float(plan.update_noise_stds[kept.clients].mean()),
        )
        for kept in rounds
        if len(kept.clients)
    ]
    return ServerView(final, seen)
