"""Delimited text, workbooks, Parquet files and data frames, as cells."""

import csv
import io
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data.dataset import MAX_COLUMNS, check_size
from fldp_audit.data.tables.cells import HEADER_SEARCH_ROWS, Cells, find_header, tidy
from fldp_audit.data.tables.numbers import Mark

TEXT_SUFFIXES = ".csv", ".tsv", ".tab", ".txt", ".data"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"
TABLE_SUFFIXES = *TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".pq"

_DELIMITERS = "\t;|,"  # the comma comes last, since it may be the decimal mark
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # nearly any bytes are valid in the last
_OPENING_BYTES = 1 << 22


def _opening_rows(opening: str, delimiter: str) -> list[tuple[list[str], int]]:
    """The first rows, each with the number of the line on which it ends."""
    reader = csv.reader(
        io.StringIO(opening, newline=""), delimiter=delimiter, skipinitialspace=True
    )
    try:
        return [(row, reader.line_num) for row in islice(reader, HEADER_SEARCH_ROWS)]
    except csv.Error:
        return []


def _rows_that_agree(rows: list[tuple[list[str], int]]) -> int:
    return max(Counter(len(row) for row, _ in rows if len(row) > 1).values(), default=0)


def _parse(
    body: pa.Buffer, width: int, delimiter: str, first_row: int, source: str
) -> tuple[pa.Table, Any]:
    """All cells as text, and the number of each row."""
    irregular: list[tuple[int, list[str]]] = []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        cells = next(csv.reader([row.text], delimiter=delimiter, skipinitialspace=True), [])
        irregular.append((row.number - 1, cells))
        return "skip"

    names = [str(place) for place in range(width)]
    table = arrow_csv.read_csv(
        body,
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 23),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    places = np.delete(np.arange(len(table) + len(irregular)), [place for place, _ in irregular])
    mended = [(place, cells) for place, cells in irregular if "".join(cells).strip()]
    for place, cells in mended:
        # Empty cells past the last column are harmless; any other mismatch may shift values.
        if len(cells) < width or "".join(cells[width:]).strip():
            raise Refusal(
                f"Row {first_row + place} of {source} has {len(cells)} cells, but the header has"
                f" {width}."
            )
    if mended:
        rest = pa.table([[cells[at] for _, cells in mended] for at in range(width)], names)
        places = np.append(places, [place for place, _ in mended])
        table, places = pa.concat_tables([table, rest]).take(places.argsort()), np.sort(places)
    return table, places + first_row


def read_text(path: Path, header: list[str] | None = None) -> Cells:
    """Delimited text. With `header`, the file has none of its own."""
    matches = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1)
    match = min(matches, key=lambda each: each.encoding == "cp1252", default=None)
    if match is None:
        raise Refusal(f"{path.name} is not text in UTF-8, UTF-16 or Windows-1252.")
    if match.encoding == "cp1252" and not path.read_bytes().decode(errors="ignore").isascii():
        # Else one stray byte would change how the other rows are read.
        raise Refusal(f"{path.name} is partly UTF-8 and partly not. Save all of it as UTF-8.")
    content = str(match).encode()
    del match, matches
    opening = content[:_OPENING_BYTES].decode(errors="ignore")
    by_delimiter = {delimiter: _opening_rows(opening, delimiter) for delimiter in _DELIMITERS}
    delimiter = max(by_delimiter, key=lambda each: _rows_that_agree(by_delimiter[each]))
    rows = by_delimiter[delimiter]
    if header is None:
        skipped = find_header([row for row, _ in rows], path.name) + 1
        header = rows[skipped - 1][0]
    else:
        skipped = next(index for index, (row, _) in enumerate(rows) if len(row) == len(header))
    while (
        len(header) > 1
        and not header[-1].strip()
        and all(len(row) < len(header) for row, _ in rows[skipped:])
    ):
        header = header[:-1]
    if len(header) > MAX_COLUMNS:
        raise Refusal(f"{path.name} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
    check_size(content.count(b"\n"), len(header))
    lines = islice(io.StringIO(opening, newline=""), rows[skipped - 1][1] if skipped else 0)
    body = pa.py_buffer(content)[len("".join(lines).encode()) :]
    if not body.size:
        raise Refusal(f"{path.name} has no rows of data.")
    table, row_numbers = _parse(body, len(header), delimiter, skipped + 1, path.name)
    return tidy(header, table.columns, row_numbers, path.name, delimiter)


def _cell_text(cell: Any, decimal: Mark | None = None) -> str:
    """A typed number gets the declared mark, so that it reads the same beside cells of text."""
    if not isinstance(cell, float):
        return str(cell)
    text = str(int(cell)) if cell.is_integer() else str(cell)
    return text.replace(".", ",") if decimal == "comma" else text


def read_workbook(path: Path, sheet: str | None, decimal: Mark | None) -> Cells:
    workbook = CalamineWorkbook.from_path(path)
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if sheet is None:
        # A sheet of notes is no table, so it does not make the choice ambiguous.
        sheets = map(load, workbook.sheet_names)
        tables = [each.name for each in sheets if each.width > 1 and each.height > 2]
        if len(tables) > 1:
            raise Refusal(
                f"{path.name} has the sheets {', '.join(tables)}. Choose one with --sheet."
            )
        sheet = (tables or workbook.sheet_names)[0]
    if sheet not in workbook.sheet_names:
        raise unknown("sheet", sheet, workbook.sheet_names)
    rows = load(sheet).to_python(skip_empty_area=False)
    opening = [[_cell_text(cell) for cell in row] for row in rows[:HEADER_SEARCH_ROWS]]
    skipped = find_header(opening, path.name) + 1
    if skipped == len(rows):
        raise Refusal(f"{path.name} has no rows of data.")
    columns = [
        pa.chunked_array([[_cell_text(cell, decimal) for cell in cells]], pa.string())
        for cells in zip(*rows[skipped:], strict=True)
    ]
    return tidy(opening[skipped - 1], columns, np.arange(skipped, len(rows)) + 1, path.name)


def of_arrow(table: pa.Table, source: str | None = None) -> Cells:
    table = table.select(
        [i for i, n in enumerate(table.column_names) if not n.startswith("__index_level_")]
    )
    return tidy(table.column_names, table.columns, np.arange(len(table)) + 1, source)


def of_frame(frame: Any, decimal: Mark | None = None) -> Cells:
    """A pandas, Polars or Arrow table, or a dictionary of columns."""
    if hasattr(frame, "select_dtypes"):  # pandas, whose object columns may mix numbers and text
        frame = frame.rename(columns=str).reset_index(drop=True)
        for place in np.flatnonzero(frame.dtypes == "object"):
            texts = frame.iloc[:, place].map(partial(_cell_text, decimal=decimal), "ignore")
            frame.isetitem(place, texts.astype("string"))
    try:
        return of_arrow(pa.table(frame))
    except (pa.ArrowException, ValueError) as problem:
        raise Refusal(f"The data frame cannot be read: {problem}") from problem


def read_table(path: Path, sheet: str | None = None, decimal: Mark | None = None) -> Cells:
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return read_workbook(path, sheet, decimal)
        if path.suffix.lower() in TEXT_SUFFIXES:
            return read_text(path)
        description = parquet.read_metadata(path)
        check_size(description.num_rows, description.num_columns)
        return of_arrow(parquet.read_table(path), path.name)
    except (pa.ArrowException, CalamineError, csv.Error, OSError) as problem:
        raise Refusal(f"{path.name} cannot be read: {problem}") from problem
