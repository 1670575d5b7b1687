"""The one source of both what runs and what is accounted, so that the two cannot disagree."""

import math
from dataclasses import dataclass

from fldp_audit.accountants import Budget, SampledGaussian
from fldp_audit.study import Observer, Trust, Unit


@dataclass(frozen=True)
class ClientPlan:
    name: str
    units: int  # its records or people, or 1 for itself; public, and its weight in the average
    sample_rate: float
    steps: int  # a round
    noise_multiplier: float  # of the noise that this client adds


@dataclass(frozen=True)
class LocalWork:
    """Where the unit is the client: what each does before clipping. Its size stays private."""

    batch_size: int
    epochs: float
    steps: int | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything here is public. docs/privacy.md proves `round_event` for each trust and unit."""

    trust: Trust
    unit: Unit
    clients: tuple[ClientPlan, ...]
    rounds: int
    schedule: tuple[tuple[int, ...], ...] | None = None  # who takes part when; None is everyone
    client_sample_rate: float = 1.0  # secret Poisson sampling of clients, by a trusted server
    local_work: LocalWork | None = None

    learning_rate: float
    momentum: float = 0.0
    server_learning_rate: float = 1.0
    clip_norm: float | None  # None is no privacy

    server_noise_multiplier: float = 0.0
    colluders: int = 1
    dropouts: int = 0
    dropout_rate: float = 0.0
    sites_per_person: int = 1
    preprocessing: SampledGaussian | None = None

    epsilon: float | None = None  # the target, if there is one
    delta: float
    accountant: str = "prv"
    budget: Budget = "whole-run"

    @property
    def clients_per_round(self) -> int:
        return len(self.schedule[0] if self.schedule else self.clients)

    @property
    def trusted(self) -> tuple[Observer, ...]:
        """The observers against whom there is no guarantee."""
        return ("server",) if self.trust == "central" else ()

    def invited(self, round_index: int) -> tuple[int, ...] | range:
        return self.schedule[round_index] if self.schedule else range(len(self.clients))

    def charged(self, round_index: int) -> tuple[int, ...] | range:
        """Whose budget the round uses. A person at several sites may be at any that takes part."""
        return self.invited(round_index) if self.sites_per_person == 1 else range(len(self.clients))

    def round_event(self, client: ClientPlan) -> SampledGaussian:
        """What one round releases about one unit of `client`, to any observer who is not trusted."""
        if self.trust == "local":
            sigma = client.noise_multiplier
        else:
            honest_shares = self.clients_per_round - self.colluders - self.dropouts
            distributed = client.noise_multiplier * math.sqrt(max(honest_shares, 0))
            # One noisy sum holds all of a person's sites, so each site gets an equal part of it.
            pooled = distributed if self.trust == "distributed" else self.server_noise_multiplier
            sigma = pooled / math.sqrt(self.sites_per_person)
        rate = client.sample_rate * self.client_sample_rate
        return SampledGaussian(rate, sigma, client.steps * self.sites_per_person)

    def reach(self, client: ClientPlan) -> float:
        """How far one unit that is drawn can move the client's update in its last step."""
        if self.unit == "client":
            return self.clip_norm or 0.0
        return self.learning_rate * (self.clip_norm or 0.0) / (client.sample_rate * client.units)

    def step_gains(self, client: ClientPlan) -> list[float]:
        """How much each step counts in the client's update, once momentum has carried it on."""
        return [
            (1 - self.momentum**left) / (1 - self.momentum) for left in range(client.steps, 0, -1)
        ]

    def update_noise(self, client: ClientPlan) -> float:
        """The standard deviation of the client's own noise in each coordinate of its update."""
        return client.noise_multiplier * self.reach(client) * math.hypot(*self.step_gains(client))

    def total_weight(self, round_index: int) -> float:
        """What the weighted sum is divided by. It is an expectation where clients are sampled in secret."""
        return self.client_sample_rate * sum(
            self.clients[k].units for k in self.invited(round_index)
        )

    def server_noise(self) -> float:
        """The standard deviation that a trusted server adds to the weighted sum, before dividing."""
        return self.server_noise_multiplier * max(c.units * self.reach(c) for c in self.clients)

    def pooled_noise_factor(self) -> float:
        """The noise in a sum over all clients, over the noise that its guarantee counts."""
        everyone = len(self.clients)
        if self.trust == "distributed":
            return math.sqrt(everyone / (everyone - self.colluders - self.dropouts))
        return math.sqrt(everyone) if self.trust == "local" else 1.0
