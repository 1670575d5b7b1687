"""Which part of the rounds is kept for the attacks that run after training."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.rounds import Federations

MAX_BYTES = 256 * 2**20
MOST_ROUNDS = 32
MOST_CLIENTS = 16


class KeptRound(NamedTuple):
    number: int  # from 0
    before: Tensor
    after: Tensor
    clients: Indices
    updates: Tensor


def evenly(count: int, among: int) -> list[int]:
    """Ascending places that include the first and, from two on, the last."""
    return [round(place) for place in np.linspace(0, among - 1, min(count, among)).tolist()]


@dataclass(frozen=True)
class Watcher:
    """Keeps the given rounds, and in each the updates of the lowest-numbered clients."""

    rounds: frozenset[int]
    most_clients: int

    @classmethod
    def within_limits(cls, plan: Plan, parameters: int) -> Self:
        """A stored round takes 8 bytes a parameter for the global weights and 2 for each update."""
        clients = max(min(MOST_CLIENTS, len(plan.clients), (MAX_BYTES // parameters - 8) // 2), 0)
        rounds = min(MOST_ROUNDS, MAX_BYTES // (parameters * (8 + 2 * clients)))
        return cls(frozenset(evenly(rounds, plan.rounds)), clients)

    def watch(
        self, federations: Federations, weights: Tensor, index: int
    ) -> tuple[Tensor, list[KeptRound]]:
        """Run a round. Returns the new weights and, if it is kept, each federation's record of it."""
        if index not in self.rounds or not federations.releases(index):
            return federations.round(weights, index), []
        sent: list[dict[int, Tensor]] = [{} for _ in weights]

        def listen(federation_of: Indices, clients: Indices, updates: Tensor) -> None:
            for federation, client, update in zip(
                federation_of, clients.tolist(), updates, strict=True
            ):
                sent[federation][client] = update
                if len(sent[federation]) > self.most_clients:
                    del sent[federation][max(sent[federation])]

        after = federations.round(weights, index, listen)
        kept = []
        for own, start, end in zip(sent, weights, after, strict=True):
            clients = sorted(own)
            updates = torch.stack([own[k] for k in clients]) if own else weights[:0]
            kept.append(KeptRound(index, start, end, np.array(clients, np.int64), updates))
        return after, kept
