"""The part of a run folder that may be published. Nothing here can reach a row or `private/`."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.findings import Audit
from fldp_audit.findings.testimony import Testimony, digest
from fldp_audit.findings.verdict import standing
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.schema import Encoding
from fldp_audit.store import migration
from fldp_audit.store.contents import (
    AUDIT,
    FORMAT,
    LEDGER,
    MANIFEST,
    MODEL_FILE,
    OUTCOME,
    TRIALS_FILE,
    VIOLATION,
    WITNESS,
    Content,
    File,
    Manifest,
    Outcome,
    digests_of,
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
        if not holds_run(folder) and (folder / "private" / TRIALS_FILE).is_file():
            raise Refusal(f"The sweep in {folder} is not finished. Repeat its command.")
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
    def encoding(self) -> Encoding:
        return self.read(OUTCOME).encoding(self.manifest.schema)

    @property
    def is_finished(self) -> bool:
        return self.has(OUTCOME)

    def _digests(self, outcome: object) -> dict[str, str]:
        try:
            model = (self.path / MODEL_FILE).read_bytes()
        except OSError as problem:
            raise damaged(self.path / MODEL_FILE, problem) from problem
        manifest, ledger = (read_json(self.path / file.name) for file in (MANIFEST, LEDGER))
        return digests_of(manifest, ledger, outcome) | {MODEL_FILE: digest(model)}

    def testimony(self) -> Testimony | None:
        """Of a finished run, all of whose files must be those that were witnessed. 0.1.0 had no witness."""
        self.read(OUTCOME)  # refuses an unfinished run
        is_old = self.manifest.description.first_format == 1
        if is_old and not (self.manifest.plan.witness_delta or self.has(WITNESS)):
            return None
        testimony = self.read(WITNESS)
        self.read(LEDGER)  # so that a damaged one is named as such
        for name, found in self._digests(read_json(self.path / OUTCOME.name)).items():
            if testimony.digests.get(name) != found:
                raise self._mismatch(name)
        return testimony

    def _mismatch(self, name: str) -> Refusal:
        return Refusal(
            f"{self.path / name} and {WITNESS.name} do not belong together: one was changed, or is"
            " from another run. Restore it from a backup."
        )

    def final_ledger(self) -> Ledger:
        """Of a finished run, which must have paid for all of its plan unless the witness says it did not."""
        testimony, ledger = self.testimony(), self.read(LEDGER)
        is_accused = testimony and not all(check.passed for check in testimony.checks())
        if not is_accused and ledger != Ledger.forecast(self.manifest.plan):
            raise damaged(self.path / LEDGER.name, "it does not record what the plan ran")
        return ledger

    def standing_audit(self) -> Audit | None:
        """The latest audit, with every violation that the witness or any audit ever found."""
        testimony = self.testimony()
        numbers = (re.fullmatch(r"audit-(\d+)\.json", path.name) for path in self.path.iterdir())
        earlier = [AUDIT.numbered(n) for n in sorted(int(found[1]) for found in numbers if found)]
        audits = []
        for file in filter(self.has, (VIOLATION, *earlier, AUDIT)):
            audits.append(self.read(file))
            if audits[-1].seal != (testimony and testimony.seal):
                raise self._mismatch(file.name)
        return standing(audits, testimony)

    def publish(
        self,
        ledger: Ledger,
        model: Mapping[str, "Tensor"],
        outcome: Outcome,
        testify: Callable[[dict[str, str]], Testimony],
    ) -> None:
        """The ledger comes first, and the outcome, which marks the run as finished, last."""
        self.write(LEDGER, ledger)
        self.write_tensors(MODEL_FILE, model)
        if self.manifest.plan.witness_delta:
            self.write(WITNESS, testimony := testify(self._digests(serial.plain(outcome))))
            if violation := standing([], testimony):
                self.write(VIOLATION, violation)
        self.write(OUTCOME, outcome)

    def write(self, file: File[Content], content: Content) -> None:
        """Guarantee: what was measured on private rows is never written here."""
        exact = file.from_real_rows or (isinstance(content, Audit) and content.uses_real_rows)
        if exact and not self.manifest.schema.public_data:
            raise AssertionError(f"{file.name} would hold measurements that nobody paid for.")
        super().write(file, content)
        if isinstance(content, Manifest):
            self.manifest = content
