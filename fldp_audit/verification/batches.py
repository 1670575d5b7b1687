"""The batches that the function passed through the model.

A batch may hold records whose gradients are then masked, and a lower rate than stated is harmless.
So the kind of sampling is doubted only if the batches can neither contain Poisson draws at the
stated rate, nor be Poisson draws at any rate.
"""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np
from scipy import stats

from fldp_audit.accountants import Scheme, limits
from fldp_audit.accountants.scheme import Sampling
from fldp_audit.accountants.shuffling import epochs_begun, steps_per_epoch
from fldp_audit.common.arrays import Indices
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.subject import Call

_TILTS = np.geomspace(1e-3, 30, 24)
_LOOKS = 64  # the referee looks at the kind of sampling no more often
_SURELY = 5.0  # standard deviations
_MOST_EXPOSED = 0.05
_RARELY_EMPTY = 7  # records in the usual batch
_CLOSE = 0.97  # of the stated rate, which the batches of a shuffle then show without chance


def _too_few(found: float, expected: float) -> float:
    """Chernoff's bound on the chance of so small a sum of binomial or hypergeometric counts."""
    return math.exp(-((expected - found) ** 2) / (2 * expected)) if found < expected else 1.0


def _least_rate(draws: float, chances: float, alpha: float) -> float:
    """Guarantee: for independent or negatively associated draws, it is ever too high with chance α."""
    log_moments = (_TILTS * draws - math.log(len(_TILTS) / alpha)) / max(chances, 1)
    return float(np.clip(np.expm1(np.minimum(log_moments, _TILTS)) / np.expm1(_TILTS), 0, 1).max())


class Observed(NamedTuple):
    """A mechanism with the batches that were seen, rounded in the function's favour, and the stated noise."""

    mechanism: Mechanism
    differences: list[str]
    higher_rate: str | None  # a difference only if the records that were passed in also count


