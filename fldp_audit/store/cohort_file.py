"""A cohort on disk. It is changed under a lock and replaced whole, so no race or crash overspends it."""

import json
from contextlib import AbstractContextManager
from pathlib import Path

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.common.locking import locked
from fldp_audit.privacy.cohort import COHORT_FORMAT, Cohort

_LOCK_WAIT_SECONDS = 120


class CohortFile:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()  # so that every link leads to one lock

    def locked(self) -> AbstractContextManager[None]:
        return locked(
            self.path.with_name(f".{self.path.name}.lock"),
            wait_seconds=_LOCK_WAIT_SECONDS,
            if_taken=f"Another process holds {self.path} and does not let go.",
        )

    def create(self, cohort: Cohort) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.locked():
            if self.path.exists():
                raise Refusal(f"{self.path} already exists, and a budget is never started again.")
            self.write(cohort)

    def read(self) -> Cohort:
        if not self.path.is_file():
            raise Refusal(
                f"There is no cohort at {self.path}. Make one with: fldp-audit cohort init"
            )
        # Replacing the file would leave the other name a budget of its own.
        if self.path.stat().st_nlink > 1:
            raise Refusal(f"{self.path} has a second name, by a hard link. Remove that one.")
        try:
            values = dict(json.loads(self.path.read_bytes()))
            if values["format"] <= COHORT_FORMAT and "entries" in values:
                return serial.parse(Cohort, values)
        except (ValueError, TypeError, KeyError) as problem:
            raise Refusal(f"{self.path} is no cohort, or is damaged ({problem}).") from problem
        raise Refusal(f"{self.path} is no cohort of a format that this release reads.")

    def write(self, cohort: Cohort) -> None:
        write_atomically(self.path, serial.dumps(cohort, indent=1) + "\n")
