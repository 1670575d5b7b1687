"""The encoding, worked out from noisy counts.

The first pass finds a number's order of magnitude, or a category's common hash buckets. Later passes
zoom in on the numbers, and the last may take the inputs' means. All of this is post-processing.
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
from fldp_audit.federation.messages import HistogramRequest, MomentsRequest
from fldp_audit.federation.moments import Moments
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Encoding, Schema
from fldp_audit.schema.codes import HASHED_SLOTS, REACH, ColumnCode, Scaling

Range = tuple[float, float]

MOST_CATEGORIES = 100
# In standard deviations of the noise: the more bins are searched, the more a count must stand out.
_CLEAR_AMONG_BUCKETS = 4  # one of thousands, or a magnitude far from the peak
_CLEAR_AMONG_MAGNITUDES = 3.3  # the peak among some 70
_CLEAR_ALONE = 3  # the missing values, or the peak's neighbours of the other sign
_CLEAR_AT_ZERO = 2.5
_CLEAR_BESIDE_PEAK = 2
# Shares of the rows below which a category, a missing flag or a magnitude is not worth an input.
_RAREST_CATEGORY, _RAREST_MISSING, _RAREST_MAGNITUDE = 1 / 2000, 1 / 1000, 0.02
_COLUMNS_A_LABEL = 6  # the label is counted once for so many columns, since all hangs on its scale
_SHARE_A_SLOT = 0.04  # of the rows, among those whose category was not found
# A column's values straddle neighbouring magnitudes. Norm 1 leaves the noise as it is.
_SMOOTHING = np.array([0.4, 1, 0.4]) / math.hypot(0.4, 1, 0.4)
_LOWER_EDGES = MAGNITUDE_EDGES[:-1]
# Where the noise leaves a doubt, everyday positive magnitudes win it.
_EVERYDAY = (_LOWER_EDGES >= 4.0**-4) & (_LOWER_EDGES <= 4.0**8)


def _category_code(code: ColumnCode, counts: Floats, noise_std: float, total: float) -> ColumnCode:
    common = np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]
    common = common[
        counts[common] > max(_CLEAR_AMONG_BUCKETS * noise_std, _RAREST_CATEGORY * total)
    ]
    # Where the noise may have hidden sizeable categories, hashing still tells most of them apart.
    hidden = 1 - (counts[common].sum() - noise_std * math.sqrt(len(common) + 1)) / total
    slots = min(max(math.ceil(hidden / _SHARE_A_SLOT), 1), HASHED_SLOTS)
    return replace(code, buckets=tuple(sorted(common.tolist())), shared_slots=slots)


def _rough_range(
    counts: Floats, noise_std: float, total: float, *, at_a_guess: bool
) -> Range | None:
    """`counts[i]` is for the bin between `MAGNITUDE_EDGES[i]` and the next edge."""
    nonzero = np.where(np.arange(len(counts)) == ZERO_BIN, 0, counts)
    smoothed = np.convolve(nonzero, _SMOOTHING, "same") + noise_std * _EVERYDAY
    peak = int(smoothed.argmax())
    is_hidden = smoothed[peak] <= _CLEAR_AMONG_MAGNITUDES * noise_std
    if (is_hidden and not at_a_guess) or peak == ZERO_BIN:
        return None
    is_near = np.abs(np.log2(np.abs(_LOWER_EDGES / _LOWER_EDGES[peak]))) <= 3  # one bin away
    same_sign = np.sign(_LOWER_EDGES) == np.sign(_LOWER_EDGES[peak])
    if_near = np.where(same_sign, _CLEAR_BESIDE_PEAK, _CLEAR_ALONE)
    needed = np.where(is_near, if_near, _CLEAR_AMONG_BUCKETS) * noise_std
    around_peak = nonzero[max(peak - 1, 0) : peak + 2].sum()
    found = counts > np.maximum(needed, _RAREST_MAGNITUDE * around_peak)
    found[ZERO_BIN] = counts[ZERO_BIN] > max(_CLEAR_AT_ZERO * noise_std, _RAREST_MAGNITUDE * total)
    found[peak] = True
    first, last = np.flatnonzero(found)[[0, -1]]
    return float(MAGNITUDE_EDGES[first]), float(MAGNITUDE_EDGES[last + 1])


def _zoomed_range(counts: Floats, within: Range, noise_std: float) -> Range:
    doubt = _CLEAR_BESIDE_PEAK * noise_std
    if not (counts > doubt).any():
        return within
    weights = np.maximum(counts, 0) * counts**2 / (counts**2 + doubt**2 + 1e-30)
    width = (within[1] - within[0]) / len(counts)
    centres = within[0] + width * (np.arange(len(counts)) + 0.5)
    mean = np.average(centres, weights=weights)
    within_a_bin = width**2 / 12  # the variance of a uniform value
    spread = math.sqrt(np.average((centres - mean) ** 2, weights=weights) + within_a_bin)
    return float(mean - REACH * spread), float(mean + REACH * spread)


def _binnings(encoding: Encoding, number: int) -> tuple[Binning, ...]:
    repeats = math.ceil(len(encoding.columns) / _COLUMNS_A_LABEL) or 1
    codes = (*encoding.columns, *[encoding.label] * repeats) if encoding.label else encoding.columns
    if number:
        return tuple(EvenBins(c.name, c.range) for c in codes if c.estimated and c.range)
    return tuple(
        Buckets(code.name) if code.kind == "category" else Magnitudes(code.name)
        for code in codes
        if not code.is_declared
    )


def _refined(
    code: ColumnCode,
    binning: Binning,
    counts: Floats,
    noise_std: float,
    total: float,
    *,
    is_label: bool,
) -> ColumnCode:
    code = replace(code, estimated=True)
    match binning:
        case Buckets():
            return _category_code(code, counts, noise_std, total)
        case Magnitudes():
            often_missing = counts[-1] > max(_CLEAR_ALONE * noise_std, _RAREST_MISSING * total)
            rough = _rough_range(counts[:-1], noise_std, total, at_a_guess=is_label)
            return replace(
                code, range=rough, flags_missing=bool(often_missing), shared_slots=1, has_tails=True
            )
        case EvenBins():
            return replace(code, range=_zoomed_range(counts[:-1], binning.range, noise_std))


class Passes:
    """What each pass asks for, and the encoding that follows from its answer."""

    def __init__(self, plan: Plan, schema: Schema) -> None:
        self._plan, self._schema, self._centring = plan, schema, plan.centring
        self._units = sum(client.units for client in plan.clients) / plan.sites_per_person

    @property
    def knots(self) -> int:
        """The ends of a range count too."""
        return self._centring.knots + 2 if self._centring and self._centring.knots else 0

    def takes_means(self, number: int) -> bool:
        counts, centring = self._plan.preprocessing, self._centring
        return bool(counts and centring and centring.is_measured and number == counts.passes - 1)

    def _with_knots(self, encoding: Encoding) -> Encoding:
        knots = self.knots
        return replace(
            encoding,
            columns=tuple(replace(c, knots=knots) if c.range else c for c in encoding.columns),
        )

    def moments(self, encoding: Encoding) -> Moments:
        assert self._centring
        return Moments(self._schema, encoding, self._centring)

    def request(self, encoding: Encoding, number: int) -> HistogramRequest | MomentsRequest:
        if self.takes_means(number):
            return MomentsRequest(number, replace(self._with_knots(encoding), scaling=Scaling(1.0)))
        counted = replace(encoding, columns=()) if self._plan.counts_label_alone else encoding
        return HistogramRequest(number, _binnings(counted, number))

    def refined(
        self,
        encoding: Encoding,
        request: HistogramRequest | MomentsRequest,
        counts: Floats,
        noise_std: float,
    ) -> Encoding:
        if isinstance(request, MomentsRequest):
            scaling = self.moments(request.encoding).scaling(counts, noise_std, self._units)
            return replace(request.encoding, scaling=scaling)
        ends = np.cumsum([binning.size for binning in request.binnings], dtype=int)
        found: dict[Binning, list[Floats]] = {}
        for binning, own in zip(request.binnings, np.split(counts, ends), strict=False):
            found.setdefault(binning, []).append(own)
        codes = {code.name: code for code in encoding.with_label}
        label = encoding.label and encoding.label.name
        for binning, repeats in found.items():
            name, std = binning.column, noise_std / math.sqrt(len(repeats))
            codes[name] = _refined(
                codes[name],
                binning,
                np.mean(repeats, axis=0),
                std,
                self._units,
                is_label=name == label,
            )
        label_code = codes.pop(label) if label else None
        return replace(encoding, columns=tuple(codes.values()), label=label_code)

    def finished(self, encoding: Encoding) -> Encoding:
        """Where no pass measures the means, the scale is guessed from the columns alone."""
        if not self._centring or self._centring.is_measured:
            return encoding
        encoding = self._with_knots(encoding)
        return replace(encoding, scaling=self.moments(encoding).guessed_scaling())
