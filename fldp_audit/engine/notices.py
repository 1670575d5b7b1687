"""Telling the data's owner why a model is slow, or fails on a record."""

import logging
import traceback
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


def warn_of_slow_path(obstacle: Unbatchable, records: str = "each record") -> None:
    logger.warning(
        "The model takes %s alone, which is exact but many times slower, because %s.%s",
        records,
        obstacle,
        _place(obstacle),
    )


class Notices:
    """A backend's listener, which warns once of each kind of problem."""

    def __init__(self) -> None:
        self._told: set[type] = set()

    def __call__(self, problem: BaseException) -> None:
        kind = type(problem) if isinstance(problem, Diverged | Unbatchable) else Exception
        if kind in self._told or (
            isinstance(problem, Diverged) and len(problem.groups) < _MANY_WAYS
        ):
            return
        self._told.add(kind)
        if isinstance(problem, Diverged):
            logger.warning(
                "The model takes its records in many small groups, which is exact but slower, because"
                " a value of theirs reaches Python or decides a shape. Keep such values in tensors, and"
                " use masks or torch.where.%s",
                _place(problem),
            )
        elif isinstance(problem, Unbatchable):
            warn_of_slow_path(problem, "some records")
        else:
            logger.warning("The model fails on some records, which count for nothing: %r", problem)
