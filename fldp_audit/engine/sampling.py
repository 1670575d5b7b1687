"""Poisson sampling: every unit joins every batch independently, at its model's rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.engine.cohort import Cohort
from fldp_audit.engine.randomness import SecureRandom

_INDICES_AT_ONCE = 1 << 18
_WIDTH_STEP, _NARROW = 4, 32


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


class Draw(NamedTuple):
    batch: Batch
    rows: Tensor  # where its records are in the data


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


def _in_blocks(steps: int, values_a_step: float) -> list[int]:
    """Small steps are drawn many at a time."""
    at_once = max(int(_INDICES_AT_ONCE / values_a_step), 1)
    return [min(at_once, steps - done) for done in range(0, steps, at_once)]


def _everyone(records: Records, units: Indices) -> Draw:
    """All of each model's row of `units` (-1 pads). Its shares are (models, units, rows of a unit)."""
    real = units >= 0
    if records.people is None:
        rows = torch.from_numpy(np.where(real, units, units[:, :1])).to(records.features.device)
        shares = torch.from_numpy(real[:, :, None]).to(rows.device, torch.float32)
    else:
        counts = records.people.counts[units] * real
        rows, shares = records.padded(
            units[real], np.arange(counts.max()) < counts[:, :, None], units[:, 0]
        )
    rows = rows.flatten(1)
    return Draw(Batch(*records.take(rows), shares), rows)


def masked_batches(
    records: Records, cohort: Cohort, steps: int, random: SecureRandom
) -> Iterator[Draw]:
    """Batches that hold all of each model's units; coins set the shares."""
    units, rates = cohort.padded_units, cohort.sample_rates
    if cohort.gathered and cohort.gathered[0] is records:
        everyone = cohort.gathered[1]
    else:
        everyone = _everyone(records, units)
        if math.prod(records.features.shape[1:]) == 1:  # then it is no larger than the cohort
            cohort.gathered[:] = records, everyone
    (features, labels, shares), rows = everyone
    if cohort.always_drawn:
        yield from [Draw(Batch(features, labels, shares.flatten(1)), rows)] * steps
        return
    for count in _in_blocks(steps, shares.numel()):
        drawn = torch.from_numpy(random.coins(rates[:, None, None], (count, *units.shape, 1)))
        for step_shares in (shares * drawn.to(shares.device)).flatten(2):
            yield Draw(Batch(features, labels, step_shares), rows)


def _draw(cohort: Cohort, steps: int, random: SecureRandom) -> tuple[Indices, Indices]:
    """The units drawn and, in ascending order, model * steps + step for each."""
    units, batches = [], []
    for size, rate, models in cohort.alike:
        batch, place = np.divmod(successes(random, len(models) * steps * size, rate), size)
        model, step = np.divmod(batch, steps)
        units.append(cohort.units[cohort.starts[models[model]] + place])
        batches.append(models[model] * steps + step)
    if len(units) == 1:
        return units[0], batches[0]
    order = np.argsort(np.concatenate(batches), kind="stable")
    return np.concatenate(units)[order], np.concatenate(batches)[order]


def gathered_batches(
    records: Records, cohort: Cohort, steps: int, random: SecureRandom
) -> Iterator[Draw]:
    """Batches that hold only the records drawn, and a little padding. A batch may be empty."""
    for count in _in_blocks(steps, len(cohort) * (cohort.batch_sizes.max() + 1)):
        units, batches = _draw(cohort, count, random)
        rows_each = None if records.people is None else records.people.counts[units]
        sizes = (
            np.bincount(batches, rows_each, len(cohort) * count).astype(np.int64).reshape(-1, count)
        )
        widths = sizes.max(axis=0)
        # The libraries compile a kernel for each new shape, so there should be few.
        widths += -widths % _WIDTH_STEP * (widths > _NARROW)
        rows, shares = records.padded(
            units, np.arange(widths.max()) < sizes[:, :, None], cohort.units[cohort.starts]
        )
        for index, width in enumerate(widths.tolist()):
            drawn = rows[:, index, :width]
            yield Draw(Batch(*records.take(drawn), shares[:, index, :width]), drawn)
