"""Which row names the columns, and which rows are no data. No record may be published as names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Note
from fldp_audit.data.tables.cells import Cells, Source, as_text, is_blank, tidy
from fldp_audit.data.tables.texts import MISSING
from fldp_audit.presentation.plain_text import counted
from fldp_audit.study import DataOptions, name_key

OPENING_ROWS = 100
_FOOTER_ROWS = 3

Rows = Sequence[Sequence[str]]

_STARTS_WITH_NUMBER = re.compile(r"[-+−<>$€£(]*\s*[.,]?\d")
_TOTAL = r"(?i)^((grand|sub) ?)?(totals?|totale|totaal|sum|summe|somme|gesamt|mean|average):?$"


def _shape(cell: str) -> str:
    """Alike for two identifiers, numbers or dates that are written in the same way."""
    return "0" if _STARTS_WITH_NUMBER.match(cell) else re.sub(r"\d+", "0", cell)


def _looks_like_data(row: Sequence[str], below: Rows, declared: Collection[str]) -> bool:
    """Whether as many cells are like those below them as are surely names.

    A text that is not among those below it proves nothing, since a record's may be rare.
    """
    numbers = [cell.strip() for cell in row if cell.strip().isdigit()]
    counts_up = len(numbers) > 2 and set(np.diff([int(each) for each in numbers])) == {1}
    if counts_up and int(numbers[0]) <= 1:  # a saved matrix, whose columns go by number
        return False
    names = list(map(name_key, row))
    below = [each for each in below if list(map(name_key, each)) != names]
    alike = unlike = 0
    for place, name in enumerate(names):
        cells = [name_key(each[place]) for each in below if place < len(each)]
        shapes = [_shape(cell) for cell in cells if cell not in MISSING]
        if name in MISSING:
            continue
        if name not in declared and _shape(name) in (shapes or ["0"]):
            alike += 1
        elif name in declared or shapes.count("0") > len(shapes) / 2:
            unlike += 1
    return alike >= max(unlike, 1)


def _first_full_row(rows: Rows) -> int:
    """The first row that is filled as the table is. Titles and notes are not."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    typical, widest = float(np.median([count for count in filled if count > 1])), max(filled)
    # One cell may be empty, above an index. A longer title has too few cells for that.
    enough = max(min(typical, widest - 1), 2)
    first = next(index for index, count in enumerate(filled) if count >= enough)
    while first + 1 < len(rows) and filled[first + 1] >= enough:
        is_short = filled[first] < filled[first + 1] == widest and rows[first][0].strip()
        is_title = is_short or rows[first][0].startswith("#")
        if not is_title or _looks_like_data(rows[first + 1], rows[first + 2 :], ()):
            break
        first += 1
    return first


@dataclass(frozen=True)
class Header:
    names: list[str]
    rows_above_data: int
    notes: tuple[Note, ...]

    @classmethod
    def find(cls, rows: Rows, source: Source, declared: Collection[str]) -> "Header":
        """From the opening rows. `declared` has the keys of names that the study itself gives."""
        full = [i for i, row in enumerate(rows) if sum(bool(cell.strip()) for cell in row) > 1]
        if not full and len(declared) == 1 and rows and [*map(name_key, rows[0])] == [*declared]:
            return cls(list(rows[0]), 1, ())  # a model of one column needs no other
        if not full:
            raise Refusal(f"There is no table in {source}: no row has two cells.")
        if source.facts.no_header:
            title = above_data = full[0]
            while title and len(rows[title - 1]) == len(rows[full[0]]):  # a row of one value
                title = above_data = title - 1
            names = [str(place + 1) for place in range(len(rows[full[0]]))]
        else:
            title = (source.facts.header_row or _first_full_row(rows) + 1) - 1
            if title >= len(rows):
                raise Refusal(f"--header-row is past the end of {source}.")
            names, above_data = list(rows[title]), title + 1
            if not source.facts.header_row and _looks_like_data(names, rows[above_data:], declared):
                raise Refusal(
                    f"Row {above_data} of {source} looks like a row of data, and as column names it"
                    " would be published. Give --no-header if the columns have no names, or"
                    f" --header-row {'with the row of the names' if title else '1 if these are the names'}."
                )
        skipped = sum(any(cell.strip() for cell in row) for row in rows[:title])
        note = Note(f"{counted(skipped, 'row')} above the table in {source} counted as a title.")
        return cls(names, above_data, (note,) if skipped else ())

    def cells(
        self,
        columns: Sequence[pa.ChunkedArray],
        row_numbers: np.ndarray,
        source: Source,
        options: DataOptions,
    ) -> Cells:
        names = self.names
        if source.facts.no_header:  # a separator at the end of each line makes no column
            names = [*names[:-1], "" if is_blank(columns[-1]).all() else names[-1]]
        cells = tidy(names, columns, row_numbers, source).noting(*self.notes)
        if not source.facts.no_header:
            cells = _without_repeated_header(cells)
        _refuse_totals(cells, options.keep)
        return cells


def _without_repeated_header(cells: Cells) -> Cells:
    """Files that were joined end to end have their header several times."""
    rows = np.arange(len(cells))
    for index, (name, column) in enumerate(cells.columns.items()):
        if len(rows):
            texts = as_text(column.take(rows) if index else column)
            rows = rows[np.asarray(pc.is_in(texts, pa.array([name, f"\ufeff{name}"])))]
    note = Note(f"The header of {cells.sources[0]} stands again in {counted(len(rows), 'row')}.")
    return cells.without(rows).noting(note) if len(rows) else cells


def _refuse_totals(cells: Cells, kept: Collection[str]) -> None:
    """A sum over all rows would count everyone a second time, which no guarantee covers."""
    for name, column in list(cells.columns.items())[:2]:
        if name_key(name) not in map(name_key, kept) and _is_total(column[-_FOOTER_ROWS:]).any():
            rows = np.flatnonzero(_is_total(column))
            if rows[0] >= len(cells) - _FOOTER_ROWS:  # as a value it would be in other rows too
                problem = (
                    "marks a row of totals. Remove it or, if it is a record, --keep the column."
                )
                raise cells.refuse(int(rows[0]), name, problem)


def _is_total(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(as_text(column), _TOTAL))
