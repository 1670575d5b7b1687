"""Thousands of different Gaussian steps, gathered into a few bins that can be composed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fldp_audit.accountants.combined_losses import BranchedLoss
from fldp_audit.accountants.events import Gaussian, SampledGaussian
from fldp_audit.accountants.losses import ROUNDING, GaussianLoss
from fldp_audit.accountants.steps import DominatingPair, Step
from fldp_audit.common.arrays import Floats

Other = TypeVar("Other")

MOST_EXACT = 500  # different events; more are binned
_BINS = 120
_TAIL = 2.0  # how much more finely little noise is binned; the best of 0, 2 and 4
_FEW_RATES = 30  # so many keep bins of their own
_ANCHOR = 2.5  # widths of a bin; further costs curvature, and nearer costs in the binomial


@dataclass(frozen=True, eq=False)
class Bin:
    rates: Floats
    sigmas: Floats
    counts: Floats

    @property
    def steps(self) -> int:
        return int(self.counts.sum())

    def _unsampled(self, rounding: float) -> SampledGaussian:
        mean_precision = math.fsum(self.counts / self.sigmas**2) / self.steps
        sigma = np.clip(rounding / math.sqrt(mean_precision), self.sigmas.min(), self.sigmas.max())
        return SampledGaussian(1.0, float(sigma), self.steps)

    def worst(self) -> SampledGaussian:
        if self.rates.min() == 1:
            return self._unsampled(1 - ROUNDING)
        return SampledGaussian(float(self.rates.max()), float(self.sigmas.min()), self.steps)

    def best(self) -> SampledGaussian:
        if self.rates.min() == 1:
            return self._unsampled(1 + ROUNDING)
        return SampledGaussian(float(self.rates.min()), float(self.sigmas.max()), self.steps)

    def dominating(self) -> Step:
        """For zero-out of one unit. Its error is of second order in the width of the bin.

        A Gaussian's δ at any ε is convex in its advantage. So a step is dominated by a revealed
        coin between a weaker and a stronger Gaussian that has the same mean advantage, also with
        sampling. The number of coins that come up strong is stochastically below the binomial
        with the same chance of none (Boland, Singh and Cukic 2002).
        """
        worst, mus = self.worst(), 1 / self.sigmas
        weak, width = float(mus.min()), float(np.ptp(mus))
        if worst.sample_rate == 1 or width < 1e-6 * max(weak, 1) or mus.max() > 10:
            return worst
        strong = weak + _ANCHOR * width
        errors = special.erfc(np.append(mus, [weak, strong]) / math.sqrt(8))
        chances = np.minimum((errors[-2] - errors[:-2]) / (errors[-2] - errors[-1]), 1 - 1e-9)
        chance = 1e-7 - math.expm1(self.counts @ np.log1p(-chances) / self.steps)
        if chance * _ANCHOR >= 1:
            return worst
        losses = (GaussianLoss(worst.sample_rate, (1 - ROUNDING) / mu) for mu in (weak, strong))
        loss = BranchedLoss(tuple(zip((1 - chance, chance), losses, strict=True)))
        return DominatingPair(loss, "a schedule", self.steps, strong, replace(worst, steps=1))


def _split(values: Floats, weights: Floats, bins: int) -> list[NDArray[np.intp]]:
    """Runs of neighbouring values, narrow where the weight is, for a small Σ weight * width²."""
    order = np.argsort(values)
    distinct, starts = np.unique(values[order], return_index=True)
    if len(distinct) > bins:
        weight = np.add.reduceat(weights[order], starts)
        need = np.cumsum(np.cbrt((weight[1:] + weight[:-1]) * np.diff(np.log(distinct)) ** 2))
        index = np.append(0, np.floor(need / need[-1] * bins * (1 - 1e-9)))
        starts = starts[np.append(True, np.diff(index) > 0)]
    return np.split(order, starts[1:])


def _bins(rates: Floats, sigmas: Floats, counts: Floats) -> Iterator[Bin]:
    if (unsampled := rates == 1).any():
        yield Bin(rates[unsampled], sigmas[unsampled], counts[unsampled])
    rates, sigmas, counts = rates[~unsampled], sigmas[~unsampled], counts[~unsampled]
    if not len(rates):
        return
    # About each event's share of the loss's variance, raised where its tail is what sets ε.
    variance = np.minimum(
        rates**2 * np.expm1(np.minimum(sigmas**-2, 50)), rates * (sigmas**-2 + sigmas**-4)
    )
    weights = counts * variance * np.exp(np.minimum(sigmas**-2, 4) * _TAIL)
    groups = _split(rates, weights, max(_FEW_RATES, _BINS // len(np.unique(sigmas))))
    for group in groups:
        for run in _split(sigmas[group], weights[group], max(_BINS // len(groups), 10)):
            yield Bin(rates[group[run]], sigmas[group[run]], counts[group[run]])


def binned(counts: Counter[Other]) -> tuple[list[Bin], dict[Other, int]]:
    """Bins for the Gaussian events if there are too many, and the events that are left."""
    if len(counts) <= MOST_EXACT:
        return [], counts
    rows, others = [], {}
    for event, count in counts.items():
        if isinstance(event, (SampledGaussian, Gaussian)) and event.noise_multiplier:
            rate = event.sample_rate if isinstance(event, SampledGaussian) else 1.0
            if rate and event.steps:
                rows.append((rate, event.noise_multiplier, event.steps * count))
        else:
            others[event] = count
    return (list(_bins(*np.array(rows, dtype=float).T)) if rows else []), others
