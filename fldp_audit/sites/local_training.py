"""What clients do in a round. The real run, its shadows and the audit's twins all go through here."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.engine import Cohort, Records, Trainer
from fldp_audit.engine.observation import Step, StepObserver
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.trainer import select
from fldp_audit.federation.server import Server
from fldp_audit.privacy.plan import Plan

# The units that each model draws its batches from.
Holdings = Sequence[Indices] | Indices
# Told of updates as they are made: the round, their federations and clients, and the updates.
Listener = Callable[[int, Indices, Indices, Tensor], None]


class LocalTraining:
    """The plan's mechanism, on one model and one table of records."""

    def __init__(self, plan: Plan, trainer: Trainer, records: Records) -> None:
        self.plan, self.trainer, self.records = plan, trainer, records

    def cohort(self, holdings: Holdings, clients: Indices) -> Cohort:
        return self.plan.mechanism.cohort(holdings, self.plan.clients, clients)

    def updates(
        self,
        start: Tensor,
        cohort: Cohort,
        clients: Indices,
        observer: StepObserver | None = None,
        batch_observer: StepObserver | None = None,
    ) -> Iterator[tuple[Indices, Tensor]]:
        """From `start`, one vector or one for each model. Yields model numbers and their updates.

        The steps that the observers see have clients in place of model numbers.
        """

        def by_client(own: StepObserver | None) -> StepObserver | None:
            return own and (lambda step: own(Step(clients[step.models], *step[1:])))

        stds = self.plan.update_noise_stds
        noise_stds = stds.take(clients) if len(stds) > 1 else np.broadcast_to(stds, clients.shape)
        return self.plan.mechanism.updates(
            self.trainer,
            self.records,
            cohort,
            start,
            noise_stds,
            by_client(observer),
            by_client(batch_observer),
        )


class _Group(NamedTuple):
    """Models whose updates come together."""

    federations: Indices
    clients: Indices
    weights: Tensor  # in the sum
    is_consecutive: bool  # whether the federations are

    def add(self, updates: Tensor, total: Tensor) -> None:
        """To each one's federation. A slice is quicker than indices, and a vector than a column."""
        weights = self.weights.to(total.device)
        if self.is_consecutive:
            total[self.federations[0] :][: len(updates)].addcmul_(updates, weights)
        else:
            places = torch.from_numpy(self.federations).to(total.device)
            total.squeeze(1).index_add_(0, places, (updates * weights).squeeze(1))


class StackedClients:
    """The given clients of one or more federations, side by side. `holdings` lists each one's in turn."""

    def __init__(self, training: LocalTraining, holdings: Holdings, clients: Sequence[int]) -> None:
        self._training, self._plan = training, training.plan
        self._federation_of, place = np.divmod(np.arange(len(holdings)), len(clients))
        self._client_of = np.asarray(clients, np.int64)[place]
        self._cohort = training.cohort(holdings, self._client_of)
        self._weights = self._plan.client_weights.astype(np.float32)
        # While all take part, each round has the same groups. They are known by their first models.
        self._groups: dict[int, _Group] = {}

    def _group(self, federations: Indices, clients: Indices, models: Indices) -> _Group:
        weights, places = (self._weights[clients[models]], federations[models])
        is_consecutive = bool((np.diff(places) == 1).all())
        return _Group(places, clients[models], torch.from_numpy(weights[:, None]), is_consecutive)

    def _taking_part(self, index: int) -> Indices | slice:
        if (rate := self._plan.client_sample_rate) < 1:
            return np.flatnonzero(SecureRandom().coins(rate, (len(self._cohort),)))
        if len(present := self._plan.present(index)) == len(self._plan.clients):
            return slice(None)
        return np.flatnonzero(np.isin(self._client_of, present))

    def weighted_sum(
        self,
        weights: Tensor,
        index: int,
        listener: Listener | None = None,
        observer: StepObserver | None = None,
        batch_observer: StepObserver | None = None,
    ) -> Tensor:
        """Of the round's updates from `weights`. Both have a row for each federation.

        Guarantee: with the noise that the trust model adds elsewhere, what an untrusted observer sees
        of it is a post-processing of `plan.round_events`, for each unit of each client.
        """
        chosen, total = self._taking_part(index), torch.zeros_like(weights)
        federations, clients = self._federation_of[chosen], self._client_of[chosen]
        if not len(clients):
            return total
        is_one_each = isinstance(chosen, slice) and len(clients) == len(weights)
        start = weights[0] if len(weights) == 1 else weights
        if start.ndim > 1 and not is_one_each:
            start = select(weights, federations)
        cohort = self._cohort if isinstance(chosen, slice) else self._cohort[chosen]
        for models, updates in self._training.updates(
            start, cohort, clients, observer, batch_observer
        ):
            known = self._groups if isinstance(chosen, slice) else {}
            if (first := int(models[0])) not in known:
                known[first] = self._group(federations, clients, models)
            group = known[first]
            if listener:
                listener(index, group.federations, group.clients, updates)
            group.add(updates, total)
        return total


class Replicas:
    """Whole federations that follow a plan without a ledger, because nothing of them is published."""

    def __init__(self, training: LocalTraining, holdings: Holdings) -> None:
        self.plan, self.server = training.plan, Server(training.plan)
        self._clients = StackedClients(training, holdings, self.plan.everyone)

    def round(self, weights: Tensor, index: int, listener: Listener | None = None) -> Tensor:
        """The global weights after the round, one row for each federation."""
        if not self.plan.is_released(index):
            return weights
        total = self._clients.weighted_sum(weights, index, listener)
        return self.server.step(weights, total, index)
