"""From cells to typed columns. What could be read in two ways is refused, with its row and column."""

from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.common.arrays import Indices, Mask
from fldp_audit.data.dataset import Categories, Column, Inference, Note, Numbers, Prose
from fldp_audit.data.tables.ambiguity import Ambiguity
from fldp_audit.data.tables.categories import ANSWERS, mixes_letters, read_categories
from fldp_audit.data.tables.cells import Cells, Source, as_text, holds
from fldp_audit.data.tables.dates import DateTexts, date_of, days_of
from fldp_audit.data.tables.kinds import PADDED, Kinds
from fldp_audit.data.tables.numbers import NumberTexts
from fldp_audit.data.tables.texts import Texts, is_among
from fldp_audit.study import ColumnFacts, DataOptions, Mark, name_key

_LARGEST = float(np.finfo(np.float32).max)
_CENTURY = 36_525  # days
_NEAR_FUTURE, _LIFETIME = 10 * 365, 60 * 365


def _may_be_padded(cells: pa.ChunkedArray) -> bool:
    """Whether a cell starts with 0 and another digit. It reads the raw bytes, for speed."""
    for chunk in cells.chunks:
        _, offsets, data = chunk.buffers()
        if data is not None and data.size:
            bounds = np.frombuffer(offsets, np.int32)[chunk.offset : chunk.offset + len(chunk) + 1]
            raw, starts = np.frombuffer(data, np.uint8), bounds[:-1][np.diff(bounds) > 1]
            if ((raw[starts] == ord("0")) & (raw[starts + 1] - ord("0") < 10)).any():
                return True
    return False


