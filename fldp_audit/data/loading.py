"""From what `data` names to a data set."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset as TorchDataset

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data import arrays
from fldp_audit.data.array_dataset import dataset_of_arrays
from fldp_audit.data.built_in import BUILT_IN
from fldp_audit.data.dataset import Dataset, check_bytes
from fldp_audit.data.embedding import with_encoders
from fldp_audit.data.image_dataset import dataset_of_images
from fldp_audit.data.image_folders import holds_images
from fldp_audit.data.tables import declared
from fldp_audit.data.tables.cells import Cells, stack
from fldp_audit.data.tables.files import KINDS, PAPERS, is_table, read_tables
from fldp_audit.data.tables.frames import of_frame
from fldp_audit.data.tables.roles import dataset_of
from fldp_audit.study import DataOptions


def _read_folder(folder: Path, options: DataOptions) -> Cells | arrays.Arrays:
    if any(folder.glob("train/*.json")):
        return arrays.read_leaf(folder)
    if images := arrays.idx_images(folder):
        return arrays.read_idx_pairs(images)
    in_use = [each for each in sorted(folder.glob("[!.]*")) if each.name not in options.ignore_file]
    numpy_files = [each for each in in_use if each.suffix.lower() == ".npy"]
    if any(arrays.role_of(each.stem) == "x" for each in numpy_files):
        check_bytes(sum(each.stat().st_size for each in numpy_files))
        return arrays.read_numpy(numpy_files)
    return read_tables(folder, options)


def _read_file(path: Path, options: DataOptions) -> Cells | arrays.Arrays:
    check_bytes(path.stat().st_size)
    suffix = path.suffix.lower()
    if is_table(path):
        return read_tables(path, options)
    if suffix == ".npz":
        return arrays.read_numpy([path])
    if suffix == ".npy":
        return _matrix_cells(arrays.read_numpy([path])[path.stem], options)
    if "images" in path.name and "idx" in path.name:
        return arrays.read_idx_pairs([path])
    raise Refusal(
        f"{path.name} is of no known kind. The kinds are NumPy, IDX, {KINDS}. Pickles are never loaded."
    )


def _matrix_cells(matrix: np.ndarray, options: DataOptions) -> Cells:
    """One array that holds the label too. Its columns are named by field, or by number from 0."""
    if matrix.dtype.names:
        return of_frame({name: matrix[name] for name in matrix.dtype.names}, options)
    if matrix.ndim != 2:
        raise Refusal(
            f"An array of shape {matrix.shape} needs labels: save x and y in one .npz file."
        )
    return of_frame({str(place): column for place, column in enumerate(matrix.T)}, options)


def _is_frame(data: Any) -> bool:
    """A data frame, or a pair of one and its labels."""
    return hasattr(data[0] if isinstance(data, tuple) and len(data) == 2 else data, "columns")


def _frame_cells(data: Any, options: DataOptions, name: str | None = None) -> Cells:
    if not isinstance(data, tuple):
        return of_frame(data, options, name)
    return of_frame(data[0], options, name, {options.label or "label": data[1]})


def is_by_site(data: Mapping[Any, Any]) -> bool:
    return any(map(_is_frame, data.values()))


def _by_site(frames: Mapping[Any, Any], options: DataOptions) -> Cells:
    sites = [str(site) for site in frames]
    for site, frame in zip(sites, frames.values(), strict=True):
        if not _is_frame(frame):
            raise Refusal(f"The site {site!r} has a {type(frame).__name__}, not a data frame.")
    return stack([_frame_cells(frames[key], options, str(key)) for key in frames], sites)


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
        return _matrix_cells(data, options)
    if _is_frame(data):
        return _frame_cells(data, options)
    if isinstance(data, tuple) and len(data) == 2:
        return {"x": np.asarray(data[0]), "y": np.asarray(data[1])}
    if isinstance(data, Mapping):
        if np.ndim(data.get("x", ())) > 1 and not _is_frame(data.get("y")):
            return dict(data)
        return _by_site(data, options) if is_by_site(data) else of_frame(data, options)
    if data is None:
        raise Refusal(f"Say what to train on with --data: a path, or one of {', '.join(BUILT_IN)}.")
    raise Refusal(f"Data of type {type(data).__name__} is not supported.")


def is_image_folder(options: DataOptions) -> bool:
    """Beside tables, pictures are rather plots."""
    if not isinstance(options.data, str | Path):
        return False
    folder = Path(options.data).expanduser()
    if not holds_images(folder):
        return False
    others = (each for each in folder.iterdir() if each.name not in options.ignore_file)
    return not any(is_table(each) and not PAPERS.fullmatch(each.name) for each in others)


def _dataset(options: DataOptions, *, built_in_model: bool, as_declared: bool) -> Dataset:
    if options.is_built_in:
        return BUILT_IN[options.data](options)
    if is_image_folder(options):
        return dataset_of_images(Path(options.data).expanduser(), options)
    content = read(options)
    if not isinstance(content, Cells):
        as_is = isinstance(options.data, TorchDataset)
        return dataset_of_arrays(content, options, built_in_model=built_in_model, as_is=as_is)
    if as_declared:
        content, options = declared.as_declared(content, options)
    dataset = dataset_of(content, options)
    del content
    pa.default_memory_pool().release_unused()  # the text of a large table is most of its memory
    return dataset


def load(
    options: DataOptions, *, built_in_model: bool = True, as_declared: bool = False
) -> Dataset:
    """Arrays reach a user's own model as they are, and are shaped and scaled for a built-in one."""
    return with_encoders(
        _dataset(options, built_in_model=built_in_model, as_declared=as_declared), options.encoder
    )
