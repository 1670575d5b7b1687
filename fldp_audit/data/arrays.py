"""Data that comes as arrays: NumPy, IDX, LEAF and PyTorch data sets."""

import gzip
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset, Note, check_size
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.frames import of_arrow
from fldp_audit.data.tables.roles import dataset_of, read_people, read_sites
from fldp_audit.data.tables.targets import read_target
from fldp_audit.study import DataOptions

Arrays = dict[str, NDArray[Any]]

_WIDEST_TABLE = 256  # a wider matrix is more likely pixels or embeddings, which share one scale
_IDX_TYPES = {8: ">u1", 9: ">i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SYNONYMS = {
    "x": r"(train_)?(x|features|data|images)(_train)?",
    "y": r"(train_)?(y|labels?|targets?)(_train)?",
    "x_test": r"test_(x|features|data|images)|(x|features|data|images)_test",
    "y_test": r"test_(y|labels?|targets?)|(y|labels?|targets?)_test",
    "client": r"clients?|sites?",
    "person": r"persons?|people",
    "event": r"events?",
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        LookupError,
        TypeError,
        zlib.error,
        zipfile.BadZipFile,
    ) as problem:
        cause = (
            "it holds Python objects, and pickles are never loaded"
            if "pickle" in str(problem)
            else repr(problem)
        )
        raise Refusal(f"{path.name} cannot be read: {cause}.") from problem


def role_of(name: str) -> str | None:
    return next(
        (role for role, names in _SYNONYMS.items() if re.fullmatch(names, name, re.I)), None
    )


def canonical(arrays: Mapping[str, Any]) -> Arrays:
    found = {role: np.asarray(arrays[key]) for key in arrays if (role := role_of(key))}
    if not {"x", "y"} <= found.keys() or ("x_test" in found) != ("y_test" in found):
        raise Refusal(
            "The arrays must be named x and y, and optionally x_test and y_test, client,"
            f" person and event. Found: {', '.join(arrays) or 'none'}."
        )
    for name in {"y", "y_test", "client", "person", "event"} & found.keys():
        features = found["x_test" if name == "y_test" else "x"]
        rows = len(features) if features.ndim else 0
        if found[name].shape not in ((rows,), (rows, 1)):
            raise Refusal(
                f"{name} has shape {found[name].shape}, but there are {rows} rows, each needing one"
                " value."
            )
        found[name] = found[name].reshape(-1)
    return found


def features_of(x: NDArray[Any]) -> NDArray[Any]:
    """Images get their channels first."""
    if x.dtype.kind not in "buif":
        raise Refusal(f"The features must be numbers, not {x.dtype}.")
    if x.dtype.kind == "f":
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
        if not finite.all():
            raise Refusal(
                f"Row {finite.argmin() + 1} of the features holds a NaN or an infinite value."
            )
    if x.ndim == 3 and x.dtype == np.uint8:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4:
        return np.moveaxis(x, 3, 1)
    return x


def dataset_of_arrays(
    arrays: Mapping[str, Any],
    options: DataOptions,
    *,
    built_in_model: bool = True,
    as_is: bool = False,
) -> Dataset:
    """A narrow matrix for a built-in model is a table. Anything else reaches the model unscaled."""
    found = canonical(arrays)
    x, y, is_test = found["x"], found["y"], None
    x = x[:, None] if x.ndim == 1 else x
    if "x_test" in found:
        if found["x_test"].shape[1:] != x.shape[1:]:
            raise Refusal(f"x has shape {x.shape} and x_test {found['x_test'].shape}.")
        is_test = np.arange(len(x) + len(found["x_test"])) >= len(x)
        x, y = np.concatenate([x, found["x_test"]]), np.concatenate([y, found["y_test"]])
    if not x.size:
        raise Refusal("The features are empty.")
    check_size(len(x), x[0].size)
    # Test rows belong to no site or person; they are given the first, which nothing reads.
    roles = {
        name: np.append(found[name], found[name][[0] * (len(x) - len(found[name]))])
        for name in ("client", "person")
        if name in found
    }
    table = {"label": y} | roles
    if "event" in found and is_test is None:
        table["event"], options = found["event"], replace(options, event="event")
    if x.ndim == 2 and x.shape[1] <= _WIDEST_TABLE and built_in_model and not as_is:
        cells = of_arrow(
            pa.table({f"x{place}": x[:, place] for place in range(x.shape[1])} | table)
        )
        named: dict[str, Any] = {f"{name}_column": name for name in roles}
        return replace(dataset_of(cells, replace(options, label="label", **named)), is_test=is_test)

    for name in "client_column", "person_column", "drop", "text", "group":
        if getattr(options, name):
            raise Refusal(f"{name} names a column, but this data is not a table.")
    cells = Cells(
        {name: pa.chunked_array([each]) for name, each in table.items()}, np.arange(len(x)) + 1
    )
    if x.ndim == 3 and built_in_model:
        x = x[:, None]
    reader, facts = ColumnReader(cells, options), options.facts_of_column("label")
    labels, targets = read_target(reader, "label", options, facts, of_images=x.ndim > 2)
    return Dataset(
        labels=labels,
        targets=targets,
        event_name=options.event,
        facts={"label": facts},
        notes=tuple(Note(note.text) for note in reader.notes),
        array=features_of(x),
        sites=read_sites(cells, "client" if "client" in roles else None, options),
        people=read_people(cells, "person") if "person" in roles else None,
        is_test=is_test,
        inferences=tuple(reader.inferences),
    )


