"""Testing scores against the trade-off curve of the stated mechanism."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fldp_audit.accountants import PrvAccountant, SampledGaussian, TradeOff, limits
from fldp_audit.accountants.search import smallest_passing
from fldp_audit.auditing.estimators.independent import Rates, Tally
from fldp_audit.auditing.estimators.scores import Scores, alpha_of
from fldp_audit.common.arrays import Floats

_LEAST_NOISE, _MOST_NOISE = 0.02, 1e4


def margins(rates: Rates, curve: TradeOff) -> Floats:
    """For each test, how far the curve lets an attack get over how far this one got."""
    useful, margin = rates.tpr > rates.fpr, np.full(len(rates.fpr), np.inf)
    chance = special.ndtri(rates.fpr[useful])
    margin[useful] = (special.ndtri(curve.tpr(rates.fpr[useful])) - chance) / (
        special.ndtri(rates.tpr[useful]) - chance
    )
    return margin


def refutes(rates: Rates, curve: TradeOff) -> bool:
    return bool(margins(rates, curve).min() < 1)


def least_refuted_noise(margin_at: Callable[[float], float], guess: float) -> float | None:
    """A noise multiplier that the evidence refutes, so that the true one must be smaller."""
    return smallest_passing(
        margin_at, 1 - 1e-9, guess=guess, low=_LEAST_NOISE, high=_MOST_NOISE, tolerance=2e-3
    )


def epsilon_at_noise(event: SampledGaussian, noise_multiplier: float | None, delta: float) -> float:
    """A lower bound on the event's ε with that noise, or with any less."""
    if noise_multiplier is None:
        return 0.0
    return (
        PrvAccountant().epsilon([replace(event, noise_multiplier=noise_multiplier)], delta).at_least
    )


def epsilon_from_rates(rates: Rates, stated: SampledGaussian, delta: float) -> float:
    """The least ε that the stated kind of mechanism can have if it allows these rates."""
    if not (rates.tpr > rates.fpr).any():
        return 0.0

    def margin_at(sigma: float) -> float:
        return float(margins(rates, TradeOff.of([replace(stated, noise_multiplier=sigma)])).min())

    return epsilon_at_noise(
        stated, least_refuted_noise(margin_at, stated.noise_multiplier or 0.3), delta
    )


def mechanism_bound(
    present: ArrayLike,
    absent: ArrayLike,
    delta: float,
    confidence: float = 0.95,
    *,
    sample_rate: float = 1.0,
    steps: int = 1,
) -> float:
    """A lower bound on ε at `delta`, if the mechanism is of the stated kind.

    Assumes independent trials, and `steps` of the Poisson-sampled Gaussian mechanism at
    `sample_rate` with unknown noise. For any other mechanism the result may be far too high.
    """
    alpha = alpha_of(confidence, delta)
    limits.check_delta(delta)
    rates = Tally.of(Scores.of(present, absent)).rates(alpha)
    return epsilon_from_rates(rates, SampledGaussian(sample_rate, 1.0, steps), delta)
