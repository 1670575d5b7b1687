"""Holding reconstructions against the real rows, and against rows that were in no update."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from fldp_audit.attacks.reconstruction import Domain, Guesses
from fldp_audit.auditing.games import Skipped
from fldp_audit.auditing.owned_run import OwnedRun
from fldp_audit.auditing.recovery.cells import cells_of, extremes
from fldp_audit.auditing.recovery.gain import Gain, gain
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Dataset
from fldp_audit.schema import Encoding

DECIBELS = 30
FEWEST_OUTSIDERS = 15
_MOST_KNOWN, _MOST_MARKED, _MOST_LOOKED_UP = 2000, 256, 20_000
_EQUAL = 0.02  # the most distance of a copy, in the rows' deviations
_MARGIN = 0.2  # of an interval, since several measures are tried
_DRAWS = 4  # of each baseline


class Mark(NamedTuple):
    """One real row, and the guess that it was paired with, if there were enough."""

    row: int
    guess: Tensor | None
    right: Floats  # 1 or 0 for each column, or for the whole record
    label_is_right: bool
    likeness: float  # the correlation of what sets the two apart from the mean record, or 0

    def share_right(self) -> float:
        return float(self.right.mean())

    def is_whole(self) -> float:
        return float(self.right.all())


MEASURES: tuple[Callable[[Mark], float], ...] = (
    Mark.share_right,
    Mark.is_whole,
    attrgetter("likeness"),
)


class RealRows(NamedTuple):
    """All the rows that a marker may look at, members or not."""

    dataset: Dataset  # their cells, for examples
    encoding: Encoding
    take: Callable[[Indices], tuple[Tensor, Tensor]]  # inputs and labels
    client_of: Indices
    unit_of: Indices


def known_and_others(outsiders: Indices, random: np.random.Generator) -> list[Indices]:
    """A third of the held-out units is the attacker's knowledge of the data, and the rest the baselines."""
    return np.split(random.permutation(outsiders), [min(len(outsiders) // 3, _MOST_KNOWN)])


class Marker:
    """The attacker has the `known` rows, and the `others` give the baselines. Neither were trained on."""

    def __init__(
        self, rows: RealRows, known: Indices, others: Indices, random: np.random.Generator
    ) -> None:
        self.rows, self.random = rows, random
        self.domain = Domain(rows.encoding, rows.take(known[:_MOST_KNOWN])[0].cpu())
        self._others, self._client_of = others, rows.client_of
        fields, count = self.domain.fields, len(rows.client_of)
        columns = [rows.dataset.counted(each.code.name) for each in fields]
        ends = np.array([row for each in columns for row in extremes(each)], dtype=np.int64)
        spread = np.union1d(np.arange(0, count, count // _MOST_LOOKED_UP + 1), ends)
        plain = self.plain(self.records(spread))
        self.cells = [cells_of(*each, spread, plain) for each in zip(fields, columns, strict=True)]
        self.low, self.high = float(plain.min()), float(plain.max())
        self._most_error = (self.high - self.low) * self.domain.scale * 10 ** (-DECIBELS / 20)

    def records(self, rows: Indices) -> Tensor:
        return self.rows.take(rows)[0].flatten(1).cpu()

    def plain(self, records: Tensor) -> np.ndarray:
        return np.asarray(np.nan_to_num(self.domain.unscaled(records).numpy()))

    def _right(self, records: Tensor, guesses: Tensor, rows: Indices | None = None) -> Tensor:
        """(records, guesses, columns). An image or an array counts as one column.

        With the records' `rows`, a guess must give their own cells, and not only what their inputs tell.
        """
        if not self.cells:
            distances = torch.cdist(records.double(), guesses.double()) / records.shape[1] ** 0.5
            return torch.le(distances, self._most_error)[:, :, None]
        ours, theirs = self.plain(records), self.plain(guesses)
        found = [
            each.agree(each.read(ours) if rows is None else each.own(rows), each.read(theirs))
            for each in self.cells
        ]
        return torch.from_numpy(np.stack(found, axis=2))

    def copies(self, members: Indices, guesses: Guesses) -> dict[int, int]:
        """For each member that a guess equals for which the algebra vouches, that guess's place."""
        exact = guesses.records[: guesses.exact]
        if not len(exact):
            return {}
        distances = torch.cdist(exact.double(), self.records(members).double())
        nearest = members[distances.argmin(dim=1).numpy()]
        records, reach = self.records(nearest), self.domain.sample.std(dim=0).norm()
        is_copy = self._right(records, exact).all(dim=2).diagonal()
        is_copy = is_copy & ((records - exact).norm(dim=1) <= _EQUAL * reach)
        if 2 * is_copy.sum() < len(exact):  # the rows are other people's, and a few have a double
            return {}
        return {int(nearest[at]): at for at in np.flatnonzero(is_copy).tolist()}

    def marks(self, rows: Indices, guesses: Guesses) -> list[Mark]:
        """Under the pairing that gets the most right."""
        records, labels = self.records(rows), self.rows.take(rows)[1].cpu()
        right = self._right(records, guesses.records, rows)
        distances = torch.cdist(records, guesses.records).nan_to_num(1e30, 1e30).double()
        # Distance only breaks ties.
        worth = right.sum(dim=2) - distances / (distances + distances.median() + 1e-30) / (
            len(rows) + 1
        )
        mean = self.domain.sample.mean(dim=0)
        likeness = (
            (normalize(records - mean) @ normalize(guesses.records - mean).T)
            .nan_to_num(0)
            .clamp(0, 1)
        )
        marks = [Mark(row, None, np.zeros(right.shape[2]), False, 0.0) for row in rows.tolist()]
        for own, at in zip(*linear_sum_assignment(worth.numpy(), maximize=True), strict=True):
            marks[own] = Mark(
                marks[own].row,
                guesses.records[at],
                right[own, at].double().numpy(),
                bool(labels[own] == guesses.labels[at]),
                float(likeness[own, at]),
            )
        return marks

    def strangers_to(self, rows: Indices) -> Indices:
        """Held-out rows of the same clients, since an update also tells what its site's rows are like."""
        return self._others[np.isin(self._client_of[self._others], self._client_of[rows])]

    def some_of(self, rows: Indices) -> Indices:
        """Fewer rows pair better, so no more of a site's are marked than it has for their baseline."""
        rows = self.random.permutation(rows)
        sites, is_kept = self._client_of[rows], np.zeros(len(rows), bool)
        for site in np.unique(sites):
            own = np.flatnonzero(sites == site)
            is_kept[own[: len(self.strangers_to(rows[own]))]] = True
        return rows[is_kept][:_MOST_MARKED]

    def stand_ins(self, rows: Indices) -> Indices:
        """A held-out row of the same site for each, and none twice while there are others."""
        sites, found = self._client_of[rows], np.empty_like(rows)
        for site in np.unique(sites):
            own = np.flatnonzero(sites == site)
            found[own] = np.resize(self.random.permutation(self.strangers_to(rows[own])), len(own))
        return found


class RunMarker(Marker):
    """On the rows that a run held out."""

    def __init__(self, run: OwnedRun) -> None:
        if len(run.outsiders) < FEWEST_OUTSIDERS:
            raise Skipped(
                f"Reconstruction needs at least {FEWEST_OUTSIDERS} units that were held out of"
                " training at random."
            )
        self.run, holdings, random = run, run.holdings, np.random.default_rng(run.plan.seed)
        known, others = (run.records.rows_of(e)[0] for e in known_and_others(run.outsiders, random))
        unit_of = holdings.place_of if run.records.people else np.arange(len(run.records.labels))
        rows = RealRows(holdings.dataset, run.encoding, run.take, holdings.split.client_of, unit_of)
        super().__init__(rows, known, others, random)


@dataclass
class Tally:
    """The marks of one attack on several updates."""

    marker: Marker
    members: list[Mark] = field(default_factory=list)
    strangers: list[Mark] = field(default_factory=list)  # against the same guesses
    by_luck: list[Mark] = field(default_factory=list)  # the members, against as many unrelated rows

    def add(self, rows: Indices, guesses: Guesses, *, is_pool: bool = False) -> None:
        """Of a pool, only some rows were in the update, so only those that get a guess are marked."""
        marker, count = self.marker, len(guesses.records)

        def marks(rows: Indices, guesses: Guesses) -> list[Mark]:
            return [e for e in marker.marks(rows, guesses) if e.guess is not None or not is_pool]

        self.members += marks(rows, guesses)
        for _ in range(_DRAWS):
            self.strangers += marks(marker.stand_ins(rows), guesses)
            unrelated = marker.records(
                marker.stand_ins(np.resize(marker.random.permutation(rows), count))
            )
            self.by_luck += marks(rows, guesses._replace(records=unrelated))

    def _by_unit(
        self, marks: list[Mark], measure: Callable[[Mark], float]
    ) -> tuple[Floats, Indices]:
        """Each unit's score and site. A unit that was marked several times counts once."""
        scores, rows = defaultdict(list), self.marker.rows
        for mark in marks:
            scores[rows.client_of[mark.row], rows.unit_of[mark.row]].append(measure(mark))
        return np.array([np.mean(e) for e in scores.values()]), np.array([e[0] for e in scores])

    def gain(self, measure: Callable[[Mark], float]) -> Gain:
        """A site counts as much among the strangers as among the members, however many it held out."""
        (members, ours), (strangers, theirs), (by_luck, _) = (
            self._by_unit(each, measure) for each in (self.members, self.strangers, self.by_luck)
        )
        weights = (
            np.bincount(ours, minlength=theirs.max() + 1)[theirs] / np.bincount(theirs)[theirs]
        )
        return gain(members, strangers, float(by_luck.mean()), weights)

    def favours_members(self, measure: Callable[[Mark], float]) -> bool:
        """Whether the guesses clearly beat both baselines by this measure, such as a mere likeness."""
        low, high = self.gain(measure)["gain_interval"]
        return low > _MARGIN * (high - low)
