"""Composing privacy losses to a target accuracy, in one direction of adjacency or in both."""

import math
from collections.abc import Sequence
from copy import copy
from functools import reduce
from operator import iadd

import numpy as np

from fldp_audit.accountants import limits
from fldp_audit.accountants.losses import ROUNDING, PrivacyLoss
from fldp_audit.accountants.prv.grid import MAX_POINTS, Grid, LossSketch, Parts
from fldp_audit.accountants.prv.lattice import Spectrum, spectrum_of
from fldp_audit.accountants.prv.window import Window
from fldp_audit.common.arrays import Floats

# These decide how fast and how tight a bound is, and never whether it holds.
_ATTEMPTS = 8  # at refining the grid
_MANY_PARTS = 20  # beyond this, a fine grid is dear
_LEAST_AIM = 0.4  # the share of the accuracy that a first grid aims at, for the heaviest tails
_PROFILE_ANCHORS = (0.5, 1e-2, 1e-5, 1e-9, 1e-13)  # the δ around each of which a window is placed
_BLOCK_GROWTH = 1.3  # rounds share a grid until the run has grown by this factor
_ROUNDS_APART = 16  # the first rounds, which each get a grid of their own
_STRIDE = 0.03  # of the rounds so far


def directions(parts: Parts) -> list[Parts]:
    """Removing a unit and, where it differs, adding one."""
    reverse = [(loss.reverse(), count) for loss, count in parts]
    return [parts] if reverse == list(parts) else [parts, reverse]


def _pure_epsilon(parts: Parts) -> float:
    return math.fsum(count * (loss.highest + ROUNDING) for loss, count in parts) * (1 + ROUNDING)


def _compose(parts: Parts, grid: Grid, *, with_lower: bool = False) -> Spectrum:
    each = (spectrum_of(loss, grid, count, with_lower=with_lower) for loss, count in parts)
    total: Spectrum = reduce(iadd, each)
    return total


def _window(parts: Parts, grid: Grid, around: float, *, with_lower: bool = False) -> Window:
    spectrum = _compose(parts, grid, with_lower=with_lower)
    drift = (spectrum.log_scale[0] - grid.cumulant) / grid.tilt
    # Only in very long runs does rounding move the loss by a noticeable part of the window.
    moved = drift > 0.1 * grid.size * grid.mesh
    return Window(spectrum, grid, around + drift if moved else around)


def _lowered(window: Window, delta: float) -> tuple[Window, float]:
    """The window, moved down while ε lies below it, and its upper bound on ε."""
    epsilon = window.upper_epsilon(delta)
    while epsilon == window.valid_from and window.start > 0:
        lower = Window(window.spectrum, window.grid, window.start)
        if (found := lower.upper_epsilon(delta)) >= epsilon:
            break
        window, epsilon = lower, found
    return window, epsilon


def _one_way_bracket(
    parts: Parts, delta: float, accuracy: float, known: float | None
) -> tuple[float, float, Grid | None]:
    """Refine until the bracket is within `accuracy`, or ε is shown not to exceed `known`.

    The last grid comes with it.
    """
    lower, upper, enough = 0.0, _pure_epsilon(parts), known or 0.0
    if upper <= enough:
        return lower, upper, None
    grid = None
    sketch = LossSketch(parts, delta)
    around, relative = sketch.estimate_epsilon(delta), accuracy
    scale = max(around, 0.3 * sketch.spread)
    if known is not None:
        # The lesser direction need only be resolved well enough to show that it is the lesser.
        coarse = min(max(1 - around / max(known, scale), 10 * accuracy), 0.05)
        grid = sketch.grid(around, delta, coarse * max(known, scale), coarse)
        upper = min(upper, _window(parts, grid, around).upper_epsilon(delta))
        around = min(around, upper)
    elif len(parts) > _MANY_PARTS:
        # A fine grid is so dear here that it pays to find its place with a coarse one first.
        grid = sketch.grid(around, delta, 0.02 * scale, 0.02)
        upper = min(upper, _window(parts, grid, around).upper_epsilon(delta))
        around = min(around, upper)
        sketch.focus(around)
        scale = max(around, 0.3 * sketch.spread)
        relative *= 0.8  # a second attempt would cost more than this margin
    else:  # the heavier the tail, the further Chernoff's estimate lies above ε
        gaussian = sketch.mean + sketch.spread * math.sqrt(-2 * math.log(delta))
        relative *= min(max(gaussian / scale, _LEAST_AIM), 1)
    for _ in range(_ATTEMPTS):
        if upper <= enough:
            break
        grid = sketch.grid(around, delta, 0.5 * relative * scale, relative)
        window, found = _lowered(_window(parts, grid, around, with_lower=True), delta)
        before = upper - lower
        lower, upper = max(lower, window.lower_epsilon(delta)), min(upper, found)
        width = (upper - lower) / (accuracy * lower + window.resolution)
        stalled = upper - lower > 0.8 * before and grid.size >= MAX_POINTS / 8
        if width <= 1 or stalled:
            break
        around = min(upper, 2 * scale)
        sketch = LossSketch(parts, delta)
        sketch.focus(around)
        if found == window.valid_from:  # ε lies below the window
            around = max(lower, around / 2)
        elif around > 0.6 * scale:  # the grid was in the right place, so it was too coarse
            relative /= min(1.3 * width, 4)
        scale = around
    return lower, upper, grid


