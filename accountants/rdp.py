"""Rényi differential privacy, at orders that adapt to the events."""

import math
from collections.abc import Sequence

import numpy as np

from fldp_audit.accountants.events import (
    Event,
    Gaussian,
    Laplace,
    RandomisedResponse,
    SampledGaussian,
)
from fldp_audit.accountants.losses import GaussianLoss
from fldp_audit.accountants.protocol import Accountant
from fldp_audit.accountants.steps import DominatingPair, Step, repeated
from fldp_audit.common.arrays import Floats

_MARGIN = 1e-11  # relative; covers round-off and the error of the quadrature
_REACH = 13.0  # standard deviations beyond the integrand's last peak
_MAX_PEAK = 2e4  # in standard deviations; at higher orders a bound by convexity takes over
_ORDERS_AT_ONCE = 9


def _sampled_log_moments(q: float, sigma: float, orders: Floats) -> Floats:
    """log E[(dP/dQ)^order] under Q, which bounds the other direction too (Mironov et al. 2019).

    The integrand is analytic in a strip of half-width πσ, so the trapezoid rule converges
    geometrically. Below σ = 0.06 it is negligible near the strip's singularities.
    """
    unsampled = orders * (orders - 1) / (2 * sigma**2)
    moments = np.logaddexp(math.log1p(-q), math.log(q) + unsampled) * (1 + _MARGIN) + 1e-15
    near = orders / sigma <= _MAX_PEAK
    if near.any():
        spacing = min(max(sigma / 2, 0.03), 0.5)
        outputs = np.arange(-_REACH, orders[near].max() / sigma + _REACH, spacing)
        log_weight = math.log(spacing / math.sqrt(2 * math.pi)) - outputs**2 / 2
        power = orders[near, None] * GaussianLoss(q, sigma).loss_at(outputs)
        scale = np.maximum((log_weight + power).max(axis=1, keepdims=True), 0)
        # Sum the moment's excess over 1, which keeps its precision when it is tiny.
        excess = np.exp(log_weight + np.maximum(power, 0) - scale) * np.expm1(-np.abs(power))
        excess *= -np.sign(power)
        total = excess.sum(axis=1) + _MARGIN * np.abs(excess).sum(axis=1)
        log_excess = scale[:, 0] * (1 + _MARGIN) + np.log(np.maximum(total, 1e-300))
        moments[near] = np.logaddexp(0, log_excess)
    return moments


def _two_point_log_moments(log_odds: Floats | float, up: Floats, down: Floats) -> Floats:
    """log(w exp(up) + (1 - w) exp(down)), where w has the given log odds."""
    moments = np.logaddexp(log_odds + up, down) - np.logaddexp(log_odds, 0)
    return np.asarray(moments + 1e-14 * (1 + np.abs(log_odds) + up))


def renyi_divergence(event: Event, orders: Floats) -> Floats:
    """An upper bound on the Rényi divergence of all steps of `event`, at orders above 1."""
    match event:
        case Gaussian():
            moments = orders * (orders - 1) / (2 * event.noise_multiplier**2)
        case SampledGaussian():
            moments = _sampled_log_moments(event.sample_rate, event.noise_multiplier, orders)
        case Laplace():
            rate, odds = 1 / event.noise_multiplier, np.log(orders / (orders - 1))
            moments = _two_point_log_moments(odds, (orders - 1) * rate, -orders * rate)
        case RandomisedResponse():
            swing = (orders - 1) * event.epsilon
            moments = _two_point_log_moments(event.epsilon, swing, -swing)
    return event.steps * moments / (orders - 1) * (1 + _MARGIN)


class RenyiAccountant(Accountant):
    """Rényi divergences add up; Canonne, Kamath and Steinke 2020 turn the sum into (ε, δ).

    Every order gives a valid ε, so the search over orders decides only how tight it is.
    """

    name = "rdp"

    def accept(self, pair: DominatingPair) -> Step:
        return repeated(pair.renyi_cover, pair.steps) if pair.renyi_cover else super().accept(pair)

    def bracket(self, events: Sequence[Event], delta: float) -> tuple[float, float]:
        def epsilons(exponents: Floats) -> Floats:
            orders = 1 + 2.0**exponents
            divergence = np.sum([renyi_divergence(event, orders) for event in events], axis=0)
            cost = -(math.log(delta) + np.log(orders)) / (orders - 1) + np.log1p(-1 / orders)
            return np.asarray(divergence + cost + _MARGIN * np.abs(cost))

        # The orders are 1 + 2^exponent. The window slides to the best exponent, and then narrows.
        offsets = np.linspace(-1, 1, _ORDERS_AT_ONCE)
        centre, width = 2.0, 4.0
        while width > 2e-3:
            values = epsilons(centre + width * offsets)
            best = int(values.argmin())
            centre += width * offsets[best]
            still_falling = best in (0, _ORDERS_AT_ONCE - 1) and width == 4 and abs(centre) < 36
            if not still_falling:
                width /= 4
        return 0.0, float(values[best])
