"""The reconstruction game: a curious observer rebuilds rows from the updates of the first rounds."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from fldp_audit.attacks.reconstruction import Guesses, Problem, reconstruct
from fldp_audit.auditing.games import Allowance, Result, Skipped
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.recovery.examples import examples
from fldp_audit.auditing.recovery.failures import does_not_work, skippable
from fldp_audit.auditing.recovery.marking import MEASURES, Mark, RunMarker, Tally
from fldp_audit.auditing.recovery.targets import Target, replayed, targets, without_privacy
from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.engine.threads import on_one_core
from fldp_audit.findings import ReconstructionFinding
from fldp_audit.presentation.plain_text import counted
from fldp_audit.privacy.risks import most_recovered_if_drawn
from fldp_audit.schema import Classification, Task
from fldp_audit.study import Observer

_MOST_ROWS, _MOST_ROWS_UNASKED = 4096, 512  # in one update
_MOST_UPDATES = 8
_MATCHING = "Gradient matching"
_SECONDS_AN_OBSERVER = 6.0  # unless more work is asked for
_STARTS, _FEWEST_STEPS, _STEPS = 8, 100, 300
_A_STEP, _A_WEIGHT, _PASSES = 3e-3, 5e-9, 8  # the work of gradient matching


class Attempt(NamedTuple):
    """The guesses from one update, and from the same rows without privacy."""

    rows: Indices
    guesses: Guesses
    plain_guesses: Guesses | None


def is_attempt(guesses: Guesses, skipped: list[str]) -> bool:
    """False if gradient matching failed and the algebra found nothing. `skipped` is told of a failure."""
    if guesses.failure and not any(each.startswith(_MATCHING) for each in skipped):
        skipped.append(
            f"{does_not_work(_MATCHING, guesses.failure)} Only rows that the algebra gives back"
            " exactly were reconstructed, and an update that gave none is not counted."
        )
    return not guesses.failure or guesses.exact > 0


def reconstruction_finding(
    tally: Tally,
    plain: list[Mark],
    attack: str,
    observer: Observer,
    *,
    task: Task,
    source: str,
    exact: int,
    claimed_epsilon: float | None,
    allowed: Callable[[float], float],
) -> ReconstructionFinding:
    """`plain` has the same rows' marks without privacy, or none. `allowed` takes a baseline."""
    found, whole, marks = tally.gain(Mark.share_right), tally.gain(Mark.is_whole), tally.members
    encoding, fields = tally.marker.rows.encoding, tally.marker.domain.fields
    texts = [each.name for each in encoding.columns if each.encoder]
    return ReconstructionFinding(
        **found,
        attack=attack,
        observer=observer,
        summary=f"It got {found['success']:.0%} right, where unrelated rows get {found['baseline']:.0%}.",
        trials=len(marks),
        claimed_epsilon=claimed_epsilon,
        allowed=allowed(found["baseline_limit"]),
        is_active=attack != Reconstruction.family,
        source=source,
        whole=whole["success"],
        whole_baseline=whole["baseline"],
        favours_members=any(map(tally.favours_members, MEASURES)),
        exact=exact,
        labels_right=(
            float(np.mean([each.label_is_right for each in marks]))
            if isinstance(task, Classification)
            else None
        ),
        without_privacy=float(np.mean([each.right.mean() for each in plain])) if plain else None,
        columns=[each.code.name for each in fields],
        of_features=not fields and bool(encoding.encoder or texts),
        unexamined=texts,
        examples=examples(tally.marker, marks, plain or None),
    )


def judged(
    marker: RunMarker,
    attempts: Iterable[Attempt],
    attack: str,
    observer: Observer,
    source: Callable[[int], str],
) -> ReconstructionFinding:
    """`source` describes that many updates."""
    run, tally, plain, updates = marker.run, Tally(marker), list[Mark](), 0
    copies = set[int]()
    for attempt in attempts:
        if len(rows := marker.some_of(attempt.rows)):
            tally.add(rows, attempt.guesses)
            copies.update(marker.copies(attempt.rows, attempt.guesses))
            plain += marker.marks(rows, attempt.plain_guesses) if attempt.plain_guesses else []
            updates += 1
    if not updates:
        raise Skipped(
            f"The {observer} had no update that it could attack and whose site also held rows out, so"
            " nothing was reconstructed."
        )
    return reconstruction_finding(
        tally,
        plain,
        attack,
        observer,
        task=run.task,
        source=source(updates),
        exact=len(copies),
        claimed_epsilon=run.ledger.worst_guarantee(observer).epsilon,
        allowed=partial(most_recovered_if_drawn, run.ledger, observer),
    )


