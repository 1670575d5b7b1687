"""A twin of the run, cut down to one canary, so that millions of separate runs are affordable.

It keeps the plan's sample rate, noise, clip norm, steps and rounds, and runs the same code. Its
model is one weight. Its canary is an ordinary record whose gradient is far above the clip norm at
every point, with nothing else pulling on that weight: the worst case for privacy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fldp_audit.attacks.canary import Signal, score_canaries
from fldp_audit.common.arrays import Indices
from fldp_audit.engine import People, Records, Trainer
from fldp_audit.federation.plan import ClientPlan, Plan
from fldp_audit.federation.rounds import Clients, Federations
from fldp_audit.study import Observer

_LOUDNESS = 1000  # the canary's gradient, in clip norms
_ROWS_OF_A_PERSON = 3
_ABSENT, _PRESENT = 0, 1
_COALITION = "coalition"


def _push_up(outputs: Tensor, labels: Tensor) -> Tensor:
    return torch.full_like(outputs, -1)


def twin_trainer(device: str) -> Trainer:
    return Trainer(nn.Linear(1, 1, bias=False, device=device), (1,), 1, output_gradient=_push_up)


def sees_updates(plan: Plan, observer: Observer) -> bool:
    return observer == "server" and plan.trust != "distributed"


def company_noise(plan: Plan, target: int) -> tuple[float, float]:
    """The noise of the honest and of the curious others, in the round with most, in canary shifts.

    The noisiest clients are the ones who collude or drop out.
    """
    client = plan.clients[target]
    noise = np.array([other.units * plan.update_noise(other) for other in plan.clients])
    rounds = (
        [each for each in plan.schedule if target in each] if plan.schedule else [plan.invited(0)]
    )
    best = 0.0, 0.0
    for invited in rounds:
        others = np.sort(noise[[k for k in invited if k != target]])[::-1]
        honest = others[plan.colluders + plan.dropouts + plan.sites_per_person - 1 :]
        best = max(
            best, (float(np.linalg.norm(honest)), float(np.linalg.norm(others[: plan.colluders])))
        )
    shift = client.units * plan.reach(client)
    return best[0] / shift, best[1] / shift


@dataclass(frozen=True)
class Twin:
    """Its first clients are the canary's sites. Those after stand for everyone else's noise."""

    plan: Plan
    observer: Observer
    trainer: Trainer
    device: str

    @classmethod
    def of(
        cls, plan: Plan, target: int, rounds: int, observer: Observer, trainer: Trainer, device: str
    ) -> Self:
        plan = replace(plan, clip_norm=plan.clip_norm or 1.0)
        client = plan.clients[target]
        clients = [replace(client, name="target", units=1)] * plan.sites_per_person
        if not sees_updates(plan, observer):
            company = zip(("honest", _COALITION), company_noise(plan, target), strict=True)
            clients += [
                ClientPlan(name, 1, client.sample_rate, 1, noise)
                for name, noise in company
                if noise
            ]
        cut = replace(plan, clients=tuple(clients), rounds=rounds, schedule=None, dropout_rate=0.0)
        return cls(cut, observer, trainer, device)

    @property
    def observations(self) -> int:
        if self.observer == "public":
            return 1
        return self.plan.rounds * (
            self.plan.sites_per_person if sees_updates(self.plan, self.observer) else 1
        )

    def signal(self) -> Signal:
        """What the observer expects of one observation, in canary shifts."""
        plan, target = self.plan, self.plan.clients[0]
        rate, gains = target.sample_rate * plan.client_sample_rate, plan.step_gains(target)
        if sees_updates(plan, self.observer):
            return Signal.of_draws(rate, gains, 1, plan.update_noise(target) / plan.reach(target))
        unknown = [
            c for c in plan.clients if not (c.name == _COALITION and self.observer == "client")
        ]
        noise = math.hypot(plan.server_noise(), *map(plan.update_noise, unknown)) / plan.reach(
            target
        )
        rounds = plan.rounds if self.observer == "public" else 1
        return Signal.of_draws(
            rate, gains, rounds * plan.sites_per_person, noise * math.sqrt(rounds)
        )

    def _records(self) -> Records:
        """Unit 0 has no gradient and unit 1 is the canary, so that sizes do not give it away."""
        assert self.plan.clip_norm
        rows = _ROWS_OF_A_PERSON if self.plan.unit == "person" else 1
        gradient = (
            _LOUDNESS
            * self.plan.clip_norm
            / (self.plan.learning_rate if self.plan.unit == "client" else 1)
        )
        owners = np.repeat([_ABSENT, _PRESENT], rows)
        features = torch.tensor(gradient * owners[:, None], dtype=torch.float32, device=self.device)
        people = People.of(np.arange(2 * rows), owners) if self.plan.unit == "person" else None
        return Records(
            features, torch.zeros(2 * rows, dtype=torch.uint8, device=self.device), people
        )

    def _view(self, present: NDArray[np.bool_]) -> Iterator[Tensor]:
        """Only what the observer sees, for each of the separate runs."""
        plan, size = self.plan, len(self.plan.clients)
        holdings = np.full((len(present), size), _ABSENT)
        holdings[present, : plan.sites_per_person] = _PRESENT
        federations = Federations(
            Clients(plan, self.trainer, self._records()), holdings.reshape(-1, 1)
        )
        weights = torch.zeros(len(present), 1, device=self.device)
        sent = torch.zeros(len(present) * size, device=self.device)
        to_sum = plan.total_weight(0) / plan.server_learning_rate
        subtracts = self.observer == "client" and plan.clients[-1].name == _COALITION

        def listen(federation_of: Indices, clients: Indices, updates: Tensor) -> None:
            sent.index_copy_(
                0, torch.from_numpy(federation_of * size + clients).to(self.device), updates[:, 0]
            )

        for index in range(plan.rounds):
            sent.zero_()
            listener = listen if subtracts or sees_updates(plan, self.observer) else None
            before, weights = weights, federations.round(weights, index, listener)
            if sees_updates(plan, self.observer):
                yield from sent.view(-1, size).T
            elif self.observer != "public":
                total = (weights - before)[:, 0] * to_sum
                yield total - sent[size - 1 :: size] if subtracts else total
        if self.observer == "public":
            yield weights[:, 0] * to_sum

    def play(self, runs_a_side: int) -> NDArray[np.floating]:
        """The attack's scores from separate runs: row 0 without the canary, row 1 with it."""
        present = np.arange(2 * runs_a_side) % 2 == _PRESENT
        shift = self.plan.reach(self.plan.clients[0])
        observations = (seen.cpu().numpy() / shift for seen in self._view(present))
        return score_canaries(observations, self.signal()).reshape(-1, 2).T
