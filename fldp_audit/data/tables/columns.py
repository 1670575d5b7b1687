"""From cells to typed columns. What could be read in two ways is refused, with its row and column."""

from functools import cached_property
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.data.dataset import Categories, Column, Numbers
from fldp_audit.data.tables.cells import Cells, as_text
from fldp_audit.data.tables.dates import DateTexts, Order
from fldp_audit.data.tables.numbers import Mark, NumberTexts
from fldp_audit.study import ColumnFacts

_MISSING = pa.array(
    ["", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "-", "--", "–", "—", "."]
)
_YES, _NO = {"yes", "y", "true", "t"}, {"no", "n", "false", "f"}
_LARGEST = float(np.finfo(np.float32).max)
_SAMPLE = 2000


def category_keys(texts: pa.Array) -> pa.Array:
    """Texts as they are compared: `Site A `, `site a` and `SITE  A` are one, and so are 1 and 1.0."""
    folded = pc.utf8_lower(pc.utf8_normalize(pc.utf8_trim(texts, ' "\t\xa0'), "NFKC"))
    spaced = pc.utf8_trim_whitespace(pc.replace_substring_regex(folded, r"\s+", " "))
    return pc.replace_substring_regex(spaced, r"^(-?\d+)[.,]0{1,2}$", r"\1")


def keys_of(texts: list[str] | tuple[str, ...]) -> list[str]:
    return list(category_keys(pa.array(texts, pa.string())).to_pylist())


def categories_of(cells: pa.ChunkedArray) -> Categories:
    """Sorted by key, so that the codes do not depend on the order of the rows."""
    texts = as_text(cells).combine_chunks().dictionary_encode()
    keys = category_keys(texts.dictionary)
    keys = pc.if_else(pc.is_in(keys, _MISSING), None, keys)
    distinct = keys.drop_null().unique()
    # Shorter first among whole numbers, so that 2 comes before 10.
    width = pc.if_else(pc.utf8_is_digit(distinct), pc.utf8_length(distinct), 2**30)
    order = pc.sort_indices(
        pa.table([width, distinct], ["w", "k"]), [("w", "ascending"), ("k", "ascending")]
    )
    distinct = distinct.take(order)
    codes = np.asarray(pc.index_in(keys, distinct).fill_null(-1))[np.asarray(texts.indices)]
    return Categories(
        codes, texts.dictionary.take(pc.index_in(distinct, keys)).to_pylist(), distinct.to_pylist()
    )


class _Texts:
    """One text column, with the work done once for each distinct text."""

    def __init__(self, cells: pa.ChunkedArray) -> None:
        encoded = as_text(cells).combine_chunks().dictionary_encode()
        self.distinct, self.index = (
            pc.utf8_trim(encoded.dictionary, '"'),
            np.asarray(encoded.indices),
        )
        self.present = ~np.asarray(pc.is_in(pc.utf8_lower(self.distinct), _MISSING))
        self.counts = np.bincount(self.index, minlength=len(self.distinct))

    def mostly(self, fitting: NDArray[np.bool_]) -> bool:
        return bool(self.counts[fitting].sum() > 0.5 * self.counts[self.present].sum())

    def first_row(self, flagged: NDArray[np.bool_]) -> int | None:
        flagged = flagged & self.present
        return int(flagged[self.index].argmax()) if flagged.any() else None


