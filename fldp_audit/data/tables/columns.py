"""From cells to typed columns. What could be read in two ways is refused, with its row and column."""

from functools import cached_property
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.data.dataset import Categories, Column, Inference, Numbers
from fldp_audit.data.tables.cells import Cells, as_text
from fldp_audit.data.tables.dates import DateTexts, Order
from fldp_audit.data.tables.numbers import Mark, NumberTexts
from fldp_audit.study import ColumnFacts

_MISSING = pa.array(
    ["", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "-", "--", "–", "—", "."]
)
_YES, _NO = {"yes", "y", "true", "t"}, {"no", "n", "false", "f"}
_LARGEST = float(np.finfo(np.float32).max)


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

    def rows(self, flagged: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray((flagged & self.present)[self.index])

    def first_row(self, flagged: NDArray[np.bool_]) -> int | None:
        flagged = flagged & self.present
        return int(flagged[self.index].argmax()) if flagged.any() else None


class ColumnReader:
    """It notes each choice that it makes from the cells in `inferences`, with the rows behind it.

    Guarantee: two tables that are read in different ways differ in all the evidence of one inference.
    """

    def __init__(
        self, cells: Cells, decimal: Mark | None = None, date_order: Order | None = None
    ) -> None:
        self.cells, self.decimal, self.date_order = cells, decimal, date_order
        self.inferences: list[Inference] = []

    def _infer(self, name: str, evidence: NDArray[np.bool_], choice: str, remedy: str) -> None:
        doubt = self.cells.refuse(
            int(evidence.argmax()), name, f"is one of too few cells that {choice}. {remedy}"
        )
        self.inferences.append(Inference(evidence, str(doubt)))

    def _infer_kind(self, name: str, evidence: NDArray[np.bool_], kind: str) -> None:
        self._infer(
            name,
            evidence,
            f"make this a {kind} column, and the model's shape would give them away",
            "Mend it, leave the column out with --drop, or give its kind in the study file.",
        )

    @cached_property
    def _marks_in_file(self) -> dict[Mark, NDArray[np.bool_]]:
        """The rows that need each decimal mark, in any column."""
        found = {mark: np.zeros(len(self.cells), bool) for mark in get_args(Mark)}
        for cells in self.cells.columns.values():
            if pa.types.is_string(cells.type):
                texts = _Texts(cells)
                for mark, needing in NumberTexts(texts.distinct).needing().items():
                    found[mark] |= texts.rows(needing)
        return found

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
        needing = {mark: texts.rows(each) for mark, each in numbers.needing().items()}
        # Except between semicolons, a lone point is always a decimal point.
        if with_point is not None and self.cells.delimiter != ";":
            if with_comma is None and not needing["comma"].any():
                return "point"
            needing["point"] |= texts.rows(fits_both & numbers.holding("."))
        if sum(rows.sum() for rows in needing.values()) < len(self.cells) / 2:
            needing = {mark: rows | self._marks_in_file[mark] for mark, rows in needing.items()}
        doubt = self.cells.refuse(
            row,
            name,
            "may have decimals or thousands. Say which with --decimal point or --decimal comma.",
        )
        marks = [mark for mark, rows in needing.items() if rows.any()]
        if len(marks) != 1:
            raise doubt
        self.inferences.append(Inference(needing[marks[0]], str(doubt)))
        return marks[0]

    def _dates(self, name: str, texts: _Texts, dates: DateTexts) -> NDArray[np.float64]:
        orders: tuple[Order, ...] = (self.date_order,) if self.date_order else get_args(Order)
        readings = sorted(
            (dates.values(order) for order in orders), key=lambda days: np.isnan(days).sum()
        )
        best, other = readings[0], readings[-1]
        row = texts.first_row((best != other) & ~np.isnan(best + other))
        if row is not None:
            doubt = self.cells.refuse(
                row,
                name,
                "may be day first or month first. Say which with --date-order day-first or"
                " month-first.",
            )
            if not (settling := texts.rows(np.isnan(other))).any():
                raise doubt
            self.inferences.append(Inference(settling, str(doubt)))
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

    def _as_numbers(self, name: str, texts: _Texts, numbers: NumberTexts) -> Numbers:
        values = numbers.values(self._mark(name, texts, numbers))
        return self._numbers(name, self._complete(name, texts, values, "a number"))

    def _as_dates(self, name: str, texts: _Texts, dates: DateTexts) -> Numbers:
        days = self._complete(name, texts, self._dates(name, texts, dates), "a date")
        return Numbers(days.astype(np.float32), "date")

    def _of_unknown_kind(self, name: str, texts: _Texts) -> Column:
        """Numbers need no evidence, since an empty column is read as numbers too."""
        numbers = NumberTexts(texts.distinct)
        is_number = numbers.fits["point"] | numbers.fits["comma"]
        if texts.mostly(is_number) or not texts.present.any():
            return self._as_numbers(name, texts, numbers)
        dates = DateTexts(texts.distinct)
        day_first, month_first = (~np.isnan(dates.values(order)) for order in get_args(Order))
        if texts.mostly(day_first) or texts.mostly(month_first):
            self._infer_kind(name, texts.rows(texts.present), "date")
            return self._as_dates(name, texts, dates)
        is_answer = np.asarray(pc.is_in(category_keys(texts.distinct), pa.array(_YES | _NO)))
        categories = categories_of(self.cells.columns[name])
        if not texts.rows(~is_answer).any():
            self._infer_kind(name, texts.rows(texts.present), "yes/no")
            return self._yes_no(name, categories)
        other_kinds = is_answer, is_number, day_first, month_first
        for fits_other in [each for each in other_kinds if each.any()] or other_kinds[:1]:
            self._infer_kind(name, texts.rows(~fits_other), "category")
        return categories

    def read(self, name: str, facts: ColumnFacts) -> Column:
        cells = self.cells.columns[name]
        kind = "category" if facts.categories else facts.kind
        if kind in (None, "number") and (plain := self._plain_numbers(cells)) is not None:
            return self._numbers(name, plain)
        if kind == "category":
            return categories_of(cells)
        if kind == "yes/no":
            return self._yes_no(name, categories_of(cells))
        texts = _Texts(cells)
        if kind == "number":
            return self._as_numbers(name, texts, NumberTexts(texts.distinct))
        if kind == "date":
            return self._as_dates(name, texts, DateTexts(texts.distinct))
        return self._of_unknown_kind(name, texts)
