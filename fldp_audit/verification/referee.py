"""One audit of a function: the checks, then the games, then the verdict."""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.common.progress import Progress
from fldp_audit.common.user_code import Reloader
from fldp_audit.findings import CONFIDENCE, Check
from fldp_audit.presentation.plain_text import listed
from fldp_audit.verification import diagnosis
from fldp_audit.verification.bare import LEAST_TRIALS, BareValues
from fldp_audit.verification.batch_norm import batch_norm_note
from fldp_audit.verification.batches import BatchLog
from fldp_audit.verification.claim import Claim, check_accounting
from fldp_audit.verification.client import Client
from fldp_audit.verification.clock import Clock
from fldp_audit.verification.judging import Risks
from fldp_audit.verification.lineup import MOST_GAMES, group_of
from fldp_audit.verification.match import Match
from fldp_audit.verification.noise import Noise
from fldp_audit.verification.replay import FIXED_NOISE, Replay
from fldp_audit.verification.result import Verification
from fldp_audit.verification.subject import Call, Subject
from fldp_audit.verification.verdict import Evidence, conclude

# A game has two tests and two bounds. The batches and the checks get a part each.
_PARTS = 2 * MOST_GAMES + 2
_NAMED = 4  # values, in one message
# Fractions of the time: for the look at the noise, and by which each check of values must end.
_FOR_NOISE, _FOR_FIRST_VALUES, _OVERTIME = 0.05, 0.6, 1.25
_TASK = "Calling the function"