class ColumnReader:
    def __init__(
        self, cells: Cells, decimal: Mark | None = None, date_order: Order | None = None
    ) -> None:
        self.cells, self.decimal, self.date_order = cells, decimal, date_order

    @cached_property
    def _marks_in_file(self) -> set[Mark]:
        samples = (as_text(cells.slice(0, _SAMPLE)).unique() for cells in self._text_columns())
        return set().union(*(NumberTexts(sample).settled_marks() for sample in samples))

    def _text_columns(self) -> list[pa.ChunkedArray]:
        return [cells for cells in self.cells.columns.values() if pa.types.is_string(cells.type)]

    def _plain_numbers(self, cells: pa.ChunkedArray) -> NDArray[np.float64] | None:
        """The common case, at the speed of a cast."""
        if pa.types.is_string(cells.type):
            if self.decimal == "comma" or self.cells.delimiter == ";":
                return None  # a point may group thousands here
            cells = pc.if_else(pc.is_in(cells, pa.array(["", "?", "NA"])), None, cells)
        elif not (
            pa.types.is_integer(cells.type)
            or pa.types.is_floating(cells.type)
            or pa.types.is_decimal(cells.type)
        ):
            return None
        try:
            return np.asarray(cells.cast(pa.float64(), safe=False))
        except pa.ArrowInvalid:
            return None

    def _mark(self, name: str, texts: _Texts, numbers: NumberTexts) -> Mark:
        """Other cells may settle how to read "1,234", but their absence must then lead to a refusal.

        If it led to another reading, one private cell would change every row's features.
        """
        if self.decimal:
            return self.decimal
        fits_both = numbers.fits["point"] & numbers.fits["comma"]
        with_point, with_comma = (
            texts.first_row(fits_both & numbers.holding(each)) for each in ".,"
        )
        row = with_point if with_comma is None else with_comma
        if row is None:  # if cells need both marks, the rarer kind is then reported as wrong
            return max(numbers.fits, key=lambda mark: texts.counts[numbers.fits[mark]].sum())
        marks = numbers.settled_marks()
        # Except between semicolons, a lone point is always a decimal point.
        if with_point is not None and self.cells.delimiter != ";":
            marks.add("point")
        if with_comma is not None or self.cells.delimiter == ";":
            marks |= self._marks_in_file
        if len(marks) == 1:
            return marks.pop()
        raise self.cells.refuse(
            row,
            name,
            "may have decimals or thousands. Say which with --decimal point or --decimal comma.",
        )

    def _dates(self, name: str, texts: _Texts, dates: DateTexts) -> NDArray[np.float64]:
        orders: tuple[Order, ...] = (self.date_order,) if self.date_order else get_args(Order)
        readings = sorted(
            (dates.values(order) for order in orders), key=lambda days: np.isnan(days).sum()
        )
        best, other = readings[0], readings[-1]
        row = texts.first_row(best != other)
        if row is not None and not np.isnan(other[texts.present]).any():
            raise self.cells.refuse(
                row,
                name,
                "may be day first or month first. Say which with --date-order day-first or"
                " month-first.",
            )
        return best

    def _complete(
        self, name: str, texts: _Texts, values: NDArray[np.float64], what: str
    ) -> NDArray[np.float64]:
        row = texts.first_row(np.isnan(values))
        if row is not None:
            raise self.cells.refuse(
                row,
                name,
                f"is not {what} like the rest. Mend it, leave the column out with --drop, "
                'or give it kind = "category" in the study file.',
            )
        return np.asarray(values[texts.index])

    def _numbers(self, name: str, values: NDArray[np.float64]) -> Numbers:
        too_large = np.abs(values) > _LARGEST
        if too_large.any():
            raise self.cells.refuse(int(too_large.argmax()), name, "is infinite or too large.")
        return Numbers(values.astype(np.float32))

    def _yes_no(self, name: str, categories: Categories) -> Numbers:
        for code, key in enumerate(categories.keys):
            if key not in _YES | _NO | {"0", "1"}:
                raise self.cells.refuse(
                    int((categories.codes == code).argmax()), name, "is not yes or no."
                )
        values = np.array([*(key in _YES | {"1"} for key in categories.keys), np.nan], np.float32)
        return Numbers(values[categories.codes], "yes/no")

    def read(self, name: str, facts: ColumnFacts) -> Column:
        cells = self.cells.columns[name]
        kind = "category" if facts.categories else facts.kind
        if kind in (None, "number") and (plain := self._plain_numbers(cells)) is not None:
            return self._numbers(name, plain)
        if kind in (None, "number", "date"):
            texts = _Texts(cells)
            if kind != "date":
                numbers = NumberTexts(texts.distinct)
                if kind or texts.mostly(numbers.fits["point"] | numbers.fits["comma"]):
                    values = numbers.values(self._mark(name, texts, numbers))
                    return self._numbers(name, self._complete(name, texts, values, "a number"))
            dates = DateTexts(texts.distinct)
            if kind or any(
                texts.mostly(~np.isnan(dates.values(order))) for order in get_args(Order)
            ):
                days = self._complete(name, texts, self._dates(name, texts, dates), "a date")
                return Numbers(days.astype(np.float32), "date")
        categories = categories_of(cells)
        if kind == "yes/no" or (
            kind is None and categories.keys and {*categories.keys} <= _YES | _NO
        ):
            return self._yes_no(name, categories)
        return categories
