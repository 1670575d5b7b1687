"""A lock on a file, by which processes take turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fldp_audit.common.errors import Refusal


@contextmanager
def locked(path: Path, *, wait_seconds: float, if_taken: str) -> Iterator[None]:
    """Refuses with `if_taken` if another process still holds the lock after `wait_seconds`."""
    lock = filelock.FileLock(path, timeout=wait_seconds)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Refusal(if_taken) from None
    try:
        yield
    finally:
        lock.release()
