"""A site's append-only ledger, with its latest answer and the server's checkpoints.

They share one SQLite file, so that a round costs one synced write however many clients a
simulation stacks, and so that a charge and its answer reach the disk together or not at all.
"""

import errno
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np

from fldp_audit.accountants import Event
from fldp_audit.common import serial
from fldp_audit.privacy.plan import Purpose
from fldp_audit.privacy.spending import TaggedEvent, Totals
from fldp_audit.store.files import damaged

JOURNAL_FILE = "ledger.sqlite"

Key = tuple[Purpose, int]

_TABLES = """
CREATE TABLE events (id INTEGER PRIMARY KEY, client INTEGER NOT NULL, event TEXT NOT NULL);
CREATE TABLE charges (
    purpose TEXT NOT NULL, number INTEGER NOT NULL, request BLOB NOT NULL, events TEXT NOT NULL,
    PRIMARY KEY (purpose, number)
) WITHOUT ROWID;
CREATE TABLE answer (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    purpose TEXT, number INTEGER, request BLOB, dtype TEXT, content BLOB
);
CREATE TABLE checkpoints (name TEXT PRIMARY KEY, step INTEGER, content BLOB);
""" + "".join(
    f"CREATE TRIGGER no_{change}_{table} BEFORE {change} ON {table}"
    " BEGIN SELECT RAISE(ABORT, 'The ledger is append-only.'); END;"
    for table in ("events", "charges")
    for change in ("update", "delete")
)

# An update overwrites its pages, where REPLACE would free, wipe and allocate them.
_NEW_ANSWER = """
INSERT INTO answer VALUES (1, ?, ?, ?, ?, ?) ON CONFLICT (only_row)
DO UPDATE SET purpose = excluded.purpose, number = excluded.number, request = excluded.request,
    dtype = excluded.dtype, content = excluded.content
"""
_NEW_CHECKPOINT = """
INSERT INTO checkpoints VALUES (?, ?, ?) ON CONFLICT (name)
DO UPDATE SET step = excluded.step, content = excluded.content
"""


@contextmanager
def _connected(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    # Path.as_uri would name the host of a Windows share, which SQLite refuses.
    address = f"file:{quote(os.fsencode(path.resolve()), safe='')}?mode={mode}"
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            # An exclusive log needs no shared memory, so it also works on a network drive.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("PRAGMA page_size = 16384")  # of a new file, for a model's weights
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
            yield database
    except sqlite3.Error as problem:
        if problem.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")):
            raise OSError(errno.EIO, str(problem).capitalize(), str(path)) from problem
        raise damaged(path, problem) from problem


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @staticmethod
    def create(folder: Path) -> None:
        with _connected(folder / JOURNAL_FILE, "rwc") as database:
            database.executescript(f"BEGIN; {_TABLES} COMMIT;")

    @classmethod
    @contextmanager
    def opened(cls, folder: Path) -> Iterator[Self]:
        """It must exist: a new one would let the budget be spent again. What is not synced is lost."""
        with _connected(folder / JOURNAL_FILE, "rw") as database:
            yield cls(database)

    def _first(self, query: str, *values: object) -> Any:
        return self._database.execute(query, values).fetchone()

    @cached_property
    def _ids(self) -> dict[tuple[int, Event], int]:
        """A client pays the same event in every round, so charges refer to it by number."""
        kind: Any = TaggedEvent
        rows = self._database.execute("SELECT id, client, event FROM events")
        return {(client, serial.loads(kind, event)): number for number, client, event in rows}

    def _id_of(self, client: int, event: Event) -> int:
        if (number := self._ids.get((client, event))) is None:
            number = self._ids[client, event] = len(self._ids)
            row = number, client, serial.dumps(event)
            self._database.execute("INSERT INTO events VALUES (?, ?, ?)", row)
        return number

    def has_charged(self, key: Key) -> bool:
        return bool(self._first("SELECT 1 FROM charges WHERE purpose = ? AND number = ?", *key))

    def requests_charged(self) -> int:
        return int(self._first("SELECT COUNT(*) FROM charges")[0])

    def enter(self, key: Key, request: bytes, events: Mapping[int, Event]) -> None:
        """Append what each client pays for the request. It is on disk after the next `sync`."""
        ids = json.dumps([self._id_of(*pair) for pair in events.items()])
        self._database.execute("INSERT INTO charges VALUES (?, ?, ?, ?)", (*key, request, ids))

    def charge(
        self, key: Key, request: bytes, events: Mapping[int, Event], answer: np.ndarray
    ) -> None:
        """Guarantee: once this returns, the charge and the answer are on disk."""
        self.enter(key, request, events)
        row = *key, request, answer.dtype.str, answer.tobytes()
        self._database.execute(_NEW_ANSWER, row)
        self.sync()

    def answer_to(self, key: Key, request: bytes) -> np.ndarray | None:
        """The latest answer, if it was to exactly this request."""
        query = "SELECT dtype, content FROM answer WHERE purpose = ? AND number = ? AND request = ?"
        found = self._first(query, *key, request)
        return np.frombuffer(found[1], found[0]) if found else None

    def totals(self) -> Totals:
        paid = {number: pair for pair, number in self._ids.items()}
        totals: Counter[tuple[int, Purpose, Event]] = Counter()
        alike = "SELECT purpose, events, COUNT(*) FROM charges GROUP BY purpose, events"
        for purpose, ids, count in self._database.execute(alike):
            for client, event in map(paid.__getitem__, json.loads(ids)):
                totals[client, purpose, event] += count
        return totals

    def save(self, name: str, step: int, content: bytes) -> None:
        self._database.execute(_NEW_CHECKPOINT, (name, step, content))

    def load(self, name: str) -> tuple[int, bytes] | None:
        found = self._first("SELECT step, content FROM checkpoints WHERE name = ?", name)
        return (found[0], found[1]) if found else None

    def sync(self) -> None:
        self._database.commit()