class Referee:
    def __init__(
        self,
        subject: Subject,
        claim: Claim,
        seconds: float,
        false_alarm_rate: float,
        must_detect: float | None,
        progress: Progress,
    ) -> None:
        self._subject, self._claim, self._progress = subject, claim, progress
        self._risks = Risks(false_alarm_rate / _PARTS, (1 - CONFIDENCE) / _PARTS)
        self._found = Verification(false_alarm_rate=false_alarm_rate)
        self._evidence = Evidence(claim, seconds, must_detect, self._found)
        labels = subject.rows.labels.numpy() if isinstance(subject, Client) else np.zeros(1)
        self._log = BatchLog(np.unique(labels.ravel(), return_inverse=True)[1])
        self._clock = Clock(subject, seconds)
        self._first_round: BareValues | None = None
        self._later_values: dict[str, int] = {}  # with the round in which each first stood out
        self._noise_is_fixed = False
        subject.on_call = self._on_call

    def _on_call(self, call: Call, round: int) -> None:
        if self._claim.unit == "record":
            self._log.add(call)
        for name in self._first_round.is_new(call) if self._first_round and round else ():
            self._later_values.setdefault(name, round)
        clock = self._clock
        self._progress(_TASK, min(clock.elapsed(), clock.seconds), clock.seconds, "")

    def _check_statement(self) -> None:
        if mechanism := self._claim.mechanism:
            check, advice = check_accounting(self._claim, mechanism)
            self._found.checks.append(check)
            self._found.to_settle.extend([advice] if advice else [])
            if mechanism.scheme.count_noise_multiplier:
                self._found.notes.append(
                    "The noise on the count of adaptive clipping was taken as stated, and not measured."
                )

    def _check_noise(self, reload: Reloader | None) -> None:
        replay = Replay(self._subject, reload)
        self._noise_is_fixed = replay.noise_is_fixed
        if check := replay.check():
            self._found.checks.append(check)
        if replay.sent_seeds:
            self._found.to_settle.append(
                f"A generator's seed is sent in {listed(sorted(replay.sent_seeds), _NAMED)}, so the"
                " server can repeat its draws. Do not send it."
            )

    def _check_values(self, round: int, share_of_time: float) -> BareValues:
        claim, found, unit = self._claim, self._found, self._claim.unit
        group = group_of(self._subject, claim)
        # Over all the rounds that may be checked, these shares add up to one part.
        alpha = self._risks.false_alarm_rate / ((round + 1) * (round + 2))
        values = BareValues(self._subject, group, claim.epsilon, alpha, round)
        exposed = values.find(lambda: self._clock.is_within(share_of_time))
        if exposed.bare:
            summary = f"One {unit} shows in {listed(exposed.bare, _NAMED)}, with no noise that could hide it."
            found.checks.append(Check("bare-values", False, summary))
        elif exposed.unsettled:
            found.to_settle.append(
                f"The {unit}s show in {listed(exposed.unsettled, _NAMED)}, where no noise was"
                " seen. Add noise to that, or do not send it."
            )
        elif not round:
            summary = f"No {unit} shows without noise in anything that the first round sends."
            found.checks.append(Check("bare-values", True, summary))
        for name, shift in exposed.noisy.items():
            (found.differences if claim.mechanism else found.notes).append(
                f"Beside the weights, {name} depends on the records. It has noise, and one {unit}"
                f" moves it by about {shift:.2g} deviations in each round. The games do not count"
                " its cost."
            )
            if shift * math.sqrt(claim.rounds) > claim.allowed_shift:
                found.to_settle.append(
                    f"Alone, {name} seems to cost more than the claim. Add more noise to it, or do"
                    " not send it."
                )
        return values

    def _check_later_values(self) -> None:
        """The games' runs showed which values come only in later rounds."""
        later, self._first_round = self._later_values, None
        for round in sorted(set(later.values())):
            seconds = LEAST_TRIALS * (round + 1) * self._clock.elapsed() / self._clock.calls
            if self._clock.elapsed() + seconds > _OVERTIME * self._clock.seconds:
                names = [name for name in later if later[name] == round]
                self._found.to_settle.append(
                    f"There was no time to examine {listed(names, _NAMED)}, which first changed in round"
                    f" {round + 1:,}. Give it more time."
                )
            elif not self._found.problems:
                self._check_values(round, _OVERTIME)

    def _play(self) -> None:
        claim, subject, found = self._claim, self._subject, self._found
        noise = Noise.of(subject, int(_FOR_NOISE * self._clock.calls_left()))
        match = Match(subject, claim, noise, self._log, self._clock, self._risks)
        standings = match.play(self._evidence.must_detect)
        found.findings.extend(match.findings(standings))
        self._evidence.take([standing for _, standing in standings])
        self._evidence.rounds_seen = seen = match.lineup.rounds_seen
        failed = [judge.game for judge, each in standings if each.refutation or each.differences]
        if claim.mechanism and seen < claim.rounds and not (subject.keywords or failed):
            self._evidence.rounds_seen = claim.rounds
            found.notes.append(
                f"The time allowed {seen:,} of the {claim.rounds:,} rounds. The function is not"
                " told its round, so the others were taken to be like them."
            )
        if failed:
            found.causes.extend(diagnosis.causes(subject, noise, match.lineup, failed, claim))
        if claim.mechanism and claim.mechanism.sample_rate < 1 and not match.sees_batches:
            found.notes.append(
                "The batches could not be seen, so the stated sampling was assumed and not examined."
            )

    def _examine(self, reload: Reloader | None) -> None:
        subject, found = self._subject, self._found
        self._check_statement()
        if found.problems:
            return
        subject.try_blank()
        self._evidence.obstacle = obstacle = subject.find_polarity()
        if not obstacle:
            self._check_noise(reload)
        if found.problems and not subject.may_send_other_weights:
            return
        self._first_round = self._check_values(0, _FOR_FIRST_VALUES)
        if found.problems and self._noise_is_fixed:
            found.causes.append(FIXED_NOISE)
        if found.problems or obstacle:
            return
        if isinstance(subject, Client) and subject.mixes_records():
            found.to_settle.append(
                "A record reaches the model changed when other records change, as with scaling by"
                " their own statistics. The games do not count that leak. Use public statistics."
            )
        self._play()
        self._check_later_values()
        if isinstance(subject, Client) and subject.is_probe and (note := batch_norm_note(subject)):
            found.notes.append(note)

    def conduct(self, reload: Reloader | None) -> Verification:
        """Guarantee: see `fldp_audit.verify`."""
        self._examine(reload)
        self._evidence.seconds = max(self._clock.seconds, self._clock.elapsed())
        self._evidence.may_send_other_weights = self._subject.may_send_other_weights
        self._progress(_TASK, self._clock.seconds, self._clock.seconds, "")
        return replace(
            conclude(self._evidence),
            claim=self._claim.describe(),
            measured_on=self._subject.description,
            calls=self._subject.calls,
            seconds=self._clock.elapsed(),
        )
