"""A site's folder: besides its keys, its rules, its budget, and a file on each study proposed to it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.network.certificates import new_node_key
from fldp_audit.network.identities import Card, Keys
from fldp_audit.network.parties import Party, read_stored, stored
from fldp_audit.network.protocol import Agreement, Offer, Proposal
from fldp_audit.study import Study
from fldp_audit.study.options import TrustName

Content = TypeVar("Content")
State = Literal["waiting", "approved", "running", "finished", "refused"]

SITE_FORMAT = 1
NODE_KEY, RULES_FILE, COHORT_FILE = "node.key", "site.json", "cohort.json"
STRONGEST_FIRST: tuple[TrustName, ...] = "local", "distributed", "central"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The operator's. The file may be edited, and then holds for every study that has not begun."""

    format: int = SITE_FORMAT
    options: dict[str, Any]  # of a study: the data, how its file is written, and the audit
    cohort: str | None  # None only where the owner of all the rows has dealt them
    allow_trust: TrustName = "local"
    colluders: int = 1
    allow_models: tuple[str, ...]
    unattended: bool = False
    audits: bool = True  # each study, as soon as it is over

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012


@dataclass(frozen=True)
class Consent:
    """What approving a study made. Only the offer leaves the site."""

    offer: Offer
    mask_secret: str | None  # forgotten when the study ends
    shuffle_key: str | None
    source: str  # a hash of the data's files, and of how the site says that they are written


@dataclass(frozen=True, kw_only=True)
class Sent:
    time: str
    what: str
    values: int = 0
    sha256: str | None = None
    cost: str | None = None


class StudyFile:
    def __init__(self, site: Path, run_id: str) -> None:
        self.run_id = run_id
        self.path, self.run = site / "proposals" / run_id, site / "studies" / run_id

    def _read(self, kind: type[Content], name: str) -> Content | None:
        return read_stored(kind, self.path / name) if (self.path / name).is_file() else None

    def keep(self, content: Proposal | Consent | Agreement) -> None:
        self.path.mkdir(exist_ok=True)
        name = f"{type(content).__name__.lower()}.json"
        write_atomically(self.path / name, stored(content), owner_only=True)

    @property
    def proposal(self) -> Proposal | None:
        return self._read(Proposal, "proposal.json")

    @property
    def consent(self) -> Consent | None:
        return self._read(Consent, "consent.json")

    @property
    def agreement(self) -> Agreement | None:
        return self._read(Agreement, "agreement.json")

    @property
    def is_refused(self) -> bool:
        return (self.path / "refused").exists()

    def refuse(self) -> None:
        write_atomically(self.path / "refused", "")

    @property
    def suspicions(self) -> tuple[str, ...]:
        return tuple(self._read(list[str], "suspicions.json") or ())

    def note_suspicion(self, problem: str) -> None:
        write_atomically(
            self.path / "suspicions.json", stored([*self.suspicions, problem]), owner_only=True
        )

    def mark_audited(self) -> None:
        write_atomically(self.path / "audited", "")

    @property
    def state(self) -> State:
        if (self.run / "shared/training.json").is_file():
            return "finished"
        if self.is_refused:
            return "refused"
        if (self.path / "sent.jsonl").exists():
            return "running"
        return "approved" if (self.path / "consent.json").is_file() else "waiting"

    def note_sent(self, what: str, **more: Any) -> None:
        """Before it leaves. The ledger is the record that counts; this one is for the operator to read."""
        entry = Sent(time=datetime.now(UTC).isoformat(timespec="seconds"), what=what, **more)
        with (self.path / "sent.jsonl").open("ab") as file:
            file.write(b"\n" + serial.dumps(entry).encode())
            file.flush()
            os.fsync(file.fileno())

    def sent(self) -> list[Sent]:
        """A line that a crash cut short was never sent."""
        path = self.path / "sent.jsonl"
        lines = path.read_bytes().splitlines() if path.is_file() else []
        return [Sent(**json.loads(line)) for line in lines if line.endswith(b"}")]


class SiteFolder(Party):
    role = "site"

    @classmethod
    def create(cls, path: Path, name: str, rules: Rules, files: Mapping[str, str]) -> Self:
        keys, (node_secret, node_key) = Keys.new(), new_node_key()
        card = keys.card(cls.role, name, node_key=node_key)
        return cls._create(
            path, keys, card, {NODE_KEY: node_secret, RULES_FILE: stored(rules), **files}
        )

    @property
    def rules(self) -> Rules:
        if (rules := read_stored(Rules, self.path / RULES_FILE)).format > SITE_FORMAT:
            raise Refusal(f"{self.path} is from a later release. Upgrade fldp-audit.")
        return rules

    def set_rules(self, rules: Rules) -> None:
        write_atomically(self.path / RULES_FILE, stored(rules), owner_only=True)

    @property
    def own_options(self) -> Study:
        return Study(**self.rules.options)

    @property
    def cohort(self) -> str | None:
        return (name := self.rules.cohort) and str(self.path / name)

    @property
    def coordinator(self) -> Card:
        if len(cards := self.pinned("coordinator")) != 1:
            raise Refusal(
                f"Pin the coordinator's card first, with: fldp-audit site pin {self.path} CARD"
            )
        return cards[0]

    def study(self, run_id: str) -> StudyFile:
        return StudyFile(self.path, run_id)

    def awaiting_audit(self) -> list[StudyFile]:
        return [
            e for e in self.studies() if e.state == "finished" and not (e.path / "audited").exists()
        ]

    def studies(self) -> list[StudyFile]:
        """The oldest first."""
        paths = sorted(
            self.path.glob("proposals/*/proposal.json"), key=lambda e: e.stat().st_mtime_ns
        )
        return [self.study(each.parent.name) for each in paths]
