"""Which games are played against a function, and what share of the calls each gets."""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.accountants import Scheme, limits
from fldp_audit.accountants.search import smallest_passing
from fldp_audit.verification.aggregator import Aggregator
from fldp_audit.verification.batches import BatchLog
from fldp_audit.verification.claim import Claim
from fldp_audit.verification.directions import Directions
from fldp_audit.verification.judging import Risks, SecretsJudge, SignJudge
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.noise import Noise
from fldp_audit.verification.probe import SECRET_SIZE
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.secrets_game import SecretsGame
from fldp_audit.verification.signs import SignGame
from fldp_audit.verification.subject import Run, Subject

Judge = SecretsJudge | SignJudge

MOST_GAMES = 12  # five of signs and seven of secrets
CLEARLY = 1.3  # the factor by which one canary must get further than another
_GROUP_SIGNAL = 1.0  # deviations over one round, at which a guess says most about the noise
_INTERFERENCE = 0.02  # the other canaries' part of what hides one, at the claimed leak
_MOST_SECRETS = 128


def _is_whole_client(subject: Subject, claim: Claim) -> bool:
    return claim.unit == "client" and not isinstance(subject, Aggregator)


def group_of(subject: Subject, claim: Claim) -> int:
    """How many of the subject's records or clients the claim protects together."""
    if _is_whole_client(subject, claim):
        return subject.units
    return min(claim.neighbours.group_size, subject.units)


def implied_mechanism(claim: Claim, log: BatchLog, alpha: float) -> Mechanism | None:
    """The steps and batches that were seen, with a noise that is just too little for the claim."""
    if not (claim.delta and len(set(log.steps)) == 1):
        return None
    seen = Mechanism(Scheme(), log.rate, log.steps[0], (1.0,))
    seen = replace(seen, scheme=Scheme(sampling=log.sampling(seen, alpha)[0]))
    if seen.scheme.sampling == "fixed" and claim.neighbours.group_size > 1:
        return None
    strength = smallest_passing(
        lambda each: 1 / max(claim.least_epsilon_of(seen.stronger(each)), 1e-12),
        1 / (claim.epsilon + 1e-6),
        guess=1.0,
        low=1e-4,
        high=5.0,
        tolerance=5e-3,
    )
    return seen.stronger(strength) if strength else None


