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
from fldp_audit.auditing.recovery.gain import Gain, gain
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Dataset
from fldp_audit.schema import Encoding

TOLERANCE = 0.319  # in standard deviations, as in TabLeak
DECIBELS = 30
FEWEST_OUTSIDERS = 15
_MOST_KNOWN, _MOST_MARKED = 2000, 256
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
        spread = self.records(np.arange(0, count := len(rows.client_of), count // 20_000 + 1))
        self._tolerances = TOLERANCE * spread.std(dim=0) + 1e-4 * self.domain.scale
        plain = self.domain.unscaled(spread)
        self._most_error = float((plain.max() - plain.min()) * self.domain.scale) * 10 ** (
            -DECIBELS / 20
        )

    def records(self, rows: Indices) -> Tensor:
        return self.rows.take(rows)[0].flatten(1).cpu()

    def right(self, records: Tensor, guesses: Tensor) -> Tensor:
        """(records, guesses, columns). An image or an array counts as one column."""
        if not self.domain.fields:
            distances = torch.cdist(records.double(), guesses.double()) / records.shape[1] ** 0.5
            return torch.le(distances, self._most_error)[:, :, None]
        plain, found = [self.domain.unscaled(each) for each in (records, guesses)], []
        for each in self.domain.fields:
            ours, theirs = (own[:, each.inputs] for own in plain)
            if each.is_category:
                found.append(ours.argmax(dim=1)[:, None] == theirs.argmax(dim=1))
                continue
            tolerance = self._tolerances[each.inputs.start] / self.domain.scale
            is_near = (ours[:, :1] - theirs[:, 0]).abs() <= tolerance
            if each.code.kind == "yes/no":
                is_near = (ours[:, :1] - theirs[:, 0].round()).abs() < 0.5
            if each.code.flags_missing:
                is_missing, seems_missing = ours[:, 1:2] > 0.5, theirs[:, 1] > 0.5
                is_near = torch.where(
                    is_missing | seems_missing, is_missing & seems_missing, is_near
                )
            found.append(is_near)
        return torch.stack(found, dim=2)

    def marks(self, rows: Indices, guesses: Guesses) -> list[Mark]:
        """Under the pairing that gets the most right."""
        records, labels = self.records(rows), self.rows.take(rows)[1].cpu()
        right = self.right(records, guesses.records)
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
        """Fewer rows pair better, so no more are marked than their baseline has."""
        return self.random.permutation(rows)[: min(len(self.strangers_to(rows)), _MOST_MARKED)]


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

    def add(
        self, rows: Indices, guesses: Guesses, strangers: Indices, *, is_pool: bool = False
    ) -> None:
        """Of a pool, only some rows were in the update, so only those that get a guess are marked."""
        marker, count = self.marker, len(guesses.records)

        def marks(rows: Indices, guesses: Guesses) -> list[Mark]:
            return [e for e in marker.marks(rows, guesses) if e.guess is not None or not is_pool]

        self.members += marks(rows, guesses)
        for _ in range(_DRAWS):
            self.strangers += marks(marker.random.permutation(strangers)[: len(rows)], guesses)
            unrelated = marker.records(np.resize(marker.random.permutation(strangers), count))
            self.by_luck += marks(rows, guesses._replace(records=unrelated))

    def _by_unit(self, marks: list[Mark], measure: Callable[[Mark], float]) -> Floats:
        """A unit that was marked several times counts once."""
        scores = defaultdict(list)
        for mark in marks:
            scores[self.marker.rows.unit_of[mark.row]].append(measure(mark))
        return np.array([np.mean(each) for each in scores.values()])

    def gain(self, measure: Callable[[Mark], float]) -> Gain:
        members, strangers, by_luck = (
            self._by_unit(each, measure) for each in (self.members, self.strangers, self.by_luck)
        )
        return gain(members, strangers, float(by_luck.mean()))

    def gain_over_strangers(self, measure: Callable[[Mark], float]) -> Gain:
        return gain(self._by_unit(self.members, measure), self._by_unit(self.strangers, measure))

    def favours_members(self, measure: Callable[[Mark], float]) -> bool:
        """Whether the guesses fit their own rows better than others, even if they are poor guesses."""
        low, high = self.gain_over_strangers(measure)["gain_interval"]
        return low > _MARGIN * (high - low)
