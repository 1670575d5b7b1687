"""What each client has released in all, and the guarantees that follow from it."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fldp_audit.accountants import Budget, Event, Gaussian, Neighbours, Setting, TradeOff, spend
from fldp_audit.accountants.neighbours import ZERO_OUT
from fldp_audit.accountants.tradeoff import GaussianFit
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import added
from fldp_audit.privacy import tuning
from fldp_audit.privacy.plan import Cover, Plan, Purpose, Tuning
from fldp_audit.privacy.spending import (
    IN_ORDER,
    SWAP,
    Account,
    Charge,
    Spending,
    Totals,
    covering,
    stated_epsilon,
)
from fldp_audit.privacy.units import UNITS
from fldp_audit.study import OBSERVERS, Observer, UnitName

_MOST_CURVES = 60  # each takes some 20 ms
_WITNESSED_CURVES = 8  # merging into so few only makes the witness a little less keen
SLACK = 1e-10  # by which a Gaussian curve may fall short of the one that it covers


def _with_other_sites(accounts: list[Account], sites: int) -> list[Account]:
    """A person of each client may also be at the busiest others. Assumes one event for all turns."""
    turns = [each.trained.training.count for each in accounts]
    *busiest, last = sorted(turns, reverse=True)[:sites]
    return [
        replace(each, trained=each.trained.with_rounds(sum(busiest) + min(own, last)))
        for each, own in zip(accounts, turns, strict=True)
    ]


@dataclass(frozen=True)
class Guarantee:
    """All that `observer` sees is (`epsilon`, `delta`)-DP for each `unit` that `client` holds.

    `training_epsilon` and the last three numbers describe the rounds alone. `held_out_epsilon` is
    what units that were not trained on paid for the published metrics.
    """

    client: str
    observer: Observer
    unit: UnitName
    epsilon: float
    delta: float
    adjacency: str
    accountant: str
    budget: Budget
    training_epsilon: float
    held_out_epsilon: float
    sample_rate: float
    noise_multiplier: float
    steps: int


@dataclass(frozen=True)
class Ledger:
    accounts: tuple[Account, ...]
    unit: UnitName
    trusted: tuple[Observer, ...]
    delta: float
    accountant: str
    budget: Budget
    witness_delta: float = 0.0
    earlier_delta: float = added(0.0)  # what the other runs that this one includes set aside
    cover: tuple[Cover, ...] = added(())
    selection: Tuning | None = added(None)  # if set, the accounts are of one trial among many
    witness_covers_swaps: bool = added(False)

    @classmethod
    def of(cls, plan: Plan, totals: Totals) -> Self:
        """A client that has had no turn still lists the event of a round, with a count of 0."""
        charges: list[list[Charge]] = [[] for _ in plan.clients]
        if (others := plan.other_runs) and others.mu:
            for own in charges:
                own.append(Charge("earlier", Gaussian(1 / others.mu), 1))
        no_turn: Totals = {(k, "training", event): 0 for k, event in enumerate(plan.round_events)}
        for (k, purpose, event), count in {**no_turn, **totals}.items():
            charges[k].append(Charge(purpose, event, count))
        accounts = []
        for client, own in zip(plan.clients, charges, strict=True):
            spent = Spending(tuple(sorted(own, key=lambda each: IN_ORDER.index(each.purpose))))
            if UNITS[plan.unit].is_whole_site:
                accounts.append(Account(client.name, spent))
            else:
                trained = spent.without("evaluation")
                accounts.append(Account(client.name, trained, spent.only("earlier", "evaluation")))
        if plan.counts_turns:
            accounts = _with_other_sites(accounts, plan.sites_per_person)
        return cls(
            accounts=tuple(accounts),
            unit=plan.unit,
            trusted=plan.trusted,
            delta=plan.delta,
            accountant=plan.accountant,
            budget=plan.budget,
            witness_delta=plan.witness_delta,
            earlier_delta=others.delta if others else 0.0,
            cover=plan.cover,
            selection=plan.tuning if plan.is_selected else None,
            witness_covers_swaps=plan.witness_covers_swaps,
        )

    @classmethod
    def forecast(cls, plan: Plan) -> Self:
        """The ledger as it will be once the whole plan has run."""
        return cls.of(plan, cls.planned(plan))

    @staticmethod
    def planned(plan: Plan) -> Totals:
        turns: Counter[int] = Counter()
        for index in filter(plan.is_released, range(plan.rounds)):
            turns.update(plan.charged(index))
        totals: dict[tuple[int, Purpose, Event], int] = {
            (k, "training", plan.round_events[k]): count for k, count in turns.items()
        }
        for purpose in IN_ORDER:
            if counts := plan.counts_for(purpose):
                totals |= {(k, purpose, counts.event): counts.passes for k in plan.everyone}
        return totals

    @property
    def set_aside(self) -> float:
        """The part of δ that no noisy release may use."""
        return self.witness_delta + self.earlier_delta

    @property
    def mechanism_delta(self) -> float:
        """What is left for the noisy releases."""
        return self.delta - self.witness_delta - self.earlier_delta

    def witness_surprise(self) -> float:
        """-log α for a false-alarm rate α whose pass or fail adds at most `witness_delta` to each δ(ε).

        docs/witness.md has the proof. A run of 0.1.0 set nothing aside, and publishes no pass or fail.
        """
        method, neighbours = ("prv", SWAP) if self.witness_covers_swaps else ("rdp", ZERO_OUT)
        events = (each.events for each in covering(self.spendings, _WITNESSED_CURVES))
        far = (
            spend([each], self.witness_delta / 2, method, neighbours=neighbours).epsilon
            for each in events
        )
        return max(far, default=0) + math.log(8 / self.witness_delta)

    @cached_property
    def _views(self) -> dict[Observer, "Ledger"]:
        def view(cover: Cover) -> Ledger:
            accounts = tuple(
                Account(
                    each.client,
                    *(e.hidden_by(factor, cover.counts) for e in (each.trained, each.held_out)),
                )
                for each, factor in zip(self.accounts, cover.training, strict=True)
            )
            return replace(self, accounts=accounts, cover=())

        return {each.observer: view(each) for each in self.cover}

    def seen_by(self, observer: Observer) -> "Ledger":
        """With the other sites' noise that hides each unit from that observer."""
        return self._views.get(observer, self)

    @cached_property
    def _by_client(self) -> dict[str, Account]:
        return {each.client: each for each in self.accounts}

    @property
    def strongest(self) -> Observer:
        """Of those who are not trusted. A guarantee against this one holds against the others."""
        return next(each for each in OBSERVERS if each not in self.trusted)

    def epsilon(self, spending: Spending, observer: Observer = "public") -> float:
        """Of that spending as it stands, with no cover added."""
        if observer in self.trusted:
            return math.inf if any(charge.count for charge in spending.charges) else 0.0
        return stated_epsilon(spending, self.mechanism_delta, self.accountant, self.budget)

    def guarantee(self, account: Account, observer: Observer) -> Guarantee:
        """Valid for zero-out neighbours: one unit's data is replaced by nothing, its place staying."""
        account = self.seen_by(observer)._by_client[account.client]
        held_out, event = self.epsilon(account.held_out, observer), account.trained.training_event
        epsilon = max(self.epsilon(account.trained, observer), held_out)
        if self.selection and observer not in self.trusted:
            epsilon = tuning.selected_epsilon(self.selection, self.delta)
            held_out = epsilon if held_out else 0.0
        return Guarantee(
            client=account.client,
            observer=observer,
            unit=self.unit,
            epsilon=epsilon,
            delta=self.delta,
            adjacency="zero-out",
            accountant=self.accountant,
            budget=self.budget,
            training_epsilon=self.epsilon(account.trained.only("training"), observer),
            held_out_epsilon=held_out,
            sample_rate=event.sample_rate,
            noise_multiplier=0.0 if observer in self.trusted else event.noise_multiplier,
            steps=event.steps,
        )

    def guarantees(self) -> list[Guarantee]:
        return [self.guarantee(each, observer) for each in self.accounts for observer in OBSERVERS]

    @cached_property
    def by_exposure(self) -> list[int]:
        """The clients' numbers, the worst-off first."""
        epsilons = [self.epsilon(account.trained) for account in self.accounts]
        return sorted(range(len(epsilons)), key=lambda k: -epsilons[k])

    @property
    def worst_account(self) -> Account:
        return self.accounts[self.by_exposure[0]]

    def worst_guarantee(self, observer: Observer | None = None) -> Guarantee:
        """By default against the strongest observer who is not trusted."""
        observer = observer or self.strongest
        return self.guarantee(self.seen_by(observer).worst_account, observer)

    def worst_setting(self, target: float | None) -> Setting:
        """The worst-off client's training, with the run's target ε or else its noise."""
        spent = self.worst_account.trained
        if not spent.training.count:
            raise Refusal("This run has not released a round.")
        event = spent.with_rounds(1).training_event
        return Setting(
            sample_rate=event.sample_rate,
            steps_per_round=event.steps,
            rounds=spent.training.count,
            delta=self.delta,
            epsilon=target,
            noise_multiplier=None if target else event.noise_multiplier,
            earlier=spent.with_rounds(0).by_round(),
        )

    @cached_property
    def spendings(self) -> list[Spending]:
        """Every different spending that some unit has."""
        both = (spent for each in self.accounts for spent in (each.trained, each.held_out))
        return [spent for spent in dict.fromkeys(both) if spent.charges]

    def curves(self) -> list[TradeOff]:
        """Trade-off curves whose upper envelope covers every unit."""
        if self.selection:
            return [tuning.selected_curve(self.selection)]
        if len(self.spendings) > _MOST_CURVES:
            return [TradeOff.of_guarantee(max(map(self.epsilon, self.spendings)), self.delta)]
        return [spent.curve() for spent in self.spendings]

    def allowed_tpr(self, observer: Observer, fpr: ArrayLike) -> Floats | None:
        """The most that the guarantee allows against any client, or None where there is none."""
        if math.isinf(self.worst_guarantee(observer).epsilon):
            return None
        highest = np.max([curve.tpr(fpr) for curve in self.seen_by(observer).curves()], axis=0)
        return np.asarray(np.minimum(highest + self.set_aside, 1))

    def allowed_auc(self, observer: Observer) -> float | None:
        """In telling one whole client's data from another's, which removes one unit and adds one."""
        fpr = np.linspace(0, 1, 1001)[1:]
        once = self.allowed_tpr(observer, fpr) if UNITS[self.unit].is_whole_site else None
        twice = None if once is None else self.allowed_tpr(observer, once)
        return None if twice is None else float(twice.mean())

    @property
    def is_private(self) -> bool:
        return math.isfinite(self.worst_guarantee().epsilon)

    def gaussian_fit(self, neighbours: Neighbours = ZERO_OUT, slack: float = SLACK) -> GaussianFit:
        """Guarantee: for every unit, δ(ε) is at most that of a `mu`-Gaussian mechanism plus `slack` and
        `set_aside`. That holds for negative ε too, so under composition each is added once.
        """
        assert not self.selection
        fits = (each.curve(neighbours).gaussian_fit(slack) for each in self.covering_spendings)
        return max(fits, key=lambda each: each.mu)

    def as_gaussian(self, slack: float = SLACK) -> tuple[float, float]:
        """A μ and a δ that stand for this run, also under a swap, where that μ is doubled."""
        mu = max(self.gaussian_fit(slack=slack).mu, self.gaussian_fit(SWAP, slack).mu / 2)
        return mu, self.set_aside + self.swap_excess + slack

    @property
    def swap_excess(self) -> float:
        """What a swap adds to δ, where the witness's false alarms were sized for zero-out alone."""
        if self.witness_covers_swaps or not self.witness_delta:
            return 0.0
        gap = replace(self, witness_covers_swaps=True).witness_surprise() - self.witness_surprise()
        return min(self.witness_delta * math.exp(min(gap, 700)) / 4, 1.0)

    def without_other_runs(self) -> "Ledger":
        accounts = tuple(
            Account(e.client, e.trained.without("earlier"), e.held_out.without("earlier"))
            for e in self.accounts
        )
        return replace(self, accounts=accounts, earlier_delta=0.0)

    @property
    def covering_spendings(self) -> list[Spending]:
        """So few that each can be analysed, and such that no unit reveals more than one of them."""
        return covering(self.spendings, _MOST_CURVES)