class BatchLog:
    def __init__(self, labels: Indices) -> None:
        self._labels, self.records = labels, len(labels)
        self.steps: list[int] = []
        self._sizes: Counter[int] = Counter()
        self._draws = np.zeros(self.records)
        self._most_draws = 0  # of one record in one call
        self._pairs, self._shared, self._shared_by_chance = 0, 0, 0.0  # of two batches in a row
        # The records that were singled out, with their draws and the calls until then.
        self._exposed: tuple[Indices, float, int] | None = None

    def add(self, call: Call) -> None:
        if not (batches := call.batches):
            return
        self.steps.append(len(batches))
        self._sizes.update(map(len, batches))
        draws = np.bincount(np.concatenate(batches), minlength=self.records)
        self._draws += draws
        self._most_draws = max(self._most_draws, int(draws.max()))
        for earlier, batch in pairwise(batches):
            self._pairs += 1
            self._shared += len(np.intersect1d(batch, earlier, assume_unique=True))
            self._shared_by_chance += len(batch) * len(earlier) / self.records

    @property
    def rate(self) -> float:
        return float(self._draws.mean()) / sum(self.steps)

    @property
    def all_steps_show(self) -> bool:
        """A step on an empty batch may pass nothing through the model."""
        return self.rate == 1 or self.rate * self.records >= _RARELY_EMPTY

    def _single_out(self) -> None:
        """Once, the records that stand out. Only their later draws count, so the choice is free."""
        spread = math.sqrt(self._draws.mean() * (1 - self.rate) + 1)
        excess = (self._draws - self._draws.mean()) / spread
        if excess.max() > _SURELY or excess.var() > 1 + _SURELY * math.sqrt(2 / self.records):
            chosen = np.flatnonzero(
                excess >= max(np.quantile(excess, 1 - _MOST_EXPOSED), excess.max() / 2)
            )
            self._exposed = chosen, self._draws[chosen].sum(), len(self.steps)

    def _exposed_rate(self, steps: int, alpha: float) -> tuple[float, str]:
        if not self._exposed:
            self._single_out()
            return 0.0, ""
        chosen, draws, calls = self._exposed
        chances = len(chosen) * sum(max(each, steps) for each in self.steps[calls:])
        rate = _least_rate(self._draws[chosen].sum() - draws, chances, alpha)
        is_rare = np.bincount(self._labels)[self._labels] < self.records / 10
        who = (
            "Records of a rare class"
            if is_rare[chosen].mean() > 0.9 > is_rare.mean()
            else "Some records"
        )
        return rate, f"Sampling is not uniform. {who} are drawn at a rate of at least {rate:.3g}"

    def _has_fixed_size(self, rate: float, alpha: float) -> bool:
        cut = stats.binom.ppf(0.75, self.records, rate)
        large = sum(count for size, count in self._sizes.items() if size > cut)
        too_few_large = stats.binom.cdf(
            large, self._sizes.total(), stats.binom.sf(cut, self.records, rate)
        )
        usual, count = self._sizes.most_common(1)[0]
        likeliest = stats.binom.pmf(usual, self.records, usual / self.records)
        too_alike = (self.records + 1) * stats.binom.sf(count - 1, self._sizes.total(), likeliest)
        return bool(max(too_few_large, too_alike) <= alpha) and self.all_steps_show

    def _never_repeats(self, rate: float, alpha: float) -> bool:
        at_that_rate = self._pairs * self.records * rate**2
        expected = at_that_rate, self._shared_by_chance
        return all(_too_few(self._shared, each) <= alpha for each in expected)

    def sampling(self, stated: Mechanism, alpha: float) -> tuple[Sampling, str | None]:
        kind, rate, each = stated.scheme.sampling, stated.sample_rate, alpha / (2 * _LOOKS)
        if kind == "shuffle":
            straddles = stated.steps % steps_per_epoch(rate) > 0
            if self._most_draws <= epochs_begun(rate, max(*self.steps, stated.steps)) + straddles:
                return kind, None
            problem = (
                f"A record was in {self._most_draws} batches of a round, which the stated epochs"
                " do not allow."
            )
            return "shuffle" if self._never_repeats(self.rate, each) else "poisson", problem
        if self._never_repeats(rate, each):
            return "shuffle", (
                "Batches are cut from a shuffle: a record is hardly ever in two in a row. That is"
                " stated with --sampling shuffle."
            )
        if stated.scheme.assumes_poisson and self._has_fixed_size(rate, each):
            problem = "Batches have a fixed size. That is stated with --sampling fixed or shuffle."
            return "fixed", problem
        return kind, None

    def observed(self, stated: Mechanism, alpha: float) -> Observed:
        """Guarantee: its rate is too high, or its kind of sampling wrong, with chance at most α."""
        kind, problem = self.sampling(stated, alpha / 3)
        differences = [problem] if problem else []
        if (most := max(self.steps)) > stated.steps:
            differences.append(
                f"The function takes up to {most:,} steps in a round, and {stated.steps:,} were stated."
            )
        steps = median_low(self.steps)
        if not self.all_steps_show:
            steps = max(steps, stated.steps)
        chances = self.records * sum(max(each, steps) for each in self.steps)
        rate = _least_rate(self._draws.sum(), chances, alpha / 3)
        words = f"Records are drawn at a rate of about {self.rate:.3g}"
        if self.rate == 1:
            words = "Every record is in every batch"
        if (exposed := self._exposed_rate(steps, alpha / 3))[0] > max(rate, self.rate):
            rate, words = exposed
        higher, counted_rate = None, self._draws.sum() / chances
        if rate > stated.sample_rate:
            higher = f"{words}, and the stated rate is {stated.sample_rate:.3g}."
        elif kind == "shuffle" and counted_rate > _CLOSE * stated.sample_rate:
            rate = min(stated.sample_rate, counted_rate * (1 + 1e-9))
        noise = stated.noise_multipliers
        if steps != stated.steps or kind == "shuffle":
            noise = (max(noise),)
        is_as_stated = kind == stated.scheme.sampling
        scheme = stated.scheme if is_as_stated else Scheme(sampling=kind)
        rate = max(rate, limits.MIN_SAMPLE_RATE)
        return Observed(
            replace(stated, scheme=scheme, sample_rate=rate, steps=steps, noise_multipliers=noise),
            differences,
            higher,
        )
