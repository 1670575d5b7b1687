"""NumPy, IDX, LEAF and PyTorch data, read into arrays that are named after their roles."""

import gzip
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import check_size

Arrays = dict[str, NDArray[Any]]

_FEMNIST_SIDE = 28  # pixels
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


def _leaf_features(rows: Any, path: Path, user: str) -> NDArray[Any]:
    """FEMNIST's pixels, which are 1 for white paper, become bytes like MNIST's."""
    x = np.array(rows)
    if x.dtype.kind not in "buif":
        raise Refusal(
            f"In {path.name}, x of {user!r} holds text. Only LEAF data of numbers can be read;"
            " save text as a table with a site column."
        )
    x = x.astype(np.float32)
    if x.shape[1:] == (_FEMNIST_SIDE**2,):
        x = np.rint(255 * (1 - x.clip(0, 1))).astype(np.uint8)
        x = x.reshape(-1, _FEMNIST_SIDE, _FEMNIST_SIDE)
    return np.asarray(x)


def read_leaf(folder: Path) -> Arrays:
    """LEAF's JSON files, with each user as a site."""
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
                        x = _leaf_features(own["x"], path, user)
                        features.append(x)
                        labels += own["y"]
                        users += [user] * len(x)
        if features:
            with _reading(folder):
                arrays |= {f"x{suffix}": np.concatenate(features), f"y{suffix}": np.array(labels)}
            if part == "train":
                arrays["client"] = np.array(users)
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
