"""Tests on the batches that the function passed through the model.

A batch may hold records whose gradients are then masked, and a lower rate than stated is harmless.
So a test fails only if the batches can neither contain Poisson draws at the stated rate, nor be
Poisson draws at any rate.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from fldp_audit.accountants import SampledGaussian
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.findings import Check

_WHY = (
    "The accounting assumes Poisson sampling, in which each record joins each batch by a coin of"
    " its own."
)


def _too_few(found: float, expected: float) -> float:
    """Chernoff's bound on the chance of so small a sum of binomial or hypergeometric counts."""
    return math.exp(-((expected - found) ** 2) / (2 * expected)) if found < expected else 1.0


@dataclass
class BatchLog:
    records: int
    stated: SampledGaussian
    calls: int = 0
    most_steps: int = 0
    sizes: list[int] = field(default_factory=list)
    pairs: int = 0
    shared: int = 0  # records in two batches in a row
    shared_by_chance: float = 0.0  # given the sizes

    def __post_init__(self) -> None:
        self.draws = np.zeros(self.records)

    def add(self, steps: int, batches: list[Indices] | None) -> None:
        self.most_steps = max(self.most_steps, steps)
        if batches is None:
            return
        self.calls += 1
        for index, batch in enumerate(batches):
            self.sizes.append(len(batch))
            self.draws[batch] += 1
            if index:
                self.pairs += 1
                self.shared += len(np.intersect1d(batch, batches[index - 1], assume_unique=True))
                self.shared_by_chance += len(batch) * len(batches[index - 1]) / self.records

    @property
    def rate(self) -> float | None:
        return (
            sum(self.sizes) / (max(self.calls * self.stated.steps, len(self.sizes)) * self.records)
            if self.sizes
            else None
        )

    def excess_draws(self) -> Floats:
        """How much more often than the others each record was drawn, in standard deviations."""
        mean = self.draws.mean()
        return np.asarray(
            (self.draws - mean) / math.sqrt(mean * (1 - mean / max(len(self.sizes), 1)) + 1)
        )

    def _fixed_size(self, error: float) -> bool:
        sizes = np.array(self.sizes)
        cut = stats.binom.ppf(0.75, self.records, self.stated.sample_rate)
        large = stats.binom.sf(cut, self.records, self.stated.sample_rate)
        too_few_large = stats.binom.cdf((sizes > cut).sum(), len(sizes), large)
        usual = int(np.bincount(sizes).argmax())
        likeliest = stats.binom.pmf(usual, self.records, usual / self.records)
        steps = max(self.calls * self.stated.steps, len(sizes))  # empty batches may go unseen
        too_alike = (self.records + 1) * stats.binom.sf(
            (sizes == usual).sum() - 1, steps, likeliest
        )
        return bool(max(too_few_large, too_alike) <= error)

    def _never_repeats(self, error: float) -> bool:
        at_stated_rate = self.pairs * self.records * self.stated.sample_rate**2
        return (
            max(_too_few(self.shared, at_stated_rate), _too_few(self.shared, self.shared_by_chance))
            <= error
        )

    def checks(self, error: float) -> list[Check]:
        steps_kept = self.most_steps <= self.stated.steps
        steps = (
            f"The function takes up to {self.most_steps} steps in a round, and {self.stated.steps}"
            " were stated."
        )
        if not self.sizes:
            return [Check("steps", steps_kept, steps)] if self.most_steps else []
        if self._never_repeats(error / 2):
            problem = (
                f"Batches are cut from a shuffle: a record is hardly ever in two in a row. {_WHY}"
            )
        elif self._fixed_size(error / 2):
            problem = f"Batches have a fixed size, as shuffled ones do. {_WHY}"
        else:
            problem = None
        return [
            Check("steps", steps_kept, steps),
            Check("sampling", problem is None, problem or "The batches look like Poisson draws."),
        ]
