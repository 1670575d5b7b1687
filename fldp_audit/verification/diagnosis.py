"""What looks wrong, in words. It only explains a violation that a valid test has found."""

import math
from collections import Counter

import numpy as np

from fldp_audit.accountants import SampledGaussian
from fldp_audit.verification.games import Played
from fldp_audit.verification.probe import parameter_of
from fldp_audit.verification.scouting import Placement

_REUSE = {
    "model": "Every new model gets the same noise, as with a fixed seed.",
    "call": "The same noise is used again from round to round.",
    "own": "The same noise is used again from step to step, or from round to round.",
}


def strength(played: Played, mechanism: SampledGaussian) -> float:
    """One record's weight over the noise, as a multiple of the stated one."""
    assert played.placement
    merged = max(mechanism.steps / float(np.median(played.steps_seen)), 1)
    expected = (
        played.placement.group
        * mechanism.sample_rate
        * mechanism.steps
        / (mechanism.noise_multiplier * math.sqrt(merged))
    )
    return float(np.mean(played.shifts or [0])) / expected


def reused_noise(played: Played) -> str | None:
    if np.quantile(played.noise_left, 0.25) > 0.3:
        return None
    return _REUSE[Counter(played.echoes or ["own"]).most_common(1)[0][0]]


def missing_noise(placement: Placement) -> str:
    if placement.basis == "spread" or placement.partners:
        return (
            "The noise cancels in some directions, so it is repeated across layers or coordinates."
        )
    size = float(np.median(placement.relative_noise[placement.directions]))
    how = "is missing" if size < 0.05 else f"is about {size:.0%} of the rest"
    names = ", ".join(np.unique(parameter_of()[placement.directions]))
    return f"The noise on {len(placement.directions):,} of the probe's weights {how}, in {names}."


def too_strong(
    spread: Played,
    single: Played,
    mechanism: SampledGaussian,
    records: int,
    seen_rate: float | None,
) -> str:
    """Compares canaries spread over all layers with canaries on single weights."""
    ratio, batch = strength(spread, mechanism), mechanism.sample_rate * records
    if ratio > 1.4 * strength(single, mechanism) > 0:
        return (
            "A gradient that is spread out gets further than one on a single weight: clipping is"
            " per layer or per coordinate, not per record."
        )
    if seen_rate and 1.03 * mechanism.sample_rate < seen_rate < 2 * ratio * mechanism.sample_rate:
        return (
            f"Records are sampled at a rate of about {seen_rate:.3g}, not"
            f" {mechanism.sample_rate:.3g}."
        )
    if batch > 3 and 0.8 < ratio / batch < 1.25:
        return (
            f"The noise is about {ratio:.0f} times too small, which is the batch size. Is it"
            " divided by that twice?"
        )
    if ratio > 4:
        return (
            f"A record weighs about {ratio:,.0f} times as much against the noise as stated. Is"
            " clipping missing or done after averaging, or does some step lack noise?"
        )
    if ratio > 1.02:
        return (
            f"The noise is about {1 - 1 / ratio:.0%} short for the clip norm, or the clipping"
            f" {ratio:.2f} times too wide."
        )
    return (
        "A record's mean weight is as stated, but some draws leak more. Are batches or noise tied"
        " to each other?"
    )
