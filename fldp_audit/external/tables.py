"""The members and the non-members as one table of plain columns. No encoding of ours is applied."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.common.arrays import Indices, Mask
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data import arrays, loading
from fldp_audit.data.tables.cells import Cells, as_text, stack
from fldp_audit.data.tables.numbers import NumberTexts
from fldp_audit.study import DataOptions, name_key

logger = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]  # of numbers with NaN, or else of objects with None
Records = Columns | np.ndarray

_SIDES = "members", "non-members"
# The cells that pandas takes as missing.
_MISSING = "", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"
_TYPED_FILES = ".parquet", ".pq"


def take(records: Records, rows: Indices) -> Records:
    if isinstance(records, dict):
        return {name: values[rows] for name, values in records.items()}
    return np.asarray(records[rows])


def is_number(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf"


def as_codes(values: np.ndarray) -> tuple[Indices, list[str]]:
    """Each row's place among the sorted values, and those as text. A missing one is ""."""
    if is_number(values):
        found, codes = np.unique(values, return_inverse=True)
        return codes, as_text(pa.chunked_array([found])).to_pylist()
    texts = np.array(["" if each is None else str(each) for each in values], object)
    found, codes = np.unique(texts, return_inverse=True)
    return codes, found.tolist()


@dataclass(frozen=True)
class Tables:
    """The members come first."""

    records: Records
    labels: np.ndarray
    label_name: str
    clients: np.ndarray | None
    members: int
    describe_row: Callable[[int], str]
    # Of each column of the user's own data frames: its key there, and its pandas type.
    originals: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def is_member(self) -> Mask:
        return np.arange(len(self.labels)) < self.members

    @property
    def columns(self) -> Columns:
        return self.records if isinstance(self.records, dict) else {}

    def find(self, wanted: str) -> str:
        """A column that may be inferred, as the tables spell it."""
        names = {name_key(each): each for each in (*self.columns, self.label_name)}
        if name_key(wanted) not in names:
            raise unknown("--sensitive column", wanted, list(names.values())[-60:])
        return names[name_key(wanted)]


def _typed(cells: pa.ChunkedArray, options: DataOptions, *, has_types: bool) -> np.ndarray:
    """In a file without types, a column becomes numbers only if all its cells are such."""
    if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float64())
    if has_types or not pa.types.is_string(cells.type):
        is_code = pc.is_in(as_text(cells), pa.array(options.missing, pa.string()))
        return np.asarray(pc.if_else(is_code, None, cells) if options.missing else cells)
    text = as_text(cells)
    text = pc.if_else(pc.is_in(text, pa.array([*_MISSING, *options.missing])), None, text)
    if options.decimal == "comma":
        numbers = NumberTexts(text.fill_null("").combine_chunks())
        if (numbers.fits["comma"] | np.asarray(text.is_null())).all():
            return numbers.values("comma")
    for kind in pa.int64(), pa.float64(), pa.bool_():
        with suppress(pa.ArrowInvalid):
            return np.asarray(text.cast(kind))
    return np.asarray(text)


def _in_frames(given: list[Any]) -> dict[str, tuple[Any, Any]]:
    """The key and the values of each column that two pandas frames share, by the name that is compared."""
    frames = [each[0] if isinstance(each, tuple) else each for each in given]
    if not all(hasattr(each, "select_dtypes") for each in frames):
        return {}
    both = import_module("pandas").concat(frames, join="inner")
    return {name_key(str(key)): (key, values) for key, values in both.items()}


def _plain(series: Any) -> np.ndarray:
    values = series.to_numpy()
    if series.dtype.kind in "biuf" and not is_number(values):  # with pandas' own missing value
        return np.asarray(series.to_numpy(float, na_value=np.nan))
    return np.asarray(np.where(series.isna(), None, values) if values.dtype == object else values)


