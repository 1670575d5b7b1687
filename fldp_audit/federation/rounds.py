"""One round of FedAvg. The real run, its shadows and the audit's twins all go through here."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fldp_audit.accountants.comparison import steps_in_epochs
from fldp_audit.common.arrays import Indices
from fldp_audit.engine import Cohort, Recipe, Records, Trainer
from fldp_audit.engine.backend import clip_factors
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import squared_lengths
from fldp_audit.engine.trainer import select
from fldp_audit.federation.plan import Plan

# Told of updates as they are sent: by federation, client, and the updates themselves.
Listener = Callable[[Indices, Indices, Tensor], None]


def cohort_of(plan: Plan, holdings: Sequence[Indices] | Indices, clients: Indices) -> Cohort:
    """Models that hold `holdings` and train as the plan's `clients` do."""
    if work := plan.local_work:
        sizes, which = np.unique([len(own) for own in holdings], return_inverse=True)
        steps = [
            work.steps or steps_in_epochs(size, work.batch_size, work.epochs) for size in sizes
        ]
        rates = np.minimum(work.batch_size / sizes, 1)
        return Cohort.of(
            holdings, sample_rate=rates[which], noise_multiplier=0, steps=np.array(steps)[which]
        )
    return Cohort.of(
        holdings,
        sample_rate=np.array([client.sample_rate for client in plan.clients])[clients],
        noise_multiplier=np.array([client.noise_multiplier for client in plan.clients])[clients],
        steps=np.array([client.steps for client in plan.clients])[clients],
    )


class Clients:
    """What clients do, from the global weights to the update that they send."""

    def __init__(self, plan: Plan, trainer: Trainer, records: Records) -> None:
        self.plan, self.trainer, self.records = plan, trainer, records
        self._recipe = Recipe(
            plan.learning_rate, plan.momentum, None if plan.local_work else plan.clip_norm
        )
        self._deviations = np.array(
            [plan.update_noise(client) for client in plan.clients], np.float32
        )
        self._random = SecureRandom()

    def noise_like(self, values: Tensor) -> Tensor:
        return torch.from_numpy(self._random.normal(tuple(values.shape))).to(values.device)

    def _protect_whole(self, updates: Tensor, clients: Indices, clip_norm: float) -> Tensor:
        """Guarantee: before the noise each update has norm at most `clip_norm`, even a NaN one."""
        updates = updates.nan_to_num(0, 0, 0)
        updates *= clip_factors(squared_lengths(updates), clip_norm)[:, None]
        deviations = torch.from_numpy(self._deviations[clients][:, None]).to(updates.device)
        return (
            updates.addcmul_(self.noise_like(updates), deviations) if deviations.any() else updates
        )

    def send(
        self,
        start: Tensor,
        cohort: Cohort,
        clients: Indices,
        receive: Callable[[Indices, Tensor], None],
    ) -> None:
        """Train the cohort from `start`, one vector or one each, and hand over its updates in groups."""
        for models, weights in self.trainer.train(start, self.records, cohort, self._recipe):
            updates = weights.sub_(start if start.ndim == 1 else select(start, models))
            if self.plan.local_work and self.plan.clip_norm:
                updates = self._protect_whole(updates, clients[models], self.plan.clip_norm)
            receive(models, updates)


class Federations:
    """Independent federations that follow one plan. `holdings` lists each one's clients in turn."""

    def __init__(
        self, clients: Clients, holdings: Sequence[Indices] | Indices, seed: int = 0
    ) -> None:
        self.clients, self.plan, self._seed = clients, clients.plan, seed
        self.size = len(self.plan.clients)
        self.count = len(holdings) // self.size
        self._federation_of, self._client_of = np.divmod(np.arange(len(holdings)), self.size)
        self._cohort = cohort_of(self.plan, holdings, self._client_of)
        self._weights = np.array([client.units for client in self.plan.clients], np.float32)
        self._server_noise = self.plan.server_noise()
        self._random = SecureRandom()

    def dropped(self, index: int) -> Indices:
        """Who drops out of the round. It is simulated, and public."""
        invited = np.asarray(self.plan.invited(index))
        if not self.plan.dropout_rate:
            return invited[:0]
        chances = np.random.default_rng([self._seed, 2, index]).random(len(invited))
        return invited[chances < self.plan.dropout_rate]

    def releases(self, index: int) -> bool:
        """With too many dropouts the sum lacks noise, and secure aggregation keeps it sealed."""
        return len(self.dropped(index)) <= self.plan.dropouts

    def _taking_part(self, index: int) -> Indices | slice:
        if self.plan.client_sample_rate < 1:
            return np.flatnonzero(
                self._random.coins(self.plan.client_sample_rate, (len(self._cohort),))
            )
        present = np.setdiff1d(self.plan.invited(index), self.dropped(index))
        if len(present) == self.size:
            return slice(None)
        return (np.arange(self.count)[:, None] * self.size + present).reshape(-1)

    def round(self, weights: Tensor, index: int, listener: Listener | None = None) -> Tensor:
        """The global weights after the round, one row for each federation.

        Guarantee: what an untrusted observer sees of the round is a post-processing of
        `plan.round_event(client)`, for each unit of each client.
        """
        if not self.releases(index):
            return weights
        chosen = self._taking_part(index)
        federations, clients = self._federation_of[chosen], self._client_of[chosen]
        total = torch.zeros_like(weights)

        def receive(models: Indices, updates: Tensor) -> None:
            if listener:
                listener(federations[models], clients[models], updates)
            scale, place = (
                torch.from_numpy(each).to(total.device)
                for each in (self._weights[clients[models]], federations[models])
            )
            total.index_add_(0, place, updates * scale[:, None])

        if len(clients):
            start = weights[0] if self.count == 1 else select(weights, federations)
            self.clients.send(
                start,
                self._cohort if isinstance(chosen, slice) else self._cohort[chosen],
                clients,
                receive,
            )
        if self._server_noise:
            total.add_(self.clients.noise_like(total), alpha=self._server_noise)
        return torch.add(
            weights, total, alpha=self.plan.server_learning_rate / self.plan.total_weight(index)
        )
