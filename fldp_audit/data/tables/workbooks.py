"""Excel and OpenDocument workbooks, read as the sheet shows them."""

import io
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data.dataset import Note, check_table
from fldp_audit.data.tables.cells import Cells, Source, cell_text
from fldp_audit.data.tables.header import OPENING_ROWS, Header
from fldp_audit.study import DataOptions, name_key


def _chosen_sheet(workbook: CalamineWorkbook, source: Source) -> str:
    sheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    if wanted := source.facts.sheet:
        for name in names:
            if wanted == name or (wanted not in names and name_key(wanted) == name_key(name)):
                return name
        raise unknown(f"sheet of {source}", wanted, names)
    shown = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    if len(names) == 1:
        return names[0]
    for candidates in shown, names:
        # A sheet of notes is no table, so it does not make the choice ambiguous.
        loaded = map(partial(workbook.get_sheet_by_name, load_merged_cells=False), candidates)
        tables = [each.name for each in loaded if each.width > 1 and each.height > 2]
        if len(tables) > 1:
            raise Refusal(f"{source} has the sheets {', '.join(tables)}. Choose one with --sheet.")
        if tables:
            return tables[0]
    raise Refusal(f"There is no table in any sheet of {source}.")


def _fill_merged(rows: list[list[Any]], ranges: Any, first_row: int) -> None:
    """Only the first cell of a merged range holds its value. A merged title stays one cell."""
    for (top, left), (bottom, right) in ranges:
        if first_row <= top < len(rows) and left < len(rows[top]):
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [rows[top][left]] * len(row[left : right + 1])


def read_workbook(content: bytes, source: Source, options: DataOptions) -> Cells:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    name = _chosen_sheet(workbook, source)
    has_ranges = source.facts.fill_merged and ".ods" not in str(source).lower()
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_ranges)
    check_table(sheet.total_height, sheet.total_width)
    rows = sheet.to_python(skip_empty_area=False)
    opening = [[cell_text(cell) for cell in row] for row in rows[:OPENING_ROWS]]
    header = Header.find(opening, source, options.declared_names)
    skipped = header.rows_above_data
    if skipped == len(rows):
        raise Refusal(f"There are no rows of data in {source}.")
    if has_ranges:
        _fill_merged(rows, sheet.merged_cell_ranges, skipped)
    columns = [
        pa.chunked_array([[cell_text(cell, source.facts.decimal) for cell in cells]], pa.string())
        for cells in zip(*rows[skipped:], strict=True)
    ]
    cells = header.cells(columns, np.arange(skipped, len(rows)) + 1, source, options)
    if others := [each for each in workbook.sheet_names if each != name and not source.facts.sheet]:
        return cells.noting(
            Note(f"Of {source}, the sheet {name} was read, and not {', '.join(others)}.")
        )
    return cells
