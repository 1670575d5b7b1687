"""Every accountant under each budget, for one training setting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from fldp_audit.accountants import limits
from fldp_audit.accountants.budgets import BUDGETS, Budget, Rounds, spend, spend_by_round
from fldp_audit.accountants.calibration import calibrate_noise
from fldp_audit.accountants.events import SampledGaussian
from fldp_audit.accountants.registry import accountant_names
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
    ) -> Self:
        limits.check_count("number of records", records, 1, 10**10)
        limits.check_count("batch size", batch_size, 1, records)
        limits.check_range("number of local epochs", local_epochs, 1e-6, limits.MAX_STEPS)
        steps = steps_in_epochs(records, batch_size, local_epochs)
        return cls(batch_size / records, steps, rounds, delta, epsilon, noise_multiplier)

    def released(self, noise_multiplier: float) -> Rounds:
        step = SampledGaussian(self.sample_rate, noise_multiplier, self.steps_per_round)
        return [*self.earlier, *[(step,)] * self.rounds]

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
    if stated <= spent * 1.01:
        return "Wastes nothing."
    if setting.epsilon is not None:
        return (
            f"Leaves {1 - spent / stated:.0%} of the budget unused, "
            f"and adds {sigma / least_sigma:.2f} times the noise needed."
        )
    if spent == 0:
        return "States a privacy loss where there is none at this delta."
    return f"States {stated / spent:.2f} times the epsilon that is really spent."


def _rows(setting: Setting) -> Iterator[Row]:
    least_sigma = setting.noise_for("prv", "whole-run")
    spend(setting.released(least_sigma), setting.delta)  # bad input is refused, not tabulated
    for budget in BUDGETS:
        for name in accountant_names():
            try:
                sigma = setting.noise_for(name, budget)
                stated = spend(setting.released(sigma), setting.delta, name, budget).epsilon
            except Refusal as refusal:
                yield Row(name, budget, None, None, None, str(refusal))
                continue
            spent = min(spend(setting.released(sigma), setting.delta).epsilon, stated)
            comment = _comment(setting, sigma, least_sigma, stated, spent)
            yield Row(name, budget, sigma, stated, spent, comment)


def compare(setting: Setting) -> list[Row]:
    """What each accountant needs, states and really spends under each budget."""
    return list(_rows(setting))


def stated_by_round(setting: Setting, row: Row) -> list[float]:
    """The ε that the row's accountant states after each round of training."""
    released = setting.released(row.noise_multiplier or 0)
    return spend_by_round(released, setting.delta, row.accountant, row.budget)[-setting.rounds :]