class Lineup:
    """`calls` is about how many the time allows."""

    def __init__(
        self, subject: Subject, claim: Claim, noise: Noise, risks: Risks, calls: float
    ) -> None:
        self._subject, self._claim, self._noise = subject, claim, noise
        self._risks, self._calls = risks, calls
        self.is_whole_client = _is_whole_client(subject, claim)
        self.group = group_of(subject, claim)
        self.watches_steps = noise.is_in_each_step and claim.unit == "record"
        self.shares: list[tuple[Judge, float]] = []
        self.decisive = {"each-step", "whole-run", "one-canary"}  # their precision ends the audit

    def _add_secrets(
        self,
        name: str,
        directions: Directions | None,
        canaries: float,
        share: float,
        rounds: int | None = None,
        sizes: tuple[str, list[int]] | None = None,
    ) -> None:
        subject = self._subject
        if directions is None and not subject.is_probe:
            directions = subject.families[0]
            canaries = min(canaries, directions.most_at_once)
        game = SecretsGame(
            name,
            subject,
            directions,
            max(int(min(canaries, subject.units // self.group)), 1),
            self.group,
            rounds or int(np.clip(share * self._calls / 2, 1, self._claim.rounds)),
            np.arange(self.group if sizes else subject.units),
            sizes[1] if sizes else None,
        )
        setting = f" where one client {sizes[0]}" if sizes else ""
        judge = SecretsJudge(game, self._claim, self._risks, self._noise.is_gaussian, setting)
        self.shares.append((judge, share))

    def add_secrets(self, share: float) -> None:
        subject, claim = self._subject, self._claim
        shift = min(claim.allowed_shift if claim.delta else claim.epsilon, 1e3)
        signal_a_round = shift**2 / claim.rounds
        many = min(
            _INTERFERENCE * SECRET_SIZE / max(signal_a_round, 1e-9),
            _MOST_SECRETS,
            subject.units // self.group,
        )
        if many >= 2:
            self._add_secrets("whole-run", None, many, 0.3 * share)
        self._add_secrets("one-canary", None, 1, 0.5 * share)
        if claim.rounds > 1:
            self._add_secrets("first-round", None, 1, 0.05 * share, rounds=1)
        if subject.is_probe:
            self._add_secrets("one-weight-each", subject.families[1], many, 0.15 * share)
        if self._noise.weakness:
            weak = self._noise.weakness.directions
            self._add_secrets("weak-weights", weak, min(many, weak.count / 8), 0.2 * share)
        if isinstance(subject, Aggregator) and subject.units > self.group:
            for name, sizes in zip(
                ("largest-client", "smallest-client"), subject.uneven_sizes().items(), strict=True
            ):
                self._add_secrets(name, None, 1, 0.15, sizes=sizes)

    def _add_signs(
        self,
        name: str,
        mechanism: Mechanism,
        directions: Directions,
        share: float,
        *,
        alone: bool = False,
        opposed: bool = False,
    ) -> None:
        subject, units = self._subject, self._subject.units
        is_seen = self.watches_steps and mechanism.is_gaussian and not self._noise.repeats_in
        by_step = is_seen and not (subject.is_probe or alone)
        squares = mechanism.in_round(0) ** -2.0
        signal = mechanism.sample_rate * math.sqrt(squares.mean() if by_step else squares.sum())
        group = max(int(min(round(_GROUP_SIGNAL / signal), units // 8, limits.MAX_GROUP_SIZE)), 1)
        if opposed or (alone and mechanism.sample_rate == 1):
            group = 1
        canaries = (
            1 if alone or self.is_whole_client else min(units // group, directions.most_at_once)
        )
        game = SignGame(
            name,
            subject,
            mechanism,
            directions,
            canaries,
            1 if self.is_whole_client else group,
            self.watches_steps,
            noise_repeats=self._noise.repeats_in == "step",
            opposed=opposed,
            by_step=by_step,
            is_whole_client=self.is_whole_client,
        )
        is_stated = bool(self._claim.mechanism)
        judge = SignJudge(game, self._claim, self._risks, is_stated, self._noise.is_gaussian)
        self.shares.append((judge, share))

    def _strongest_faint(self) -> Directions | None:
        """Of the faint gradients in a user's model, one that gets clearly further than a large one."""
        subject, first = self._subject, np.zeros(1, np.int64)

        def effect(directions: Directions) -> float:
            call = subject.call(Run(), Deal(np.arange(subject.units)[None], directions.aims(first)))
            return float(directions.read(call.updates[:1])[0, 0] * subject.polarity[0])

        effects = [effect(each) for each in subject.families]
        best = int(np.argmax(effects))
        return subject.families[best] if effects[best] > CLEARLY * abs(effects[0]) else None

    def add_signs(self, mechanism: Mechanism) -> None:
        families = self._subject.families
        is_l1 = mechanism.scheme.noise == "laplace" or (
            not mechanism.is_gaussian and mechanism.scheme.norm != "l2"
        )
        if self._subject.is_probe and is_l1:
            families = families[::-1]  # under that norm a gradient on one weight gets furthest
        self._add_signs("each-step", mechanism, families[0], 0.6)
        if self._subject.is_probe:
            self._add_signs(families[1].name, mechanism, families[1], 0.15)
        elif len(families) > 1 and (faint := self._strongest_faint()):
            self._add_signs(faint.name, mechanism, faint, 0.5)
        if self._noise.weakness:
            self._add_signs("weak-directions", mechanism, self._noise.weakness.directions, 0.5)

    def add_lone_signs(self, mechanism: Mechanism) -> None:
        """For a function in which canaries weaken each other, as they do if they are clipped together."""
        family = self._subject.families[0]
        self.decisive = {"alone"}
        self._add_signs("alone", mechanism, family, 0.6, alone=True)
        if self.watches_steps and mechanism.is_gaussian:
            self._add_signs("opposed", mechanism, family, 0.6, alone=True, opposed=True)

    def is_weakened(self, strength: float) -> bool:
        """Whether the many canaries of the first game clearly have less than this of the stated strength."""
        game = self.shares[0][0].game
        assert isinstance(game, SignGame)
        return game.canaries > 1 and game.strength(3) < strength

    @property
    def rounds_seen(self) -> int:
        """The most rounds of one run that a game has judged."""
        games = (judge.game for judge, _ in self.shares)
        rounds = (
            e.calls if isinstance(e, SignGame) else e.rounds * bool(e.finished) for e in games
        )
        return min(max(rounds), self._claim.rounds)

    def next(self) -> Judge:
        return min(self.shares, key=lambda each: each[0].game.calls / each[1])[0]