def _of_cells(sides: list[Cells], given: list[Any], options: DataOptions) -> Tables:
    if not options.label and not all(each.has("label") for each in sides):
        raise Refusal("Name the column that the model predicts with --label.")
    dropped = {name_key(each) for each in options.drop}
    for name in options.drop:
        if not sides[1].has(name):
            sides[0].find(name)  # refuses a name that neither table has
    for own, other, side in zip(sides, sides[::-1], _SIDES[::-1], strict=True):
        if lacking := [e for e in own.columns if not other.has(e) and name_key(e) not in dropped]:
            raise Refusal(
                f"The {side} lack the columns {', '.join(lacking[:20])}. Both tables need the same"
                " columns, apart from those given with --drop."
            )
    for note in (note for each in sides for note in each.notes):
        logger.warning("%s", f"{note.column}: {note.text}" if note.column else note.text)
    both = stack(sides, _SIDES)
    has_types = all(
        not e.name or e.name.lower().endswith(_TYPED_FILES) for s in sides for e in s.sources
    )
    framed = {} if options.missing else _in_frames(given)
    columns, originals = {}, {}
    for name, cells in both.columns.items():
        key, series = framed.get(name_key(name), (None, ()))
        if len(series) == len(both):
            columns[name], originals[name] = _plain(series), (key, series.dtype)
        else:
            columns[name] = _typed(cells, options, has_types=has_types)
    label = both.find(options.label or "label")
    client = options.client_column and both.find(options.client_column)
    records = {
        name: values
        for name, values in columns.items()
        if name not in (label, client) and name_key(name) not in dropped
    }
    if not records:
        raise Refusal("No column is left for the model's inputs.")

    def describe_row(row: int) -> str:
        side = "members" if row < len(sides[0]) else "non-members"
        return f"row {both.row_numbers[row]} of the {side}"

    clients = columns[client] if client else None
    return Tables(records, columns[label], label, clients, len(sides[0]), describe_row, originals)


def _of_arrays(sides: list[arrays.Arrays], options: DataOptions) -> Tables:
    if options.drop or options.client_column:
        raise Refusal(
            "Arrays have no columns to name. The rows' clients may be a third array, named client."
        )
    first, second = map(arrays.canonical, sides)
    for own, side in zip((first, second), _SIDES, strict=True):
        if "x_test" in own:
            raise Refusal(f"The {side} have arrays for training and for testing. Give one of them.")
        if not own["x"].size:
            raise Refusal(f"There are no {side}.")
    if first["x"].shape[1:] != second["x"].shape[1:]:
        raise Refusal(
            f"A member has shape {first['x'].shape[1:]}, and a non-member {second['x'].shape[1:]}."
        )
    if ("client" in first) != ("client" in second):
        raise Refusal("Give the array client for both the members and the non-members.")
    both = {e: np.concatenate((first[e], second[e])) for e in ("x", "y", "client") if e in first}
    members = len(first["x"])

    def describe_row(row: int) -> str:
        if row < members:
            return f"row {row + 1} of the members"
        return f"row {row - members + 1} of the non-members"

    label = options.label or "label"
    return Tables(both["x"], both["y"], label, both.get("client"), members, describe_row)


def _read(data: Any, side: str, options: DataOptions) -> Cells | arrays.Arrays:
    if data is None or (isinstance(data, str | Path) and not Path(data).expanduser().exists()):
        raise Refusal(f"There is no file or folder {data} with the {side}.")
    return loading.read(replace(options, data=data))


def read_tables(members: Any, non_members: Any, options: DataOptions) -> Tables:
    first, second = _read(members, _SIDES[0], options), _read(non_members, _SIDES[1], options)
    if isinstance(first, Cells) and isinstance(second, Cells):
        return _of_cells([first, second], [members, non_members], options)
    if isinstance(first, Cells) or isinstance(second, Cells):
        raise Refusal("The members and the non-members must both be tables, or both be arrays.")
    return _of_arrays([first, second], options)
