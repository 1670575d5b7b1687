"""The counts behind the published metrics: what one record adds, and what their noisy sums show."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from fldp_audit.common.arrays import Floats
from fldp_audit.schema import Classification, Encoding, Regression, Task
from fldp_audit.schema.estimates import Estimate, estimate_share
from fldp_audit.scoring import curves
from fldp_audit.scoring.metrics import metric_of

_DRAWS = 400  # of the counts, for an interval
_LEAST_FINITE_SHARE = 0.9  # of those draws, or the noise is taken to hide the metric
_CLEAR = 1.5  # deviations of the noise, by which a count must exceed 0 to be divided by
_MOST_CLASSES_RANKED, _MOST_CLASSES_COUNTED = 10, 30
# The knots of a class's risk, between those at 0 and 1.
_LOG_ODDS_FROM_BASE_RATE = np.array([-1.8, -0.6, 0.3, 1.2, 2.4])
# The knots of a regression, in the label's deviations. Whatever lies beyond counts as the last.
_ERRORS = np.array([0, 0.5, 1, 1.7, 2.5, 4])
_VALUES = np.array([-4, -2, -1, -0.3, 0.3, 1, 2, 4])
# The bands of survival: in mean times, and in log hazards from the intercept.
_TIME_EDGES, _RISK_EDGES = np.array([0.5, 1.3]), np.array([-0.3, 0.3])


@lru_cache(maxsize=8)
def _draws(size: int) -> Floats:
    # NumPy never changes this stream, so a report can be checked again later.
    draws = np.random.RandomState(0).standard_normal((_DRAWS, size))
    draws[0] = 0
    return draws


def _between_knots(values: Floats, knots: Floats) -> Floats:
    """Each value's weight, parted between the two knots around it, so that its mean is kept."""
    values = np.nan_to_num(values, nan=knots[-1])
    return np.stack([np.interp(values, knots, each) for each in np.eye(len(knots))], axis=-1)


def _one_hot(places: np.ndarray, size: int) -> Floats:
    return np.asarray(np.eye(size)[places.astype(np.int64)])


class Block(NamedTuple):
    size: int
    share: float  # of a record's squared norm


class Tallies(ABC):
    """Several histograms end to end, with a block for each."""

    blocks: list[Block]

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.blocks)

    @property
    def _scales(self) -> Floats:
        sizes, shares = zip(*self.blocks, strict=True)
        return np.repeat(np.sqrt(np.divide(shares, sum(shares))), sizes)

    @abstractmethod
    def _histograms(self, outputs: Floats, labels: np.ndarray) -> Iterator[Floats]:
        """(records, bins) for each block, in which a record has an L2 norm of at most 1."""

    @abstractmethod
    def _metrics(self, counts: list[Floats], noise_stds: list[float]) -> dict[str, Floats]:
        """From (draws, bins) for each block. The first draw holds the counts as they were released.

        Where bands hide the order within them, a metric has two rows: a low and a high reading.
        """

    def of(self, outputs: np.ndarray, labels: np.ndarray) -> Floats:
        """Guarantee: each record's row depends on that record alone, and has an L2 norm of at most 1."""
        with np.errstate(all="ignore"):
            parts = list(self._histograms(outputs.astype(float), labels))
        return np.asarray(np.concatenate(parts, axis=1) * self._scales)

    def _split(self, values: Floats) -> list[Floats]:
        return np.split(values, np.cumsum([size for size, _ in self.blocks])[:-1], axis=-1)

    def units_in(self, noisy: Floats) -> float:
        return float(self._split(noisy / self._scales)[0].sum())

    def estimates(self, noisy: Floats, units: float, noise_std: float) -> dict[str, Estimate]:
        """The intervals come from counts that are drawn again, as both sampling and noise would vary them."""
        counts, stds = noisy / self._scales, noise_std / self._scales
        spread = np.sqrt(np.maximum(counts, 1) + stds**2)
        with np.errstate(all="ignore"):
            found = self._metrics(
                self._split(counts + spread * _draws(self.size)), [e[0] for e in self._split(stds)]
            )
        estimates = {}
        for name, values in found.items():
            values = np.atleast_2d(np.clip(values, *metric_of(name).limits))
            if np.isfinite(values).mean() <= _LEAST_FINITE_SHARE:
                continue
            value = float(values[:, 0].mean())
            if math.isfinite(value):
                quantile = np.nanquantile if np.isnan(values).any() else np.quantile  # quicker
                low, high = quantile(values, [0.025, 0.975], axis=1)
                estimates[name] = Estimate(
                    value, min(float(low.min()), value), max(float(high.max()), value)
                )
        return estimates