class Reconstruction(RealRowGame):
    """Real rows are not independent trials, so these findings bound no ε and raise no violation."""

    family = "reconstruction"
    time_fraction = 0.1

    def check(self, dataset: Dataset) -> None:
        if self.options.attack == (self.family,) and self.observers == ("public",):
            raise Refusal(
                "Reconstruction works on updates, which only the server and the clients see."
            )

    def _effort(
        self, run: OwnedRun, observer: Observer, rows: int, seconds: float
    ) -> tuple[int, int, int]:
        """The updates to attack, and the starts and steps for each."""
        a_start = _PASSES * rows * run.cost.a_record + _A_WEIGHT * len(run.final)
        starts = int(np.clip((seconds / _STEPS - _A_STEP) / a_start, 1, _STARTS))
        affordable = seconds / (_A_STEP + starts * a_start)
        if affordable < _FEWEST_STEPS and not self.options.attack:
            raise Skipped(
                f"The audit's work did not cover reconstruction by a curious {observer}. Use"
                " --attack reconstruction."
            )
        updates = int(np.clip(affordable / _STEPS, 1, _MOST_UPDATES))
        return updates, starts, int(np.clip(affordable / updates, _FEWEST_STEPS, 2 * _STEPS))

    def _observed(
        self,
        marker: RunMarker,
        observer: Observer,
        found: list[Target],
        allowance: Allowance,
        where: str,
        skipped: list[str],
    ) -> ReconstructionFinding:
        run, most = marker.run, _MOST_ROWS if self.options.attack else _MOST_ROWS_UNASKED
        usable = [
            each for each in found if each.expected <= most and len(marker.strangers_to(each.rows))
        ]
        if found and min(each.expected for each in found) > most:
            raise Skipped(
                f"What the {observer} sees of a round mixes over {most:,} rows, so it did not try to"
                " reconstruct them. An --active server can still trap some."
            )
        is_compared = bool(run.plan.mechanism.clip_norm) and observer == self.observers[0]
        seconds = allowance.seconds
        if not (self.options.thorough or self.options.audit_seconds):
            seconds = min(seconds, _SECONDS_AN_OBSERVER)
        rows = usable[0].expected if usable else 1
        count, starts, steps = self._effort(run, observer, rows, seconds / (1 + is_compared))

        count *= allowance.workers.machines

        def problems(target: Target) -> list[Problem]:
            both = [target, without_privacy(run, target)] if is_compared else [target]
            domain = allowance.workers.shared(marker.domain)
            return [Problem(run.trainer.model, run.task, domain, *each[:4]) for each in both]

        def attempts() -> Iterable[Attempt]:
            searches, chosen = 0, usable[:_MOST_UPDATES]  # the algebra costs next to nothing
            guesses = allowance.workers.map(
                partial(reconstruct, starts=starts, steps=steps),
                chain.from_iterable(map(problems, chosen)),
                fills_cores=True,
            )
            for done, target in enumerate(chosen):
                if searches >= count * (1 + is_compared) or (done and allowance.is_over):
                    break
                allowance.progress("Reconstruction", done, _MOST_UPDATES, observer)
                found = list(islice(guesses, 1 + is_compared))
                searches += sum(e.exact < len(e.records) and not e.failure for e in found)
                if all(is_attempt(each, skipped) for each in found):
                    yield Attempt(target.rows, found[0], found[1] if is_compared else None)
            allowance.progress("Reconstruction", _MOST_UPDATES, _MOST_UPDATES, "")

        kind = "update" if observer == "server" and run.plan.trust.server_sees_updates else "sum"
        return judged(
            marker,
            attempts(),
            self.family,
            observer,
            lambda updates: (
                f"{counted(updates, kind)} {where}, of about {counted(rows, 'row')} or more."
            ),
        )

    def play(self, run: OwnedRun, allowance: Allowance) -> Result:
        observers = [
            e
            for e in self.observers
            if e == "server" or (e == "client" and len(run.plan.clients) > 1)
        ]
        if not observers:
            return Result()
        if not (run.exhibits or run.rounds):
            raise Skipped("No round of this run could be kept, so nothing was reconstructed.")
        if allowance.seconds < _FEWEST_STEPS * _A_STEP * len(observers) and not self.options.attack:
            raise Skipped(
                "The audit's work did not cover reconstruction by a curious observer. Use"
                " --attack reconstruction."
            )
        result, marker, exhibits = Result(), RunMarker(run), run.exhibits or [replayed(run)]
        if run.plan.mechanism.optimizer == "adam":
            result.skipped.append(
                "Adam rescales each update, and the curious reconstruction does not undo that."
                " Its failure here says little."
            )
        where = "of the real run" if run.exhibits else "of a round that was trained anew"
        cores = on_one_core() if run.trainer.backend.stacks else nullcontext()
        with torch_seeded(run.plan.seed), cores:
            for observer in observers:
                found, part = (
                    list(targets(run, observer, exhibits)),
                    allowance.part(1 / len(observers)),
                )
                with skippable("Reconstruction", result.skipped):
                    result.findings.append(
                        self._observed(marker, observer, found, part, where, result.skipped)
                    )
        return result
