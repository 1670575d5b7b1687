"""Every accountant under each budget, for one training setting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from fldp_audit.accountants import limits
from fldp_audit.accountants.budgets import BUDGETS, Budget, Rounds, spend, spend_by_round
from fldp_audit.accountants.calibration import calibrate_noise
from fldp_audit.accountants.neighbours import ZERO_OUT, Neighbours
from fldp_audit.accountants.protocol import Bound
from fldp_audit.accountants.registry import accountant_names
from fldp_audit.accountants.scheme import POISSON, Scheme
from fldp_audit.common.errors import Refusal


def steps_in_epochs(records: int, batch_size: int, epochs: float) -> int:
    """An epoch is as many Poisson batches as it takes to draw `records` rows on average."""
    return max(math.ceil(epochs * math.ceil(records / batch_size)), 1)


@dataclass(frozen=True)
class Setting:
    """One client's training, with either a target ε or a fixed noise multiplier."""

    sample_rate: float
    steps_per_round: int
    rounds: int
    delta: float
    epsilon: float | None = None
    noise_multiplier: float | None = None
    earlier: Rounds = ()  # what the same budget paid for before training
    scheme: Scheme = POISSON
    neighbours: Neighbours = ZERO_OUT

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise Refusal("Give either a target epsilon or a noise multiplier.")
        limits.check_count("number of rounds", self.rounds, 1, 100_000)

    @classmethod
    def of_epochs(
        cls,
        *,
        records: int,
        batch_size: int,
        rounds: int,
        local_epochs: float = 1,
        delta: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        scheme: Scheme = POISSON,
        neighbours: Neighbours = ZERO_OUT,
    ) -> Self:
        limits.check_count("number of records", records, 1, 10**10)
        limits.check_count("batch size", batch_size, 1, records)
        limits.check_range("number of local epochs", local_epochs, 1e-6, limits.MAX_STEPS)
        steps = steps_in_epochs(records, batch_size, local_epochs)
        if scheme.sampling == "shuffle":  # an epoch is the full batches
            steps = math.ceil(local_epochs * (records // batch_size))
        return cls(
            sample_rate=batch_size / records,
            steps_per_round=steps,
            rounds=rounds,
            delta=delta,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            scheme=scheme,
            neighbours=neighbours,
        )

    def released(self, noise_multiplier: float) -> Rounds:
        step = self.scheme.event(self.sample_rate, noise_multiplier, self.steps_per_round)
        return [*self.earlier, *[(step,)] * self.rounds]

    def spent(self, sigma: float, accountant: str = "prv", budget: Budget = "whole-run") -> Bound:
        released = self.released(sigma)
        return spend(released, self.delta, accountant, budget, neighbours=self.neighbours)

    def spent_by_round(
        self, sigma: float, accountant: str = "prv", budget: Budget = "whole-run"
    ) -> list[float]:
        """ε after each round of training."""
        released = self.released(sigma)
        every = spend_by_round(released, self.delta, accountant, budget, neighbours=self.neighbours)
        return every[-self.rounds :]

    def noise_for(self, accountant: str, budget: Budget) -> float:
        if self.epsilon is None:
            return float(self.noise_multiplier or 0)
        return calibrate_noise(
            sample_rate=self.sample_rate,
            steps_per_round=self.steps_per_round,
            rounds=self.rounds,
            epsilon=self.epsilon,
            delta=self.delta,
            accountant=accountant,
            budget=budget,
            earlier=self.earlier,
            scheme=self.scheme,
            neighbours=self.neighbours,
        )


@dataclass(frozen=True)
class Row:
    """The numbers are None where the accountant refused; `comment` then says why."""

    accountant: str
    budget: Budget
    noise_multiplier: float | None
    epsilon: float | None  # as this accountant states it
    epsilon_spent: float | None  # as `prv` finds it over the whole run
    comment: str


def _comment(
    setting: Setting, sigma: float, least_sigma: float, stated: float, spent: float
) -> str:
    if math.isinf(spent):
        return "Without noise there is no guarantee."
    if (
        setting.epsilon is not None
        and stated < 0.99 * setting.epsilon
        and sigma <= setting.scheme.least_noise(setting.sample_rate)
    ):
        return "This is the least noise that can be accounted for, and it leaves budget unused."
    if stated <= spent * 1.01:
        return "Wastes nothing."
    if setting.epsilon is not None:
        return (
            f"Leaves {1 - spent / stated:.0%} of the budget unused, "
            f"and adds {sigma / least_sigma:.2f} times the noise needed."
        )
    if spent == 0:
        return "States a privacy loss where there is none at this delta."
    best = "that is really spent" if setting.scheme.assumes_poisson else "of the best known bound"
    return f"States {stated / spent:.2f} times the epsilon {best}."


def _rows(setting: Setting) -> Iterator[Row]:
    least_sigma = setting.noise_for("prv", "whole-run")
    setting.spent(least_sigma)  # bad input is refused, not tabulated
    for budget in BUDGETS:
        for name in accountant_names():
            try:
                sigma = setting.noise_for(name, budget)
                stated = setting.spent(sigma, name, budget).epsilon
            except Refusal as refusal:
                yield Row(name, budget, None, None, None, str(refusal))
                continue
            spent = min(setting.spent(sigma).epsilon, stated)
            comment = _comment(setting, sigma, least_sigma, stated, spent)
            yield Row(name, budget, sigma, stated, spent, comment)


def compare(setting: Setting) -> list[Row]:
    """What each accountant needs, states and really spends under each budget."""
    return list(_rows(setting))


def stated_by_round(setting: Setting, row: Row) -> list[float]:
    """The ε that the row's accountant states after each round of training."""
    return setting.spent_by_round(row.noise_multiplier or 0, row.accountant, row.budget)


@dataclass(frozen=True)
class PoissonClaim:
    """What someone would state who took the batches for Poisson's, and what holds instead."""

    noise_multiplier: float
    epsilon_claimed: float
    epsilon_at_least: float
    epsilon: float


def poisson_claim(setting: Setting) -> PoissonClaim | None:
    """At the setting's noise, or at the noise that Poisson sampling needs. None if it is Poisson."""
    if setting.scheme.assumes_poisson:
        return None
    assumed = replace(setting, scheme=POISSON)
    sigma = assumed.noise_for("prv", "whole-run")
    real = setting.spent(sigma)
    return PoissonClaim(sigma, assumed.spent(sigma).epsilon, real.at_least, real.epsilon)
