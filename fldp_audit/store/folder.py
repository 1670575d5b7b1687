"""Reading and writing a run folder."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import filelock

from fldp_audit.common import serial
from fldp_audit.common.atomic import PARTIAL, partial_name, sync_folder, write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.federation.ledger import Ledger
from fldp_audit.store.contents import FORMAT, Checkpoint, Manifest, Origin, Outcome

if TYPE_CHECKING:
    from torch import Tensor

Content = TypeVar("Content")

MODEL_FILE = "shared/model.safetensors"
# By the name of the type that each holds.
_FILES = {
    "Manifest": "shared/run.json",
    "Ledger": "shared/ledger.json",
    "Outcome": "shared/training.json",
    "Audit": "shared/audit.json",
    "Origin": "private/study.json",
}
_WHEN_ABSENT = {
    "Outcome": "Training has not finished. Go on with: fldp-audit train --resume --out {}",
    "Audit": "The run has not been audited. Run: fldp-audit audit {}",
    "Origin": "Only the data owner can do this: the private part of {} is missing.",
}


def _damaged(path: Path, problem: object) -> Refusal:
    return Refusal(f"{path} is damaged ({problem}). Restore it from a backup.")


class RunFolder:
    """`shared/` may go to whoever may see the model. `private/` is as sensitive as the data."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.holds_run(self.path):
            raise Refusal(f"{path} is not a run folder: it has no {_FILES['Manifest']}.")
        found = self._json("Manifest").get("format")
        if found != FORMAT:
            raise Refusal(
                f"{path} has format {found}, and this release reads format {FORMAT}. Upgrade"
                " fldp-audit."
            )

    @staticmethod
    def holds_run(path: Path) -> bool:
        return (path / _FILES["Manifest"]).is_file()

    @classmethod
    def refuse_occupied(cls, path: Path) -> None:
        if cls.holds_run(path):
            raise Refusal(
                f"{path} already holds a run, which is never overwritten. Choose another --out, or"
                " --resume."
            )
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise Refusal(
                f"{path} already exists and is not an empty folder. Choose another --out."
            )

    @classmethod
    def create(cls, path: Path, manifest: Manifest, origin: Origin, ledger: Ledger) -> Self:
        """The folder appears whole or not at all, and of two racing runs one is refused."""
        target = path.resolve()
        draft = partial_name(target)
        try:
            (draft / "shared").mkdir(parents=True)
            (draft / "private").mkdir(mode=0o700)
            for content in (manifest, origin, ledger):
                write_atomically(
                    draft / _FILES[type(content).__name__], serial.dumps(content, indent=1)
                )
            if target.is_dir() and target.samefile("."):
                raise Refusal("--out cannot be the current folder. Name one inside it.")
            draft.rename(target)
        except OSError:
            cls.refuse_occupied(path)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        sync_folder(target.parent)
        return cls(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one process writes. Whatever an earlier one left half-written is removed."""
        self.read(Origin)
        lock = filelock.FileLock(self.path / "private/lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Refusal(f"Another process is working in {self.path}.") from None
        try:
            for leftover in self.path.glob(f"*/**/.*{PARTIAL}"):
                leftover.unlink()
            yield
        finally:
            lock.release()

    def has(self, kind: type) -> bool:
        return (self.path / _FILES[kind.__name__]).is_file()

    def _json(self, name: str) -> dict[str, Any]:
        path = self.path / _FILES[name]
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise Refusal(
                _WHEN_ABSENT.get(name, f"{_FILES[name]} is missing from {{}}.").format(self.path)
            ) from None
        except (ValueError, TypeError) as problem:
            raise _damaged(path, problem) from problem

    def read(self, kind: type[Content]) -> Content:
        values = self._json(kind.__name__)
        try:
            return serial.parse(kind, values)
        except ValueError as problem:
            raise _damaged(self.path / _FILES[kind.__name__], problem) from problem

    def write(self, content: object) -> None:
        write_atomically(
            self.path / _FILES[type(content).__name__], serial.dumps(content, indent=1)
        )

    def archive(self, kind: type, number: int) -> None:
        path = self.path / _FILES[kind.__name__]
        write_atomically(path.with_stem(f"{path.stem}-{number}"), path.read_bytes())

    def write_tensors(
        self, name: str, tensors: Mapping[str, "Tensor"], note: object = None
    ) -> None:
        from safetensors.torch import save  # imports torch, which a report does without

        own = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, save(own, {"note": serial.dumps(note)}))

    def read_tensors(self, name: str) -> tuple[dict[str, "Tensor"], Any]:
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path / name, "pt") as file:
                names = file.keys()
                return {key: file.get_tensor(key) for key in names}, json.loads(
                    file.metadata()["note"]
                )
        except (SafetensorError, OSError, ValueError, TypeError, KeyError) as problem:
            raise _damaged(self.path / name, problem) from problem

    @staticmethod
    def _checkpoint_name(ledger: Ledger) -> str:
        return f"private/checkpoint-{ledger.rounds_done}.safetensors"

    def commit(
        self,
        ledger: Ledger,
        state: Checkpoint,
        weights: "Tensor",
        kept: Mapping[str, Mapping[str, "Tensor"]],
    ) -> None:
        """Writing the ledger is the commit: only a checkpoint that it names is ever read.

        Guarantee: no weights are used or released before the ledger on disk pays for them. Rounds
        lost in a crash before that were never seen by anyone, and are run again with fresh noise.
        """
        for name, tensors in kept.items():
            self.write_tensors(name, tensors)
        self.write_tensors(self._checkpoint_name(ledger), {"weights": weights}, state)
        self.write(ledger)
        self._drop_other_checkpoints(ledger)

    def _drop_other_checkpoints(self, ledger: Ledger) -> None:
        for path in self.path.glob("private/checkpoint-*.safetensors"):
            if path != self.path / self._checkpoint_name(ledger):
                path.unlink()

    def load_checkpoint(self, ledger: Ledger) -> tuple[Checkpoint, "Tensor"] | None:
        """The state that the ledger has paid for, or None before the first commit."""
        saved = None
        if ledger.rounds_done:
            tensors, note = self.read_tensors(self._checkpoint_name(ledger))
            saved = serial.parse(Checkpoint, note), tensors["weights"]
        elif self.has(Outcome):
            raise _damaged(
                self.path / _FILES["Ledger"], "it has no rounds, but a model was released"
            )
        self._drop_other_checkpoints(ledger)
        return saved

    def finished_checkpoint(self, ledger: Ledger) -> tuple[Checkpoint, "Tensor"]:
        self.read(Outcome)
        saved = self.load_checkpoint(ledger)
        assert saved  # a ledger without rounds beside an outcome was refused as damaged
        return saved

    def release(self, state_dict: Mapping[str, "Tensor"], outcome: Outcome) -> None:
        self.write_tensors(MODEL_FILE, state_dict)
        self.write(outcome)
