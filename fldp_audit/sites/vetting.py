"""Whether a request from outside is one that an honest server could have sent.

The noise covers any weights and any encoding. These limits see to it that nothing fails, overflows or
changes its length for one row and not for another.
"""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.federation.binning import Binning, Buckets, EvenBins
from fldp_audit.federation.messages import (
    ClippingRequest,
    EvaluationRequest,
    HistogramRequest,
    MomentsRequest,
    Request,
)
from fldp_audit.federation.preprocessing import MOST_CATEGORIES, Passes
from fldp_audit.models.architecture import Architecture
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import ColumnCode, Encoding, Schema
from fldp_audit.schema.codes import HASH_BUCKETS, HASHED_SLOTS, Scaling
from fldp_audit.sites.site import RequestRefused

_NARROWEST, _FARTHEST = 1e-20, 1e40  # of a range
_LARGEST_SCALING, _LARGEST_INTERCEPT = 1e6, 30.0
_ROUNDED_CLIP_NORMS = 0.01  # in its logarithm, since each pass rounds the clip norm


def _is_range(bounds: tuple[float, float]) -> bool:
    low, high = bounds
    return low >= -_FARTHEST and high <= _FARTHEST and high - low >= _NARROWEST


def _could_follow(code: ColumnCode, agreed: ColumnCode, knots: int) -> bool:
    """Whether preprocessing could have made the one of the other."""
    open_parts = "estimated", "range", "flags_missing", "buckets", "shared_slots", "has_tails"
    fixed = {name: getattr(agreed, name) for name in open_parts if not agreed.is_declared}
    is_category, buckets = code.kind == "category", code.buckets
    return (
        replace(code, knots=0, **fixed) == agreed
        and code.knots in (0, knots if code.range else 0)
        and (code.range is None or (_is_range(code.range) and not is_category))
        and 1 <= code.shared_slots <= HASHED_SLOTS
        and len(set(buckets)) == len(buckets) <= (MOST_CATEGORIES if is_category else 0)
        and all(0 <= each < HASH_BUCKETS for each in buckets)
    )


def _is_scaling(scaling: Scaling, schema: Schema, encoding: Encoding) -> bool:
    shape = schema.input_shape(encoding)
    return (
        1 / _LARGEST_SCALING <= scaling.scale <= _LARGEST_SCALING
        and len(scaling.centre) in (0, 1, shape[0], math.prod(shape))
        and all(abs(each) <= _LARGEST_SCALING for each in (*scaling.centre, scaling.norm or 0))
        and len(scaling.intercepts) in (0, schema.task.outputs)
        and all(abs(each) <= _LARGEST_INTERCEPT for each in scaling.intercepts)
    )


def _is_encoding(encoding: Encoding, schema: Schema, passes: Passes) -> bool:
    codes, agreed = encoding.with_label, schema.encoding.with_label
    return (
        (len(encoding.columns), len(codes), encoding.encoder)
        == (len(schema.columns), len(agreed), schema.encoder)
        and all(_could_follow(*pair, passes.knots) for pair in zip(codes, agreed, strict=True))
        and (encoding.scaling is None or _is_scaling(encoding.scaling, schema, encoding))
    )


def _are_binnings(binnings: tuple[Binning, ...], schema: Schema) -> bool:
    is_category = {code.name: code.kind == "category" for code in schema.undeclared}
    most = 2 * len(schema.columns) + 1  # a numeric label is counted several times
    return len(binnings) <= most and all(
        is_category.get(each.column) == isinstance(each, Buckets)
        and (not isinstance(each, EvenBins) or _is_range(each.range))
        for each in binnings
    )


def _is_clip_norm(request: Request, plan: Plan) -> bool:
    """Each pass of adaptive clipping moves it by a factor of at most e."""
    norm, first = getattr(request, "clip_norm", None), plan.mechanism.clip_norm
    if not (plan.clipping and first) or isinstance(request, EvaluationRequest):
        return norm is None
    if norm is None:
        return request.purpose == "preprocessing"
    passes = request.number if isinstance(request, ClippingRequest) else plan.clipping.counts.passes
    return bool(norm > 0 and abs(math.log(norm / first)) <= passes + _ROUNDED_CLIP_NORMS)


def refuse_dishonest(request: Request, plan: Plan, architecture: Architecture) -> None:
    """Guarantee: it reads no row."""
    schema, passes = architecture.schema, Passes(plan, architecture.schema)
    asks_for_means = isinstance(request, MomentsRequest)
    if request.purpose == "preprocessing" and asks_for_means != passes.takes_means(request.number):
        raise RequestRefused("That pass of preprocessing counts something else.")
    if not _is_clip_norm(request, plan):
        raise RequestRefused("The plan does not allow that clip norm.")
    if isinstance(request, HistogramRequest):
        if not _are_binnings(request.binnings, schema):
            raise RequestRefused(
                "The histograms are not of the columns that the study leaves open."
            )
        return
    is_scaled = isinstance(request, MomentsRequest) and request.encoding.scaling != Scaling(1.0)
    if is_scaled or not _is_encoding(request.encoding, schema, passes):
        raise RequestRefused("The encoding of the columns does not follow from the agreed schema.")
    if not isinstance(request, MomentsRequest):
        size = architecture.trainer(request.encoding).layout.size
        if len(request.weights) != size or not np.isfinite(request.weights).all():
            raise RequestRefused(f"The model must be {size:,} finite numbers.")
