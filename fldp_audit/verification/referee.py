"""One audit of a function: the checks, then the games until the evidence is in, then the verdict."""

import math
import time
from dataclasses import replace

import numpy as np

from fldp_audit.common.progress import Progress
from fldp_audit.common.user_code import Reloader
from fldp_audit.findings import CONFIDENCE, CanaryFinding, Check
from fldp_audit.verification import diagnosis
from fldp_audit.verification.bare import BareValues
from fldp_audit.verification.batch_norm import batch_norm_note
from fldp_audit.verification.batches import BatchLog, Observed
from fldp_audit.verification.claim import Claim, check_accounting
from fldp_audit.verification.client import Client
from fldp_audit.verification.judging import Risks, SecretsJudge, SignJudge, Standing
from fldp_audit.verification.lineup import MOST_GAMES, Judge, Lineup, implied_mechanism
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.noise import Noise
from fldp_audit.verification.replay import check_noise
from fldp_audit.verification.result import Verification
from fldp_audit.verification.subject import Call, Subject
from fldp_audit.verification.verdict import Evidence, conclude

# A game has two tests and two bounds. The batches and the checks get a part each.
_PARTS = 2 * MOST_GAMES + 2
# The shortfall of noise at which an audit that has found nothing stops.
_AIM_WITH_MECHANISM, _AIM = 0.05, 0.15
_PRECISION = 0.75  # of a shortfall that is caught 19 times in 20
_FIRST_LOOK, _BETWEEN_LOOKS = 12, 1.3
_SHARPENING_CALLS = 40
_WEAKENED = 0.6
_NAMED = 4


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
        self._subject, self._claim, self._seconds = subject, claim, seconds
        self._must_detect, self._progress = must_detect, progress
        self._risks = Risks(false_alarm_rate / _PARTS, (1 - CONFIDENCE) / _PARTS)
        self._evidence = Evidence(
            claim, seconds, must_detect, Verification(false_alarm_rate=false_alarm_rate)
        )
        labels = (
            subject.rows.labels.flatten().numpy() if isinstance(subject, Client) else np.zeros(1)
        )
        self._log = BatchLog(np.unique(labels, return_inverse=True)[1])
        self._started, self._calls_before = time.monotonic(), subject.calls
        subject.on_call = self._on_call

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def _on_call(self, call: Call) -> None:
        if self._claim.unit == "record":
            self._log.add(call)
        self._progress(
            "Calling the function", min(self.elapsed(), self._seconds), self._seconds, ""
        )

    def _affordable(self) -> float:
        """The calls that the rest of the time allows."""
        each = self.elapsed() / max(self._subject.calls - self._calls_before, 1)
        return max(self._seconds - self.elapsed(), 0) / max(each, 1e-6)

    def _check_values(self, group: int) -> None:
        claim, found = self._claim, self._evidence.found
        exposed = BareValues(self._subject, group, claim.epsilon).find(
            lambda: self.elapsed() < 0.6 * self._seconds
        )
        if exposed.bare:
            summary = (
                f"One {claim.unit} shows, with no noise to hide it, in {_listed(exposed.bare)}. So"
                " no epsilon holds."
            )
            found.checks.append(Check("bare-values", False, summary))
        elif exposed.unsettled:
            found.to_settle.append(
                f"Many {claim.unit}s together show in {_listed(exposed.unsettled)}, where no noise"
                " was seen. Add noise to"
                " that, or do not send it."
            )
        else:
            found.checks.append(
                Check(
                    "bare-values",
                    True,
                    f"No {claim.unit} shows without noise in anything that is sent.",
                )
            )
        for name, shift in exposed.noisy.items():
            fact = (
                f"Beside the weights, {name} depends on the records. It has noise, and one"
                f" {claim.unit} moves it by about"
                f" {shift:.2g} deviations in each round."
            )
            (found.differences if claim.mechanism else found.notes).append(
                f"{fact} The games do not count its cost."
            )
            if shift * math.sqrt(claim.rounds) > claim.allowed_shift:
                found.to_settle.append(
                    f"Alone, {name} seems to cost more than the claim. Add more noise to it, or do"
                    " not send it."
                )

    def _observed(
        self, mechanism: Mechanism | None, lineup: Lineup, alpha: float
    ) -> Observed | None:
        is_seen = mechanism and lineup.watches_steps and self._log.steps
        return self._log.observed(mechanism, alpha) if mechanism and is_seen else None

    def _standings(
        self, lineup: Lineup, mechanism: Mechanism | None
    ) -> list[tuple[Judge, Standing]]:
        observed = self._observed(mechanism, lineup, self._risks.alarm)
        return [
            (judge, judge.standing(observed) if isinstance(judge, SignJudge) else judge.standing())
            for judge, _ in lineup.shares
        ]

    def _findings(
        self, standings: list[tuple[Judge, Standing]], lineup: Lineup, mechanism: Mechanism | None
    ) -> list[CanaryFinding]:
        observed = self._observed(mechanism, lineup, self._risks.error)
        findings = (
            judge.finding(standing, observed)
            if isinstance(judge, SignJudge)
            else judge.finding(standing)
            for judge, standing in standings
        )
        return [each for each in findings if each]

    def _is_precise(self, standings: list[tuple[Judge, Standing]], lineup: Lineup) -> bool:
        """No game is about to find something, each has had its turn, and one has said all that is wanted."""
        for judge, standing in standings:
            is_early = isinstance(judge, SecretsJudge) and len(judge.game.finished) < 2 - bool(
                self._claim.mechanism
            )
            if standing.suspicion or (
                is_early and judge.game.calls < 0.02 * (self._affordable() + judge.game.calls) * 5
            ):
                return False
        for judge, standing in standings:
            is_sharp = (
                isinstance(judge, SignJudge) and self._subject.is_probe and judge.game.canaries > 1
            )
            aim = min(_AIM_WITH_MECHANISM if is_sharp else _AIM, self._must_detect or 1)
            if judge.game.name in lineup.decisive and (
                standing.precision <= _PRECISION * aim
                or (standing.is_well_inside and not self._claim.mechanism)
            ):
                return True
        return False

    def _sharpened(
        self, standings: list[tuple[Judge, Standing]], lineup: Lineup, mechanism: Mechanism | None
    ) -> list[tuple[Judge, Standing]]:
        """The first bound that refutes is barely past the claim. A few more calls say by how much."""
        game = next(judge.game for judge, standing in standings if standing.refutation)
        for _ in range(min(_SHARPENING_CALLS, int(0.1 * self._affordable()))):
            game.play()
        later = self._standings(lineup, mechanism)
        return later if any(standing.refutation for _, standing in later) else standings

    def _play(self, noise: Noise) -> None:
        claim, subject, evidence = self._claim, self._subject, self._evidence
        lineup = Lineup(subject, claim, noise, self._risks, self._affordable())
        mechanism = claim.mechanism
        if not mechanism and lineup.watches_steps and noise.is_gaussian_in_each_step:
            mechanism = implied_mechanism(claim, self._log, self._risks.alarm)
        if mechanism:
            lineup.add_signs(mechanism)
        lineup.add_secrets(0.25 if claim.mechanism else 0.6 if mechanism else 1)
        played, next_look, may_add = 0, float(_FIRST_LOOK), bool(claim.mechanism)
        while True:
            lineup.next().game.play()
            played += 1
            is_over = self.elapsed() >= self._seconds and played >= len(lineup.shares)
            if played < next_look and not is_over:
                continue
            next_look *= _BETWEEN_LOOKS
            standings = self._standings(lineup, mechanism)
            if is_over or any(standing.refutation for _, standing in standings):
                break
            if may_add and mechanism and lineup.is_weakened(_WEAKENED):
                lineup.add_lone_signs(mechanism)
                may_add = False
            elif self._is_precise(standings, lineup):
                powers = (
                    [
                        e.detectable_noise_shortfall
                        for e in self._findings(standings, lineup, mechanism)
                    ]
                    if self._must_detect
                    else []
                )
                if (
                    not self._must_detect
                    or min(filter(None, powers), default=1) <= self._must_detect
                ):
                    break
        if any(standing.refutation for _, standing in standings):
            standings = self._sharpened(standings, lineup, mechanism)
        evidence.found.findings.extend(self._findings(standings, lineup, mechanism))
        evidence.take(standing for _, standing in standings)
        evidence.rounds_seen = claim.rounds if claim.mechanism else lineup.rounds_seen
        if any(each.violation for each in evidence.found.findings) or evidence.found.differences:
            weak = noise.weakness and any(
                j.game.name.startswith("weak") and (s.refutation or s.differences)
                for j, s in standings
            )
            should_clip_each_unit = bool(claim.mechanism) and lineup.watches_steps
            evidence.found.causes.extend(
                [noise.weakness.cause]
                if weak and noise.weakness
                else diagnosis.causes(subject, noise, should_clip_each_unit=should_clip_each_unit)
            )
        if (
            claim.mechanism
            and claim.mechanism.sample_rate < 1
            and not self._observed(mechanism, lineup, 0.5)
        ):
            evidence.found.notes.append(
                "The batches could not be seen, so the stated sampling was assumed and not examined."
            )

    def _examine(self, reload: Reloader | None) -> None:
        claim, subject, found = self._claim, self._subject, self._evidence.found
        if claim.mechanism:
            check, advice = check_accounting(claim, claim.mechanism)
            found.checks.append(check)
            found.to_settle.extend([advice] if advice else [])
            if claim.mechanism.scheme.count_noise_multiplier:
                found.notes.append(
                    "The noise on the count of adaptive clipping was taken as stated, and not measured."
                )
        if found.problems:
            return
        subject.try_blank()
        self._evidence.obstacle = subject.find_polarity()
        if not self._evidence.obstacle:
            found.checks.append(check_noise(subject, reload))
        if not found.problems:
            is_whole = claim.unit == "client" and isinstance(subject, Client)
            self._check_values(
                subject.units if is_whole else min(claim.neighbours.group_size, subject.units)
            )
        if found.problems or self._evidence.obstacle:
            return
        self._play(Noise.of(subject, int(0.05 * self._affordable())))
        if isinstance(subject, Client) and subject.is_probe and (note := batch_norm_note(subject)):
            found.notes.append(note)

    def conduct(self, reload: Reloader | None = None) -> Verification:
        """Guarantee: see `verify`."""
        self._examine(reload)
        self._progress("Calling the function", self._seconds, self._seconds, "")
        return replace(
            conclude(self._evidence),
            claim=self._claim.describe(),
            measured_on=self._subject.description,
            calls=self._subject.calls,
            seconds=self.elapsed(),
        )
