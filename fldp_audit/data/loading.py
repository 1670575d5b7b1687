"""From what `data` names to a data set."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset as TorchDataset

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data import arrays
from fldp_audit.data.built_in import BUILT_IN
from fldp_audit.data.dataset import MAX_FILE_BYTES, Dataset
from fldp_audit.data.tables.cells import Cells, stack
from fldp_audit.data.tables.files import TABLE_SUFFIXES, of_frame, read_table
from fldp_audit.data.tables.roles import dataset_of
from fldp_audit.study import DataOptions


def _files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Without hidden files and the lock files that office programs leave."""
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    return sorted(path for path in paths if path.suffix.lower() in suffixes and path.is_file())


def _check_bytes(paths: list[Path]) -> list[Path]:
    size = sum(path.stat().st_size for path in paths)
    if size > MAX_FILE_BYTES:
        raise Refusal(
            f"The data takes {size / 2**30:.1f} GiB; the limit is {MAX_FILE_BYTES // 2**30} GiB."
        )
    return paths


def _read_folder(folder: Path, options: DataOptions) -> Cells | arrays.Arrays:
    if any(folder.glob("train/*.json")):
        return arrays.read_leaf(folder)
    if images := arrays.idx_images(folder):
        return arrays.read_idx_pairs(images)
    if numpy_files := _files(folder, (".npy",)):
        return arrays.read_numpy(_check_bytes(numpy_files))
    tables = _files(folder, TABLE_SUFFIXES)
    tables = [
        path for path in tables if path.suffix.lower() != ".txt"
    ] or tables  # such as a README
    if not tables:
        raise Refusal(f"The folder {folder} holds no tables, NumPy arrays, IDX files or LEAF data.")
    return stack(
        [read_table(path, options.sheet, options.decimal) for path in _check_bytes(tables)],
        options.decimal,
    )


def _read_file(path: Path, options: DataOptions) -> Cells | arrays.Arrays:
    _check_bytes([path])
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        return read_table(path, options.sheet, options.decimal)
    if suffix == ".npz":
        return arrays.read_numpy([path])
    if suffix == ".npy":
        return _matrix_cells(arrays.read_numpy([path])[path.stem])
    if "images" in path.name and "idx" in path.name:
        return arrays.read_idx_pairs([path])
    raise Refusal(
        f"{path.name} is of no known kind. Use CSV, TSV, Excel, Parquet, NumPy or IDX files. "
        "Pickles are never loaded."
    )


def _matrix_cells(matrix: np.ndarray) -> Cells:
    """One array that holds the label too. Its columns are named by field, or by number from 0."""
    if matrix.dtype.names:
        return of_frame({name: matrix[name] for name in matrix.dtype.names})
    if matrix.ndim != 2:
        raise Refusal(
            f"An array of shape {matrix.shape} needs labels: save x and y in one .npz file."
        )
    return of_frame({str(place): column for place, column in enumerate(matrix.T)})


def read(options: DataOptions) -> Cells | arrays.Arrays:
    """The user's own data, before any column has a role."""
    data = options.data
    if isinstance(data, str | Path):
        path = Path(data).expanduser()
        if path.exists():
            return _read_folder(path, options) if path.is_dir() else _read_file(path, options)
        if path.suffix or len(path.parts) > 1:
            raise Refusal(f"There is no file or folder {path}.")
        raise unknown("data set", str(data), BUILT_IN)
    if isinstance(data, TorchDataset):
        return arrays.read_torch(data)
    if isinstance(data, np.ndarray):
        return _matrix_cells(data)
    if isinstance(data, tuple) and len(data) == 2:
        features, labels = data
        if hasattr(features, "columns"):
            cells = of_frame(features, options.decimal)
            if len(cells) != len(labels):
                raise Refusal(f"There are {len(cells)} rows of features and {len(labels)} labels.")
            cells.columns[options.label or "label"] = of_frame(
                {"y": labels, "row": np.arange(len(cells))}
            ).columns["y"]
            return cells
        return {"x": np.asarray(features), "y": np.asarray(labels)}
    if isinstance(data, Mapping) and np.ndim(data.get("x", ())) > 1:
        return dict(data)
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        return of_frame(data, options.decimal)
    if data is None:
        raise Refusal(f"Say what to train on with --data: a path, or one of {', '.join(BUILT_IN)}.")
    raise Refusal(f"Data of type {type(data).__name__} is not supported.")


def load(options: DataOptions, *, built_in_model: bool = True) -> Dataset:
    """Arrays reach a user's own model as they are, and are shaped and scaled for a built-in one."""
    if options.is_built_in:
        return BUILT_IN[options.data](options)
    content = read(options)
    if not isinstance(content, Cells):
        as_is = isinstance(options.data, TorchDataset)
        return arrays.dataset_of_arrays(
            content, options, built_in_model=built_in_model, as_is=as_is
        )
    dataset = dataset_of(content, options)
    del content
    pa.default_memory_pool().release_unused()  # the text of a large table is most of its memory
    return dataset
