"""What a curious server would keep of the rounds, for the attacks that run after training."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.privacy.plan import Plan

MAX_BYTES = 256 * 2**20
MOST_ROUNDS = 32
MOST_CLIENTS = 16

# For each parameter: the models before and after in single precision, and an update in half.
_BYTES_FOR_MODELS, _BYTES_AN_UPDATE = 8, 2


class KeptRound(NamedTuple):
    number: int  # from 0
    before: Tensor
    after: Tensor  # as plain FedAvg makes it, which observers can work out under any optimiser
    clients: Indices
    updates: Tensor


def evenly(count: int, among: int) -> list[int]:
    """Ascending places that include the first and, from two on, the last."""
    return [round(place) for place in np.linspace(0, among - 1, min(count, among)).tolist()]


@dataclass(frozen=True)
class Coverage:
    """The rounds that are kept, and how many of the lowest-numbered clients' updates in each."""

    rounds: frozenset[int]
    most_clients: int

    @classmethod
    def within_limits(cls, plan: Plan, parameters: int) -> Self:
        fitting = (MAX_BYTES // parameters - _BYTES_FOR_MODELS) // _BYTES_AN_UPDATE
        clients = max(min(MOST_CLIENTS, len(plan.clients), fitting), 0)
        a_round = parameters * (_BYTES_FOR_MODELS + _BYTES_AN_UPDATE * clients)
        rounds = evenly(min(MOST_ROUNDS, MAX_BYTES // a_round), plan.rounds)
        return cls(frozenset(filter(plan.is_released, rounds)), clients)


class Transcript:
    """Listens to the updates of the covered rounds, in one or more federations."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._heard: dict[int, dict[int, Tensor]] = {}

    def __call__(self, index: int, federations: Indices, clients: Indices, updates: Tensor) -> None:
        if index not in self._coverage.rounds:
            return
        for federation, client, update in zip(
            federations.tolist(), clients.tolist(), updates, strict=True
        ):
            own = self._heard.setdefault(federation, {})
            own[client] = update
            if len(own) > self._coverage.most_clients:
                del own[max(own)]

    def close(self, index: int, before: Tensor, after: Tensor) -> list[KeptRound]:
        """Each federation's record of the round, if it is covered. Weights have a row for each."""
        if index not in self._coverage.rounds:
            return []
        kept = []
        for federation, (start, end) in enumerate(zip(before, after, strict=True)):
            own = self._heard.pop(federation, {})
            clients = sorted(own)
            updates = torch.stack([own[k] for k in clients]) if own else before[:0]
            kept.append(KeptRound(index, start, end, np.array(clients, np.int64), updates))
        return kept
