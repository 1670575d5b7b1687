"""Playing the games in turn until the evidence is in, or the time is up."""

from fldp_audit.findings import CanaryFinding
from fldp_audit.verification.batches import BatchLog, Observed
from fldp_audit.verification.claim import Claim
from fldp_audit.verification.clock import Clock
from fldp_audit.verification.judging import Risks, SecretsJudge, SignJudge, Standing
from fldp_audit.verification.lineup import Judge, Lineup, implied_mechanism
from fldp_audit.verification.noise import Noise
from fldp_audit.verification.subject import Subject

Standings = list[tuple[Judge, Standing]]

# The shortfall of noise at which an audit that has found nothing stops: for many canaries, and for few.
_SHARP_AIM, _AIM = 0.05, 0.15
_PRECISION = 0.75  # of a shortfall that is caught 19 times in 20
_FIRST_LOOK, _BETWEEN_LOOKS = 12, 1.3
_SHARPENING_CALLS, _SHARPENING_FRACTION = 40, 0.1  # at most; the fraction is of the calls left
_WEAKENED = 0.6  # of the stated strength, below which canaries are also played alone
_FIRST_GAME = 0.6  # about its share of the calls
_WORTH_WAITING = 0.1  # of the time, for a game's first runs


def _refutes(standings: Standings) -> bool:
    return any(standing.refutation for _, standing in standings)


class Match:
    def __init__(
        self,
        subject: Subject,
        claim: Claim,
        noise: Noise,
        log: BatchLog,
        clock: Clock,
        risks: Risks,
    ) -> None:
        self._subject, self._claim, self._log = subject, claim, log
        self._clock, self._risks = clock, risks
        self.lineup = lineup = Lineup(subject, claim, noise, risks, clock.calls_left())
        self._mechanism = claim.mechanism
        if not claim.mechanism and lineup.watches_steps and noise.is_gaussian_in_each_step:
            self._mechanism = implied_mechanism(claim, log, risks.false_alarm_rate)
        if self._mechanism:
            lineup.add_signs(self._mechanism)
        # The less is known of the mechanism, the more calls go to the games that assume nothing.
        lineup.add_secrets(0.25 if claim.mechanism else 0.6 if self._mechanism else 1)

    @property
    def sees_batches(self) -> bool:
        return self.lineup.watches_steps and bool(self._log.steps)

    def _observed(self, alpha: float) -> Observed | None:
        if self._mechanism and self.sees_batches:
            return self._log.observed(self._mechanism, alpha)
        return None

    def _standings(self) -> Standings:
        observed = self._observed(self._risks.false_alarm_rate)
        return [
            (judge, judge.standing(observed) if isinstance(judge, SignJudge) else judge.standing())
            for judge, _ in self.lineup.shares
        ]

    def findings(self, standings: Standings) -> list[CanaryFinding]:
        observed = self._observed(self._risks.alpha)
        findings = (
            judge.finding(standing, observed)
            if isinstance(judge, SignJudge)
            else judge.finding(standing)
            for judge, standing in standings
        )
        return [each for each in findings if each]

    def _awaits(self, judge: Judge, standing: Standing) -> bool:
        """Whether this game is about to find something, or has not yet had its turn."""
        if not isinstance(judge, SecretsJudge):
            unseen = self._claim.rounds - self.lineup.rounds_seen
            return bool(standing.suspicion) or 0 < unseen < self._clock.calls_left() * _FIRST_GAME
        all_calls = self._clock.calls + self._clock.calls_left()
        is_worth_it = judge.game.calls < _WORTH_WAITING * all_calls / len(self.lineup.shares)
        return bool(standing.suspicion) or (is_worth_it and len(judge.game.finished) < 2)

    def _has_said_enough(self, judge: Judge, standing: Standing) -> bool:
        is_sharp = (
            isinstance(judge, SignJudge) and self._subject.is_probe and judge.game.canaries > 1
        )
        is_precise = standing.precision <= _PRECISION * (_SHARP_AIM if is_sharp else _AIM)
        is_inside = standing.is_well_inside and not self._claim.mechanism
        return judge.game.name in self.lineup.decisive and (is_precise or is_inside)

    def _is_settled(self, standings: Standings, must_detect: float | None) -> bool:
        if any(self._awaits(*each) for each in standings):
            return False
        if not any(self._has_said_enough(*each) for each in standings):
            return False
        if must_detect is None or any(standing.differences for _, standing in standings):
            return True
        return any(
            (e.detectable_noise_shortfall or 1) <= must_detect for e in self.findings(standings)
        )

    def _sharpened(self, standings: Standings) -> Standings:
        """The first bound is barely past the claim. A few more calls say by how much, and where."""
        games = [next(judge.game for judge, standing in standings if standing.refutation)]
        games += [judge.game for judge, _ in standings if judge.game.name == "weak-directions"]
        for _ in range(
            min(_SHARPENING_CALLS, int(_SHARPENING_FRACTION * self._clock.calls_left()))
        ):
            for game in games:
                game.play()
        return later if _refutes(later := self._standings()) else standings

    def play(self, must_detect: float | None) -> Standings:
        played, next_look, stated = 0, float(_FIRST_LOOK), self._claim.mechanism
        while True:
            self.lineup.next().game.play()
            played += 1
            is_over = not self._clock.is_within(1) and played >= len(self.lineup.shares)
            if played < next_look and not is_over:
                continue
            next_look *= _BETWEEN_LOOKS
            if _refutes(standings := self._standings()):
                return self._sharpened(standings)
            if is_over:
                return standings
            if stated and self.lineup.is_weakened(_WEAKENED):
                self.lineup.add_lone_signs(stated)
                stated = None
            elif self._is_settled(standings, must_detect):
                return standings
