"""How much noise the counts of preprocessing and evaluation get."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fldp_audit.accountants import calibrate, calibrate_noise
from fldp_audit.common.errors import Refusal
from fldp_audit.privacy import clipping
from fldp_audit.privacy.defaults import TrainingDefaults
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Centring, Plan
from fldp_audit.privacy.units import UNITS
from fldp_audit.schema import Schema
from fldp_audit.scoring.breakdown import Detail
from fldp_audit.study import PrivacyOptions, TrainingOptions

ZOOM_PASSES = 2  # after the first histogram of a number

_LEAST_EPSILON = 1e-6  # below this, no count could say anything
_MOST_EXTRA_NOISE = 20  # times the least that the budget allows
# Noise of this many standard errors widens the interval of a share by about 2%.
_HARMLESS_BESIDE_SAMPLING = 0.2
_FINER_IN_DETAIL = 8  # times less noise is harmless, where the counts are spread over many bins
_MOST_ERROR_IN_DETAIL = 0.04  # beyond this, only the headline is counted
_MOST_SITES_SHOWN = 32
_MOST_ERROR_OF_A_SITE = 0.12
_KNOTS = 3
_UNITS_A_BENDING_NUMBER = 250  # in deviations of the noise that a sum over all rounds has
_LEAST_NOISE_COUNTED = 4  # so that sampling alone does not drown a bend either
_MOST_MEANS_COUNTED = 4  # times the error of one mean, however many inputs there are
_MOST_BENDING_VALUES = 5e7  # that the knots may add to the table in memory


@dataclass(frozen=True, kw_only=True)
class _BudgetShare:
    """A use of the budget that training pays too. Errors are shares of all the units counted."""

    harmless_error: float  # the noise is raised to this, where that costs less than the limit
    useless_error: float  # beyond this, nothing is counted or spent
    epsilon_fraction: float  # the limit, under tight composition
    added_epsilon_fraction: float  # the limit, where the ε of the parts add up


# Under tight composition these leave training 0.86, 0.98 and 0.95 of ε.
_PREPROCESSING = _BudgetShare(
    harmless_error=1e-3, useless_error=0.3, epsilon_fraction=0.45, added_epsilon_fraction=0.2
)
_CENTRING_ALONE = _BudgetShare(
    harmless_error=1e-3, useless_error=0.2, epsilon_fraction=0.16, added_epsilon_fraction=0.05
)
_CLIPPING = _BudgetShare(
    harmless_error=0.02, useless_error=0.6, epsilon_fraction=0.3, added_epsilon_fraction=0.1
)
_EVALUATION_OF_SITES = _BudgetShare(
    harmless_error=0.01, useless_error=0.1, epsilon_fraction=0.3, added_epsilon_fraction=0.1
)


def _error_per_noise(plan: Plan, histograms: int, units: float) -> float:
    pooled = plan.counts_noise(NoisyCounts(1.0)).in_sum(len(plan.clients))
    return NoisyCounts.noise_std(pooled, histograms) / units


def _raised(least: float, harmless: float) -> float:
    return max(least, min(harmless, _MOST_EXTRA_NOISE * least))


def _afford(
    plan: Plan, use: _BudgetShare, epsilon: float, passes: int, error_per_noise: float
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


def wanted_centring(
    schema: Schema, training: TrainingOptions, privacy: PrivacyOptions, defaults: TrainingDefaults
) -> Centring | None:
    if schema.is_encoded:
        return None
    if defaults.input_norm:
        return Centring(norm=defaults.input_norm, is_measured=True)
    if schema.holds_bytes and not (schema.encoder or schema.scaling):
        is_free = training.centre_inputs == "no" or privacy.noise_multiplier is not None
        return Centring(norm=None, is_measured=not is_free or training.centre_inputs == "yes")
    return None


def useful_knots(plan: Plan, schema: Schema) -> int:
    """A linear model may bend where there are rows enough to learn each bend through the noise."""
    numbers = sum(code.kind in ("number", "date") for code in schema.columns)
    units = sum(client.units for client in plan.clients)
    if not (numbers and plan.mechanism.clips_each_record and plan.epsilon):
        return 0
    client = plan.clients[0]
    a_unit = (
        client.units * plan.mechanism.update_sensitivity(client) * client.sample_rate * client.steps
    )
    noise = plan.sum_noise_std(plan.invited(0)) / a_unit / math.sqrt(plan.rounds)
    units_needed = _UNITS_A_BENDING_NUMBER * numbers * max(noise, _LEAST_NOISE_COUNTED)
    fits_in_memory = units * numbers * _KNOTS < _MOST_BENDING_VALUES
    return _KNOTS if plan.total_weight(0) > units_needed and fits_in_memory else 0


def _with_preprocessing(plan: Plan, schema: Schema, epsilon: float) -> Plan:
    units = sum(client.units for client in schema.clients) / schema.sites_per_person
    undeclared, is_measured = schema.undeclared, bool(plan.centring and plan.centring.is_measured)
    passes = 0
    if undeclared:
        has_numbers = any(code.kind != "category" for code in undeclared)
        passes = 1 + ZOOM_PASSES if has_numbers else 1
    if not (passes or is_measured):
        return plan
    use = _PREPROCESSING if passes else _CENTRING_ALONE
    error = _error_per_noise(plan, max(len(undeclared), 1), units)
    if not passes:  # the means of all inputs, whose errors add up
        error *= min(math.sqrt(math.prod(schema.input_shape(schema.encoding))), _MOST_MEANS_COUNTED)
    counts = _afford(plan, use, epsilon, passes + 1 if is_measured else passes, error)
    if counts is None and passes and is_measured:  # the ranges matter more than the means
        counts, is_measured = _afford(plan, use, epsilon, passes, error), False
    if counts is None and schema.label in undeclared:
        error, is_measured = _error_per_noise(plan, 1, units), False
        counts = _afford(plan, use, epsilon, passes, error)
        plan = replace(plan, counts_label_alone=True)
    if counts is None and schema.label in undeclared:
        raise Refusal(
            f"The budget is too small to find the scale of {schema.task.label!r}. Give its range in"
            " the study file, from what you know without looking at the rows."
        )
    centring = plan.centring and replace(plan.centring, is_measured=is_measured and bool(counts))
    return replace(plan, preprocessing=counts, centring=centring)


def _with_evaluation(plan: Plan, schema: Schema, counts: NoisyCounts | None, units: float) -> Plan:
    """In detail, unless the noise would then hide even the headline."""
    error = counts.noise_multiplier * _error_per_noise(plan, 1, units) if counts else math.inf
    if error > _MOST_ERROR_IN_DETAIL:
        return replace(plan, evaluation=counts)
    by_site = schema.clients_are_sites and 1 < len(schema.clients) <= _MOST_SITES_SHOWN
    by_site &= not (UNITS[schema.unit].is_whole_site or schema.has_test_set)
    # A site's own figures must have the other sites' noise too, where the claims count on that.
    is_apart = not (plan.trust.pools_noise or plan.cover)
    by_site &= is_apart or error * len(schema.clients) <= _MOST_ERROR_OF_A_SITE
    return replace(plan, evaluation=counts, detail=Detail(by_site, by_site and is_apart))


def _with_clipping(plan: Plan, epsilon: float, quantile: float) -> Plan:
    units = np.array([client.units for client in plan.clients])
    stride = math.ceil(units.sum() / clipping.MOST_UNITS_ASKED)
    if UNITS[plan.unit].is_whole_site:
        asked = float(len(units[::stride]))
    else:
        asked = float(np.ceil(units / stride).sum() / plan.sites_per_person)
    counts = _afford(plan, _CLIPPING, epsilon, clipping.PASSES, _error_per_noise(plan, 1, asked))
    if counts is None:
        raise Refusal(
            f"At this budget, there are too few {UNITS[plan.unit].plural} for --clip-quantile: the noise"
            " would hide how many are clipped. Give --clip-norm."
        )
    return replace(plan, clipping=clipping.AdaptiveClipping(quantile, counts, stride, asked))


def with_shared_budget(
    plan: Plan, schema: Schema, epsilon: float, clip_quantile: float | None
) -> Plan:
    """The plan with the counts whose cost falls on the units that are trained on."""
    plan = _with_preprocessing(plan, schema, epsilon)
    plan = _with_clipping(plan, epsilon, clip_quantile) if clip_quantile else plan
    if UNITS[schema.unit].is_whole_site and not schema.public_data:
        units = len(schema.clients)
        counts = _afford(plan, _EVALUATION_OF_SITES, epsilon, 1, _error_per_noise(plan, 1, units))
        plan = _with_evaluation(plan, schema, counts, units)
    return plan


def with_held_out_budget(plan: Plan, schema: Schema) -> Plan:
    """The plan with an evaluation that held-out units pay from their own, untouched budget.

    Guarantee: they pay no more than the best-off client's trained units do.
    """
    units = held_out_units(schema)
    if UNITS[schema.unit].is_whole_site or schema.public_data or not units:
        return plan
    ledger = Ledger.forecast(plan)
    trained = [each for each in ledger.spendings if each.only("training").charges]
    epsilon = min((ledger.epsilon(each) for each in trained if each.training.count), default=0)
    if epsilon < _LEAST_EPSILON:
        return plan
    if epsilon == math.inf:
        return _with_evaluation(plan, schema, NoisyCounts(0.0), units)
    earlier = trained[0].only("earlier")
    least = calibrate_noise(
        sample_rate=1.0,
        steps_per_round=1,
        rounds=1,
        epsilon=epsilon,
        delta=plan.mechanism_delta,
        accountant=plan.accountant,
        budget=plan.budget,
        earlier=earlier.by_round(),
    )
    # A share of that many units has a standard error of at most 0.5 over their root.
    harmless_error = _HARMLESS_BESIDE_SAMPLING * 0.5 / math.sqrt(units) / _FINER_IN_DETAIL
    noise = _raised(least, harmless_error / _error_per_noise(plan, 1, units))
    return _with_evaluation(plan, schema, NoisyCounts(noise), units)


def held_out_units(schema: Schema) -> float:
    """What the weights of all held-out rows add up to. A place has a part of its person's weight."""
    return sum(client.held_out for client in schema.clients) / schema.sites_per_person
