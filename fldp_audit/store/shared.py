"""The part of a run folder that may be published. Nothing here can reach a row or `private/`."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fldp_audit.common.errors import Refusal
from fldp_audit.findings import Audit
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.store import migration
from fldp_audit.store.contents import (
    FORMAT,
    LEDGER,
    MANIFEST,
    MODEL_FILE,
    OUTCOME,
    Content,
    File,
    Manifest,
    Outcome,
)
from fldp_audit.store.files import Files, damaged, read_json

if TYPE_CHECKING:
    from torch import Tensor


def holds_run(path: Path) -> bool:
    return (path / "shared" / MANIFEST.name).is_file()


class SharedFolder(Files):
    """Opens a run folder's `shared/`, or a copy of it. One of format 1 is migrated as it is read."""

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        path = folder / "shared" if holds_run(folder) else folder
        if not (path / MANIFEST.name).is_file():
            raise Refusal(f"{folder} is not a run folder: it has no shared/{MANIFEST.name}.")
        self.format = read_json(path / MANIFEST.name).get("format")
        if self.format not in range(1, FORMAT + 1):
            raise Refusal(
                f"{folder} has format {self.format}, and this release reads formats up to {FORMAT}."
                " Upgrade fldp-audit."
            )
        super().__init__(path, migration.folder(path).shared if self.format == 1 else None)

    @cached_property
    def manifest(self) -> Manifest:
        return self.read(MANIFEST)

    @property
    def is_finished(self) -> bool:
        return self.has(OUTCOME)

    def final_ledger(self) -> Ledger:
        """Of a finished run, which must have paid for all of its plan."""
        self.read(OUTCOME)
        if (ledger := self.read(LEDGER)) != Ledger.forecast(self.manifest.plan):
            raise damaged(self.path / LEDGER.name, "it does not record what the plan ran")
        return ledger

    def publish(self, ledger: Ledger, model: Mapping[str, "Tensor"], outcome: Outcome) -> None:
        """The ledger comes first, and the outcome, which marks the run as finished, last."""
        self.write(LEDGER, ledger)
        self.write_tensors(MODEL_FILE, model)
        self.write(OUTCOME, outcome)

    def write(self, file: File[Content], content: Content) -> None:
        """Guarantee: what was measured on private rows is never written here."""
        exact = file.from_real_rows or (isinstance(content, Audit) and content.uses_real_rows)
        if exact and not self.manifest.schema.public_data:
            raise AssertionError(f"{file.name} would hold measurements that nobody paid for.")
        super().write(file, content)
        if isinstance(content, Manifest):
            self.manifest = content