def _are_clear(counts: Floats, noise_std: float) -> np.ndarray:
    """Whether the released counts on the last axis surely add up to more than nothing."""
    return np.asarray(counts[0].sum(axis=-1) > _CLEAR * noise_std * math.sqrt(counts.shape[-1]) + 1)


class _ClassTallies(Tallies):
    """Right and wrong; the same for each class; and for each scored class, its risk in it and outside."""

    def __init__(self, classes: int, intercepts: tuple[float, ...], *, in_detail: bool) -> None:
        self._classes, self._scored = classes, [1] if classes == 2 else list(range(classes))
        self.blocks = [Block(2, share=0.25)]
        if in_detail and classes <= _MOST_CLASSES_COUNTED:
            self.blocks.append(Block(2 * classes, share=0.15))
        if in_detail and classes <= _MOST_CLASSES_RANKED:
            base = special.logit(special.softmax(intercepts or np.zeros(classes)))[self._scored]
            inner = special.expit(base[:, None] + _LOG_ODDS_FROM_BASE_RATE)
            self._knots = np.pad(inner, [(0, 0), (1, 1)], constant_values=[(0, 0), (0, 1)])
            self.blocks.append(Block(2 * self._knots.size, share=0.6))

    def _histograms(self, outputs: Floats, labels: np.ndarray) -> Iterator[Floats]:
        is_wrong = (outputs.argmax(axis=1) != labels) | np.isnan(outputs).any(axis=1)
        yield _one_hot(is_wrong, 2)
        if len(self.blocks) > 1:
            yield _one_hot(2 * labels + is_wrong, 2 * self._classes)
        if len(self.blocks) > 2:
            chances = special.softmax(outputs, axis=1)
            for k, knots in zip(self._scored, self._knots, strict=True):
                weights = _between_knots(chances[:, k], knots) / math.sqrt(len(self._scored))
                yield from (weights * (side[:, None]) for side in (labels == k, labels != k))

    def _metrics(self, counts: list[Floats], noise_stds: list[float]) -> dict[str, Floats]:
        metrics = {}
        if len(counts) > 1:
            by_class = counts[1].reshape(-1, self._classes, 2)
            sizes, common = by_class.sum(axis=2), int(by_class[0].sum(axis=1).argmax())
            metrics["trivial_accuracy"] = sizes[:, common] / sizes.sum(axis=1)
            if _are_clear(by_class, noise_stds[1])[self._scored].all():
                metrics["recall"] = (by_class[:, :, 0] / sizes)[:, self._scored].mean(axis=1)
                metrics["trivial_recall"] = np.full(
                    len(sizes), (common in self._scored) / len(self._scored)
                )
            if self._classes == 2:
                metrics["event_rate"] = sizes[:, 1] / sizes.sum(axis=1)
        if len(counts) > 2:
            sides = np.moveaxis(
                counts[2].reshape(-1, len(self._scored), 2, self._knots.shape[1]), 2, 0
            )
            if self._classes == 2:
                everyone = sides.sum(axis=0)[:, 0]
                metrics["mean_risk"] = everyone @ self._knots[0] / everyone.sum(axis=1)
            if all(_are_clear(side, noise_stds[2]).all() for side in sides):
                metrics["auroc"] = curves.auroc(*sides).mean(axis=1)
                readings = [curves.average_precision(sides[0], sides[1], tied) for tied in (1, 0.2)]
                metrics["average_precision"] = np.mean(readings, axis=2)
                rates = sizes / sizes.sum(axis=1, keepdims=True)
                metrics["trivial_average_precision"] = rates[:, self._scored].mean(axis=1)
        return metrics

    def estimates(self, noisy: Floats, units: float, noise_std: float) -> dict[str, Estimate]:
        scale = float(self._scales[0])
        right, wrong = (float(each) / scale for each in noisy[:2])
        accuracy = estimate_share(right, wrong, units, noise_std / scale)
        return {"accuracy": accuracy} | super().estimates(noisy, units, noise_std)


