"""Reconstruction from saved updates, whose learning rate and batches may be unknown."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from fldp_audit.attacks.reconstruction import Guesses, Problem, algebra, reconstruct
from fldp_audit.auditing.games import Skipped
from fldp_audit.auditing.recovery.marking import (
    FEWEST_OUTSIDERS,
    MEASURES,
    Mark,
    Marker,
    RealRows,
    Tally,
    known_and_others,
)
from fldp_audit.auditing.recovery.reconstruction import (
    Reconstruction,
    is_attempt,
    reconstruction_finding,
)
from fldp_audit.common.arrays import Indices
from fldp_audit.external.case import Case, Played, p_value_of
from fldp_audit.external.fields import described
from fldp_audit.external.updates import Update
from fldp_audit.presentation.plain_text import counted

_MOST_ROWS, _MOST_UPDATES = 512, 8
_MOST_SEARCHES = 4  # by gradient matching; the algebra costs next to nothing
_STARTS, _STEPS = 4, 200
_MOST_WORK = 4e8  # rows times weights, of all the starts in one step
_MOST_POOLED = 2000
_COUNTABLE = 0.7  # of the rank that many rows reach, which varies with their rare categories


@dataclass
class _Game:
    case: Case
    marker: Marker
    known: Indices
    batch_size: int | None
    steps: int
    tally: Tally
    skipped: list[str]
    plain: list[Mark] = field(default_factory=list)
    searches: int = 0
    copies: set[int] = field(default_factory=set)  # members that the algebra gave back
    pooled: int = 0  # updates of which it is not known which members they hold
    is_selected: bool = False  # some rows were marked because they were drawn

    def _gradient(self, weights: Tensor, rows: Indices) -> Tensor:
        return self.case.model.gradient(weights, *self.marker.rows.take(rows))

    def _counted(self, problem: Problem) -> int | None:
        """The first layer's rank, if it is well below that of the attacker's own rows."""
        if not (layers := algebra.first_layers(problem)):
            return None
        many = self.known[:_MOST_ROWS]
        own = replace(problem, gradient=self._gradient(problem.weights, many))
        seen, full = (algebra.span_of(each.gradient_of(layers[0])) for each in (problem, own))
        most = full.rank if full else min(problem.gradient_of(layers[0]).shape)
        return seen.rank if seen and seen.rank <= _COUNTABLE * most else None

    def _problem(self, update: Update, holds: int) -> Problem | None:
        """None if it mixes too many rows. Several steps are taken as one, from the middle of their way."""
        case, steps = self.case, self.steps
        weights = update.before + update.change * (steps - 1) / (2 * steps)
        is_scaled = steps > 1 or bool(case.claim or case.clip_norm)
        problem = Problem(
            case.model.model,
            case.model.task,
            self.marker.domain,
            weights,
            -update.change,
            1,
            is_scaled,
        )
        if update.rows is not None:
            rows = len(update.rows)
        else:
            drawn = self.batch_size * steps if self.batch_size else self._counted(problem)
            rows = min(drawn or holds, holds)
        if rows > _MOST_ROWS:
            return None
        # The learning rate is not known, so the gradient gets the length that so many rows would give.
        like = self._gradient(weights, case.random.choice(self.known, rows))
        scale = like.norm() / update.change.norm()
        return replace(problem, gradient=problem.gradient * scale, rows=rows)

    def _solved(self, problem: Problem) -> Guesses:
        starts = int(np.clip(_MOST_WORK / (problem.rows * len(problem.weights)), 1, _STARTS))
        guesses = reconstruct(problem, starts, _STEPS)
        self.searches += guesses.exact < len(guesses.records) and not guesses.failure
        return guesses

    def attack(self, update: Update) -> bool:
        """Whether it could be attacked, and its client has non-members to compare with."""
        case, marker = self.case, self.marker
        members = np.flatnonzero(case.tables.is_member & (case.client_of == case.sender_of(update)))
        members = members if update.rows is None else update.rows
        strangers = marker.strangers_to(members)
        if not len(strangers) or not (problem := self._problem(update, len(members))):
            return False
        if not is_attempt(guesses := self._solved(problem), self.skipped):
            return False
        copies = marker.copies(members, guesses)
        self.copies |= copies.keys()
        self.is_selected |= update.rows is not None or len(members) > problem.rows
        if len(members) == problem.rows:
            rows = marker.some_of(members)
            self.tally.add(rows, guesses)
            if case.claim:
                gradient = self._gradient(update.before, members)
                plain = replace(problem, weights=update.before, gradient=gradient, is_scaled=False)
                if is_attempt(found := self._solved(plain), self.skipped):
                    self.plain += marker.marks(rows, found)
            return True
        is_copy = np.isin(np.arange(len(guesses.records)), list(copies.values()))
        if copies:
            self.tally.add(np.array(list(copies))[: len(strangers)], _part(guesses, is_copy))
        if not is_copy.all():
            # More rows would pair better, so the pool of members is no larger than that of strangers.
            pool = case.random.permutation(members)[: min(len(strangers), _MOST_POOLED)]
            self.tally.add(pool, _part(guesses, ~is_copy), is_pool=True)
            self.pooled += 1
        return True


def _part(guesses: Guesses, which: np.ndarray) -> Guesses:
    return Guesses(guesses.records[which], guesses.labels[which])


def _game(case: Case, batch_size: int | None, steps: int, skipped: list[str]) -> _Game:
    if case.model.model.takes_whole:
        raise Skipped("The model takes whole numbers, such as tokens, which reconstruction cannot.")
    if len(case.overlap.outsiders) < FEWEST_OUTSIDERS:
        raise Skipped(f"Reconstruction needs at least {FEWEST_OUTSIDERS} non-members.")
    encoding, dataset = described(case.tables, case.inputs)
    rows = RealRows(
        dataset,
        encoding,
        lambda rows: (case.inputs.values[rows], case.labels.values[rows]),
        case.client_of,
        np.arange(len(dataset)),
    )
    known, others = known_and_others(case.overlap.outsiders, case.random)
    marker = Marker(rows, known, others, case.random)
    return _Game(case, marker, known, batch_size, steps, Tally(marker), skipped)


def reconstruct_rows(case: Case, batch_size: int | None, steps: int, skipped: list[str]) -> Played:
    """From the earliest updates. May raise `Skipped`."""
    notes = len(skipped)
    game, attacked, claim = _game(case, batch_size, steps, skipped), 0, case.claim
    for update in (each for each in case.updates if each.change.any()):
        if attacked == _MOST_UPDATES or game.searches >= _MOST_SEARCHES:
            break
        case.progress("Reconstruction", attacked, _MOST_UPDATES, "")
        attacked += game.attack(update)
    case.progress("Reconstruction", _MOST_UPDATES, _MOST_UPDATES, "")
    if not attacked and len(skipped) > notes:
        raise Skipped("No update was reconstructed.")
    if not attacked:
        raise Skipped(
            f"No update was reconstructed: each seems to mix over {_MOST_ROWS} rows, or its client"
            " has no non-members. If it holds fewer rows, give --client-column, or --batch-size and"
            " --local-steps."
        )
    source = f"{counted(attacked, 'update')} of the first rounds."
    if game.pooled:
        source += (
            f" For {game.pooled} of the updates it is not known which members they hold. Their guesses"
            " were paired with as many members as there are non-members to compare with, which"
            " understates the success where there are more members. A rows.txt would settle that."
        )
    tally = game.tally
    finding = reconstruction_finding(
        tally,
        game.plain if len(game.plain) == len(tally.members) else [],
        Reconstruction.family,
        "server",
        task=case.model.task,
        source=source,
        exact=len(game.copies),
        claimed_epsilon=case.claimed_epsilon,
        # A claim may rest on sampling, which hides nothing of a row that is known to have been drawn.
        allowed=lambda chance: (
            float(claim.allowed(chance)) if claim and not game.is_selected else 1.0
        ),
    )
    p_value = len(MEASURES) * min(p_value_of(tally.gain(e)) for e in MEASURES)
    return Played(finding, min(p_value, 1.0), is_proof=bool(game.copies))
