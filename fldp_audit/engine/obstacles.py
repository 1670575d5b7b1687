"""Why records cannot go on together."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")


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


def in_groups(
    places: Tensor,
    work: Callable[[Tensor], Result],
    on_divergence: Callable[[Diverged], None] = lambda _: None,
) -> Iterator[tuple[Tensor, Result | Exception]]:
    """Groups of the places that can go together, each with the result of `work` or with its failure.

    Guarantee: a record is in a group that failed only if it would fail alone. Assumes that no random
    draw decides whether it fails.
    """
    waiting = [places]
    while waiting:
        group = waiting.pop()
        try:
            result = work(group)
        except Diverged as divergence:
            on_divergence(divergence)
            waiting += [group[each] for each in divergence.groups]
        except MemoryError:
            raise
        except Exception as failure:
            if len(group) > 1 and not isinstance(failure, Unbatchable):
                waiting += group.chunk(2)
            else:
                yield group, failure
        else:
            yield group, result
            del result  # before the next group needs the memory
