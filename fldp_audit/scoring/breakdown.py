"""The tallies of the held-out rows, once for all of them, by site and by group."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.schema import Encoding, Schema
from fldp_audit.scoring.metrics import Scores
from fldp_audit.scoring.tallies import tallies_for

NO_VALUE = "(missing)"
_ROWS_AT_ONCE = 1 << 16
_CLEAR = 3  # deviations of the noise, by which a part's size must exceed 0


@dataclass(frozen=True)
class Detail:
    """Which tables an evaluation releases. Without one, it is the headline for all rows alone."""

    by_site: bool
    # Each site adds all the noise of its own part, and the parts add up to the whole.
    sites_are_apart: bool = False


class _Table(NamedTuple):
    by: str
    names: tuple[str, ...]


class Breakdown:
    """A table has the tallies of each of its parts, end to end. The one by site comes first."""

    def __init__(self, schema: Schema, encoding: Encoding, detail: Detail | None) -> None:
        self._schema, self._tables = schema, list[_Table]()
        self._tallies = tallies_for(schema.task, encoding, in_detail=detail is not None)
        self._is_apart = bool(detail and detail.sites_are_apart)
        self._by_site = bool(detail and detail.by_site)
        if self._by_site:
            self._tables.append(_Table("site", tuple(client.name for client in schema.clients)))
        if not self._is_apart:
            self._tables.append(_Table("", ("All",)))
        if detail:
            self._tables += [_Table(e.column, (*e.values, NO_VALUE)) for e in schema.groups]
        self._scale = 1 / math.sqrt(len(self._tables))

    @property
    def size(self) -> int:
        return self._tallies.size * sum(len(table.names) for table in self._tables)

    @property
    def bins_a_site(self) -> int:
        """Of the leading bins, how many only each one site fills, and so alone adds noise to."""
        return self._tallies.size if self._is_apart else 0

    def noised_by(self, bins: int, decoys: int) -> Indices:
        """The one site that adds noise to each bin and decoy, or -1. Half the decoys show such noise."""
        sites, own = np.arange(len(self._schema.clients)), self.bins_a_site
        owners = np.full(bins + decoys, -1)
        if own:
            owners[: own * len(sites)] = np.repeat(sites, own)
            owners[-decoys // 2 :] = np.resize(sites, decoys // 2)
        return owners

    def counts(
        self,
        outputs: np.ndarray,
        labels: np.ndarray,
        weights: Floats,
        sites: Indices,
        groups: Mapping[str, Indices],
    ) -> Floats:
        """Guarantee: a row adds a vector no longer than its weight, since it is in one part of each table."""
        parts = [sites] if self._by_site else []
        if not self._is_apart:
            parts.append(np.zeros_like(sites))  # the table for all rows has one part
        parts += [groups[table.by] % len(table.names) for table in self._tables[len(parts) :]]
        totals = [np.zeros((len(table.names), self._tallies.size)) for table in self._tables]
        for rows in (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(labels), _ROWS_AT_ONCE)):
            own = self._tallies.of(outputs[rows], labels[rows])
            for total, part_of in zip(totals, parts, strict=True):
                total += ((part_of[rows] == np.arange(len(total))[:, None]) * weights[rows]) @ own
        return self._scale * np.concatenate([total.reshape(-1) for total in totals])

    def scores(self, noisy: Floats, noise_std: float, own_noise_std: float) -> Iterator[Scores]:
        """All rows first. `own_noise_std` is of one site's noise, and `noise_std` of all sites'."""
        schema, size = self._schema, self._tallies.size
        noise_std, own_noise_std = noise_std / self._scale, own_noise_std / self._scale
        ends = np.cumsum([len(table.names) for table in self._tables])
        tables = np.split(np.reshape(noisy, (ends[-1], size)) / self._scale, ends[:-1])
        places = np.array([client.held_out for client in schema.clients]) / schema.sites_per_person
        whole = tables[0].sum(axis=0) if self._is_apart else tables[1 if self._by_site else 0][0]
        yield Scores(
            "", "All", places.sum(), self._tallies.estimates(whole, places.sum(), noise_std)
        )
        for number, (table, parts) in enumerate(zip(self._tables, tables, strict=True)):
            is_by_site = self._by_site and not number
            std = own_noise_std if is_by_site and self._is_apart else noise_std
            for place, counts in enumerate(parts if table.by else []):
                units = places[place] if is_by_site else self._tallies.units_in(counts)
                least = 0 if is_by_site else _CLEAR * std * math.sqrt(self._tallies.blocks[0].size)
                if units >= 1 and units > least:
                    metrics = self._tallies.estimates(counts, units, std)
                    yield Scores(table.by, table.names[place], float(units), metrics)
