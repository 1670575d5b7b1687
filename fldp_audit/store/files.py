"""One part of a run folder: typed JSON files and tensors, each whole or absent."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.store.contents import ATTACKS, MEASUREMENTS, Content, File

if TYPE_CHECKING:
    from torch import Tensor


def damaged(path: Path, problem: object) -> Refusal:
    return Refusal(f"{path} is damaged ({problem}). Restore it from a backup.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as problem:
        raise damaged(path, problem) from problem


class Files:
    """With `migrated`, the JSON comes from there and not from disk, and none can be written."""

    def __init__(self, path: Path, migrated: Mapping[str, Any] | None = None) -> None:
        self.path, self._migrated = path, migrated

    def has(self, file: File[Any]) -> bool:
        if self._migrated is not None:
            return file.name in self._migrated
        return (self.path / file.name).is_file()

    def read(self, file: File[Content]) -> Content:
        path = self.path / file.name
        if not self.has(file):
            raise Refusal(file.when_absent.format(self.path.parent) or f"{path} is missing.")
        values = read_json(path) if self._migrated is None else self._migrated[file.name]
        try:
            return serial.parse(file.kind, values)
        except ValueError as problem:
            raise damaged(path, problem) from problem

    def read_if_present(self, file: File[Content]) -> Content | None:
        return self.read(file) if self.has(file) else None

    def write(self, file: File[Content], content: Content) -> None:
        assert self._migrated is None
        write_atomically(self.path / file.name, serial.dumps(content, indent=1))

    def write_tensors(self, name: str, tensors: Mapping[str, "Tensor"]) -> None:
        from safetensors.torch import save  # imports torch, which a report does without

        own = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, save(own))

    def read_tensors(self, name: str) -> dict[str, "Tensor"]:
        from safetensors import SafetensorError
        from safetensors.torch import load

        try:
            return load((self.path / name).read_bytes())
        except (SafetensorError, OSError) as problem:
            raise damaged(self.path / name, problem) from problem

    def refuse_measurements_of_other_runs(self, run_id: str) -> None:
        for file in MEASUREMENTS, ATTACKS:
            content: Any = self.read_if_present(file)
            if content and content.run_id not in (None, run_id):
                raise Refusal(
                    f"{self.path / file.name} is from another run. Restore it from a backup."
                )
