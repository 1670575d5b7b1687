"""Whether each unit joins each batch independently, at the planned rate."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.holdings import Holdings
from fldp_audit.witness.noise import Values
from fldp_audit.witness.tails import CERTAIN, SLACK, Test, count_is_off, too_many
from fldp_audit.witness.terms import Terms

_NOBODY = -1


def _likeliest_size(units: Indices, rates: Floats) -> Floats:
    mode = np.minimum(np.floor((units + 1) * rates), units)
    ways = -np.log(units + 1) - special.betaln(mode + 1, units - mode + 1)
    return np.asarray(
        np.exp(ways + special.xlogy(mode, rates) + special.xlog1py(units - mode, -rates))
    )


def _pairs(clients: Indices) -> tuple[Indices, Indices]:
    """Each client's batches, two by two in the order of time."""
    order = np.argsort(clients, kind="stable")
    first = np.flatnonzero(clients[order][:-1] == clients[order][1:])
    first = first[first % 2 == 0]
    return order[first], order[first + 1]


class Draws:
    def __init__(self, terms: Terms, holdings: Holdings) -> None:
        self._terms, clients = terms, len(terms.rates)
        self._unit_of = np.full(len(holdings.dataset), _NOBODY)
        homes, units = [], 0
        for client, rows in enumerate(holdings.split.members):
            own = np.arange(len(rows))
            if holdings.unit == "person":
                own = np.unique(holdings.owner_of[rows], return_inverse=True)[1]
            self._unit_of[rows] = units + own
            homes.append(np.full(own.max(initial=-1) + 1, client))
            units += len(homes[-1])
        self._home = np.concatenate(homes)
        # Hits and trials of each client, and the draws of each unit in even and in odd batches.
        self._drawn, self._equal, self._twice = np.zeros((3, 2, clients))
        self._counts, self._batches = np.zeros((2, units)), np.zeros((2, clients))

    def _tally(
        self, tally: Floats, clients: Indices, hits: np.ndarray, trials: Indices | int
    ) -> None:
        np.add.at(tally[0], clients, hits.astype(float))
        np.add.at(tally[1], clients, np.asarray(trials, float))

    def add_sizes(self, sizes: Floats, clients: Indices) -> Iterator[Test]:
        """The number of units in each batch, in the order of time."""
        units, rates = self._terms.units[clients], self._terms.rates[clients]
        self._tally(self._drawn, clients, sizes, units)
        first, second = _pairs(clients)
        self._tally(self._equal, clients[first], sizes[first] == sizes[second], 1)
        yield "Some batches are too large or too small.", count_is_off(sizes, units, rates)

    def add_rows(
        self, batches: Indices, rows: Indices, shares: Values, clients: Indices
    ) -> Iterator[Test]:
        """Each row that was drawn with its batch's number, and the client of each batch."""
        units = self._unit_of[rows]
        if (units == _NOBODY).any() or (self._home[units] != clients[batches]).any():
            yield "A client trains on rows that are held out, or another's.", CERTAIN
            return
        keys = batches * len(self._home) + units
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        if (
            len(starts)
            and np.add.reduceat(np.abs(shares[order]), starts, dtype=float).max() > SLACK
        ):
            yield "One unit counts more than once in a batch.", CERTAIN
        batches, units = batches[order[starts]], units[order[starts]]

        (first, second), side = _pairs(clients), np.zeros(len(clients), np.int64)
        pair_of = np.arange(len(clients))
        pair_of[second], side[second] = first, 1
        np.add.at(self._counts.reshape(-1), side[batches] * len(self._home) + units, 1.0)
        np.add.at(self._batches, (side, clients), 1.0)
        keys = np.sort(pair_of[batches] * len(self._home) + units)
        in_both = np.bincount(keys[1:][np.diff(keys) == 0] // len(self._home), minlength=len(side))
        self._tally(self._twice, clients[first], in_both[first], self._terms.units[clients[first]])

    def so_far(self) -> Iterator[Test]:
        rates, home = self._terms.rates, self._home
        yield (
            "Units are not drawn at the planned rate.",
            count_is_off(self._drawn[0], self._drawn[1], rates),
        )
        yield (
            "Batches have a fixed size, and Poisson sampling would vary it.",
            too_many(self._equal[0], self._equal[1], _likeliest_size(self._terms.units, rates)),
        )
        yield (
            "A batch depends on the one before.",
            count_is_off(self._twice[0], self._twice[1], rates**2),
        )
        most = np.zeros(len(rates))
        np.maximum.at(most, home, self._counts.sum(axis=0))
        yield (
            "Some units are drawn too often.",
            too_many(most, self._batches.sum(axis=0), rates) - np.log(self._terms.units),
        )
        # Those who were frequent in half of the batches must be ordinary in the other half.
        frequent = self._counts[0] > (self._batches[0] * rates)[home]
        hits, units = (
            np.bincount(home, frequent * each, len(rates)) for each in (self._counts[1], 1)
        )
        yield (
            "Some units are drawn more often than others.",
            count_is_off(hits, units * self._batches[1], rates),
        )
