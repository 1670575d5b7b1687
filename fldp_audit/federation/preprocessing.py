"""Ranges and common categories, worked out from noisy histograms.

The first pass finds a number's order of magnitude, or a category's common hash buckets. Later passes
zoom in on the numbers. All of this is post-processing.
"""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.federation.binning import (
    MAGNITUDE_EDGES,
    ZERO_BIN,
    Binning,
    Buckets,
    EvenBins,
    Magnitudes,
)
from fldp_audit.schema.codes import HASHED_SLOTS, REACH, Codes, ColumnCode

Range = tuple[float, float]

_MOST_CATEGORIES = 100
# In standard deviations of the noise: the more bins are searched, the more a count must stand out.
_CLEAR_AMONG_BUCKETS, _CLEAR_AMONG_MAGNITUDES, _CLEAR_ALONE, _CLEAR_IN_RANGE = 4, 3.3, 3, 2.5
_CLEAR_BESIDE_PEAK = 2
# Shares of the rows below which a category, a missing flag or a magnitude is not worth an input.
_RAREST_CATEGORY, _RAREST_MISSING, _RAREST_MAGNITUDE = 1 / 2000, 1 / 1000, 0.02
_WELL_COVERED = 0.97
# A column's values straddle neighbouring magnitudes. Norm 1 leaves the noise as it is.
_SMOOTHING = np.array([0.4, 1, 0.4]) / math.hypot(0.4, 1, 0.4)
_LOWER_EDGES = MAGNITUDE_EDGES[:-1]
# Where the noise leaves a doubt, everyday positive magnitudes win it.
_EVERYDAY = (_LOWER_EDGES >= 4.0**-4) & (_LOWER_EDGES <= 4.0**8)


def _category_code(code: ColumnCode, counts: Floats, noise_std: float, total: float) -> ColumnCode:
    common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    common = common[
        counts[common] > max(_CLEAR_AMONG_BUCKETS * noise_std, _RAREST_CATEGORY * total)
    ]
    # Where the noise may have hidden sizeable categories, hashing still tells most of them apart.
    covered = counts[common].sum() - _CLEAR_ALONE * noise_std * math.sqrt(len(common) + 1)
    return replace(
        code,
        buckets=tuple(sorted(common.tolist())),
        shared_slots=1 if covered > _WELL_COVERED * total else HASHED_SLOTS,
    )


def _rough_range(counts: Floats, noise_std: float, total: float) -> Range | None:
    """`counts[i]` is for the bin between `MAGNITUDE_EDGES[i]` and the next edge."""
    nonzero = np.where(np.arange(len(counts)) == ZERO_BIN, 0, counts)
    smoothed = np.convolve(nonzero, _SMOOTHING, "same") + noise_std * _EVERYDAY
    peak = int(smoothed.argmax())
    if smoothed[peak] <= _CLEAR_AMONG_MAGNITUDES * noise_std or peak == ZERO_BIN:
        return None
    is_near = np.abs(np.log2(np.abs(_LOWER_EDGES / _LOWER_EDGES[peak]))) <= 3  # one bin away
    same_sign = np.sign(_LOWER_EDGES) == np.sign(_LOWER_EDGES[peak])
    if_near = np.where(same_sign, _CLEAR_BESIDE_PEAK, _CLEAR_ALONE)
    needed = np.where(is_near, if_near, _CLEAR_AMONG_BUCKETS) * noise_std
    around_peak = nonzero[max(peak - 1, 0) : peak + 2].sum()
    found = counts > np.maximum(needed, _RAREST_MAGNITUDE * around_peak)
    found[ZERO_BIN] = counts[ZERO_BIN] > max(_CLEAR_IN_RANGE * noise_std, _RAREST_MAGNITUDE * total)
    found[peak] = True
    first, last = np.flatnonzero(found)[[0, -1]]
    return float(MAGNITUDE_EDGES[first]), float(MAGNITUDE_EDGES[last + 1])


def _zoomed_range(counts: Floats, within: Range, noise_std: float) -> Range:
    clear = counts > _CLEAR_IN_RANGE * noise_std
    near = np.convolve(clear, [1, 1, 1], "same") > 0
    weights = np.where(clear | (near & (counts > 0)), counts, 0)
    if not weights.any():
        return within
    width = (within[1] - within[0]) / len(counts)
    centres = within[0] + width * (np.arange(len(counts)) + 0.5)
    mean = np.average(centres, weights=weights)
    within_a_bin = width**2 / 12  # the variance of a uniform value
    spread = math.sqrt(np.average((centres - mean) ** 2, weights=weights) + within_a_bin)
    return float(mean - REACH * spread), float(mean + REACH * spread)


def binnings_for(codes: Codes, number: int) -> tuple[Binning, ...]:
    """What to count in that pass, given the codes so far."""
    if number:
        return tuple(EvenBins(c.name, c.range) for c in codes if c.estimated and c.range)
    return tuple(
        Buckets(code.name) if code.kind == "category" else Magnitudes(code.name)
        for code in codes
        if not code.is_declared
    )


def refined(
    codes: Codes, binnings: tuple[Binning, ...], counts: Floats, noise_std: float, total: float
) -> Codes:
    """The codes after a pass. `counts` has its histograms end to end, and each counts `total` units."""
    by_name = {code.name: code for code in codes}
    histograms = np.split(counts, np.cumsum([binning.size for binning in binnings], dtype=int))
    for binning, own in zip(binnings, histograms, strict=False):
        code = replace(by_name[binning.column], estimated=True)
        match binning:
            case Buckets():
                code = _category_code(code, own, noise_std, total)
            case Magnitudes():
                often_missing = own[-1] > max(_CLEAR_ALONE * noise_std, _RAREST_MISSING * total)
                rough = _rough_range(own[:-1], noise_std, total)
                code = replace(code, range=rough, flags_missing=bool(often_missing), shared_slots=1)
            case EvenBins():
                code = replace(code, range=_zoomed_range(own[:-1], binning.range, noise_std))
        by_name[code.name] = code
    return tuple(by_name.values())
