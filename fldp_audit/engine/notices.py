"""Telling the data's owner why a model is slow, or fails on a record."""

import logging
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from fldp_audit.engine.obstacles import Diverged, Unbatchable

logger = logging.getLogger(__name__)

_NOT_THE_MODELS = Path(torch.__file__).parent, Path(__file__).parent
_MANY_WAYS = 4


def _place(problem: BaseException) -> str:
    """The last line of the model's own code that led to it."""
    for frame in reversed(traceback.extract_tb(problem.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(each) for each in _NOT_THE_MODELS):
            return f" See line {frame.lineno} of {Path(frame.filename).name}."
    return ""


def _of_slow_path(obstacle: Unbatchable, records: str) -> str:
    return (
        f"The model takes {records} alone, which is exact but many times slower, because"
        f" {obstacle}.{_place(obstacle)}"
    )


def warn_of_slow_path(obstacle: Unbatchable) -> None:
    logger.warning("%s", _of_slow_path(obstacle, "each record"))


def _message(problem: BaseException) -> str:
    if isinstance(problem, Diverged):
        return (
            "The model takes its records in many small groups, which is exact but slower, because"
            " a value of theirs reaches Python or decides a shape. Keep such values in tensors, and"
            f" use masks or torch.where.{_place(problem)}"
        )
    if isinstance(problem, Unbatchable):
        return _of_slow_path(problem, "some records")
    return f"The model fails on some records, which count for nothing: {problem!r}"


def _warn(kind: str, message: str) -> None:
    logger.warning("%s", message)


class Notices:
    """A backend's listener, which tells once of each kind of problem."""

    def __init__(self, hearer: Callable[[str, str], None] = _warn) -> None:
        self._hearer, self._told = hearer, set[str]()

    def tell(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self._hearer(kind, message)

    def __call__(self, problem: BaseException) -> None:
        kind = type(problem).__name__ if isinstance(problem, Diverged | Unbatchable) else "failure"
        is_slight = isinstance(problem, Diverged) and len(problem.groups) < _MANY_WAYS
        if not (is_slight or kind in self._told):
            self.tell(kind, _message(problem))
