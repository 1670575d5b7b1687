"""The one source of both what runs and what is accounted, so that the two cannot disagree."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fldp_audit.accountants import Budget, Event
from fldp_audit.common.arrays import Floats
from fldp_audit.common.serial import added
from fldp_audit.privacy.clipping import AdaptiveClipping
from fldp_audit.privacy.mechanisms import AnyMechanism, ClientPlan, NoisyCounts
from fldp_audit.privacy.optimisers import ServerOptimiser
from fldp_audit.privacy.trust import AnyTrustModel, Noise
from fldp_audit.scoring.breakdown import Detail
from fldp_audit.study import Observer, UnitName

Purpose = Literal["preprocessing", "training", "evaluation", "earlier", "clipping"]

_DROPOUT_STREAM = 2  # of the public generator; the schedule uses another


@dataclass(frozen=True, kw_only=True)
class Centring:
    """How the inputs are centred and scaled once their columns are encoded."""

    norm: float | None  # that a record's inputs should have; None gives pixels a deviation of 1
    is_measured: bool = False  # by the last pass of preprocessing; else the scale is a guess
    knots: int = 0


@dataclass(frozen=True)
class Earlier:
    """The run whose model this one starts from. All that it released is `mu`-GDP, up to `delta`.

    For a swap it is twice that μ, as a Gaussian mechanism is.
    """

    run_id: str
    mu: float
    delta: float
    is_public: bool  # its data, and that of every run before it


@dataclass(frozen=True)
class Tuning:
    """The run is the best of some trials, which chose among `settings`. `mu` and `delta` are as in `Earlier`.

    They stand for all the other trials together or, under private selection, for any one trial.
    """

    settings: int
    mu: float
    delta: float
    mean_trials: float | None = None  # under private selection, where their number is secret


@dataclass(frozen=True)
class Cover:
    """How many times a unit's own noise hides it from `observer`, thanks to the other sites'."""

    observer: Observer
    training: tuple[float, ...]  # for each client
    counts: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything here is public. docs/privacy.md proves `costs` for each trust model and unit."""

    trust: AnyTrustModel
    unit: UnitName
    mechanism: AnyMechanism
    clients: tuple[ClientPlan, ...]
    rounds: int
    schedule: tuple[tuple[int, ...], ...] | None = None  # who takes part when; None is everyone
    client_sample_rate: float = 1.0  # secret Poisson sampling of clients
    dropout_rate: float = 0.0  # simulated, from the seed
    seed: int = 0

    server_learning_rate: float = 1.0
    server_noise_multiplier: float = 0.0
    sites_per_person: int = 1
    # Whether a person pays for their own sites' turns, and not for all their sites in each round.
    counts_turns: bool = False
    preprocessing: NoisyCounts | None = None
    evaluation: NoisyCounts | None = None
    server: ServerOptimiser | None = added(None)  # None adds each averaged update, and no more
    centring: Centring | None = added(None)
    counts_label_alone: bool = added(False)  # in preprocessing, where the budget covers no columns
    detail: Detail | None = added(None)  # of the evaluation
    earlier: Earlier | None = added(None)
    tuning: Tuning | None = added(None)
    clipping: AdaptiveClipping | None = added(None)
    cover: tuple[Cover, ...] = added(())
    witness_covers_swaps: bool = added(False)

    epsilon: float | None = None  # the target, if there is one
    delta: float
    witness_delta: float = 0.0  # the part of δ that pays for the witness's false alarms
    accountant: str = "prv"
    budget: Budget = "whole-run"

    @property
    def is_selected(self) -> bool:
        """Whether the run is the best of a secret number of trials."""
        return bool(self.tuning and self.tuning.mean_trials)

    @property
    def other_runs(self) -> Earlier | Tuning | None:
        """Those that the guarantee includes, as one Gaussian mechanism. Tuning starts from no earlier run."""
        return self.earlier or (None if self.is_selected else self.tuning)

    @property
    def mechanism_delta(self) -> float:
        return self.delta - self.witness_delta - (self.other_runs.delta if self.other_runs else 0.0)

    @property
    def trusted(self) -> tuple[Observer, ...]:
        """Private selection hides the trials only from those who took no part in them."""
        return ("server", "client") if self.is_selected else self.trust.trusted

    def describe_trust(self, *, is_real: bool) -> str:
        if "client" in self.trusted:
            return "The server and the sites saw every trial of the tuning, and are trusted."
        return f"{self.trust.describe()} {self.trust.condition(is_real=is_real)}".strip()

    def with_clip_norm(self, clip_norm: float | None) -> "Plan":
        """All noise is in clip norms, so the events stay the same."""
        if not (clip_norm and self.mechanism.clip_norm):
            return self
        return replace(self, mechanism=replace(self.mechanism, clip_norm=clip_norm))

    @property
    def everyone(self) -> range:
        return range(len(self.clients))

    @property
    def clients_per_round(self) -> int:
        return len(self.invited(0))

    def invited(self, index: int) -> Sequence[int]:
        return self.schedule[index] if self.schedule else self.everyone

    def present(self, index: int) -> Sequence[int]:
        """Those invited to the round who do not drop out."""
        invited = self.invited(index)
        if not self.dropout_rate:
            return invited
        chances = np.random.default_rng([self.seed, _DROPOUT_STREAM, index]).random(len(invited))
        return tuple(np.asarray(invited)[chances >= self.dropout_rate].tolist())

    def is_released(self, index: int) -> bool:
        """With too many dropouts the sum lacks noise, and secure aggregation keeps it sealed."""
        return len(self.invited(index)) - len(self.present(index)) <= self.trust.tolerated_dropouts

    @cached_property
    def released_rounds(self) -> list[int]:
        return list(filter(self.is_released, range(self.rounds)))

    def charged(self, index: int) -> Sequence[int]:
        """Whose budget the round uses."""
        return self.invited(index) if self._sites_a_round == 1 else self.everyone

    @property
    def _sites_a_round(self) -> int:
        """How many sites' steps one charge stands for."""
        return 1 if self.counts_turns else self.sites_per_person

    @cached_property
    def round_events(self) -> list[Event]:
        """What a round reveals about one unit of each client, to any observer who is not trusted."""
        events: list[Event] = []
        for client in self.clients:
            noise = Noise(client.noise_multiplier, self.server_noise_multiplier)
            counted = self.trust.counted_noise(noise, self.clients_per_round) / self.noise_split
            event = self.mechanism.event(client, counted, self.client_sample_rate)
            events.append(replace(event, steps=event.steps * self._sites_a_round))
        return events

    @property
    def noise_split(self) -> float:
        """One pooled sum holds all of a person's sites, so each gets an equal part of its variance."""
        sites = self.sites_per_person
        sites = min(sites, self.clients_per_round) if self.counts_turns else sites
        return math.sqrt(sites) if self.trust.pools_noise else 1.0

    def counts_for(self, purpose: Purpose) -> NoisyCounts | None:
        clipping = self.clipping.counts if self.clipping else None
        return {
            "preprocessing": self.preprocessing,
            "clipping": clipping,
            "evaluation": self.evaluation,
        }.get(purpose)

    def counts_noise(self, counts: NoisyCounts) -> Noise:
        return self.trust.share_out(counts.noise_multiplier, len(self.clients))

    def costs(self, purpose: Purpose, number: int) -> dict[int, Event]:
        """What that pass or round costs each client who pays. It is empty if the plan has none such."""
        if purpose == "training":
            planned = 0 <= number < self.rounds and self.is_released(number)
            return {k: self.round_events[k] for k in self.charged(number)} if planned else {}
        counts = self.counts_for(purpose)
        if counts is None or not 0 <= number < counts.passes:
            return {}
        return dict.fromkeys(self.everyone, counts.event)

    def clipping_before(self, index: int) -> range:
        """The passes of adaptive clipping that are made just before that round."""
        if not (clipping := self.clipping):
            return range(0)
        rounds = [clipping.round_of(each, self.rounds) for each in range(clipping.counts.passes)]
        return range(bisect_left(rounds, index), bisect_right(rounds, index))

    def requests_of(self, client: int) -> list[tuple[Purpose, int]]:
        """All that the client is asked, in order."""
        passes = self.preprocessing.passes if self.preprocessing else 0
        asked: list[tuple[Purpose, int]] = [("preprocessing", each) for each in range(passes)]
        for index in range(self.rounds):
            asked += [("clipping", each) for each in self.clipping_before(index)]
            if self.is_released(index) and client in self.charged(index):
                asked.append(("training", index))
        return [*asked, ("evaluation", 0)] if self.evaluation else asked

    @cached_property
    def client_weights(self) -> Floats:
        return np.array([client.units for client in self.clients], float)

    @cached_property
    def update_noise_stds(self) -> Floats:
        """Of each client's own noise, in each coordinate of its update."""
        return np.array([self.mechanism.update_noise_std(client) for client in self.clients])

    @cached_property
    def server_noise_std(self) -> float:
        """Of the noise that a trusted server adds to the weighted sum, before dividing."""
        sensitivity = max(c.units * self.mechanism.update_sensitivity(c) for c in self.clients)
        return self.server_noise_multiplier * sensitivity

    def sum_noise_std(self, clients: Sequence[int]) -> float:
        """Of all the noise in the weighted sum of those clients' updates."""
        own = (self.client_weights * self.update_noise_stds)[list(clients)]
        return math.sqrt(own @ own + self.server_noise_std**2)

    def total_weight(self, index: int) -> float:
        """What the weighted sum is divided by. It is an expectation where clients are sampled in secret."""
        weights = self.client_weights[list(self.schedule[index]) if self.schedule else slice(None)]
        return self.client_sample_rate * float(weights.sum())
