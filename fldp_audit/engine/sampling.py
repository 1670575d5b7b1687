"""Poisson sampling: every unit joins every batch independently, at its model's rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.engine.randomness import SecureRandom

Indices = NDArray[np.int64]

_INDICES_AT_ONCE = 1 << 18


class People(NamedTuple):
    """Person i has the records `rows[starts[i] :][: counts[i]]`."""

    rows: Indices
    starts: Indices
    counts: Indices

    @classmethod
    def of(cls, rows: Indices, owners: Indices) -> "People":
        """From the owner of each of `rows`; owners are numbered from 0."""
        counts = np.bincount(owners)
        return cls(rows[np.argsort(owners, kind="stable")], np.cumsum(counts) - counts, counts)


class Batch(NamedTuple):
    """One batch for each model, padded to one length.

    `shares` scales each record's clipped gradient: 0 for padding, and 1/r for each of a person's r
    records, so that together they move the sum by at most one clip norm.
    """

    features: Tensor  # (models, records, ...)
    labels: Tensor
    shares: Tensor


@dataclass(frozen=True)
class Records:
    """The data. The units that are sampled and protected are its rows, or else its `people`."""

    features: Tensor
    labels: Tensor
    people: People | None = None

    @property
    def most_rows(self) -> int:
        return 1 if self.people is None else int(self.people.counts.max())

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        flat = rows.reshape(-1)
        features = self.features.index_select(0, flat).view(*rows.shape, *self.features.shape[1:])
        return features, self.labels.index_select(0, flat).view(rows.shape)

    def rows_of(self, units: Indices) -> tuple[Indices, Indices]:
        """All rows of `units`, in order, and how many each unit has."""
        if self.people is None:
            return units, np.ones(len(units), np.int64)
        counts = self.people.counts[units]
        first = self.people.starts[units] - (np.cumsum(counts) - counts)
        return self.people.rows[np.repeat(first, counts) + np.arange(counts.sum())], counts

    def padded(
        self, units: Indices, filled: NDArray[np.bool_], fillers: Indices
    ) -> tuple[Tensor, Tensor]:
        """Rows and shares in the shape of `filled`, whose true cells get the rows of `units`.

        Each model is padded with a row of its own unit in `fillers`: 0 times another's NaN is NaN.
        """
        rows, counts = self.rows_of(units)
        chosen, shares = np.empty(filled.shape, np.int64), np.zeros(filled.shape, np.float32)
        chosen[:] = (
            fillers if self.people is None else self.people.rows[self.people.starts[fillers]]
        )[:, None, None]
        chosen[filled], shares[filled] = rows, np.repeat(1 / counts, counts)
        device = self.features.device
        return torch.from_numpy(chosen).to(device), torch.from_numpy(shares).to(device)


def successes(random: SecureRandom, trials: int, rate: float) -> Indices:
    """Which of `trials` independent coins come up, in time proportional to how many do."""
    if rate == 1:
        return np.arange(trials)
    found, last = [], -1.0
    while last < trials:
        expected = (trials - last) * rate
        draws = random.uniform(int(expected + 4 * math.sqrt(expected)) + 4)
        found.append(last + np.cumsum(np.floor(np.log(draws) / math.log1p(-rate)) + 1))
        last = found[-1][-1]
    positions = np.concatenate(found)
    return positions[positions < trials].astype(np.int64)


def masked_batches(
    records: Records, units: Indices, rates: NDArray[np.float64], steps: int, random: SecureRandom
) -> Iterator[Batch]:
    """Batches that hold each model's row of `units` whole (-1 pads); coins set the shares."""
    real = units >= 0
    if records.people is None:
        rows = torch.from_numpy(np.where(real, units, units[:, :1])).to(records.features.device)
        shares = torch.from_numpy(real[:, :, None]).to(rows.device, torch.float32)
    else:
        counts = records.people.counts[units] * real
        rows, shares = records.padded(
            units[real], np.arange(counts.max()) < counts[:, :, None], units[:, 0]
        )
    features, labels = records.take(rows.flatten(1))
    always = bool((rates == 1).all())
    for _ in range(steps):
        if always:
            yield Batch(features, labels, shares.flatten(1))
        else:
            drawn = torch.from_numpy(random.coins(rates[:, None, None], (*units.shape, 1)))
            yield Batch(features, labels, (shares * drawn.to(shares.device)).flatten(1))


def gathered_batches(
    records: Records,
    units: list[Indices],
    rates: NDArray[np.float64],
    steps: int,
    random: SecureRandom,
) -> Iterator[Batch]:
    """Batches that hold only the records drawn. A batch may be empty."""
    per_step = len(units) * max(len(own) * rate + 1 for own, rate in zip(units, rates, strict=True))
    at_once = max(int(_INDICES_AT_ONCE / per_step), 1)
    for done in range(0, steps, at_once):
        count, drawn, sizes = min(at_once, steps - done), [], []
        for own, rate in zip(units, rates, strict=True):
            step, place = np.divmod(successes(random, count * len(own), rate), len(own))
            drawn.append(own[place])
            rows_each = None if records.people is None else records.people.counts[drawn[-1]]
            sizes.append(np.bincount(step, rows_each, count))
        filled = np.arange(np.max(sizes)) < np.array(sizes)[:, :, None]
        rows, shares = records.padded(
            np.concatenate(drawn), filled, np.array([own[0] for own in units])
        )
        for index, width in enumerate(np.max(sizes, axis=0).astype(int).tolist()):
            yield Batch(*records.take(rows[:, index, :width]), shares[:, index, :width])