def read_numpy(paths: list[Path]) -> Arrays:
    """One .npz file, or .npy files named after their roles."""
    arrays: Arrays = {}
    for path in paths:
        with _reading(path):
            if path.suffix.lower() == ".npz":
                with np.load(path, allow_pickle=False) as archive:
                    arrays |= dict(archive)
            else:
                arrays[path.stem] = np.load(path, allow_pickle=False)
    return arrays


def read_idx(path: Path) -> NDArray[Any]:
    with _reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise Refusal(f"{path.name} is not an IDX file.")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
        check_size(shape[0], math.prod(shape[1:]))
        kind = np.dtype(_IDX_TYPES[magic[2]])
        values = np.frombuffer(file.read(math.prod(shape) * kind.itemsize), kind)
        if values.size < math.prod(shape):
            raise Refusal(f"{path.name} is cut short: its header promises {shape}.")
        return values.reshape(shape).astype(kind.newbyteorder("="))


def idx_images(folder: Path) -> list[Path]:
    """The image files of an IDX folder, once each even if both packed and unpacked."""
    paths = sorted(folder.glob("*images*idx*"), reverse=True)
    return list({path.name.removesuffix(".gz"): path for path in paths}.values())


def read_idx_pairs(image_files: list[Path]) -> Arrays:
    arrays: Arrays = {}
    for images in image_files:
        pattern = images.name.partition("images")[0] + "labels*idx*"
        labels = min(images.parent.glob(pattern), default=None)
        if labels is None:
            raise Refusal(f"{images.name} needs a file of labels beside it, named like {pattern}.")
        part = "_test" if len(image_files) > 1 and re.search("t10k|test", images.name) else ""
        if f"x{part}" in arrays:
            raise Refusal(
                f"{images.parent} holds several sets of images. Name one file with --data."
            )
        arrays |= {f"x{part}": read_idx(images), f"y{part}": read_idx(labels)}
    return arrays


def read_leaf(folder: Path) -> Arrays:
    """LEAF's JSON files, with each user as a site. FEMNIST's pixels become bytes like MNIST's."""
    arrays: Arrays = {}
    for part, suffix in ("train", ""), ("test", "_test"):
        features, labels, users = [], [], []
        for path in sorted((folder / part).glob("*.json")):
            with _reading(path):
                for user, own in json.loads(path.read_bytes())["user_data"].items():
                    if len(own["x"]) != len(own["y"]):
                        raise Refusal(f"In {path.name}, x and y of {user!r} differ in length.")
                    if not own["y"] and not suffix:  # skipping it would change the public sites
                        raise Refusal(f"In {path.name}, {user!r} has no rows. Remove that user.")
                    if own["y"]:
                        x = np.array(own["x"])
                        if x.dtype.kind not in "buif":
                            raise Refusal(
                                f"In {path.name}, x of {user!r} holds text. Only LEAF data of"
                                " numbers can be read; save text as a table with a site column."
                            )
                        x = x.astype(np.float32)
                        is_image = x.shape[1:] == (784,)
                        features.append(
                            np.rint(255 * (1 - x.clip(0, 1))).astype(np.uint8).reshape(-1, 28, 28)
                            if is_image
                            else x
                        )
                        labels += own["y"]
                        users += [user] * len(x)
        if features:
            with _reading(folder):
                arrays |= {f"x{suffix}": np.concatenate(features), f"y{suffix}": np.array(labels)}
            arrays |= {} if suffix else {"client": np.array(users)}
    return arrays


def read_torch(dataset: Any) -> Arrays:
    """A map-style data set of (x, y) pairs. Each is read once, so random transforms are fixed."""
    try:
        check_size(len(dataset), math.prod(np.shape(dataset[0][0])))
        features, labels = zip(*(dataset[index] for index in range(len(dataset))), strict=True)
        return {
            "x": np.stack([np.asarray(x) for x in features]),
            "y": np.array([np.asarray(y) for y in labels]),
        }
    except (TypeError, ValueError, LookupError, RuntimeError) as problem:
        raise Refusal(
            f"The data set must have a length and give (x, y) pairs of one shape: {problem}"
        ) from problem
