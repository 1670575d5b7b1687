"""Ranges and common categories, estimated under differential privacy.

Each pass releases one noisy histogram for each column. The first finds a number's order of
magnitude, or a category's common hash buckets; later passes zoom in on the numbers.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.arrays import Indices
from fldp_audit.data.column_code import ColumnCode
from fldp_audit.data.dataset import Categories, Dataset, Numbers
from fldp_audit.data.encoding import BUCKETS, REACH, buckets_of, public_codes
from fldp_audit.engine.randomness import SecureRandom

Floats = NDArray[np.float64]
Range = tuple[float, float]

_ZOOMS = 2
_ZOOM_BINS = 12
_MOST_CATEGORIES = 100
# Edges at 0 and at ± powers of 4. The two middle bins hold zero and whatever is too small to tell.
_POWERS = 4.0 ** np.arange(-12, 25)
_EDGES = np.concatenate((-_POWERS[::-1], _POWERS))
_ZERO_BIN = len(_POWERS)
# Where the noise leaves a doubt, everyday positive magnitudes win it.
_EVERYDAY = (_EDGES[:-1] >= 4.0**-4) & (_EDGES[:-1] <= 4.0**8)


def unknown_columns(dataset: Dataset) -> list[str]:
    return [name for name, code in public_codes(dataset).items() if code is None]


def passes_needed(dataset: Dataset) -> int:
    unknown = [dataset.columns[name] for name in unknown_columns(dataset)]
    return (
        1 + _ZOOMS
        if any(isinstance(column, Numbers) for column in unknown)
        else min(len(unknown), 1)
    )


@dataclass(frozen=True)
class _Histograms:
    """The only way in which the private rows are read."""

    weights: Floats
    deviation: float
    random: SecureRandom

    def release(self, bins: NDArray[np.integer], size: int) -> Floats:
        counts = np.bincount(bins, self.weights, size)
        return np.asarray(
            np.rint(counts + self.deviation * self.random.normal((size,)).astype(float))
        )


def _category_code(name: str, counts: Floats, noise: float, total: float) -> ColumnCode:
    common = np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]
    common = common[counts[common] > max(4 * noise, total / 2000)]
    # Where the noise may have hidden sizeable categories, hashing still tells most of them apart.
    well_covered = counts[common].sum() - 3 * noise * math.sqrt(len(common) + 1) > 0.97 * total
    return ColumnCode(
        name,
        "category",
        True,
        buckets=tuple(sorted(common.tolist())),
        shared_slots=1 if well_covered else 16,
    )


def _rough_range(counts: Floats, noise: float, total: float) -> Range | None:
    """`counts[i]` is for the bin between `_EDGES[i]` and `_EDGES[i + 1]`."""
    zero = _ZERO_BIN - 1
    nonzero = np.where(np.arange(len(counts)) == zero, 0, counts)
    smoothed = np.convolve(nonzero, [0.4, 1, 0.4], "same") / math.sqrt(1.32) + noise * _EVERYDAY
    peak = int(smoothed.argmax())
    if smoothed[peak] <= 3.3 * noise or peak == zero:
        return None
    distance = np.abs(np.log(np.abs(_EDGES[:-1] / _EDGES[peak])) / math.log(4))
    same_sign = np.sign(_EDGES[:-1]) == np.sign(_EDGES[peak])
    needed = np.where(distance <= 1.5, np.where(same_sign, 2, 3), 4) * noise
    found = counts > np.maximum(needed, 0.02 * nonzero[peak - 1 * (peak > 0) : peak + 2].sum())
    found[zero], found[peak] = counts[zero] > max(2.5 * noise, 0.02 * total), True
    first, last = np.flatnonzero(found)[[0, -1]]
    return float(_EDGES[first]), float(_EDGES[last + 1])


def _zoomed_range(counts: Floats, within: Range, noise: float) -> Range:
    clear = counts > 2.5 * noise
    near = np.convolve(clear, [1, 1, 1], "same") > 0
    weights = np.where(clear | (near & (counts > 0)), counts, 0)
    if not weights.any():
        return within
    width = (within[1] - within[0]) / len(counts)
    centres = within[0] + width * (np.arange(len(counts)) + 0.5)
    mean = np.average(centres, weights=weights)
    spread = math.sqrt(np.average((centres - mean) ** 2, weights=weights) + width**2 / 12)
    return float(mean - REACH * spread), float(mean + REACH * spread)


def estimate_codes(
    dataset: Dataset, rows: Indices, weights: Floats, noise_multiplier: float
) -> tuple[ColumnCode, ...]:
    """A code for every column, learning from `rows` only what the study file does not give.

    Guarantee: the result is a post-processing of `Gaussian(noise_multiplier, passes_needed)`, if
    the `weights` of each unit's rows add up to at most 1. In a pass, a row adds its weight to one
    bin of each of c columns, so the L2 sensitivity is sqrt(c).
    """
    public, random = public_codes(dataset), SecureRandom()
    codes = {name: code for name, code in public.items() if code}
    unknown = unknown_columns(dataset)
    noise = noise_multiplier * math.sqrt(len(unknown))
    histograms, total = _Histograms(weights, noise, random), float(weights.sum())
    numbers: dict[str, Numbers] = {}
    for name in unknown:
        column = dataset.columns[name]
        if isinstance(column, Categories):
            codes[name] = _category_code(
                name, histograms.release(buckets_of(column)[rows], BUCKETS), noise, total
            )
            continue
        values = column.values[rows]
        bins = np.clip(np.searchsorted(_EDGES, values, "right") - 1, 0, len(_EDGES) - 2)
        counts = histograms.release(np.where(np.isnan(values), len(_EDGES) - 1, bins), len(_EDGES))
        often_missing = bool(counts[-1] > max(3 * noise, total / 1000))
        codes[name] = ColumnCode(
            name, column.kind, True, _rough_range(counts[:-1], noise, total), often_missing
        )
        numbers[name] = column

    noise = noise_multiplier * math.sqrt(len(numbers))
    histograms = _Histograms(weights, noise, random)
    for _ in range(_ZOOMS):
        for name, column in numbers.items():
            if within := codes[name].range:
                place = (column.values[rows].astype(float) - within[0]) / (within[1] - within[0])
                bins = np.nan_to_num(np.clip(place * _ZOOM_BINS, 0, _ZOOM_BINS - 1), nan=_ZOOM_BINS)
                counts = histograms.release(bins.astype(np.int64), _ZOOM_BINS + 1)[:-1]
                codes[name] = replace(codes[name], range=_zoomed_range(counts, within, noise))
    return tuple(codes[name] for name in dataset.columns)
