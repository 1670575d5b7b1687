"""Files that are either whole or absent."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"
_KEPT_OF_A_NAME = 40  # so that a draft fits wherever the whole name does


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:_KEPT_OF_A_NAME]}.{secrets.token_hex(4)}{PARTIAL}")


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename_folder(draft: Path, target: Path) -> None:
    """An empty folder makes way, since Windows renames onto none. Any other raises an OSError."""
    with suppress(FileNotFoundError):
        target.rmdir()
    draft.rename(target)
    sync_folder(target.parent)


@contextmanager
def new_folder(target: Path, mode: int = 0o777) -> Iterator[Path]:
    """A draft to fill. It becomes `target` if the block ends well, and is otherwise removed."""
    draft = partial_name(target)
    try:
        draft.mkdir(mode, parents=True)
        yield draft
        rename_folder(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_atomically(path: Path, content: bytes | str, *, owner_only: bool = False) -> None:
    """After a crash or a full disk, `path` holds the old content or the new."""
    partial = partial_name(path)
    try:
        partial.touch(0o600 if owner_only else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as problem:
        raise OSError(problem.errno, problem.strerror, str(path)) from problem
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)
