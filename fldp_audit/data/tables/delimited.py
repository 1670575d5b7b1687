"""Text with a separator between its cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fldp_audit.common.decoding import decode
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Note, check_table
from fldp_audit.data.tables.cells import Cells, Source, holds
from fldp_audit.data.tables.header import OPENING_ROWS, Header
from fldp_audit.presentation.plain_text import counted
from fldp_audit.study import DataOptions, name_key

_DELIMITERS = "\t;|,"  # the comma comes last, since it may be the decimal mark
_OPENING_BYTES, _BLOCK = 1 << 22, 1 << 23
_SPACED_CELL = r' *("(?:[^"\n]|"")*"|[^ \r\n]+) *'
_QUOTE_REMEDY = 'Close the quote, or write it as "" inside a quoted cell.'

NumberedRows = list[tuple[list[str], int]]  # each with the line on which it ends


def text_of(content: bytes, source: Source) -> str:
    remedy = (
        "Name its code page with --encoding, such as windows-1252 (Western European), windows-1251"
        " (Cyrillic), shift-jis or gbk, or save it as UTF-8."
    )
    text = decode(content, str(source), remedy, source.facts.encoding)
    if "\0" in text[:4]:
        raise Refusal(
            f"There are zero bytes in {source}, so it is not text. If it is UTF-16 without a"
            " byte-order mark, give --encoding utf-16-le."
        )
    return text


def _as_utf8(content: bytes, source: Source) -> bytes:
    """Plain ASCII is spared two copies."""
    is_plain = not source.facts.encoding and content.isascii() and b"\0" not in content[:4]
    return content if is_plain else text_of(content, source).encode()


def _reader(text: str, delimiter: str) -> Iterator[tuple[list[str], int]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # a cell of over 128 kB ends the rows
        yield from ((row, reader.line_num) for row in reader)


def _rows_that_agree(rows: NumberedRows) -> int:
    return max(Counter(len(row) for row, _ in rows if len(row) > 1).values(), default=0)


def _opening(content: bytes) -> tuple[str, str, NumberedRows]:
    """The opening text, the separator on which most of its rows agree, and those rows."""
    text = content[:_OPENING_BYTES].decode(errors="ignore")
    tried = {each: list(islice(_reader(text, each), OPENING_ROWS)) for each in _DELIMITERS}
    spaced = list(islice(_reader(re.sub(r" +(?=[\r\n])", "", text[: 1 << 19]), " "), OPENING_ROWS))
    sample = "".join(islice(io.StringIO(text, newline=""), OPENING_ROWS))
    if not re.search(r"[\t;|]|,\D|\D,|,\d+,", re.sub(r'"[^"]*"', '"', sample)):
        tried[" "] = spaced
    delimiter = max(tried, key=lambda each: (_rows_that_agree(tried[each]), each == " "))
    return text, delimiter, tried[delimiter]


def _parse(
    body: pa.Buffer, width: int, first_row: int, source: Source
) -> tuple[pa.Table, np.ndarray]:
    """All cells as text, and the number of each row."""
    irregular: list[tuple[int, list[str]]] = []

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        cells = next(_reader(row.text, str(source.delimiter)), ([row.text], 0))[0]
        irregular.append((row.number - 1, cells))
        return "skip"

    names = [str(place) for place in range(width)]

    def read(*, is_regular: bool) -> pa.Table:
        return arrow_csv.read_csv(
            body,
            arrow_csv.ReadOptions(column_names=names, use_threads=is_regular, block_size=_BLOCK),
            arrow_csv.ParseOptions(
                delimiter=source.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=None if is_regular else set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    try:  # threads cannot tell the number of an irregular row
        table = read(is_regular=True)
    except pa.ArrowInvalid:
        table = read(is_regular=False)
    places = np.delete(np.arange(len(table) + len(irregular)), [place for place, _ in irregular])
    mended = [(place, cells) for place, cells in irregular if "".join(cells).strip()]
    for place, cells in mended:
        # Empty cells past the last column are harmless; any other mismatch may shift values.
        if len(cells) < width or "".join(cells[width:]).strip():
            remedy = (
                f"A quote in it runs over the end of the line. {_QUOTE_REMEDY}"
                if re.search(r"[\r\n]", "".join(cells))
                else "Mend the row, or remove it if it is no record."
            )
            raise Refusal(
                f"Row {first_row + place} of {source} has {len(cells)} cells, but the table has"
                f" {width} columns. {remedy}"
            )
    if mended:
        rest = pa.table([[cells[at] for _, cells in mended] for at in range(width)], names)
        places = np.append(places, [place for place, _ in mended])
        table, places = pa.concat_tables([table, rest]).take(places.argsort()), np.sort(places)
    return table, places + first_row


def _cells_of_several_lines(
    cells: Cells, width: int, is_spaced: bool, options: DataOptions
) -> Iterator[Note]:
    """A quote that is left open takes in the rows that follow, up to the next quote or the end.

    Such a cell has a whole row's separators, and is refused. In prose, a space follows each.
    """
    separator = re.escape(str(cells.sources[0].delimiter))
    for name, column in cells.columns.items():
        if not holds(column, b"\n", b"\r"):
            continue
        rows = np.flatnonzero(pc.match_substring_regex(column, r"[\r\n].*\S"))
        broken = column.take(rows)
        counts = [
            np.asarray(pc.count_substring_regex(broken, separator + end)) for end in ("", " ")
        ]
        # Were this prose, it would hardly have just the separators of the lines that it spans.
        lines = np.asarray(pc.count_substring_regex(pc.utf8_trim_whitespace(broken), r"[\r\n]+"))
        is_open = (counts[0] - counts[1] >= width - 1) | (
            (counts[0] == lines * (width - 1)) & (lines > (0 if is_spaced else 2))
        )
        if len(rows):
            where = f"{counted(len(rows), 'cell')}, the first in {cells.describe_row(rows[0])}"
            yield Note(f"A quote runs over several lines in {where}.", name)
        if is_open.any() and name_key(name) not in map(name_key, options.keep):
            raise cells.refuse(
                int(rows[is_open.argmax()]),
                name,
                f"opens a quote that takes in the next rows. {_QUOTE_REMEDY} If the cell is meant"
                " to hold those lines, give --keep for the column, beside --drop if need be.",
            )


def read_delimited(content: bytes, source: Source, options: DataOptions) -> Cells:
    content = _as_utf8(content, source)
    opening, delimiter, rows = _opening(content)
    if delimiter == " ":  # any number of spaces is one separator, which Arrow cannot be told
        whole = pa.array([content], pa.large_string())
        content = (
            pc.replace_substring_regex(whole, _SPACED_CELL, "\\1\t")[0].as_buffer().to_pybytes()
        )
        content = re.sub(rb"\t(?=[\r\n]|$)", b"", content)
        opening, delimiter, rows = _opening(content)
    source = replace(source, delimiter=delimiter)
    header = Header.find([row for row, _ in rows], source, options.declared_names)
    names, skipped = header.names, header.rows_above_data
    widths = [len(row) for row, _ in rows[skipped:] if any(row)]
    while len(names) > 1 and not names[-1].strip() and max(widths, default=0) < len(names):
        names.pop()
    if set(widths) == {len(names) + 1}:
        # R writes no name above its row names, and other programs a separator after each row.
        is_filled = [bool(row[-1].strip()) for row, _ in rows[skipped:] if any(row)]
        if all(is_filled) or not any(is_filled):
            names.insert(0 if all(is_filled) else len(names), "")
    check_table(content.count(b"\n"), len(names))
    lines = islice(io.StringIO(opening, newline=""), rows[skipped - 1][1] if skipped else 0)
    body = pa.py_buffer(content)[len("".join(lines).encode()) :]
    if not body.size:
        raise Refusal(f"There are no rows of data in {source}.")
    try:
        table, row_numbers = _parse(body, len(names), skipped + 1, source)
    except pa.ArrowInvalid as problem:  # one cell is longer than a whole block
        row = sum(1 for _ in _reader(content.decode(), delimiter)) + 1
        raise Refusal(
            f"Row {row} of {source} has a cell that never ends. {_QUOTE_REMEDY}"
        ) from problem
    cells = header.cells(table.columns, row_numbers, source, options)
    is_spaced = f"{delimiter} " in "".join(islice(io.StringIO(opening), max(skipped, 1)))
    return cells.noting(*_cells_of_several_lines(cells, len(names), is_spaced, options))
