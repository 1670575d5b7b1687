"""One client's rows as a file, for a site that runs on the machine of whoever holds them all."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import IMAGES, Categories, Column, Dataset, Numbers, Prose
from fldp_audit.data.embedding import Embedded
from fldp_audit.data.holdings import Holdings
from fldp_audit.data.split import Split
from fldp_audit.schema import Schema
from fldp_audit.schema.codes import EncoderCode

SHARE_FILE = "rows.share"


@dataclass(frozen=True)
class _Contents:
    schema: Schema  # with this client alone
    keys: dict[str, list[str]]  # of each part that holds categories


class _Encoded(Embedded):
    def __init__(self, code: EncoderCode, features: NDArray[np.float32]) -> None:
        self.code, self.features = code, features


def write_share(path: Path, holdings: Holdings, schema: Schema, client: int) -> None:
    """Guarantee: it has no other client's rows, and the client's own keep their sides and order."""
    dataset, split = holdings.dataset, holdings.split
    rows = np.flatnonzero(split.client_of == client)
    parts: dict[str, Column | Prose | None] = {"labels": dataset.labels, "targets": dataset.targets}
    parts |= {f"column {name}": each for name, each in dataset.columns.items()}
    parts |= {f"group {name}": each for name, each in dataset.groups.items()}
    arrays: dict[str, Any] = {
        "array": None if dataset.embedded else dataset.array,
        "is_test": dataset.is_test,
    }
    arrays |= {f"encoded {name}": each.features for name, each in dataset.embedded.items()}
    arrays |= {
        k: e.codes if isinstance(e, Categories) else e.values
        for k, e in parts.items()
        if isinstance(e, Column)
    }
    arrays = {name: each[rows] for name, each in arrays.items() if each is not None}
    arrays["rows"] = rows
    if dataset.people:
        renumbered = np.unique(dataset.people.codes[rows], return_inverse=True)[1]
        arrays["people"] = renumbered.astype(np.int32)
    sides = {"members": split.members[client], "outsiders": split.outsiders, "test": split.test}
    for name, own in sides.items():
        arrays[name] = np.searchsorted(rows, own[split.client_of[own] == client])
    keys = {name: each.keys for name, each in parts.items() if isinstance(each, Categories)}
    contents = _Contents(replace(schema, clients=(schema.clients[client],)), keys)
    arrays["contents"] = np.frombuffer(serial.dumps(contents).encode(), np.uint8)
    write_atomically(
        path, save({k: np.ascontiguousarray(e) for k, e in arrays.items()}), owner_only=True
    )


def read_share(path: Path, device: str) -> tuple[Holdings, Schema]:
    if not path.is_file():
        raise Refusal(
            "This site had its rows only while its federation ran. Audit the whole run instead."
        )
    arrays = load_file(path)
    contents = serial.loads(_Contents, arrays["contents"].tobytes())
    schema, rows = contents.schema, arrays["rows"]

    def categories(part: str) -> Categories:
        return Categories(arrays[part], contents.keys.get(part, []), contents.keys.get(part, []))

    def column(name: str, kind: Any) -> Column | Prose:
        if kind == "text":
            return Prose([])
        return (
            categories(f"column {name}")
            if kind == "category"
            else Numbers(arrays[f"column {name}"], kind)
        )

    encoders = {IMAGES: schema.encoder} | {code.name: code.encoder for code in schema.columns}
    dataset = Dataset(
        labels=categories("labels"),
        columns={code.name: column(code.name, code.kind) for code in schema.columns},
        targets=Numbers(arrays["targets"]) if "targets" in arrays else None,
        event_name=getattr(schema.task, "event", None),
        groups={each.column: categories(f"group {each.column}") for each in schema.groups},
        embedded={
            k: _Encoded(code, arrays[f"encoded {k}"]) for k, code in encoders.items() if code
        },
        array=arrays.get("array"),
        people=categories("people") if "people" in arrays else None,
        is_test=arrays.get("is_test"),
        label_name=schema.task.label,
        describe_row=lambda row: f"record {rows[row] + 1}",
    )
    split = Split(
        None,
        np.zeros(len(rows), np.int64),
        [arrays["members"]],
        arrays["outsiders"],
        arrays["test"],
    )
    return Holdings(dataset, split, schema.unit, device), schema