def epsilon_bracket(parts: Parts, delta: float, accuracy: float) -> tuple[float, float]:
    """Bounds on the least ε at which the composition is (ε, `delta`)-DP in both directions."""
    first, *others = directions(parts)
    lower, upper, grid = _one_way_bracket(first, delta, accuracy, None)
    for way in others:
        if grid and _pure_epsilon(way) > upper:  # mostly a first look shows that it is the lesser
            rough = grid.coarser()
            if Window(_compose(way, rough), rough, upper).upper_epsilon(delta) <= upper:
                continue
        other_lower, other_upper, _ = _one_way_bracket(way, delta, accuracy, upper)
        lower, upper = max(lower, other_lower), max(upper, other_upper)
    return lower, upper


def lower_epsilon(parts: Parts, delta: float, accuracy: float) -> float:
    """A lower bound on ε, from the first direction alone, for steps that are not tight anyway."""
    accuracy = min(accuracy * (20 if len(parts) > _MANY_PARTS else 8), 0.1)
    return _one_way_bracket(parts, delta, accuracy, None)[0]


def _window_at_epsilon(
    parts: Parts, epsilon: float | None, delta: float, accuracy: float
) -> Window:
    """Without `epsilon`, it lies where ε is expected for `delta`."""
    sketch = LossSketch(parts, delta)
    if epsilon is None:
        epsilon = copy(sketch).estimate_epsilon(delta)  # which narrows the sketch that it is given
    sketch.focus(epsilon)
    grid = sketch.grid(epsilon, delta, accuracy * max(epsilon, sketch.spread) / 2, accuracy)
    return Window(_compose(parts, grid), grid, epsilon)


def upper_delta(parts: Parts, epsilon: float, accuracy: float) -> float:
    """An upper bound on δ at `epsilon`, in both directions."""
    worst = 0.0
    for way in directions(parts):
        if _pure_epsilon(way) <= epsilon:
            continue
        # δ falls with ε, so past the smallest δ of interest a smaller ε answers as well.
        at = min(epsilon, LossSketch(way, limits.MIN_DELTA).estimate_epsilon(limits.MIN_DELTA))
        aim, delta = (
            max(LossSketch(way, limits.MIN_DELTA).estimate_delta(at), limits.MIN_DELTA),
            1.0,
        )
        for _ in range(_ATTEMPTS):
            window = _window_at_epsilon(way, at, aim / 30, accuracy / 4)
            delta = min(delta, float(window.upper_delta(np.array([at]))[0]))
            if delta <= max(worst, limits.MIN_DELTA) or delta > aim / 300:
                break
            aim = delta
        worst = max(worst, delta)
    return worst


def upper_profile(parts: Parts, epsilons: Floats, accuracy: float) -> Floats:
    """An upper bound on δ at each of `epsilons`, tight from δ = 1 down to about 1e-13."""

    def one_way(way: Parts) -> Floats:
        anchors = [(None, delta) for delta in _PROFILE_ANCHORS]
        windows = (_window_at_epsilon(way, *at, accuracy) for at in [(0.0, 0.01), *anchors])
        deltas = np.min([window.upper_delta(epsilons) for window in windows], axis=0)
        return np.where(epsilons >= _pure_epsilon(way), 0, np.minimum.accumulate(deltas))

    return np.asarray(np.max([one_way(way) for way in directions(parts)], axis=0))


def _total(rounds: Sequence[Parts]) -> Parts:
    counts: dict[PrivacyLoss, int] = {}
    for parts in rounds:
        for loss, count in parts:
            counts[loss] = counts.get(loss, 0) + count
    return list(counts.items())


def _running_block(
    rounds: Sequence[Parts], first: int, stride: int, delta: float, accuracy: float, at_most: float
) -> Floats:
    """ε after each of `rounds[first:]`, on one grid planned for the last, whose ε is `at_most`.

    Every `stride` rounds share the bound of the last of them.
    """
    before = _total(rounds[: first + stride])
    sketch = LossSketch(_total(rounds), delta)
    last = min(sketch.estimate_epsilon(delta), at_most)
    sketch.focus(last)
    grid = sketch.grid(last, delta, accuracy * max(last, 0.01 * sketch.spread), accuracy)
    spectrum, step, previous, bounds = _compose(before, grid), None, None, []
    around = min(LossSketch(before, delta).estimate_epsilon(delta), last)
    for index in range(first, len(rounds), stride):
        if index > first:
            added = rounds[index : index + stride]
            if step is None or added != previous:
                step, previous = _compose(_total(added), grid), added
            spectrum += step
        _, epsilon = _lowered(Window(spectrum, grid, around), delta)
        around = min(epsilon, last)
        bounds.append(epsilon)
    return np.repeat(bounds, stride)[: len(rounds) - first]


def running_epsilon(rounds: Sequence[Parts], delta: float, accuracy: float) -> list[float]:
    """An upper bound on ε after each round. Neighbouring rounds share a grid and a transform."""
    reverse = [[(loss.reverse(), count) for loss, count in parts] for parts in rounds]
    # The first rounds differ too much from each other to share a grid.
    early = range(1, min(len(rounds), _ROUNDS_APART) + 1)
    bounds = [epsilon_bracket(_total(rounds[:end]), delta, accuracy)[1] for end in early]
    while (first := len(bounds)) < len(rounds):
        end = min(int(first * _BLOCK_GROWTH), len(rounds))
        last = epsilon_bracket(_total(rounds[:end]), delta, 10 * accuracy)[1]
        block = _running_block(rounds[:end], first, 1, delta, accuracy, last)
        # The lesser direction need only be resolved well enough to show that it is the lesser.
        for stride, slack in ((math.ceil(first * _STRIDE), 10), (1, 10), (1, 1)):
            other = _running_block(reverse[:end], first, stride, delta, slack * accuracy, last)
            if (other <= block).all():
                break
        bounds += np.maximum(block, other).tolist()
    return bounds
