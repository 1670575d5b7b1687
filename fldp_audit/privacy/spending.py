"""The releases that one unit is in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Discriminator

from fldp_audit.accountants import (
    Budget,
    Event,
    Gaussian,
    Neighbours,
    SampledGaussian,
    TradeOff,
    spend,
)
from fldp_audit.accountants.budgets import Rounds
from fldp_audit.accountants.limits import MAX_NOISE
from fldp_audit.accountants.neighbours import ZERO_OUT
from fldp_audit.common.errors import Refusal
from fldp_audit.privacy.plan import Purpose

SWAP = Neighbours("replace")

TaggedEvent = Annotated[Event, Discriminator("type")]
# How often each client paid each event, by its number and the purpose.
Totals = Mapping[tuple[int, Purpose, Event], int]

IN_ORDER: tuple[Purpose, ...] = "earlier", "preprocessing", "clipping", "training", "evaluation"
_BESIDE_TRAINING = tuple(purpose for purpose in IN_ORDER if purpose != "training")


@dataclass(frozen=True)
class Charge:
    """`count` releases, each of which was `event`."""

    purpose: Purpose
    event: TaggedEvent
    count: int

    @property
    def total(self) -> Event:
        return replace(self.event, steps=self.event.steps * self.count)


@dataclass(frozen=True)
class Spending:
    """The releases that one unit is in. Units with equal spending have equal guarantees."""

    charges: tuple[Charge, ...] = ()

    @property
    def events(self) -> list[Event]:
        return [charge.total for charge in self.charges]

    def only(self, *purposes: Purpose) -> "Spending":
        return Spending(tuple(each for each in self.charges if each.purpose in purposes))

    @property
    def training(self) -> Charge:
        (charge,) = self.only("training").charges
        return charge

    @property
    def training_event(self) -> SampledGaussian:
        """All the rounds as one event."""
        event = self.training.total
        if not isinstance(event, SampledGaussian):
            raise Refusal(f"This release cannot describe training by {event!r}.")
        return event

    def with_rounds(self, count: int) -> "Spending":
        training = self.training
        changed = (
            replace(each, count=count) if each is training else each for each in self.charges
        )
        return Spending(tuple(changed))

    def by_round(self) -> Rounds:
        """Other runs and each use of counts count as one round each, and come first."""
        others = [(event,) for event in self.only(*_BESIDE_TRAINING).events]
        rounds = self.only("training").charges
        return others + [(each.event,) for each in rounds for _ in range(each.count)]

    def without(self, purpose: Purpose) -> "Spending":
        return Spending(tuple(each for each in self.charges if each.purpose != purpose))

    def hidden_by(self, training: float, counts: float) -> "Spending":
        """With those many times the noise."""

        def noisier(charge: Charge) -> Charge:
            event, factor = charge.event, training if charge.purpose == "training" else counts
            if charge.purpose == "earlier" or not isinstance(event, Gaussian | SampledGaussian):
                return charge
            noise = min(event.noise_multiplier * factor, MAX_NOISE)
            return replace(charge, event=replace(event, noise_multiplier=noise))

        return Spending(tuple(map(noisier, self.charges)))

    def curve(self, neighbours: Neighbours = ZERO_OUT) -> TradeOff:
        return _curve(self, neighbours)


@lru_cache(maxsize=256)
def _curve(spending: Spending, neighbours: Neighbours) -> TradeOff:
    return TradeOff.of(spending.events, neighbours=neighbours)


@lru_cache(maxsize=4096)
def stated_epsilon(spending: Spending, delta: float, accountant: str, budget: Budget) -> float:
    return (
        spend(spending.by_round(), delta, accountant, budget).epsilon if spending.charges else 0.0
    )


def covering(distinct: list[Spending], at_most: int) -> list[Spending]:
    """Training is merged into the highest rate, the least noise and the most steps of a group.

    Within a run, all other charges are the same for every client.
    """
    trained = [each for each in distinct if each.only("training").charges]
    if len(trained) <= at_most:
        return distinct
    trained.sort(key=lambda each: (each.training_event.sample_rate, each.training_event.steps))
    merged = [each for each in distinct if not each.only("training").charges]
    for group in np.array_split(np.arange(len(trained)), at_most):
        events = [trained[index].training_event for index in group]
        worst = SampledGaussian(
            max(each.sample_rate for each in events),
            min(each.noise_multiplier for each in events),
            max(each.steps for each in events),
        )
        others = trained[group[0]].only(*_BESIDE_TRAINING).charges
        merged.append(Spending((*others, Charge("training", worst, 1))))
    return merged


@dataclass(frozen=True)
class Account:
    """A unit is either trained on or held out, so it is in one of these two and never in both.

    A whole site is both, and all that it pays is under `trained`.
    """

    client: str
    trained: Spending
    held_out: Spending = Spending()
