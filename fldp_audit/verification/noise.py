"""What a function's noise looks like when no unit has a gradient. It guides the games, and proves nothing."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from fldp_audit.common.arrays import Floats
from fldp_audit.verification.directions import innovations, unit_noise
from fldp_audit.verification.scouting import Weakness, weak_directions
from fldp_audit.verification.subject import Call, Run, Subject

_ENOUGH_STEPS, _LEAST_CALLS = 150, 6
_MOST_VALUES = 5_000_000
_SAME, _SAME_STEP = 1e-5, 1e-3  # a step is a difference, with more round-off
_SURELY = 4.5  # standard errors


def are_alike(one: Floats, other: Floats, tolerance: float = _SAME) -> bool:
    """Up to round-off, which differs with the order of a sum."""
    if one.shape != other.shape:
        return False
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(one))


def _excess_kurtosis(draws: Floats, subject: Subject) -> tuple[float, float]:
    """With its margin. Each parameter may have noise of its own size, or none."""
    parts = np.split(draws, np.cumsum([size for _, size in subject.names])[:-1], axis=1)
    pooled = [each.ravel() / each.std() for each in parts if each.size > 100 and each.any()]
    if not pooled:
        return np.inf, 0.0
    values = np.concatenate(pooled)
    return float(stats.kurtosis(values)), max(_SURELY * np.sqrt(24 / len(values)), 0.05)


def _is_gaussian(updates: Floats, subject: Subject) -> bool:
    """Differences leave out what is the same every time, such as weight decay."""
    half = len(updates) // 2
    excess, margin = _excess_kurtosis(updates[:half] - updates[half : 2 * half], subject)
    centred = updates if subject.is_probe else updates - updates.mean(axis=0)
    squares = np.sum(centred**2, axis=1)
    has_one_length = squares.std() < 0.05 * squares.mean() * np.sqrt(2 / updates.shape[1])
    return bool(abs(excess) <= margin and not has_one_length)


def _steps_are_noisy(calls: list[Call]) -> bool:
    """Otherwise they are the client's own affair, and the noise is added to their sum."""
    traced = [call.steps for call in calls if call.steps is not None]
    if len(traced) < len(calls) / 2:
        return False
    steps = max(traced, key=len)
    sizes = np.linalg.norm(steps, axis=1)
    differ = not are_alike(traced[0][0], traced[-1][0]) or not are_alike(traced[0][0], traced[1][0])
    return bool(
        differ and np.median(sizes) > 0 and (len(sizes) == 1 or sizes[:-1].max() > 1e-3 * sizes[-1])
    )


@dataclass(frozen=True)
class Noise:
    is_gaussian: bool  # in what is sent, as far as tests of its tails and its length can tell
    is_in_each_step: bool
    is_gaussian_in_each_step: bool  # or an optimiser's work on that
    repeats_in: str | None  # "step" or "round"
    weakness: Weakness | None

    @classmethod
    def of(cls, subject: Subject, affordable: int) -> Self:
        calls: list[Call] = []
        run, rows, size = Run(), 0, sum(size for _, size in subject.names)
        wanted = min(_ENOUGH_STEPS, _MOST_VALUES // size)
        while len(calls) < _LEAST_CALLS or (rows < wanted and len(calls) < affordable):
            calls.append(call := subject.call(run, subject.blank()))
            rows += 1 if call.steps is None else int(call.steps.any(axis=1).sum()) or 1
        updates = np.array([call.updates[0] for call in calls])
        in_steps = _steps_are_noisy(calls)
        steps = [
            call.steps if in_steps and call.steps is not None else call.updates[:1]
            for call in calls
        ]
        fresh = np.concatenate([innovations(each) for each in steps])
        repeats_in = None
        if subject.rounds > 1 and updates.any() and are_alike(updates[0], updates[1]):
            repeats_in = "round"
        elif len(longest := max(steps, key=len)) > 2 and are_alike(
            unit_noise(longest[0]), unit_noise(longest[1]), _SAME_STEP
        ):
            repeats_in = "step"
        return cls(
            _is_gaussian(updates, subject),
            in_steps,
            in_steps and _could_be_gaussian(steps, subject),
            repeats_in,
            weak_directions(fresh, subject) if subject.is_probe and not repeats_in else None,
        )


def _could_be_gaussian(steps: list[Floats], subject: Subject) -> bool:
    """Neither heavy in the tails nor a few levels. Over several steps an optimiser may lighten them."""
    excess, margin = _excess_kurtosis(unit_noise(np.concatenate(steps)), subject)
    longest = max(steps, key=len)
    is_continuous = len(np.unique(longest[-1])) > np.count_nonzero(longest[-1]) / 2
    return bool((abs(excess) if len(longest) == 1 else excess) <= margin and is_continuous)
