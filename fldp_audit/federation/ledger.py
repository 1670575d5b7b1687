"""What each client really released, as data, and the guarantees that follow from it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from fldp_audit.accountants import Budget, SampledGaussian, Setting, TradeOff, spend
from fldp_audit.accountants.budgets import Rounds
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.federation.plan import Plan
from fldp_audit.study import OBSERVERS, Observer, Unit

_MOST_CURVES = 60  # each takes some 20 ms; beyond, the worst (ε, δ) stands for all


class BudgetSpent(Failure):
    """A release that the plan did not pay for was about to happen."""


@dataclass(frozen=True)
class Spending:
    """One client's releases. Clients with equal spending have equal guarantees."""

    each_round: SampledGaussian
    rounds: int = 0
    preprocessing: SampledGaussian | None = None

    @property
    def training(self) -> SampledGaussian:
        return replace(self.each_round, steps=self.each_round.steps * self.rounds)

    @property
    def events(self) -> list[SampledGaussian]:
        return [self.preprocessing, self.training] if self.preprocessing else [self.training]

    def curve(self) -> TradeOff:
        return TradeOff.of(self.events)

    def by_round(self) -> Rounds:
        before = [(self.preprocessing,)] if self.preprocessing else []
        return before + [(self.each_round,)] * self.rounds


@lru_cache(maxsize=4096)
def stated_epsilon(spending: Spending, delta: float, accountant: str, budget: Budget) -> float:
    return spend(spending.by_round(), delta, accountant, budget).epsilon


@dataclass
class Account:
    client: str
    spent: Spending
    allowance: int  # the rounds that the noise was calibrated for


@dataclass(frozen=True)
class Guarantee:
    """All that `observer` sees is (`epsilon`, `delta`)-DP for each `unit` that `client` holds.

    The last three numbers describe training. `training_epsilon` is their ε, without preprocessing.
    """

    client: str
    observer: Observer
    unit: Unit
    epsilon: float
    delta: float
    adjacency: str
    accountant: str
    budget: Budget
    training_epsilon: float
    sample_rate: float
    noise_multiplier: float
    steps: int


@dataclass
class Ledger:
    accounts: list[Account]
    unit: Unit
    trusted: tuple[Observer, ...]
    delta: float
    accountant: str
    budget: Budget
    rounds_done: int = 0

    @classmethod
    def open(cls, plan: Plan) -> Self:
        allowance = Counter(k for index in range(plan.rounds) for k in plan.charged(index))
        accounts = [
            Account(client.name, Spending(plan.round_event(client)), allowance[k])
            for k, client in enumerate(plan.clients)
        ]
        return cls(accounts, plan.unit, plan.trusted, plan.delta, plan.accountant, plan.budget)

    @classmethod
    def forecast(cls, plan: Plan) -> Self:
        """The ledger as it will be if every round is released."""
        ledger = cls.open(plan)
        for account in ledger.accounts:
            account.spent = Spending(
                account.spent.each_round, account.allowance, plan.preprocessing
            )
        return ledger

    def charge_preprocessing(self, event: SampledGaussian) -> None:
        for account in self.accounts:
            if account.spent.preprocessing:
                raise BudgetSpent(f"{account.client!r} has already paid for preprocessing.")
            account.spent = replace(account.spent, preprocessing=event)

    def charge_round(self, clients: Iterable[int]) -> None:
        accounts = [self.accounts[k] for k in clients]
        for account in accounts:
            if account.spent.rounds >= account.allowance:
                raise BudgetSpent(f"{account.client!r} has no budget left for another round.")
        for account in accounts:
            spent = account.spent
            account.spent = Spending(spent.each_round, spent.rounds + 1, spent.preprocessing)

    def guarantee(self, account: Account, observer: Observer) -> Guarantee:
        """Valid for zero-out neighbours: one unit's data is replaced by nothing, its place staying."""
        spent = account.spent
        if observer in self.trusted:
            spent = replace(spent, each_round=replace(spent.each_round, noise_multiplier=0.0))
            if spent.preprocessing:
                spent = replace(
                    spent, preprocessing=replace(spent.preprocessing, noise_multiplier=0.0)
                )
        method = self.delta, self.accountant, self.budget
        return Guarantee(
            client=account.client,
            observer=observer,
            unit=self.unit,
            epsilon=stated_epsilon(spent, *method),
            delta=self.delta,
            adjacency="zero-out",
            accountant=self.accountant,
            budget=self.budget,
            training_epsilon=stated_epsilon(replace(spent, preprocessing=None), *method),
            sample_rate=spent.training.sample_rate,
            noise_multiplier=spent.training.noise_multiplier,
            steps=spent.training.steps,
        )

    def guarantees(self) -> list[Guarantee]:
        return [
            self.guarantee(account, observer) for account in self.accounts for observer in OBSERVERS
        ]

    def worst_setting(self, target: float | None) -> Setting:
        """The worst-off client's training, with the run's target ε or else its noise."""
        spent = self.accounts[self.by_exposure()[0]].spent
        if not spent.rounds:
            raise Refusal("This run has not released a round yet.")
        event, earlier = spent.each_round, replace(spent, rounds=0).by_round()
        noise = None if target else event.noise_multiplier
        return Setting(
            event.sample_rate, event.steps, spent.rounds, self.delta, target, noise, earlier
        )

    def curves(self) -> list[TradeOff]:
        """Trade-off curves whose upper envelope covers every client."""
        spendings = {account.spent for account in self.accounts}
        if len(spendings) > _MOST_CURVES:
            return [
                TradeOff.of_guarantee(
                    self.guarantee(self.accounts[self.by_exposure()[0]], "public").epsilon,
                    self.delta,
                )
            ]
        return [spent.curve() for spent in spendings]

    def by_exposure(self) -> list[int]:
        """The clients' numbers, the worst-off first."""
        epsilons = [self.guarantee(account, "public").epsilon for account in self.accounts]
        return sorted(range(len(epsilons)), key=lambda k: -epsilons[k])
