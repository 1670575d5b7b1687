"""Experiments that look for the cause of a leak which a valid test has found."""

import math
from typing import NamedTuple

import numpy as np

from fldp_audit.verification.claim import Claim
from fldp_audit.verification.directions import Directions
from fldp_audit.verification.lineup import CLEARLY, Lineup
from fldp_audit.verification.noise import Noise
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.secrets_game import SecretsGame
from fldp_audit.verification.signs import SignGame
from fldp_audit.verification.subject import Run, Subject

Game = SecretsGame | SignGame

_CALLS, _GROUP = 4, 8
_LONE_CALLS = 8  # each gives one reading, and in some the canary is not drawn
_SURELY = 4.5  # standard errors


class _Effect(NamedTuple):
    """How far one unit moves the update along its direction."""

    mean: float
    error: float

    def exceeds(self, other: "_Effect", factor: float) -> bool:
        difference = self.mean - factor * other.mean
        is_clear = difference > _SURELY * math.hypot(self.error, factor * other.error)
        return is_clear and other.mean > _SURELY * other.error


def _effect(
    subject: Subject, directions: Directions, *, alone: bool = False, gain: float = 1
) -> _Effect:
    random, group = np.random.default_rng(), min(_GROUP, max(subject.units // 4, 1))
    count = 1 if alone else min(subject.units // group, directions.most_at_once)
    lengths, noise = [], []
    for _ in range(_LONE_CALLS if alone else _CALLS):
        chosen = random.choice(directions.count, count, replace=False)
        members = random.choice(subject.units, (count, group), replace=False)
        call = subject.call(Run(), Deal(members, directions.aims(chosen).times(gain)))
        update = call.updates[:1] * subject.polarity[0]
        lengths += [*directions.read(update)[0, chosen]]
        noise.append(np.sqrt(np.mean(update**2)))
    spread = max(np.std(lengths, ddof=1), np.mean(noise))
    return _Effect(float(np.mean(lengths)), float(spread / math.sqrt(len(lengths))))


def _sign_game(lineup: Lineup, directions: Directions) -> SignGame | None:
    games = (judge.game for judge, _ in lineup.shares)
    return next((e for e in games if isinstance(e, SignGame) and e.directions is directions), None)


def _is_weak_spot(weak: Directions, subject: Subject, lineup: Lineup, failed: list[Game]) -> bool:
    """Less noise is no fault where the signal is smaller too, as under a lower learning rate."""
    own, usual = _sign_game(lineup, weak), _sign_game(lineup, subject.families[0])
    if not any(each.directions is weak for each in failed):
        return False
    return (
        own.strength(-_SURELY) > CLEARLY * usual.strength(0) if own and usual else len(failed) == 1
    )


def _keeps_its_bound(game: SignGame | None) -> bool:
    """Whether its canaries weigh what is stated. Clipping by layer, done rightly, makes them lighter."""
    if game is None:
        return False
    for _ in range(2 * _CALLS):
        game.play()
    return game.strength(-3) <= 1 <= game.strength(3) / 0.95


def causes(
    subject: Subject, noise: Noise, lineup: Lineup, failed: list[Game], claim: Claim
) -> list[str]:
    """Only what an experiment showed."""
    if noise.repeats_in:
        return [f"The same noise is used again from {noise.repeats_in} to {noise.repeats_in}."]
    if noise.weakness and _is_weak_spot(noise.weakness.directions, subject, lineup, failed):
        return [noise.weakness.cause]
    family = subject.families[0]
    usual = _effect(subject, family)
    if _effect(subject, family, gain=100).exceeds(usual, 10):
        return ["A far larger gradient moves the update far more, so clipping is missing."]
    # An optimiser such as Adam would give the next two signs by itself.
    if not (noise.is_gaussian and claim.mechanism):
        return []
    if (
        subject.is_probe
        and usual.exceeds(single := _effect(subject, subject.families[1]), CLEARLY)
        and _keeps_its_bound(_sign_game(lineup, subject.families[1]))
    ):
        return [
            "A gradient on a single weight is held to the clip norm, and one that is spread out"
            f" gets about {usual.mean / single.mean:.2g} times as far. So it is clipped by layer"
            " or by weight, and not as a whole."
        ]
    if lineup.watches_steps and _effect(subject, family, alone=True).exceeds(usual, 2):
        return [
            "A record gets much further alone than among others, so clipping is done after averaging."
        ]
    return []
