"""Reading the events of Google's dp-accounting, without importing that package."""

import math
from dataclasses import replace
from typing import Any

from fldp_audit.accountants import limits
from fldp_audit.accountants.events import (
    AnyEvent,
    FixedSizeGaussian,
    Gaussian,
    Laplace,
    PureDp,
    SampledGaussian,
    SampledLaplace,
    TruncatedGaussian,
)
from fldp_audit.accountants.losses import ROUNDING
from fldp_audit.common.errors import Refusal

_NOT_PRIVATE = Gaussian(0.0)


def _class_name(event: Any) -> str:
    """A subclass from elsewhere may mean another mechanism, so the module counts too."""
    is_tuple = isinstance(event, tuple)  # from `to_named_tuple`
    module = getattr(event, "module_name", "") if is_tuple else type(event).__module__
    if module != "dp_accounting.dp_event":
        raise Refusal(f"{event!r} is not one of dp-accounting's events.")
    return str(event.class_name if is_tuple else type(event).__name__)


def _pure(epsilon: float) -> AnyEvent:
    if epsilon > 1 / limits.MIN_NOISE:
        return _NOT_PRIVATE
    return PureDp(max(epsilon * (1 + ROUNDING), 1 / limits.MAX_NOISE) if epsilon else 0.0)


def _on_one_batch(event: Any) -> Gaussian | Laplace | None:
    """The one query that all queries on a batch amount to. None if there are none."""
    inner = [each for each in from_dp_event(event.event) if each.steps]
    gaussians = [each for each in inner if type(each) is Gaussian]
    if not inner:
        return None
    if len(inner) == 1 and isinstance(inner[0], Gaussian | Laplace) and inner[0].steps == 1:
        return inner[0]
    if gaussians != inner:
        raise Refusal(
            f"A {_class_name(event)} must hold Gaussian events or one Laplace event, "
            f"not {event.event!r}."
        )
    if not all(each.noise_multiplier for each in gaussians):
        return _NOT_PRIVATE
    precision = math.fsum(each.steps / each.noise_multiplier**2 for each in gaussians)
    return Gaussian(limits.noise_or_none((1 - ROUNDING) / math.sqrt(precision)))


def from_dp_event(event: Any) -> list[AnyEvent]:
    """Our events for a `DpEvent`, which reveal at least as much. Others are refused by name.

    Noise multipliers are read as dp-accounting's PLD accountant reads them: against the most
    that one unit adds to the sum.
    """
    match name := _class_name(event):
        case "NoOpDpEvent":
            return []
        case "NonPrivateDpEvent":
            return [_NOT_PRIVATE]
        case "GaussianDpEvent":
            return [Gaussian(event.noise_multiplier)]
        case "LaplaceDpEvent":
            return [Laplace(event.noise_multiplier)]
        case "DiscreteLaplaceDpEvent":
            limits.check_range("noise parameter", event.noise_parameter, 1e-300, math.inf)
            limits.check_count("sensitivity", event.sensitivity, 0, 2**53)
            return [_pure(event.noise_parameter * event.sensitivity)]
        case "RandomizedResponseDpEvent":
            noise, buckets = event.noise_parameter, event.num_buckets
            limits.check_range("noise parameter", noise, 0, 1)
            limits.check_count("number of buckets", buckets, 1, 2**53)
            return [_pure(math.log1p(buckets * (1 - noise) / noise) if noise else math.inf)]
        case "ComposedDpEvent":
            if not isinstance(event.events, list | tuple):
                raise Refusal(f"A {name} must hold a list of events, not {event.events!r}.")
            return [each for inner in event.events for each in from_dp_event(inner)]
        case "SelfComposedDpEvent":
            limits.check_count("number of steps", event.count, 0, limits.MAX_STEPS)
            inner = from_dp_event(event.event)
            return [replace(each, steps=each.steps * event.count) for each in inner]
        case "PoissonSampledDpEvent":
            if (query := _on_one_batch(event)) is None:
                return []
            kind = SampledGaussian if isinstance(query, Gaussian) else SampledLaplace
            return [kind(event.sampling_probability, query.noise_multiplier)]
        case "SampledWithoutReplacementDpEvent":
            if (query := _on_one_batch(event)) is None:
                return []
            if isinstance(query, Laplace):
                raise Refusal(f"A {name} must hold Gaussian events.")
            limits.check_count("number of records", event.source_dataset_size, 1, 2**53)
            limits.check_count("batch size", event.sample_size, 0, event.source_dataset_size)
            rate = event.sample_size / event.source_dataset_size
            return [FixedSizeGaussian(rate, query.noise_multiplier)]
        case "TruncatedSubsampledGaussianDpEvent":
            sizes = {"records": event.dataset_size, "max_batch_size": event.truncated_batch_size}
            return [
                TruncatedGaussian(event.sampling_probability, event.noise_multiplier, 1, **sizes)
            ]
        case "SingleEpochTreeAggregationDpEvent":
            counts = event.step_counts
            longest = max(counts, default=0) if isinstance(counts, list | tuple) else counts
            limits.check_count("number of steps", longest, 0, limits.MAX_STEPS)
            # A unit is in one node at each level of one tree.
            return [Gaussian(event.noise_multiplier, int(longest).bit_length())]
    hint = " Selection accounts for the best of several runs." if "Select" in name else ""
    raise Refusal(f"dp-accounting's {name} has no event here.{hint}")