class _NumberTallies(Tallies):
    """The size of the errors, and the labels themselves."""

    def __init__(self, unit: float) -> None:
        self._unit = unit
        self.blocks = [Block(len(_ERRORS), share=0.5), Block(len(_VALUES), share=0.5)]

    def _histograms(self, outputs: Floats, labels: np.ndarray) -> Iterator[Floats]:
        yield _between_knots(np.abs(outputs[:, 0] - labels), _ERRORS)
        yield _between_knots(labels, _VALUES)

    def _metrics(self, counts: list[Floats], noise_stds: list[float]) -> dict[str, Floats]:
        if not all(map(_are_clear, counts, noise_stds)):
            return {}
        errors, values = (each / each.sum(axis=1, keepdims=True) for each in counts)
        deviations = _VALUES - (values @ _VALUES)[:, None]
        # Parting a weight between two knots adds a sixth of their squared distance to the variance.
        squared_error = errors @ np.maximum(_ERRORS**2 - np.gradient(_ERRORS) ** 2 / 6, 0)
        variance = (values * (deviations**2 - np.gradient(_VALUES) ** 2 / 6)).sum(axis=1)
        return {
            "r2": 1 - np.maximum(squared_error, 0) / np.maximum(variance, 1e-9),
            "mae": self._unit * errors @ _ERRORS,
            "trivial_mae": self._unit * (values * np.abs(deviations)).sum(axis=1),
        }


class _SurvivalTallies(Tallies):
    """Events and censored records, by band of time and band of risk."""

    _SHAPE = 2, len(_TIME_EDGES) + 1, len(_RISK_EDGES) + 1

    def __init__(self, intercept: float) -> None:
        self._risk_edges = intercept + _RISK_EDGES
        self.blocks = [Block(math.prod(self._SHAPE), share=1.0)]

    def _histograms(self, outputs: Floats, labels: np.ndarray) -> Iterator[Floats]:
        bands = (
            np.searchsorted(_TIME_EDGES, np.abs(labels)),
            np.searchsorted(self._risk_edges, outputs[:, 0]),
        )
        yield _one_hot(
            np.ravel_multi_index(((labels < 0).astype(int), *bands), self._SHAPE), self.size
        )

    def _metrics(self, counts: list[Floats], noise_stds: list[float]) -> dict[str, Floats]:
        events, censored = np.moveaxis(counts[0].reshape(-1, *self._SHAPE), 1, 0)
        if not _are_clear(events.reshape(len(events), -1), noise_stds[0]):
            return {}
        # Half of those in an event's own band of time outlive it.
        everyone = events + censored
        later = everyone.sum(axis=1, keepdims=True) - np.cumsum(everyone, axis=1) + everyone / 2
        pairs, tied = (events.sum(2) * later.sum(2)).sum(axis=1), (events * later).sum((1, 2))
        right = (events * (np.cumsum(later, axis=2) - later)).sum((1, 2))
        return {"c_index": np.array([(right + tied / 2) / pairs, right / (pairs - tied)])}


def tallies_for(task: Task, encoding: Encoding, *, in_detail: bool) -> Tallies:
    """Without detail, classes are only counted as right or wrong."""
    intercepts = encoding.scaling.intercepts if encoding.scaling else ()
    if isinstance(task, Classification):
        return _ClassTallies(task.outputs, intercepts, in_detail=in_detail)
    if isinstance(task, Regression):
        assert encoding.label
        return _NumberTallies(task.unit_of(encoding.label)[1])
    return _SurvivalTallies(intercepts[0] if intercepts else -1.0)
