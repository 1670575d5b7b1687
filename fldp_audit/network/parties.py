"""The folder of a site or a coordinator: its keys, its card, and the cards that it has pinned."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from fldp_audit.common import serial
from fldp_audit.common.atomic import new_folder, write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.common.locking import locked
from fldp_audit.network.identities import CARD_FORMAT, Card, Channel, Keys, Role
from fldp_audit.presentation.plain_text import visible
from fldp_audit.store.files import damaged
from fldp_audit.study import name_key

Content = TypeVar("Content")

CARD = "card.json"
_KEYS = "keys.json"
_LONGEST_NAME, _MOST_CARD_BYTES = 100, 1 << 16


def stored(content: Any) -> str:
    return serial.dumps(content, indent=1) + "\n"


def read_stored(kind: type[Content], path: Path) -> Content:
    try:
        return serial.loads(kind, path.read_bytes())
    except ValueError as problem:
        raise damaged(path, problem) from problem


def refuse_odd_name(name: str) -> None:
    if not 0 < len(name.strip()) <= _LONGEST_NAME or visible(name) != name:
        raise Refusal(f"A name has 1 to {_LONGEST_NAME} visible characters, unlike {name[:60]!r}.")


def read_card(path: str | Path) -> Card:
    """From its file, or from its party's folder."""
    path = Path(path, CARD) if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise Refusal(f"There is no card at {path}.")
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(_MOST_CARD_BYTES))
        if values["format"] > CARD_FORMAT:
            raise ValueError("it is from a later release")
        card = serial.parse(Card, values)
        if not (card.node_key if card.role == "site" else card.address and card.certificate):
            raise ValueError("a part is missing")
    except (ValueError, TypeError, KeyError, RecursionError) as problem:
        raise Refusal(f"{path} is no card of a site or a coordinator ({problem}).") from problem
    refuse_odd_name(card.name)
    return card


class Party:
    role: ClassVar[Role]

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if not (self.path / _KEYS).is_file() or self.card.role != self.role:
            raise Refusal(
                f"{path} is not the folder of a {self.role}. Make one with: fldp-audit {self.role} init"
            )

    @classmethod
    def refuse_occupied(cls, path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(path.iterdir()) or path.samefile(".")):
            raise Refusal(
                f"{path} already exists, and keys are never replaced. Choose a new folder."
            )

    @classmethod
    def _create(cls, path: Path, keys: Keys, card: Card, files: Mapping[str, bytes | str]) -> Self:
        """The folder appears whole or not at all, and only its owner can open it."""
        refuse_odd_name(card.name)
        cls.refuse_occupied(path)
        with new_folder(path.resolve(), 0o700) as draft:
            for name in "pinned", "proposals":
                (draft / name).mkdir()
            write_atomically(draft / CARD, stored(card))
            for name, content in {_KEYS: stored(keys), **files}.items():
                write_atomically(draft / name, content, owner_only=True)
        return cls(path)

    @cached_property
    def card(self) -> Card:
        return read_card(self.path)

    @cached_property
    def keys(self) -> Keys:
        return read_stored(Keys, self.path / _KEYS)

    def channel_to(self, other: Card) -> Channel:
        return Channel(self.keys, self.card, other)

    def pinned(self, role: Role) -> list[Card]:
        cards = map(read_card, self.path.glob("pinned/*.json"))
        return sorted((e for e in cards if e.role == role), key=lambda each: name_key(each.name))

    def pin(self, cards: Sequence[Card]) -> None:
        """All or none. A name keeps its keys, and a site its coordinator, until that file is deleted."""
        known = [self.card, *self.pinned("site"), *self.pinned("coordinator")]
        new: list[Card] = []
        for card in cards:
            if card in known + new:
                continue
            for other in (each for each in known + new if each.role == card.role):
                has_same_name = name_key(other.name) == name_key(card.name)
                has_same_key = other.signing_key == card.signing_key
                if has_same_name or has_same_key or card.role == "coordinator":
                    remedy = ""
                    if other in known and other != self.card:
                        remedy = f" To replace it, delete {self._place_of(other)}."
                    raise Refusal(
                        f"The card of {card.name} clashes with that of the {other.role} {other.name}.{remedy}"
                    )
            new.append(card)
        for card in new:
            write_atomically(self._place_of(card), stored(card))

    def _place_of(self, card: Card) -> Path:
        return self.path / "pinned" / f"{card.fingerprint}.json"

    def served(self) -> AbstractContextManager[None]:
        """By one process at a time. One that was just killed gets a moment to release the lock."""
        is_taken = f"Another process already serves {self.path}."
        return locked(self.path / "lock", wait_seconds=5, if_taken=is_taken)
