"""Model inputs read back as a table's cells, by what the real rows' cells were turned into."""

from abc import ABC, abstractmethod

import numpy as np

from fldp_audit.attacks.reconstruction.domain import Field
from fldp_audit.common.arrays import Floats, Indices, Mask
from fldp_audit.data.dataset import Categories, Column, Numbers
from fldp_audit.data.tables.dates import date_of

TOLERANCE = 0.319  # in standard deviations, as in TabLeak
_IDENTIFIES = 0.9  # the share of a slot's rows that one value must have
_MISSING = "missing"
_LONGEST_CELL = 40


class Cells(ABC):
    """One column. Its values are numbers or codes, and NaN is missing. Inputs are whole records, unscaled."""

    tolerance = 0.0

    @abstractmethod
    def own(self, rows: Indices) -> Floats: ...

    @abstractmethod
    def read(self, inputs: np.ndarray) -> Floats: ...

    @abstractmethod
    def _text(self, value: float) -> str: ...

    def text(self, value: float) -> str:
        return _MISSING if np.isnan(value) else self._text(value)

    def agree(self, ours: Floats, theirs: Floats) -> Mask:
        """For each pair."""
        is_near: Mask = np.abs(ours[:, None] - theirs) <= self.tolerance
        return is_near | (np.isnan(ours)[:, None] & np.isnan(theirs))


class _CategoryCells(Cells):
    """A slot that several values share reads as a negative code of its own, which no row has."""

    def __init__(self, field: Field, column: Categories, rows: Indices, inputs: np.ndarray) -> None:
        self._field, self._column = field, column
        hot = inputs[:, field.inputs]
        slots = np.where(hot.max(axis=1) > 0.5, hot.argmax(axis=1), -1)
        self._values, self._sharing = -1.0 - np.arange(field.code.width), []
        for slot in range(field.code.width):
            values, counts = np.unique(self.own(rows[slots == slot]), return_counts=True)
            self._sharing.append(len(values))
            if len(values) and counts.max() >= _IDENTIFIES * counts.sum():
                self._values[slot] = values[counts.argmax()]

    def own(self, rows: Indices) -> Floats:
        codes = self._column.codes[rows]
        return np.where(codes < 0, np.nan, codes)

    def read(self, inputs: np.ndarray) -> Floats:
        return np.asarray(self._values[inputs[:, self._field.inputs].argmax(axis=1)])

    def _text(self, value: float) -> str:
        if value >= 0:
            return self._column.names[int(value)][:_LONGEST_CELL]
        sharing = self._sharing[-1 - int(value)]
        return f"one of {sharing:,} values" if sharing else "another value"


class _NumberCells(Cells):
    """Values that were clipped to one input read as the middle one of them."""

    def __init__(self, field: Field, column: Numbers, rows: Indices, inputs: np.ndarray) -> None:
        self._field, self._column, values = field, column, column.values[rows].astype(float)
        self._is_answer, is_given = field.code.kind == "yes/no", np.isfinite(values)
        given = values[is_given]
        self._are_whole = bool((given % 1 == 0).all())
        if len(given) and not self._is_answer:
            self.tolerance = TOLERANCE * float(given.std())
        # A missing answer has an input of its own, between no and yes.
        kept = is_given | (self._is_answer and not field.code.flags_missing)
        order = np.lexsort((values[kept], levels := inputs[kept, field.inputs.start]))
        self._levels, firsts, counts = np.unique(
            levels[order], return_index=True, return_counts=True
        )
        self._values = values[kept][order[firsts + counts // 2]]

    def own(self, rows: Indices) -> Floats:
        return self._column.values[rows].astype(float)

    def read(self, inputs: np.ndarray) -> Floats:
        own = inputs[:, self._field.inputs]
        if not len(self._levels):
            return np.full(len(own), np.nan)
        if self._is_answer:
            values = self._values[np.abs(own[:, :1] - self._levels).argmin(axis=1)]
        else:
            values = np.interp(own[:, 0], self._levels, self._values)
        is_missing = self._field.code.flags_missing and own[:, 1] > 0.5
        return np.where(is_missing, np.nan, values)

    def _text(self, value: float) -> str:
        if self._column.kind == "date":
            return date_of(round(value)).isoformat()
        if self._column.kind == "yes/no":
            return "yes" if value > 0.5 else "no"
        if self._are_whole:
            return str(round(value))
        return np.format_float_positional(value, 4, fractional=False, trim="-")


def cells_of(field: Field, column: Column, rows: Indices, inputs: np.ndarray) -> Cells:
    """Learned from these rows and their inputs."""
    if isinstance(column, Categories):
        return _CategoryCells(field, column, rows, inputs)
    return _NumberCells(field, column, rows, inputs)


def extremes(column: Column) -> list[int]:
    """The rows without which its least and greatest numbers could not be read."""
    if isinstance(column, Categories) or np.isnan(column.values).all():
        return []
    return [int(np.nanargmin(column.values)), int(np.nanargmax(column.values))]
