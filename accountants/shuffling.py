"""Shuffled batches: how many epochs a run begins, and what one attack on it achieves."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from fldp_audit.accountants import limits
from fldp_audit.accountants.events import AnyEvent, ShuffledGaussian
from fldp_audit.accountants.losses import FiniteLoss
from fldp_audit.accountants.neighbours import Neighbours
from fldp_audit.accountants.steps import DominatingPair
from fldp_audit.common.arrays import Floats

_ROUND_OFF = 1 + 1e-12  # 1 / (1 / 49) is not quite 49
_BIN = 0.01  # in standard deviations
_OFFSETS = np.arange(-1300, 1301)  # of the bins around each centre


def steps_per_epoch(sample_rate: float) -> int:
    """Where 1 / `sample_rate` is not whole, the short last batch may have been dropped."""
    return math.floor(_ROUND_OFF / sample_rate)


def epochs_begun(sample_rate: float, steps: int) -> int:
    return math.ceil(int(steps) / steps_per_epoch(sample_rate)) if sample_rate else 0


def _binned_maximum(edges: Floats, batches: int, chance: float, shift: float) -> Floats:
    """Log masses of the largest of `batches` standard normals, one shifted with `chance`."""
    with np.errstate(divide="ignore"):
        log_in, log_out = np.log([chance, 1 - chance])
        below, above = special.log_ndtr(edges), special.log_ndtr(-edges)
        own_below = np.logaddexp(log_in + special.log_ndtr(edges - shift), log_out + below)
        own_above = np.logaddexp(log_in + special.log_ndtr(shift - edges), log_out + above)
        rest_below = (batches - 1) * below
        far = np.log(batches - 1) + above
        rest_above = np.where(far < -40, far, np.log(-np.expm1(rest_below)))
    log_cdf = np.concatenate(([-np.inf], own_below + rest_below, [0.0]))
    log_sf = np.concatenate(([0.0], np.logaddexp(rest_above, rest_below + own_above), [-np.inf]))
    # Each bin's mass is a difference in the smaller tail, where it keeps its precision.
    in_lower_half = log_cdf[1:] < -math.log(2)
    near = np.where(in_lower_half, log_cdf[1:], log_sf[:-1])
    far = np.where(in_lower_half, log_cdf[:-1], log_sf[1:])
    with np.errstate(divide="ignore"):
        return np.asarray(near + np.log(-np.expm1(np.minimum(far - near, 0))))


def _attack_on_epoch(event: ShuffledGaussian, batches: int, neighbours: Neighbours) -> FiniteLoss:
    """All other units give -1. The unit gives 1, against nothing or against -1.

    The attack sees only the largest noisy sum of the epoch's first `batches` (Chua et al. 2024).
    """
    unit = 1 / event.noise_multiplier
    shifts = 2 * unit, unit if neighbours.adjacency == "zero-out" else 0.0
    edges = _BIN * np.unique(np.rint(np.array([[0], [1], [2]]) * unit / _BIN) + _OFFSETS)
    chance = min(batches * event.sample_rate, 1.0)
    log_p, log_q = (_binned_maximum(edges, batches, chance, shift) for shift in shifts)
    # Leaving bins out only weakens the attack. These hold no mass, or none that can be resolved.
    kept = np.isfinite(log_p + log_q) & (np.maximum(log_p, log_q) > -100)
    return FiniteLoss(log_p[kept], log_q[kept])


def attack_on_shuffling(event: ShuffledGaussian, neighbours: Neighbours) -> list[DominatingPair]:
    """Pairs that one data set really produces, if each epoch is shuffled afresh.

    They hold whether a short last batch is dropped or not, since they never look at it.
    """
    whole = steps_per_epoch(event.sample_rate)
    epochs, rest = divmod(int(event.steps), math.ceil(1 / event.sample_rate / _ROUND_OFF))
    return [
        DominatingPair(_attack_on_epoch(event, batches, neighbours), "an attack", count)
        for batches, count in ((whole, epochs), (min(rest, whole), 1))
        if batches and count
    ]


def in_passes(event: AnyEvent, passes: int) -> list[ShuffledGaussian]:
    """Its steps as that many passes of about equal length, each of which begins an epoch."""
    assert isinstance(event, ShuffledGaussian)
    fewest = max(epochs_begun(event.sample_rate, event.steps), 1)
    limits.check_count("number of passes", passes, fewest, max(event.steps, 1))
    each, longer = divmod(event.steps, passes)
    return [replace(event, steps=each + 1 if n < longer else each) for n in range(passes)]
