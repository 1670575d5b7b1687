"""How long work reports on itself."""

from collections.abc import Callable

# The task's name, how much is done, out of how much, and a note.
Progress = Callable[[str, float, float, str], None]


def quiet(task: str, done: float, total: float, note: str) -> None:
    """Reports nothing."""
