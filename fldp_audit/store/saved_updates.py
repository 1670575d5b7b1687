"""A folder of updates from other people's training: `CLIENT/ROUND/received.safetensors`, and `sent`."""

import re
from pathlib import Path
from typing import NamedTuple

from fldp_audit.common.errors import Refusal

RECEIVED, SENT, ROWS = "received.safetensors", "sent.safetensors", "rows.txt"


class SavedUpdate(NamedTuple):
    client: str
    round: str
    folder: Path


def in_natural_order(name: str) -> list[int | str]:
    """Round 2 comes before round 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def _folders(parent: Path) -> list[Path]:
    found = (each for each in parent.iterdir() if each.is_dir() and not each.name.startswith("."))
    return sorted(found, key=lambda each: in_natural_order(each.name))


def _is_round(folder: Path) -> bool:
    return (folder / RECEIVED).exists() or (folder / SENT).exists()


def list_updates(folder: Path) -> list[SavedUpdate]:
    """Of a folder of clients, or of one client's own. The earliest rounds come first."""
    if not folder.is_dir():
        raise Refusal(f"There is no folder of updates {folder}.")
    is_own = any(map(_is_round, _folders(folder)))
    found = [
        SavedUpdate(client.absolute().name, each.name, each)
        for client in ([folder] if is_own else _folders(folder))
        for each in _folders(client)
    ]
    layout = f"Each update is a folder CLIENT/ROUND with {RECEIVED} and {SENT}."
    if not found:
        raise Refusal(f"There are no updates in {folder}. {layout}")
    for file in (each.folder / name for each in found for name in (RECEIVED, SENT)):
        if not file.is_file():
            raise Refusal(f"There is no file {file}. {layout}")
    return sorted(found, key=lambda each: in_natural_order(each.round))
