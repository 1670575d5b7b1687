"""From columns to the numbers that the model sees. An encoder holds only public or paid-for facts."""

import hashlib
import math
from datetime import date

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Categories, Column, Dataset, Numbers, check_size
from fldp_audit.data.tables.dates import days_of
from fldp_audit.schema.codes import HASH_BUCKETS, HASHED_SLOTS, REACH, Codes, ColumnCode
from fldp_audit.study import ColumnFacts

_PIXEL_MEAN, _PIXEL_SPREAD = 0.1307 * 255, 0.3081 * 255  # MNIST's, as constants for all images
_ROWS_AT_ONCE = 8192


def buckets_of(column: Categories) -> NDArray[np.int64]:
    """Each row's hash bucket. Buckets stand in for category names, which are never released."""
    digests = (hashlib.blake2b(key.encode(), digest_size=4).digest() for key in [*column.keys, ""])
    return np.array([int.from_bytes(digest) % HASH_BUCKETS for digest in digests])[column.codes]


def _slots(code: ColumnCode, column: Categories) -> NDArray[np.int32]:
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
        scaled = (np.clip(values.astype(float), low, high) - (low + high) / 2) * (
            2 * REACH / (high - low)
        )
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


def declared_codes(dataset: Dataset) -> Codes:
    """Codes that look at no row. What is not declared is compressed or hashed."""
    return tuple(
        _declared_code(name, column, dataset.facts.get(name, ColumnFacts()))
        for name, column in dataset.columns.items()
    )


def encode(dataset: Dataset, codes: Codes) -> NDArray[np.float32]:
    """Every row's features. Guarantee: a row's features depend on that row and `codes` alone."""
    if dataset.array is not None:
        features = np.array(dataset.array, np.float32, order="C")
        if dataset.array.dtype == np.uint8 and dataset.array.ndim == 4:
            features -= _PIXEL_MEAN
            features /= _PIXEL_SPREAD
        return features

    starts = np.cumsum([0, *(code.width for code in codes)])
    check_size(len(dataset), int(starts[-1]))
    columns = [dataset.columns[code.name] for code in codes]
    slots = {
        i: _slots(codes[i], column)
        for i, column in enumerate(columns)
        if isinstance(column, Categories)
    }
    features = np.empty((len(dataset), starts[-1]), np.float32)
    for first in range(0, len(dataset), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        block = np.zeros(
            features[rows].shape[::-1], np.float32
        )  # written by column, while in cache
        for index, (code, column, start) in enumerate(zip(codes, columns, starts, strict=False)):
            if isinstance(column, Numbers):
                block[start] = _scaled(code, column.values[rows])
                if code.flags_missing:
                    block[start + 1] = np.isnan(column.values[rows])
            else:
                block[start + slots[index][rows], np.arange(len(block.T))] = 1
        features[rows] = block.T
    return features
