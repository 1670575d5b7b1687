"""Which steps are recomputed record by record, within the time that the witness may take."""

import random
import time

import numpy as np

from fldp_audit.engine.observation import Step
from fldp_audit.witness.gradients import Reference
from fldp_audit.witness.terms import Terms

_SHARE_OF_TIME, _FREE_SECONDS = 0.03, 0.3
_MOST_A_ROUND = 16
_FIRST_ROWS, _FEWEST_ROWS = 128, 16
_FIRST_WEIGHT_USES = 1 << 25  # so that the first check of a large model does not take all the time


class SpotChecks:
    """Clients take turns, each at a random step. The checks are spread evenly over the run."""

    def __init__(self, terms: Terms, reference: Reference) -> None:
        self._terms, self._reference = terms, reference
        self._random = random.SystemRandom()
        self._waiting: list[int] = []
        self._chosen: dict[int, int] = {}  # each client's step
        self._kept: list[Step] = []
        self._started, self._spent, self._rounds = time.perf_counter(), 0.0, 0
        affordable = min(_FIRST_WEIGHT_USES // reference.model_size, _FIRST_ROWS)
        self._checks, self._most_rows = 0, max(affordable, _FEWEST_ROWS)

    def _allowed(self, rounds: int) -> tuple[float, float]:
        """The seconds so far, and for the whole run."""
        share = _SHARE_OF_TIME * (time.perf_counter() - self._started - self._spent)
        whole = max(share * rounds / max(self._rounds, 1), _FREE_SECONDS)
        return whole * self._rounds / rounds, whole

    def choose(self, index: int) -> None:
        """Before the round, so that the choice cannot depend on it."""
        self._rounds += 1
        self._reference.clip_norm = self._terms.clip_norm
        plan, watched, self._chosen = self._terms.plan, self._terms.watched, {}
        rounds = self._rounds + plan.rounds - 1 - index
        count = 1
        if self._checks:
            count = int((self._allowed(rounds)[0] - self._spent) * self._checks / self._spent)
        count = min(max(count, index == plan.rounds - 1), _MOST_A_ROUND, len(watched))
        while len(self._chosen) < count and self._reference.is_possible:
            self._waiting = self._waiting or self._random.sample(watched, len(watched))
            client = self._waiting.pop()
            self._chosen[client] = self._random.randrange(int(self._terms.steps[client]))

    def see(self, step: Step) -> None:
        for client, number in self._chosen.items():
            if number == step.number:
                self._kept += map(step.of_models, np.argwhere(step.models == client))

    def disagree(self) -> bool:
        """After the round. No batch gets more than a fifth of all the time."""
        found = False
        while self._kept:
            step, started = self._kept.pop(), time.perf_counter()
            assert step.shares is not None
            rows = min(int(step.shares.count_nonzero()), self._most_rows)
            found |= self._reference.disagrees(step, self._most_rows)
            took = time.perf_counter() - started
            self._spent, self._checks = self._spent + took, self._checks + 1
            affordable = rows * self._allowed(self._terms.plan.rounds)[1] / 5 / took
            if rows == self._most_rows or affordable < rows:
                self._most_rows = max(int(affordable), _FEWEST_ROWS)
        return found