class ColumnReader:
    """It keeps each choice that it makes from the cells in `inferences`, with the rows behind it.

    Guarantee: two tables that are read in different ways differ in all the evidence of one inference.
    """

    def __init__(self, cells: Cells, options: DataOptions | None = None) -> None:
        self.cells, self._options = cells, options or DataOptions()
        self._latest = self._options.latest_date or date.today()
        self._kept = set(map(name_key, self._options.keep))
        self.inferences: list[Inference] = []
        self.notes: list[Note] = []

    def _infer_kind(self, name: str, evidence: Indices, kind: str) -> None:
        problem = (
            f"is one of too few cells that make this a {kind} column, and the model's shape would"
            " give them away. Mend it, give it with --missing if it stands for no value, leave the"
            " column out with --drop, or give its kind in the study file."
        )
        doubt = self.cells.refuse(int(evidence[0]), name, problem)
        self.inferences.append(Inference(evidence, str(doubt)))

    def _rows_needing(self, mark: Mark) -> Mask:
        """The rows in which any column has a number that only this decimal mark can read."""
        found = np.zeros(len(self.cells), bool)
        for cells in self.cells.columns.values():
            if pa.types.is_string(cells.type) and holds(cells, b"," if mark == "comma" else b"."):
                texts = Texts(cells)
                found[texts.rows(NumberTexts(texts.distinct).needing()[mark])] = True
        return found

    @cached_property
    def _needing_comma(self) -> Mask:
        return self._rows_needing("comma")

    @cached_property
    def _needing_point(self) -> Mask:
        return self._rows_needing("point")

    def _needing(self, mark: Mark, rows: slice) -> Mask:
        needing = self._needing_comma if mark == "comma" else self._needing_point
        return needing[rows]

    def _point_may_group(self, source: Source, rows: slice) -> bool:
        """Whether 1.234 could be over a thousand, as it can where decimal commas are usual."""
        if source.facts.decimal:
            return source.facts.decimal == "comma"
        if source.delimiter in (",", ";", None):
            return source.delimiter == ";"
        return bool(self._needing_comma[rows].any())

    @cached_property
    def _points_are_decimal(self) -> bool:
        return not any(self._point_may_group(*part) for part in self.cells.parts)

    def _plain_numbers(self, name: str, facts: ColumnFacts) -> NDArray[np.float64] | None:
        """The common case, at the speed of a cast."""
        cells = self.cells.columns[name]
        if facts.replace or (name in self.cells.typed_categories and not facts.kind):
            return None
        if pa.types.is_string(cells.type):
            if not self._points_are_decimal or (not facts.kind and _may_be_padded(cells)):
                return None
            if pc.any(is_missing := pc.is_in(cells, pa.array(["", "?", "NA"]))).as_py():
                cells = pc.if_else(is_missing, None, cells)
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

    def _settled(
        self, name: str, texts: Texts, ambiguity: Ambiguity, what: str
    ) -> NDArray[np.float64]:
        odd = texts.rows(np.isnan(np.fmax(*ambiguity.readings.values())))
        if len(odd):
            text = texts.distinct[texts.index[odd[0]]].as_py()[:60]
            raise self.cells.refuse(
                int(odd[0]),
                name,
                f"is not {what} like others. If it stands for no value, give --missing {text!r},"
                " which is published like every setting."
                f' Else mend it or use --drop, or under [columns."{name}"] in the study file give'
                " what to `replace` it with, or its `kind`.",
            )
        values, inferences = ambiguity.read(self.cells, name, texts)
        self.inferences += inferences
        return values

    def _numbers(self, name: str, values: NDArray[np.float64], facts: ColumnFacts) -> Numbers:
        if facts.missing_values:
            codes = NumberTexts(pa.array(facts.missing_values, pa.string()))
            is_code = np.isin(values, np.fmin(*map(codes.values, get_args(Mark))))
            is_code |= np.isinf(values) & is_among(pa.array(["inf"]), facts.missing_values)
            values = np.where(is_code, np.nan, values)
        too_large = np.abs(values) > _LARGEST
        if too_large.any():
            problem = "is infinite or too large. Mend it, or give it with --missing."
            raise self.cells.refuse(int(too_large.argmax()), name, problem)
        return Numbers(values.astype(np.float32))

    def _refuse_mixed_units(
        self, name: str, texts: Texts, numbers: NumberTexts, facts: ColumnFacts
    ) -> None:
        """Zero is zero in any unit, and an amount of money may be written without its sign."""
        is_zero = np.asarray(pc.match_substring_regex(numbers.texts, r"^[-0.,]*$"))
        counted = numbers.is_number & texts.present & ~is_zero
        units = numbers.units.filter(counted).unique().to_pylist()
        named = [unit for unit in units if unit]
        is_money = not (numbers.has_letters.any() or "%" in named)
        # Letters may as well make a category, so with those the kind must be declared too.
        is_vouched_for = name_key(name) in self._kept and (
            facts.kind or not numbers.has_letters.any()
        )
        if len(named if is_money else units) > 1 and not is_vouched_for:
            ranked = sorted(units, key=lambda unit: texts.counts[numbers.in_unit(unit)].sum())
            rare, common = (
                int(texts.rows(counted & numbers.in_unit(ranked[i]))[0]) for i in (0, -1)
            )
            raise self.cells.refuse(
                rare,
                name,
                f"is not in the unit of {texts.distinct[texts.index[common]].as_py()!r} in"
                f" {self.cells.describe_row(common)}. Write all in one unit. If the numbers are on"
                " one scale as they stand, give --keep for the column"
                + (
                    ', and kind = "number" in the study file.' if numbers.has_letters.any() else "."
                ),
            )
        if named:
            self.notes.append(Note(f"The unit {named[0]} is left off its numbers.", name))

    def _as_numbers(
        self, name: str, texts: Texts, numbers: NumberTexts, facts: ColumnFacts
    ) -> Numbers:
        with_point = numbers.holding(".")
        ambiguity = Ambiguity(
            option="decimal",
            question="have decimals or thousands",
            readings={mark: numbers.values(mark) for mark in get_args(Mark)},
            presumed=lambda source, rows: with_point & (not self._point_may_group(source, rows)),
            in_other_columns=self._needing,
        )
        values = self._settled(name, texts, ambiguity, "a number")
        self._refuse_mixed_units(name, texts, numbers, facts)
        return self._numbers(name, values, facts)

    def _as_dates(self, name: str, texts: Texts, dates: DateTexts) -> Numbers:
        ambiguity = Ambiguity(
            option="date_order",
            question="be day first or month first",
            readings=dates.readings,
            presumed=lambda *_: dates.is_dotted,
        )
        days = self._settled(name, texts, ambiguity, "a date")
        rows = texts.rows(dates.has_short_year)
        if len(rows) and not self._options.latest_date:
            # Births fill the last century. Dates that only touch its far end are rather yet to come.
            ahead = days[rows] + _CENTURY - days_of(self._latest)
            remedy = "Give the last day that such a date may be with --latest-date."
            if (
                ahead.min() < _NEAR_FUTURE
                and not ((ahead > _NEAR_FUTURE) & (ahead < _LIFETIME)).any()
            ):
                problem = f"may be in {date_of(days[rows].min()).year} or a century later. {remedy}"
                raise self.cells.refuse(int(rows[ahead.argmin()]), name, problem)
            first, last = (date_of(each).year for each in (days[rows].min(), days[rows].max()))
            self.notes.append(
                Note(f"Years of two digits are read as {first} to {last}. {remedy}", name)
            )
        return Numbers(days.astype(np.float32), "date")

    def _as_answers(self, name: str, texts: Texts, kinds: Kinds) -> Numbers:
        if len(odd := texts.rows(~kinds.is_answer)):
            problem = (
                "is not yes or no. Mend it, or give it with --missing if it stands for no value."
            )
            raise self.cells.refuse(int(odd[0]), name, problem)
        values = np.array([ANSWERS.get(key, np.nan) for key in kinds.keys.to_pylist()], np.float32)
        return Numbers(values[texts.index], "yes/no")

    def categories(self, name: str, texts: Texts, facts: ColumnFacts) -> Categories:
        categories, inferences = read_categories(self.cells, name, texts, facts)
        self.inferences += inferences
        return categories

    def _infer(self, name: str, texts: Texts, kinds: Kinds) -> str:
        kind, evidence = kinds.propose(is_typed_category=name in self.cells.typed_categories)
        for flagged in evidence:
            self._infer_kind(name, texts.rows(flagged), kind)
        if kind == "yes/no" and mixes_letters(set(kinds.keys.to_pylist())):
            problem = (
                "and the others may or may not be yes and no. Give their kind in the study file."
            )
            raise self.cells.refuse(int(texts.rows(texts.present)[0]), name, problem)
        if kind == "category" and kinds.are_dozens_of_figures and name_key(name) not in self._kept:
            is_padded = texts.matching(PADDED)
            raise self.cells.refuse(
                int(texts.rows(is_padded if is_padded.any() else kinds.is_figure)[0]),
                name,
                f"is one of {texts.present.sum():,} different values that may be codes, or may be"
                " numbers or dates in a spelling that is not known. Give --keep for the column to"
                " use them as categories, or give its kind in the study file, or write them plainly.",
            )
        return kind

    def texts(self, name: str, facts: ColumnFacts) -> Texts:
        cells = self.cells.columns[name]
        if pa.types.is_floating(cells.type) and any(e.facts.decimal for e in self.cells.sources):
            parts = (
                as_text(cells[rows], source.facts.decimal) for source, rows in self.cells.parts
            )
            cells = pa.chunked_array([chunk for part in parts for chunk in part.chunks])
        return Texts(cells, self._with_missing(facts))

    def _with_missing(self, facts: ColumnFacts) -> ColumnFacts:
        return replace(facts, missing_values=(*facts.missing_values, *self._options.missing))

    def prose(self, name: str, facts: ColumnFacts) -> Prose:
        texts = self.texts(name, facts)
        return Prose(pc.if_else(texts.present, texts.distinct, "").take(texts.index).to_pylist())

    def read(self, name: str, facts: ColumnFacts) -> Column:
        kind: str | None = "category" if facts.categories else facts.kind
        if kind in (None, "number") and (plain := self._plain_numbers(name, facts)) is not None:
            return self._numbers(name, plain, self._with_missing(facts))
        texts = self.texts(name, facts)
        kinds = Kinds(texts, self._latest, compact_dates=kind == "date")
        match kind or self._infer(name, texts, kinds):
            case "number":
                return self._as_numbers(name, texts, kinds.numbers, self._with_missing(facts))
            case "date":
                return self._as_dates(name, texts, kinds.dates)
            case "yes/no":
                return self._as_answers(name, texts, kinds)
        return self.categories(name, texts, facts)
