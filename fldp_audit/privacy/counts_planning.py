"""How much noise the counts of preprocessing and evaluation get."""

import math
from dataclasses import dataclass, replace

from fldp_audit.accountants import calibrate
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.units import UNITS
from fldp_audit.schema import Schema

ZOOM_PASSES = 2  # after the first histogram of a number

_LEAST_EPSILON = 1e-6  # below this, no count could say anything
_MOST_EXTRA_NOISE = 20  # times the least that the budget allows
# Noise of this many standard errors widens the interval of a share by about 2%.
_HARMLESS_BESIDE_SAMPLING = 0.2


@dataclass(frozen=True, kw_only=True)
class _Use:
    """A use of the budget that training pays too. Errors are shares of all the units counted."""

    harmless_error: float  # the noise is raised to this, where that costs less than the limit
    useless_error: float  # beyond this, nothing is counted or spent
    epsilon_fraction: float  # the limit, under tight composition
    added_epsilon_fraction: float  # the limit, where the ε of the parts add up


# Under tight composition these leave training 0.87 and 0.95 of ε.
_PREPROCESSING = _Use(
    harmless_error=1e-3, useless_error=0.3, epsilon_fraction=0.45, added_epsilon_fraction=0.2
)
_EVALUATION_OF_SITES = _Use(
    harmless_error=0.01, useless_error=0.1, epsilon_fraction=0.3, added_epsilon_fraction=0.1
)


def _error_per_noise(plan: Plan, histograms: int, units: float) -> float:
    pooled = plan.counts_noise(NoisyCounts(1.0)).in_sum(len(plan.clients))
    return NoisyCounts.noise_std(pooled, histograms) / units


def _raised(least: float, harmless: float) -> float:
    return max(least, min(harmless, _MOST_EXTRA_NOISE * least))


def _afford(
    plan: Plan, use: _Use, epsilon: float, passes: int, error_per_noise: float
) -> NoisyCounts | None:
    if epsilon < _LEAST_EPSILON:
        return None
    if epsilon == math.inf:
        return NoisyCounts(0.0, passes)
    tight = plan.budget == "whole-run" and plan.accountant not in ("basic", "advanced")
    least = calibrate(
        sample_rate=1.0,
        epsilon=epsilon * (use.epsilon_fraction if tight else use.added_epsilon_fraction),
        steps=passes,
        delta=plan.delta if tight else plan.delta / (plan.rounds + 1),
        accountant="prv" if tight else plan.accountant,
    )
    if least * error_per_noise > use.useless_error:
        return None
    return NoisyCounts(_raised(least, use.harmless_error / error_per_noise), passes)


def with_shared_budget(plan: Plan, schema: Schema, epsilon: float) -> Plan:
    """The plan with the counts whose cost falls on the units that are trained on."""
    units = sum(client.units for client in schema.clients)
    if undeclared := schema.undeclared:
        has_numbers = any(code.kind != "category" for code in undeclared)
        passes = 1 + ZOOM_PASSES if has_numbers else 1
        error = _error_per_noise(plan, len(undeclared), units / schema.sites_per_person)
        plan = replace(plan, preprocessing=_afford(plan, _PREPROCESSING, epsilon, passes, error))
    if UNITS[schema.unit].is_whole_site and not schema.public_data:
        error = _error_per_noise(plan, 1, units)
        plan = replace(plan, evaluation=_afford(plan, _EVALUATION_OF_SITES, epsilon, 1, error))
    return plan


def with_held_out_budget(plan: Plan, schema: Schema) -> Plan:
    """The plan with an evaluation that held-out units pay from their own, untouched budget.

    Guarantee: they pay no more than the best-off client's trained units do.
    """
    units = held_out_units(schema)
    if UNITS[schema.unit].is_whole_site or schema.public_data or not units:
        return plan
    ledger = Ledger.forecast(plan)
    epsilon = min(filter(None, map(ledger.epsilon, ledger.spendings)), default=0)
    if epsilon < _LEAST_EPSILON:
        return plan
    if epsilon == math.inf:
        return replace(plan, evaluation=NoisyCounts(0.0))
    least = calibrate(
        sample_rate=1.0,
        epsilon=epsilon,
        steps=1,
        delta=plan.mechanism_delta,
        accountant=plan.accountant,
    )
    harmless_error = _HARMLESS_BESIDE_SAMPLING * 0.5 / math.sqrt(units)
    noise = _raised(least, harmless_error / _error_per_noise(plan, 1, units))
    return replace(plan, evaluation=NoisyCounts(noise))


def held_out_units(schema: Schema) -> float:
    """What the weights of all held-out rows add up to. A place has a part of its person's weight."""
    return sum(client.held_out for client in schema.clients) / schema.sites_per_person
