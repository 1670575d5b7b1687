"""From columns to the numbers that the model sees."""

import hashlib
import math
from dataclasses import replace
from datetime import date

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.constants import MNIST_MEAN, MNIST_STD
from fldp_audit.data.dataset import IMAGES, Categories, Column, Dataset, Numbers, check_size
from fldp_audit.data.tables.dates import days_of
from fldp_audit.schema import Regression, Survival
from fldp_audit.schema.codes import (
    HASH_BUCKETS,
    HASHED_SLOTS,
    REACH,
    TAIL_REACH,
    TEXT_WEIGHT,
    Codes,
    ColumnCode,
    Encoding,
    Reading,
    Scaling,
)
from fldp_audit.study import ColumnFacts

_SHORTEST_TIME = 1e-4  # in mean times; a time of 0 could not carry the sign that marks censoring
_LARGEST_LABEL = 1e4  # in deviations or mean times
_ROWS_AT_ONCE = 8192


def buckets_of(column: Categories) -> NDArray[np.int64]:
    """Each row's hash bucket. Buckets stand in for category names, which are never released."""
    digests = (hashlib.blake2b(key.encode(), digest_size=4).digest() for key in [*column.keys, ""])
    return np.array([int.from_bytes(digest) % HASH_BUCKETS for digest in digests])[column.codes]


def slots_of(code: ColumnCode, column: Categories) -> NDArray[np.int32]:
    if code.categories:
        return column.codes % code.width
    table = len(code.buckets) + np.arange(HASH_BUCKETS, dtype=np.int32) % code.shared_slots
    table[list(code.buckets)] = np.arange(len(code.buckets))
    return np.asarray(table[buckets_of(column)])


