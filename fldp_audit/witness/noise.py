"""Whether noise, divided by its planned deviation, is standard normal and fresh."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.witness.tails import Test, count_is_off, size_is_off, too_many

Values = NDArray[np.float32]
FINGERPRINT_VALUES = 8

_PERIODS = 64  # of the run; a test covers one, or two, four and so on
_SHAPE_EDGES = np.array([0.3, 1.8, 3.0])  # in deviations: the centre, the shoulders and the tails
_SHAPE_VALUES = 1 << 15  # of each stretch
_CELLS_A_DEVIATION = 64
_MOST_FINGERPRINTS = 1 << 21


def _fingerprints(columns: Values, earlier: Indices | int = 0) -> Indices:
    """Equal for rows that are the same up to round-off and sign."""
    keys = np.zeros(len(columns), np.int64) + earlier
    with np.errstate(invalid="ignore"):
        for column in columns.T:
            keys = keys * 1_000_003 + np.abs(column * _CELLS_A_DEVIATION).astype(np.int64)
    return keys


def _repeats(keys: Indices, values_each: int) -> Floats:
    alike = (math.sqrt(2 / math.pi) / _CELLS_A_DEVIATION) ** values_each + 2.0**-60
    repeats = np.count_nonzero(np.diff(np.sort(keys)) == 0)
    return too_many(repeats, len(keys), len(keys) * alike)


def _signs_agree(one: NDArray[np.bool_], other: NDArray[np.bool_] | bool) -> Floats:
    """Along a chain of independent signs, each agreement is a fair coin of its own."""
    return count_is_off(np.count_nonzero(one == other), one.size, 0.5)


def _sizes_by_parameter(squares: Floats, counts: Floats, spans: Mapping[str, slice]) -> Floats:
    starts = [span.start for span in spans.values() if span.stop > span.start]
    return size_is_off(np.add.reduceat(squares, starts), np.add.reduceat(counts, starts))


def shape_is_off(values: Values) -> Floats:
    beyond = [np.count_nonzero(np.abs(values) > edge) for edge in _SHAPE_EDGES.tolist()]
    return count_is_off(beyond, values.size, 2 * special.ndtr(-_SHAPE_EDGES))


class SampledNoise:
    """Some coordinates of every draw. The first of them are the same throughout."""

    def __init__(self, sources: int, rounds: int, spans: Mapping[str, slice], size: int) -> None:
        self._rounds, self._spans = rounds, spans
        # Each has the sums of squares, and then how many values are in them.
        self._by_period = np.zeros((2, sources, _PERIODS))
        self._by_coordinate = np.zeros((2, size), np.float64)
        self._keys: list[Indices] = []
        self._fingerprints_left = _MOST_FINGERPRINTS

    @property
    def values(self) -> int:
        return int(self._by_period[1].sum())

    def add(
        self, noise: Values, coordinates: Indices, sources: Indices, rounds: Indices
    ) -> Iterator[Test]:
        """`noise` has a row for each draw, in the order of time."""
        squares = np.einsum("ij,ij->i", noise, noise)
        cells = sources, rounds * _PERIODS // self._rounds
        np.add.at(self._by_period[0], cells, squares.astype(float))
        np.add.at(self._by_period[1], cells, float(len(coordinates)))
        self._by_coordinate[0, coordinates] += np.einsum("ij,ij->j", noise, noise)
        self._by_coordinate[1, coordinates] += len(noise)
        if self._fingerprints_left > 0:
            self._keys.append(_fingerprints(noise[:, :FINGERPRINT_VALUES]))
            self._fingerprints_left -= len(noise)

        yield "The noise of some steps has the wrong size.", size_is_off(squares, len(coordinates))
        yield (
            "The noise has the wrong size in some rounds.",
            size_is_off(squares.sum(dtype=float), noise.size),
        )
        yield (
            "The noise does not have the planned distribution.",
            shape_is_off(noise.reshape(-1)[:_SHAPE_VALUES]),
        )
        signs = noise > 0
        in_turn = signs[np.argsort(sources, kind="stable")]
        yield "The noise is not centred on zero.", _signs_agree(signs, True)
        yield (
            "The noise is tied to that of the step before.",
            _signs_agree(in_turn[1:], in_turn[:-1]),
        )
        yield "The noise is tied to that of other clients.", _signs_agree(signs[1:], signs[:-1])
        yield (
            "The noise is tied to that of other weights.",
            _signs_agree(signs[:, 1:], signs[:, :-1]),
        )

    def overall(self) -> Test:
        return "The noise does not have the planned size.", size_is_off(
            *self._by_period.sum(axis=(1, 2))
        )

    def so_far(self) -> Iterator[Test]:
        cells = np.concatenate(
            (self._by_period, self._by_period.sum(axis=1, keepdims=True)), axis=1
        )
        widths = 2 ** np.arange(_PERIODS.bit_length())
        windows = [cells.reshape(2, -1, width).sum(axis=2) for width in widths]
        yield (
            "The noise has the wrong size at some sites or in some rounds.",
            size_is_off(*np.concatenate(windows, axis=1)),
        )
        squares, counts = self._by_coordinate
        layers = _sizes_by_parameter(squares, counts, self._spans)
        yield "The noise has the wrong size on some layer.", layers
        seen = counts > 0
        yield (
            "The noise has the wrong size on some weights.",
            size_is_off(squares[seen], counts[seen]),
        )
        if self._keys:
            repeats = _repeats(np.concatenate(self._keys), min(FINGERPRINT_VALUES, len(counts)))
            yield "The same noise is used in different steps or clients.", repeats


class WholeNoise:
    """Every coordinate of a few draws."""

    def __init__(self, spans: Mapping[str, slice], size: int) -> None:
        self._spans, self._draws = spans, 0
        self._squares, self._keys = np.zeros(size), np.zeros(size, np.int64)

    def add(self, noise: Values) -> None:
        self._squares += noise * noise
        self._keys = _fingerprints(noise[:, None], self._keys)
        self._draws += 1

    def so_far(self) -> Iterator[Test]:
        counts = np.full(len(self._squares), float(self._draws))
        yield "Some layer lacks its noise.", _sizes_by_parameter(self._squares, counts, self._spans)
        # All have equally many draws, so the two extremes decide. Each stands for all the weights.
        extremes = size_is_off([self._squares.min(), self._squares.max()], self._draws)
        yield "Some weights lack their noise.", extremes - math.log(len(counts))
        yield "Different weights get the same noise.", _repeats(self._keys, self._draws)
