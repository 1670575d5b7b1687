"""Playing the requested games on a finished run, under one budget of time and error."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fldp_audit.auditing.canaries import Canaries
from fldp_audit.auditing.games import Allowance, Game, PublicRun, Result, Run, Skipped
from fldp_audit.auditing.membership import MembershipInference
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.properties import PropertyInference
from fldp_audit.common.errors import unknown
from fldp_audit.common.progress import Progress
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import Workers
from fldp_audit.findings import CONFIDENCE, FALSE_ALARM_RATE, Audit, conclude
from fldp_audit.study import AuditOptions

logger = logging.getLogger(__name__)

GAMES: tuple[type[Game[Any]], ...] = Canaries, MembershipInference, PropertyInference

# The defaults aim below their promises of a minute (or the training's time) and of ten minutes.
_SECONDS, _FRACTION_OF_TRAINING, _THOROUGH_SECONDS = 40.0, 0.7, 480.0
_MOST_EXTRA_TIME = 1.3  # times a game's own


def _fraction_of_time(game: Game[Any], among: Sequence[Game[Any]]) -> float:
    return game.time_fraction / sum(each.time_fraction for each in among)


class Referee:
    """Refuses an audit that could not be run, before any time is spent."""

    def __init__(self, options: AuditOptions, dataset: Dataset) -> None:
        games = [game(options) for game in GAMES]
        known = [name for game in games for name in game.names]
        for name in sorted(set(options.attack) - set(known)):
            raise unknown("attack", name, known)
        self._options, self._games = options, [game for game in games if game.is_requested]
        self._on_real_rows = [game for game in self._games if isinstance(game, RealRowGame)]
        for game in self._on_real_rows:
            game.check(dataset)
        self._seconds = options.audit_seconds or (
            _THOROUGH_SECONDS if options.thorough else _SECONDS
        )
        self._seconds_used = 0.0

    def _play(
        self, game: Game[Run], run: Run, seconds: float, workers: Workers, progress: Progress
    ) -> Result:
        alpha_fraction = game.alpha_fraction / (sum(e.alpha_fraction for e in self._games) or 1)
        allowance = Allowance(
            seconds=seconds,
            alpha=alpha_fraction * (1 - CONFIDENCE),
            false_alarm_rate=alpha_fraction * FALSE_ALARM_RATE,
            workers=workers,
            progress=progress,
        )
        logger.info("Playing the %s game for about %.1f s.", game.family, seconds)
        started = time.monotonic()
        try:
            return game.play(run, allowance)
        except Skipped as reason:
            return Result(skipped=[str(reason)])
        finally:
            self._seconds_used += time.monotonic() - started

    def examine(
        self, run: PublicRun, earlier: Audit | None, workers: Workers, progress: Progress
    ) -> Audit:
        """The verdict, from the games that need no row. It may be published.

        Guarantee: if training follows its plan, a new `violation` has chance at most 0.1%.
        """
        result = Result()
        for game in (each for each in self._games if each not in self._on_real_rows):
            seconds = self._seconds * _fraction_of_time(game, self._games)
            result.add(self._play(game, run, seconds, workers, progress))
        audit = conclude(result.findings, result.checks, has_claim=run.has_claim, earlier=earlier)
        return replace(audit, skipped=result.skipped)

    def attack_rows(self, run: OwnedRun, workers: Workers, progress: Progress) -> Result:
        """The confidential games. Each also gets a part of the time that those before it left."""
        total = self._options.audit_seconds or max(
            self._seconds, _FRACTION_OF_TRAINING * run.training_seconds
        )
        result = Result()
        for place, game in enumerate(self._on_real_rows):
            own = total * _fraction_of_time(game, self._games)
            left = (total - self._seconds_used) * _fraction_of_time(
                game, self._on_real_rows[place:]
            )
            seconds = min(max(own, left), _MOST_EXTRA_TIME * own)
            result.add(self._play(game, run, seconds, workers, progress))
        return result
