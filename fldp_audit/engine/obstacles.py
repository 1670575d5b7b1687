"""Why records cannot go on together."""

from collections.abc import Sequence


class NoRule(Exception):
    """The rule does not cover these arguments, and has changed nothing."""


class Unbatchable(Exception):
    """Every record that comes this way must be taken alone. The message says why, and what to change."""

    @classmethod
    def caused_by(cls, failure: Exception) -> "Unbatchable":
        if isinstance(failure, cls):
            return failure
        reason = f"it fails when many records are taken at once ({failure!r}). Use other operations"
        return cls(reason).with_traceback(failure.__traceback__)


class Diverged(BaseException):
    """The records take different ways from here on. No `except Exception` of the model's stops it."""

    def __init__(self, ways: Sequence[object]) -> None:
        groups: dict[str, list[int]] = {}
        for record, way in enumerate(ways):
            groups.setdefault(repr(way), []).append(record)
        self.groups = list(groups.values())
