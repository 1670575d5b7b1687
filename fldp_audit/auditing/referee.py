"""Playing the requested games on a finished run, under one budget of work and error."""

import logging
import math
import time
from dataclasses import replace
from typing import Any

from fldp_audit.auditing.canaries import Canaries
from fldp_audit.auditing.cost import overhead_of_a_round
from fldp_audit.auditing.games import (
    Allowance,
    Game,
    PublicRun,
    Result,
    Run,
    Skipped,
)
from fldp_audit.auditing.membership import MembershipInference
from fldp_audit.auditing.one_run import OneRun
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.properties import PropertyInference
from fldp_audit.auditing.recovery.active import ActiveServer
from fldp_audit.auditing.recovery.attributes import AttributeInference
from fldp_audit.auditing.recovery.reconstruction import Reconstruction
from fldp_audit.common.errors import unknown
from fldp_audit.common.progress import Progress
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import Workers
from fldp_audit.findings import CONFIDENCE, FALSE_ALARM_RATE, Audit, conclude
from fldp_audit.study import AuditOptions

logger = logging.getLogger(__name__)

GAMES: tuple[type[Game[Any]], ...] = (
    Canaries,
    OneRun,
    MembershipInference,
    PropertyInference,
    ActiveServer,
    AttributeInference,
    Reconstruction,
)

# The defaults aim below their promises of a minute (or the training's time) and of ten minutes.
_SECONDS, _FRACTION_OF_TRAINING, _THOROUGH_SECONDS = 50.0, 0.7, 500.0
# Imports and the least of each game need this much beyond a tiny cap. A long run has used it up.
_GRACE_SECONDS, _LONG_RUN_SECONDS = 4.0, 0.7


class Referee:
    """Refuses an audit that could not be run, before any time is spent."""

    def __init__(self, options: AuditOptions, dataset: Dataset | None) -> None:
        games = [game(options) for game in GAMES]
        known = list(dict.fromkeys(name for game in games for name in game.names))
        if others := set(options.attack) - set(known):
            raise unknown("attack", min(others), known)
        self._options, self._games = options, [game for game in games if game.is_requested]
        self._on_real_rows = [game for game in self._games if isinstance(game, RealRowGame)]
        self._notes = []
        if dataset:
            for game in self._on_real_rows:
                game.check(dataset)
        elif self._on_real_rows:
            self._games = [game for game in self._games if game not in self._on_real_rows]
            self._notes.append(
                "Attacks on real rows run at each site, and their results stay there."
            )
        self._seconds = options.audit_seconds or (
            _THOROUGH_SECONDS if options.thorough else _SECONDS
        )
        self._deadline, self._grace = math.inf, 0.0

    def affords(self, seconds: float) -> bool:
        """Whether that much more work fits under the cap, if there is one."""
        return time.monotonic() + seconds < self._deadline + self._grace

    def _play(
        self, game: Game[Run], run: Run, total: float, workers: Workers, progress: Progress
    ) -> Result:
        alpha_fraction = game.alpha_fraction / (sum(e.alpha_fraction for e in self._games) or 1)
        allowance = Allowance(
            seconds=total * game.time_fraction / sum(e.time_fraction for e in self._games),
            deadline=self._deadline,
            grace=self._grace,
            alpha=alpha_fraction * (1 - CONFIDENCE),
            false_alarm_rate=alpha_fraction * (FALSE_ALARM_RATE - run.ledger.witness_delta),
            workers=workers,
            progress=progress,
        )
        logger.info("Playing the %s game with %.1f s of work.", game.family, allowance.seconds)
        try:
            if game is not self._games[0] and allowance.is_long_over:
                raise Skipped(f"--audit-seconds ran out before the {game.family} game.")
            return game.play(run, allowance)
        except Skipped as reason:
            return Result(skipped=[str(reason)])

    def examine(self, run: PublicRun, workers: Workers, progress: Progress) -> Audit:
        """The games that need no row, with their verdict. It may be published.

        Guarantee: if training follows its plan, a `violation` has chance at most 0.1%.
        """
        self._deadline = time.monotonic() + (self._options.audit_seconds or math.inf)
        rounds_alone = run.plan.rounds * overhead_of_a_round(1)
        self._grace = _GRACE_SECONDS if rounds_alone < _LONG_RUN_SECONDS else 0.0
        result = Result(skipped=list(self._notes))
        run = replace(run, trainer=workers.shared(run.trainer))
        for game in (each for each in self._games if each not in self._on_real_rows):
            result.add(self._play(game, run, self._seconds, workers, progress))
        found = Audit(findings=result.findings, checks=result.checks, skipped=result.skipped)
        return conclude(found, has_claim=run.has_claim)

    def attack_rows(self, run: OwnedRun, workers: Workers, progress: Progress) -> Result:
        """The confidential games."""
        total = self._options.audit_seconds or max(
            self._seconds, _FRACTION_OF_TRAINING * run.training_seconds
        )
        result = Result()
        run = replace(run, trainer=workers.shared(run.trainer), records=workers.shared(run.records))
        for game in self._on_real_rows:
            result.add(self._play(game, run, total, workers, progress))
        return result
