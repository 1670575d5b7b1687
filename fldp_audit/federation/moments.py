"""The means of the inputs and of the label: what a record adds to them, and the scaling that follows."""

import math

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.arrays import Floats
from fldp_audit.privacy.plan import Centring
from fldp_audit.schema import Classification, ColumnCode, Encoding, Regression, Schema
from fldp_audit.schema.codes import TEXT_WEIGHT, Scaling

# The shares of a record's squared norm of 1.
_FOR_INPUTS, _FOR_SIZE, _FOR_LABEL = 0.6, 0.15, 0.25
_MOST_SIZE = 2  # times the expected squared norm
_LEAST_VARIANCE = 0.25  # of the expected squared norm, for tables; noise could suggest none
_LEAST_VARIANCE_OF_ARRAYS = 0.02
_LABEL_REACH = 4.0  # in its own deviations, or mean times
_RAREST = 1e-3  # the least rate of a class or an event that a model starts from
_MARGIN = 1 - 1e-5  # for the round-off of a norm
_GREY, _PIXEL_SPREAD = 0.5, 0.25  # a guess at the mean and the deviation of pixels
# What a number's inputs are expected to add to the squared norm, beside the 1 of a scaled one.
_SQUARE_IF_SPARSE, _SQUARE_IF_UNKNOWN, _SQUARE_OF_KNOTS = 0.1, 2.0, 0.7


def _expected_square(code: ColumnCode) -> float:
    if code.encoder:
        return TEXT_WEIGHT**2
    if code.kind in ("number", "date") and not code.range:
        # A column that was counted and not found is mostly zero. Of any other, nothing is known.
        return _SQUARE_IF_SPARSE if code.estimated else _SQUARE_IF_UNKNOWN
    return 1.0 + _SQUARE_OF_KNOTS if code.knots else 1.0


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


class Moments:
    """A record adds its inputs, their squared norm and its label, each cut to a public size.

    For raw pixels, the inputs are each channel's mean, and the norm is over one pixel of each.
    """

    def __init__(self, schema: Schema, encoding: Encoding, centring: Centring) -> None:
        self._task, self._norm, shape = schema.task, centring.norm, schema.input_shape(encoding)
        self._is_table = bool(encoding.columns)
        self._width = math.prod(shape) if self._norm else shape[0]
        self._square = 1.0  # an encoder's
        if encoding.columns:
            self._square = sum(map(_expected_square, encoding.columns))
        elif not encoding.encoder:  # pixels, which go from 0 to 1 and are seldom all bright
            self._square = self._width * (0.5 if self._norm else 1.0)

    @property
    def size(self) -> int:
        return self._width + 1 + self._labels(np.zeros(1, np.int64)).size

    def _labels(self, labels: np.ndarray) -> Floats:
        if isinstance(self._task, Classification):
            return np.asarray(np.eye(self._task.outputs)[labels])
        if isinstance(self._task, Regression):
            return np.asarray(np.clip(labels[:, None] / _LABEL_REACH, -1, 1), float)
        is_event, times = labels > 0, np.minimum(np.abs(labels) / _LABEL_REACH, 1)
        return np.stack((is_event, times), 1) / math.sqrt(2)

    def sums(self, features: NDArray[np.float32], labels: np.ndarray, weights: Floats) -> Floats:
        """Guarantee: a record adds a vector no longer than its weight, which depends on it alone."""
        inputs = features.reshape(len(features), self._width, -1)
        squares = np.einsum("ijk,ijk->i", inputs, inputs, dtype=float) / inputs.shape[2]
        inputs = inputs[:, :, 0] if inputs.shape[2] == 1 else inputs.mean(axis=2, dtype=float)
        cut = _MARGIN / np.sqrt(np.maximum(squares, self._square))
        sizes = np.minimum(squares / (_MOST_SIZE * self._square), 1)
        return np.concatenate(
            (
                math.sqrt(_FOR_INPUTS) * ((weights * cut) @ inputs),
                [math.sqrt(_FOR_SIZE) * weights @ sizes],
                math.sqrt(_FOR_LABEL) * weights @ self._labels(labels),
            )
        )

    def _intercepts(self, means: Floats, error: float) -> Floats:
        if isinstance(self._task, Regression):
            return np.clip(means * _LABEL_REACH, -2, 2)
        logs = np.log(np.maximum(means, max(error, _RAREST)))
        if isinstance(self._task, Classification):
            return np.asarray(logs - logs.mean())
        return np.array([logs[0] - logs[1] - math.log(_LABEL_REACH)])

    def _scale(self, variance: float) -> float:
        return (self._norm or math.sqrt(self._width)) / math.sqrt(variance)

    def guessed_scaling(self) -> Scaling:
        if self._norm is None:
            return Scaling(1 / _PIXEL_SPREAD, (_GREY,) * self._width)
        return Scaling(self._scale(self._square), norm=self._norm)

    def scaling(self, noisy: Floats, noise_std: float, units: float) -> Scaling:
        inputs, (size,), labels = np.split(noisy / units, [self._width, self._width + 1])
        means, error = (
            each * math.sqrt(self._square / _FOR_INPUTS) for each in (inputs, noise_std / units)
        )
        # A mean that does not stand out from the noise is drawn towards 0.
        signal = np.maximum(means**2 - error**2, 0)
        means = means * signal / (signal + error**2 + 1e-30)
        variance = size * _MOST_SIZE * self._square / math.sqrt(_FOR_SIZE) - means @ means
        # Where that is in doubt, too small a scale does less harm than too large a one.
        least = _LEAST_VARIANCE if self._is_table else _LEAST_VARIANCE_OF_ARRAYS
        least = max(least, min(_MOST_SIZE * noise_std / units / math.sqrt(_FOR_SIZE), 1))
        variance = float(np.clip(variance, least * self._square, _MOST_SIZE * self._square))
        share = math.sqrt(_FOR_LABEL)
        intercepts = self._intercepts(labels / share, noise_std / units / share)
        return Scaling(
            scale=_rounded(self._scale(variance)),
            centre=tuple(map(_rounded, means)),
            norm=self._norm,
            intercepts=tuple(map(_rounded, intercepts)),
        )