def _scaled(code: ColumnCode, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if code.kind == "yes/no":
        scaled = 2 * values - 1
    elif code.range is None:
        scaled = np.clip(np.arcsinh(values) / 2, -2 * REACH, 2 * REACH)
    else:
        low, high = code.range
        beyond = (values.astype(float) - (low + high) / 2) * (2 * REACH / (high - low))
        scaled = np.clip(beyond, -REACH, REACH)
        if code.has_tails:
            tail = np.minimum(np.log1p(np.abs(beyond - scaled)), TAIL_REACH - REACH)
            scaled += np.sign(scaled) * tail
    return np.where(np.isnan(values), 0, scaled).astype(np.float32)


def _bound(name: str, value: object) -> float:
    try:
        if isinstance(value, str):
            value = date.fromisoformat(value)
        return float(days_of(value) if isinstance(value, date) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError) as problem:
        raise Refusal(
            f"The range of {name!r} must hold numbers or dates like 2024-01-31, not {value!r}."
        ) from problem


def _declared_code(name: str, column: Column, facts: ColumnFacts) -> ColumnCode:
    if facts.categories:
        return ColumnCode(name, "category", categories=facts.categories)
    if column.kind == "yes/no":
        return ColumnCode(name, column.kind)
    if facts.range is None:
        return ColumnCode(name, column.kind, shared_slots=HASHED_SLOTS)
    low, high = (_bound(name, value) for value in facts.range)
    if not (low < high and math.isfinite(high - low)):
        raise Refusal(f"The range of {name!r} must go from a smaller to a larger finite value.")
    return ColumnCode(name, column.kind, range=(low, high), flags_missing=facts.missing)


def declared_code(dataset: Dataset, name: str) -> ColumnCode:
    """It looks at no row. What is not declared is compressed or hashed."""
    facts = dataset.facts.get(name, ColumnFacts())
    if name in dataset.embedded:
        code, verbatim = ColumnCode(name, "text", encoder=dataset.embedded[name].code), False
    else:
        column = dataset.counted(name)
        code = _declared_code(name, column, facts)
        verbatim = isinstance(column, Categories) and column.verbatim
    return replace(
        code, reading=Reading(facts.missing_values, tuple(facts.replace.items()), verbatim)
    )


def declared_codes(dataset: Dataset) -> Codes:
    return tuple(declared_code(dataset, name) for name in dataset.columns)


def facts_behind(code: ColumnCode) -> ColumnFacts:
    """What makes a reader give other rows the kind and the categories that this code is for."""
    reading = code.reading
    return ColumnFacts(
        kind=code.kind,  # type: ignore[arg-type]
        categories=code.categories or None,
        missing_values=reading.missing_values,
        replace=dict(reading.replace),
        verbatim=reading.verbatim if code.kind == "category" else None,
    )


def _fill_numbers(
    inputs: NDArray[np.float32], code: ColumnCode, values: NDArray[np.float32]
) -> None:
    """`inputs` has a row for each of the column's."""
    inputs[0], is_missing = _scaled(code, values), np.isnan(values)
    if code.flags_missing:
        inputs[1] = is_missing
    if code.knots:
        place = (np.clip(inputs[0], -REACH, REACH) + REACH) * ((code.knots - 1) / (2 * REACH))
        inputs[-code.knots :] = np.maximum(1 - np.abs(place - np.arange(code.knots)[:, None]), 0)


def _of_columns(dataset: Dataset, codes: Codes) -> NDArray[np.float32]:
    starts = np.cumsum([0, *(code.width for code in codes)])
    check_size(len(dataset), int(starts[-1]))
    columns = [dataset.columns[code.name] for code in codes]
    slots = {
        i: slots_of(codes[i], column)
        for i, column in enumerate(columns)
        if isinstance(column, Categories)
    }
    features = np.empty((len(dataset), starts[-1]), np.float32)
    for first in range(0, len(dataset), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        # It is written by column, while in cache.
        block = np.zeros(features[rows].shape[::-1], np.float32)
        for index, (code, column, start) in enumerate(zip(codes, columns, starts, strict=False)):
            own = block[start : start + code.width]
            if isinstance(column, Numbers):
                _fill_numbers(own, code, column.values[rows])
            elif isinstance(column, Categories):
                own[slots[index][rows], np.arange(len(block.T))] = 1
            else:
                own[:] = TEXT_WEIGHT * dataset.embedded[code.name].features[rows].T
        features[rows] = block.T
    return features


def unscaled(dataset: Dataset, encoding: Encoding) -> NDArray[np.float32]:
    """Every row's features before `encoding.scaling`. It may be the encoder's own array."""
    if encoding.encoder:
        return dataset.embedded[IMAGES].features
    if dataset.array is None:
        return _of_columns(dataset, encoding.columns)
    features = np.array(dataset.array, np.float32, order="C")
    if dataset.holds_bytes and encoding.scaling:
        features /= 255
    elif dataset.holds_bytes:
        # Runs of formats 1 and 2 have no scaling, and took MNIST's for all images.
        features -= MNIST_MEAN * 255
        features /= MNIST_STD * 255
    return features


def scaled(features: NDArray[np.float32], encoding: Encoding) -> NDArray[np.float32]:
    """In place, unless the features are an encoder's."""
    scaling = encoding.scaling
    if scaling is None or scaling == Scaling(1.0):
        return features
    centre = np.array(scaling.centre or [0], np.float32)[:, None]
    by_centre = features.reshape(len(features), len(centre), -1)
    by_centre = np.subtract(by_centre, centre, out=None if encoding.encoder else by_centre)
    by_centre *= np.float32(scaling.scale)
    return np.asarray(by_centre.reshape(features.shape))


def encode(dataset: Dataset, encoding: Encoding) -> NDArray[np.float32]:
    """Every row's features. Guarantee: a row's features depend on that row and `encoding` alone."""
    return scaled(unscaled(dataset, encoding), encoding)


def encode_labels(dataset: Dataset, encoding: Encoding) -> np.ndarray:
    """Every row's label, as its task takes it."""
    if dataset.targets is None or encoding.label is None:
        return dataset.labels.codes.astype(np.int64)
    values = dataset.targets.values.astype(float)
    if dataset.event_name:
        times = np.clip(values / Survival.unit_of(encoding.label), _SHORTEST_TIME, _LARGEST_LABEL)
        return np.asarray(np.where(dataset.labels.codes == 1, times, -times), np.float32)
    at_zero, unit = Regression.unit_of(encoding.label)
    return np.asarray(
        np.clip((values - at_zero) / unit, -_LARGEST_LABEL, _LARGEST_LABEL), np.float32
    )
