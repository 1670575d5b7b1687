"""The accountant's history in a file of Opacus's `save_checkpoint`, without torch or unpickling."""

import zipfile
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from fldp_audit.accountants.inert_pickle import Inert, entries, read_pickle
from fldp_audit.common.errors import Refusal

History = list[tuple[float, float, int]]  # noise multiplier, sample rate, steps

_KEY = "privacy_accountant_state_dict"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # opens a file in torch's format without a zip archive
_MOST_BYTES = 2**29  # of the pickle, which holds no tensor's values
_NUMPY_TYPES = ("f2", "f4", "f8", "i4", "i8")


def _saved_object(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            # From memory, so that a damaged length cannot ask for more than the file holds.
            content = BytesIO(file.read(min(path.stat().st_size, _MOST_BYTES)))
            if read_pickle(content) != _LEGACY_MAGIC:
                raise ValueError("torch did not write it")
            return [read_pickle(content) for _ in ("version", "machine", "object")][-1]
        with zipfile.ZipFile(file) as archive:
            (member,) = (m for m in archive.infolist() if m.filename.split("/")[1:] == ["data.pkl"])
            if member.file_size > _MOST_BYTES:
                raise ValueError("it is too large")
            return read_pickle(BytesIO(archive.read(member)))


def _number(value: Any) -> Any:
    """A schedule made with NumPy leaves its scalars in the history."""
    match value:
        case int() | float() if abs(value) < 2**63:
            return value
        case Inert(name, (Inert("numpy.dtype", (kind, *_), (_, "<" | ">" as order, *_)), raw)) if (
            name.endswith("multiarray.scalar") and kind in _NUMPY_TYPES
        ):
            match raw:
                case Inert("_codecs.encode", (str(text), "latin1")):
                    raw = text.encode("latin1")
            if isinstance(raw, bytes):
                return np.frombuffer(raw, order + kind).item()
    raise ValueError("its history holds something other than plain numbers")


def opacus_history(path: str | Path) -> History:
    """The (noise multiplier, sample rate, steps) of a checkpoint, whichever accountant kept them.

    The file does not say how the batches were drawn. `Scheme.events` makes events of the history.
    """
    try:
        saved = entries(_saved_object(Path(path)))
        # The accountant's `state_dict` may also have been saved by itself.
        state = entries(saved[_KEY]) if _KEY in saved else saved
        if "mechanism" not in state or not isinstance(history := state.get("history"), list):
            raise Refusal(
                f"{path} has no accountant's history. Opacus's save_checkpoint stores one."
            )
        return [(_number(sigma), _number(rate), _number(steps)) for sigma, rate, steps in history]
    except Refusal:
        raise
    except OSError as problem:
        raise Refusal(f"{path} cannot be read: {problem.strerror}.") from problem
    except (
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as problem:
        raise Refusal(
            f"{path} is not an Opacus checkpoint that can be read: {problem}."
        ) from problem
