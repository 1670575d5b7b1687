"""Columns that name a row or a person, which a model should never see."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.data.dataset import Categories, Column
from fldp_audit.data.tables.categories import categories_of
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.texts import Texts

_PERSON = r"patient|pat|pt|person|customer|cust|user|u?subj|subject|participant|account|member"
_NUMBER = r"id|no|nr|nbr|num|number|code|key"
_PERSONS_NUMBER = re.compile(
    rf"^({_PERSON})$|\b({_PERSON}) ?({_NUMBER})\b|(patient|person|customer|user|subject|account)id$"
    r"|\b(pid|ssn|mrn|nhs|iban|passport)\b"
)
_PERSONS_NAME = re.compile(
    r"^((first|last|given|family|full|patient|customer) ?)?name$|\b(sur|fore)name\b"
)
_NAMING = re.compile(
    rf"\b(id|ids|identifier|uuid|guid|email|e mail|phone|name|(record|row|case|serial|card) ?({_NUMBER}))\b"
    r"|recordid$"
)
_SAVED_INDEX = re.compile(r"index|level 0|unnamed 0( \d)?|column 1|rownames?")
_SOMETHING_ELSE = re.compile(
    r"doctor|physician|surgeon|nurse|provider|ward|site|hospital|clinic|cent(re|er)|branch|product|drug|type"
)
# A column with fewer different values is no identifier, unless it has as few rows, and 5 or more.
_FEWEST_VALUES, _FEWEST_IN_SHORT_COLUMN = 20, 5
_OPENING_ROWS = 1000  # in which most measurements repeat, which spares counting all values
_KEYS_SAMPLED = 200  # for their shape
_LONG_NUMBER = 1e6  # few measurements have seven digits in every row
_NEARLY_ALL = 0.99  # of the rows; a few may have been entered twice
_WIDEST_RUN = 3  # times the rows: the span of running numbers, of which some were left out


def words_of(name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).strip().lower()


def is_named_as_identifier(name: str) -> bool:
    return any(each.search(words_of(name)) for each in (_PERSONS_NUMBER, _PERSONS_NAME, _NAMING))


def _are_serial(keys: list[str]) -> bool:
    """Like P0001 and P0002: one prefix, and then many digits."""
    shapes = {re.sub(r"\d", "0", key) for key in keys[:: max(len(keys) // _KEYS_SAMPLED, 1)]}
    return len(shapes) == 1 and bool(re.fullmatch(r"[^\W\d]+[-_]?0{4,}", shapes.pop()))


def _are_nearly_unique_texts(distinct: int, rows: int) -> bool:
    """Under two rows a value, or under five where there are more values than a usual list has."""
    return distinct > rows / 2 or distinct > max(rows / 5, 100)


def _are_many(distinct: int, rows: int) -> bool:
    """Under 50 rows a value, or over 500 values. It takes a telling name or shape besides."""
    return distinct > min(rows / 50, 500)


def identifier_reason(
    name: str, column: Column, cells: pa.ChunkedArray, margin: int = 0
) -> str | None:
    """Why the column looks like an identifier, if it does.

    With a `margin`, it must still look like one after any change to that many cells.
    """
    is_named, is_index = is_named_as_identifier(name), bool(_SAVED_INDEX.fullmatch(words_of(name)))
    if isinstance(column, Categories):
        rows, distinct = int((column.codes >= 0).sum()), len(column.keys) - 2 * margin
        nearly_unique = _are_nearly_unique_texts(distinct, rows)
    elif margin and not (is_named or is_index):
        return None
    else:
        values = column.values[~np.isnan(column.values)]
        opening = values[:_OPENING_ROWS]
        if column.kind != "number" or not len(values) or (values != np.floor(values)).any():
            return None
        repeats = len(np.unique(opening)) < len(opening)
        if not (is_named or is_index) and np.abs(opening).min() < _LONG_NUMBER and repeats:
            return None
        rows, distinct = len(values), min(pc.count_distinct(cells).as_py(), len(values))
        distinct -= margin
        # Measurements may all differ too, but they do not count up or all have the same many digits.
        counts_up = np.ptp(values) < _WIDEST_RUN * rows or (np.diff(values) > 0).all()
        are_long = values.min() >= _LONG_NUMBER
        nearly_unique = distinct >= rows * _NEARLY_ALL and bool(counts_up or are_long)
    if distinct < min(_FEWEST_VALUES, max(rows, _FEWEST_IN_SHORT_COLUMN)):
        return None
    if is_index and _are_many(distinct, rows):
        return "it seems to be the row numbers that a data frame was saved with"
    if nearly_unique:
        return "its values are nearly as many as the rows"
    if _are_many(distinct, rows):
        if is_named:
            return "its name says so, and it has many different values"
        if isinstance(column, Categories) and _are_serial(column.keys):
            return "its values are serial numbers"
    return None


def people_with_several_rows(cells: Cells, names: list[str]) -> tuple[str, str] | None:
    """Of the identifiers `names`, the one that best tells whose a row is if it repeats, and a remark."""

    def rank(name: str) -> int:
        """A person's number comes first. A name comes last, since two people may share it."""
        if _PERSONS_NUMBER.search(words_of(name)):
            return 0
        return 2 if _PERSONS_NAME.search(words_of(name)) else 1

    for name in sorted(names, key=rank):
        words = words_of(name)
        if _SAVED_INDEX.fullmatch(words) or (rank(name) == 1 and _SOMETHING_ELSE.search(words)):
            continue
        column = categories_of(Texts(cells.columns[name]))
        is_number = is_named_as_identifier(name) or (column.keys and _are_serial(column.keys))
        rows, distinct = int((column.codes >= 0).sum()), len(column.keys)
        if (
            rows > distinct >= _FEWEST_VALUES
            and is_number
            and identifier_reason(name, column, cells.columns[name])
        ):
            return name, f"It repeats: {rows:,} rows seem to be of {distinct:,} people."
        if rank(name) == 0 and rows == distinct:  # namesakes are then different people
            return None
    return None
