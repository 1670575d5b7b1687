"""A rectangle of cells under a header, whatever file it came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data.dataset import MAX_COLUMNS, check_size
from fldp_audit.data.tables.numbers import Mark

HEADER_SEARCH_ROWS = 100


def name_key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def as_text(cells: pa.ChunkedArray, decimal: Mark | None = None) -> pa.ChunkedArray:
    """Trimmed text, with "" for a missing cell. A number reads alike whatever its column's type."""
    text = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        is_whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
        whole = pc.if_else(is_whole, cells, None).cast(pa.int64(), safe=False)
        text = pc.coalesce(whole.cast(pa.string()), text)
    if decimal == "comma" and not pa.types.is_string(cells.type):
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.", r"\1,")
    return pc.utf8_trim_whitespace(text).fill_null("")


def is_blank(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
    blank = (
        pc.equal(as_text(cells), "")
        if pa.types.is_string(cells.type)
        else cells.is_null(nan_is_null=True)
    )
    return np.asarray(blank)


@dataclass(frozen=True)
class Cells:
    columns: dict[str, pa.ChunkedArray]
    row_numbers: NDArray[np.int64]  # as the user's editor shows them
    files: tuple[str, ...] = ()
    file_of_row: NDArray[np.int32] | None = None
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.row_numbers)

    def describe_row(self, row: int) -> str:
        file = 0 if self.file_of_row is None else self.file_of_row[row]
        return f"row {self.row_numbers[row]}" + (f" of {self.files[file]}" if self.files else "")

    def refuse(self, row: int, column: str, problem: str) -> Refusal:
        text = as_text(self.columns[column].slice(row, 1))[0].as_py()
        return Refusal(f"In {self.describe_row(row)}, column {column!r}: {text[:60]!r} {problem}")

    def find(self, name: str) -> str:
        """The column of that name, whatever its letter case and spacing."""
        for column in self.columns:
            if name_key(column) == name_key(name):
                return column
        raise unknown("column", name, list(self.columns)[:60])


def tidy(
    header: Sequence[str],
    columns: Sequence[pa.ChunkedArray],
    row_numbers: NDArray[np.int64],
    source: str | None,
    delimiter: str | None = None,
) -> Cells:
    """Cells without the rows and unnamed columns that are wholly empty."""
    if len(header) > MAX_COLUMNS:
        raise Refusal(f"The table has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    check_size(len(row_numbers), len(header))
    named = []
    for place, (name, cells) in enumerate(zip(header, columns, strict=True), start=1):
        if pa.types.is_nested(cells.type):
            raise Refusal(f"The column {name!r} holds lists or records, not single values.")
        if pa.types.is_dictionary(cells.type) or cells.type in (
            pa.large_string(),
            pa.string_view(),
        ):
            cells = cells.cast(pa.string())
        if name.strip() or not is_blank(cells).all():
            named.append((" ".join(name.split()) or f"column {place}", cells))
    repeated = [key for key, n in Counter(name_key(name) for name, _ in named).items() if n > 1]
    if repeated:
        raise Refusal(f"{source or 'The table'} has two columns named {repeated[0]!r}.")

    empty = np.arange(len(row_numbers))
    for index, (_, cells) in enumerate(named):
        if len(empty):
            empty = empty[is_blank(cells.take(empty) if index else cells)]
    if len(empty) == len(row_numbers):
        raise Refusal(f"{source or 'The table'} has no rows of data.")
    if len(empty):
        kept = np.delete(np.arange(len(row_numbers)), empty)
        named, row_numbers = [(name, cells.take(kept)) for name, cells in named], row_numbers[kept]
    return Cells(dict(named), row_numbers, (source,) if source else (), None, delimiter)


def _looks_numeric(text: str) -> bool:
    return text.strip().lstrip("+-").replace(".", "").replace(",", "").isdigit()


def find_header(rows: Sequence[Sequence[str]], source: str) -> int:
    """The first of the opening rows that is filled as the table is. Titles and notes are not."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if max(filled, default=0) < 2:
        raise Refusal(f"{source} holds no table: no row has two cells.")
    typical = float(np.median([count for count in filled if count > 1]))
    widest = max(filled)
    # One cell may be empty, above an index. A longer title has too few cells for that.
    enough = max(min(typical, widest - 1), 2)
    header = next(index for index, count in enumerate(filled) if count >= enough)
    if filled[header] < widest and rows[header][0].strip() and header + 1 < len(rows):
        below = rows[header + 1]
        if filled[header + 1] == widest and not any(map(_looks_numeric, below)):
            header += 1
    numeric = [cell.strip() for cell in rows[header] if _looks_numeric(cell)]
    counts_up = numeric == [str(place) for place in range(len(numeric))] and len(numeric) > 2
    if len(numeric) >= filled[header] / 2 and not counts_up:
        raise Refusal(
            f"Row {header + 1} of {source} holds numbers. Put column names above the data."
        )
    return header


def stack(tables: Sequence[Cells], decimal: Mark | None = None) -> Cells:
    """The rows of several files, whose columns may come in any order."""
    first, columns = tables[0], {}
    for table in tables:
        differing = set(map(name_key, table.columns)) ^ set(map(name_key, first.columns))
        if differing:
            raise Refusal(
                f"Only one of {first.files[0]} and {table.files[0]} has the column"
                f" {min(differing)!r}."
            )
    for name in first.columns:
        parts = [table.columns[table.find(name)] for table in tables]
        if len({part.type for part in parts}) > 1:
            parts = [as_text(part, decimal) for part in parts]
        columns[name] = pa.chunked_array([c for part in parts for c in part.chunks], parts[0].type)
    check_size(sum(map(len, tables)), len(columns))
    return Cells(
        columns,
        np.concatenate([table.row_numbers for table in tables]),
        tuple(table.files[0] for table in tables),
        np.repeat(np.arange(len(tables), dtype=np.int32), [len(table) for table in tables]),
        ";" if any(table.delimiter == ";" for table in tables) else first.delimiter,
    )
