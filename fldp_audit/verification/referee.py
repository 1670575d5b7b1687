"""One audit of a function: the checks, then the games, then the verdict."""

import math
from dataclasses import replace

import numpy as np

from fldp_audit.common.progress import Progress
from fldp_audit.common.user_code import Reloader
from fldp_audit.findings import CONFIDENCE, Check
from fldp_audit.verification import diagnosis
from fldp_audit.verification.bare import BareValues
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
_NAMED = 4
_TASK = "Calling the function"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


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
        subject.on_call = self._on_call

    def _on_call(self, call: Call) -> None:
        if self._claim.unit == "record":
            self._log.add(call)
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

    def _check_values(self) -> None:
        claim, found, unit = self._claim, self._found, self._claim.unit
        values = BareValues(self._subject, group_of(self._subject, claim), claim.epsilon)
        exposed = values.find(lambda: self._clock.is_within(0.6))
        if exposed.bare:
            summary = (
                f"One {unit} shows in {_listed(exposed.bare)}, with no noise that could hide it."
            )
            found.checks.append(Check("bare-values", False, summary))
        elif exposed.unsettled:
            found.to_settle.append(
                f"The {unit}s show in {_listed(exposed.unsettled)}, where no noise was"
                " seen. Add noise to that, or do not send it."
            )
        else:
            summary = f"No {unit} shows without noise in anything that is sent."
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

    def _play(self) -> None:
        claim, subject, found = self._claim, self._subject, self._found
        noise = Noise.of(subject, int(0.05 * self._clock.calls_left()))
        match = Match(subject, claim, noise, self._log, self._clock, self._risks)
        standings = match.play(self._evidence.must_detect)
        found.findings.extend(match.findings(standings))
        self._evidence.take([standing for _, standing in standings])
        self._evidence.rounds_seen = claim.rounds if claim.mechanism else match.lineup.rounds_seen
        failed = [judge.game for judge, each in standings if each.refutation or each.differences]
        if noise.weakness and any(e.directions is noise.weakness.directions for e in failed):
            found.causes.append(noise.weakness.cause)
        elif failed:
            each_unit = bool(claim.mechanism) and match.lineup.watches_steps
            found.causes.extend(diagnosis.causes(subject, noise, should_clip_each_unit=each_unit))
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
        replay = None if obstacle else Replay(subject, reload)
        if replay and (check := replay.check()):
            found.checks.append(check)
        if found.problems:
            return
        self._check_values()
        if found.problems and replay and replay.noise_is_fixed:
            found.causes.append(FIXED_NOISE)
        if found.problems or obstacle:
            return
        self._play()
        if isinstance(subject, Client) and subject.is_probe and (note := batch_norm_note(subject)):
            found.notes.append(note)

    def conduct(self, reload: Reloader | None) -> Verification:
        """Guarantee: see `fldp_audit.verify`."""
        self._examine(reload)
        self._progress(_TASK, self._clock.seconds, self._clock.seconds, "")
        return replace(
            conclude(self._evidence),
            claim=self._claim.describe(),
            measured_on=self._subject.description,
            calls=self._subject.calls,
            seconds=self._clock.elapsed(),
        )
