"""A whole run folder, as its owner has it."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fldp_audit.common.atomic import PARTIAL, new_folder
from fldp_audit.common.errors import Refusal
from fldp_audit.common.locking import locked
from fldp_audit.findings import Audit
from fldp_audit.store import migration
from fldp_audit.store.contents import ATTACKS, AUDIT, MANIFEST, ORIGIN, START_FILE, Manifest, Origin
from fldp_audit.store.files import Files
from fldp_audit.store.journal import Journal
from fldp_audit.store.shared import SharedFolder, holds_run

if TYPE_CHECKING:
    from torch import Tensor


class RunFolder:
    """`shared/` may be published. `private/` is as sensitive as the data."""

    def __init__(self, path: str | Path) -> None:
        self.shared = SharedFolder(path)
        if not holds_run(Path(path)):
            raise Refusal(ORIGIN.when_absent.format(path))
        self.path = Path(path)
        migrated = migration.folder(self.shared.path).private if self.shared.format == 1 else None
        self.private = Files(self.path / "private", migrated)

    @property
    def measured(self) -> Files:
        """Where exact measurements on the rows are kept."""
        return self.shared if self.shared.manifest.schema.public_data else self.private

    def whole_audit(self) -> Audit | None:
        """The latest audit with its confidential part, unless it was cut short before that."""
        audit = self.shared.standing_audit()
        if not (audit and self.shared.has(AUDIT)):
            return None
        if not self.shared.manifest.description.holds_rows:
            return audit
        return audit.including(self.measured.read(ATTACKS)) if self.measured.has(ATTACKS) else None

    @staticmethod
    def refuse_occupied(path: Path) -> None:
        if holds_run(path):
            raise Refusal(
                f"{path} already holds a run, which is never overwritten. Choose another --out, or"
                " --resume."
            )
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise Refusal(
                f"{path} already exists and is not an empty folder. Choose another --out."
            )

    @classmethod
    def create(
        cls,
        path: Path,
        manifest: Manifest,
        origin: Origin,
        start: Mapping[str, "Tensor"] | None = None,
    ) -> Self:
        """The folder appears whole or not at all, and of two racing runs one is refused."""
        target = path.resolve()
        if target.is_dir() and target.samefile("."):
            raise Refusal("--out cannot be the current folder. Name one inside it.")
        try:
            with new_folder(target) as draft:
                (draft / "shared").mkdir()
                (draft / "private").mkdir(mode=0o700)
                Journal.create(draft / "private")
                Files(draft / "private").write(ORIGIN, origin)
                if start is not None:
                    Files(draft / "shared").write_tensors(START_FILE, start)
                Files(draft / "shared").write(MANIFEST, manifest)
        except OSError:
            cls.refuse_occupied(path)
            raise
        return cls(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one process writes. Whatever an earlier one left half-written is removed."""
        if not (self.private.path / ORIGIN.name).is_file():
            raise Refusal(ORIGIN.when_absent.format(self.path))
        is_taken = f"Another process is working in {self.path}."
        with locked(self.private.path / "lock", wait_seconds=0, if_taken=is_taken):
            for leftover in list(self.path.glob(f"*/**/.*{PARTIAL}")):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink(missing_ok=True)
            yield
