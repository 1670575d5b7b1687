"""Columns that name a row or a person, which a model should never see."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.data.dataset import Categories, Column

_NAMING = re.compile(
    r"\b(id|ids|identifier|uuid|guid|ssn|mrn|nhs|iban|passport|email|e mail|phone|name|surname"
    r"|(patient|account|record|customer|row|case|serial|card) (no|nr|num|number))\b"
    r"|(patient|person|customer|user|subject|account|record)id$|^(index|unnamed 0)$"
    r"|^(patient|person|customer|user|subject|account|member)$"
)
_FEWEST_VALUES = 20


def identifier_reason(name: str, column: Column, cells: pa.ChunkedArray) -> str | None:
    """Why the column looks like an identifier, if it does."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().lower()
    is_named = bool(_NAMING.search(words))
    if isinstance(column, Categories):
        rows, distinct = int((column.codes >= 0).sum()), len(column.keys)
        nearly_unique = distinct > rows / 2 or distinct > max(rows / 5, 100)
    else:
        values = column.values[~np.isnan(column.values)]
        opening = values[:1000]
        if column.kind != "number" or not len(values) or (values != np.floor(values)).any():
            return None
        if not is_named and np.abs(opening).min() < 1e6 and len(np.unique(opening)) < len(opening):
            return None
        rows, distinct = len(values), min(pc.count_distinct(cells).as_py(), len(values))
        # Measurements may all differ too, but they do not count up or all have the same many digits.
        counts_up = np.ptp(values) < 3 * rows or (np.diff(values) > 0).all()
        nearly_unique = distinct >= rows * 0.99 and bool(counts_up or values.min() >= 1e6)
    if distinct < min(_FEWEST_VALUES, max(rows, 5)):
        return None
    if nearly_unique:
        return "its values are nearly as many as the rows"
    if is_named and distinct > min(rows / 50, 500):
        return "its name says so, and it has many different values"
    return None
