"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(ValueError):
    """Input that cannot be used, or for which no valid answer can be given."""


class Failure(RuntimeError):
    """Work that could not be finished although the input was acceptable."""


def unknown(kind: str, name: str, known: Iterable[str]) -> Refusal:
    """The refusal of a name that is not among `known`, with the nearest one as a hint."""
    choices = sorted(known)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return Refusal(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")
