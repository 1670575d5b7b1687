"""Which games are played against a function, for how long, and at what risk of a false alarm."""

import math
import time
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from fldp_audit.accountants import SampledGaussian, limits
from fldp_audit.common.arrays import Floats
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.engine.threads import on_one_core
from fldp_audit.findings import CONFIDENCE, FALSE_ALARM_RATE, Audit, CanaryFinding, Check, conclude
from fldp_audit.verification import diagnosis, judging
from fldp_audit.verification.batches import BatchLog
from fldp_audit.verification.claim import Claim, check_accounting
from fldp_audit.verification.games import Played, Scorer, Table
from fldp_audit.verification.probe import DIRECTIONS, OUTPUTS, SHAPE, Basis
from fldp_audit.verification.scouting import Placement, exposed_records, weak_directions
from fldp_audit.verification.subject import Call, Subject, Update

_SECONDS = 40.0
# No more than this many tests are ever made, and bounds shown. Each gets an equal part of the error.
_TESTS, _BOUNDS = 12, 6
_ENOUGH_CANARIES = 150_000  # they show noise 2% short
_GROUP_SIGNAL = 1.2  # deviations over one round, at which a trial says most about the noise
_MOST_ROUNDS_IN_A_RUN = 1000
_BLANK_STEPS = 150
_OVERHEAD = 0.002  # seconds of our own work for each call


class _Examination:
    def __init__(
        self,
        update: Update,
        claim: Claim,
        seconds: float,
        false_alarm_rate: float,
        progress: Progress,
    ) -> None:
        self.claim, self.seconds, self.progress = claim, seconds, progress
        self.alarm, self.error = false_alarm_rate / _TESTS, (1 - CONFIDENCE) / _BOUNDS
        self.log = BatchLog(claim.records, claim.mechanism) if claim.mechanism else None
        self.table = Table(
            Subject(update, claim.records, claim.rounds, by_step=claim.steps_may_be_watched),
            self._on_call,
        )
        self.everyone = np.arange(claim.records)
        self.findings: list[CanaryFinding] = []
        self.checks: list[Check] = []
        self.table.blank_updates(3)  # to time it, once it has imported what it needs
        self.started = time.monotonic()

    def _on_call(self, call: Call) -> None:
        if self.log:
            self.log.add(call.gradient_steps, call.batches)
        self.progress(
            "Calling the function",
            min(time.monotonic() - self.started, self.seconds),
            self.seconds,
            "",
        )

    @property
    def is_settled(self) -> bool:
        return any(each.violation for each in self.findings) or not all(
            each.passed for each in self.checks
        )

    def calls(self, share: float, at_most: float) -> int:
        """As many as fit that share of the time. A verdict that is settled needs only a few more."""
        left = max(self.seconds - (time.monotonic() - self.started), 0.02 * self.seconds)
        fitting = min(share * self.seconds, left) / (self.table.subject.seconds_a_call + _OVERHEAD)
        return max(int(min(fitting, at_most) / (8 if self.is_settled else 1)), 1)

    def note(self, finding: CanaryFinding, cause: str | None) -> None:
        self.findings.append(
            replace(finding, summary=f"{finding.summary} {cause}")
            if finding.violation and cause
            else finding
        )

    def quiet_placement(self) -> tuple[Placement | None, bool]:
        """Canaries for the directions that lack noise, and whether there is any noise at all."""
        steps = (
            self.claim.mechanism.steps
            if self.claim.mechanism and self.claim.steps_may_be_watched
            else 1
        )
        blank = self.table.blank_updates(self.calls(0.05, math.ceil(_BLANK_STEPS / steps)))
        return weak_directions(blank, self.everyone), bool(blank.any())

    def test_buffers(self) -> None:
        played = Played()
        if not self.table.play_buffers(played):
            return
        for _ in range(self.calls(0.1, 30) if self.claim.mechanism else self.calls(0.4, 3000)):
            self.table.play_buffers(played)
        if self.claim.mechanism:
            finding = judging.against_mechanism(
                "buffers", played, self.claim, self.claim.mechanism, self.alarm
            )
        else:
            finding = judging.against_claim("buffers", played, self.claim, self.error, self.alarm)
        self.note(
            finding,
            "It trains a model with BatchNorm, whose running statistics carry the data past"
            " clipping and noise.",
        )

    def test_runs(
        self, name: str, placement: Placement, share: float, rounds: int, cause: str | None
    ) -> None:
        calls = self.calls(share, 4 * _ENOUGH_CANARIES * rounds / placement.canaries)
        rounds, played = min(rounds, calls), Played(placement)
        one_step = self.claim.mechanism and self.claim.mechanism.steps == 1
        score = (
            _likelihood(self.claim.mechanism, 1)
            if self.claim.mechanism and one_step
            else lambda seen: seen.sum(axis=0)
        )
        self.table.play_runs(played, calls // rounds, rounds, score)
        self.note(
            judging.against_claim(name, played, self.claim, self.error, self.alarm),
            cause or diagnosis.reused_noise(played),
        )

    def test_claim_alone(self) -> None:
        placement, has_noise = self.quiet_placement()
        cause = None if has_noise else "No noise is added."
        if placement:
            self.test_runs("weak-directions", placement, 0.4, 1, diagnosis.missing_noise(placement))
        self.test_buffers()
        self.test_runs("first-round", Placement("spread", self.everyone), 0.15, 1, cause)
        self.test_runs("single-weights", Placement("coordinates", self.everyone), 0.05, 1, cause)
        self.test_runs(
            "whole-run",
            Placement("spread", self.everyone),
            0.75,
            min(self.claim.rounds, _MOST_ROUNDS_IN_A_RUN),
            cause,
        )

    def play_steps(
        self, played: Played, mechanism: SampledGaussian, share: float, canaries: float
    ) -> Played:
        assert played.placement
        score = (
            _opposed(mechanism)
            if played.placement.opposed
            else _likelihood(mechanism, played.placement.group)
        )
        self.table.play_steps(
            played, self.calls(share, canaries / played.placement.canaries), score
        )
        return played

    def test_steps(
        self, name: str, placement: Placement, mechanism: SampledGaussian, share: float, cause: str
    ) -> None:
        played = self.play_steps(
            Played(placement),
            mechanism,
            share,
            min(_ENOUGH_CANARIES / 2, 4000 * placement.canaries),
        )
        self.note(judging.against_mechanism(name, played, self.claim, mechanism, self.alarm), cause)

    def _follow_up(
        self, mechanism: SampledGaussian, spread: Played, weak: Placement | None
    ) -> None:
        """Games for faults that touch only a few records or weights, or that weaken the usual signal."""
        assert self.log
        assert spread.placement
        usual = spread.placement
        if weak:
            self.test_steps(
                "weak-directions",
                replace(weak, group=usual.group),
                mechanism,
                0.2,
                diagnosis.missing_noise(weak),
            )
        self.test_buffers()
        # Every record that is no canary has label 0.
        rare = np.flatnonzero(np.unravel_index(np.arange(DIRECTIONS), SHAPE)[1])
        cause = "Sampling is not uniform: records of rare classes are used more often."
        self.test_steps(
            "rare-labels", replace(usual, directions=rare, most=OUTPUTS), mechanism, 0.05, cause
        )
        if diagnosis.strength(spread, mechanism) < 0.6 and not self.is_settled:
            cause = (
                "One record can turn the whole batch around, so clipping is done after averaging."
            )
            self.test_steps(
                "opposed", replace(usual, group=1, most=1, opposed=True), mechanism, 0.45, cause
            )
        self.play_steps(spread, mechanism, 0.5, _ENOUGH_CANARIES)
        shifts, trials = self.table.record_shifts
        exposed = exposed_records(np.maximum(self.log.excess_draws(), shifts / np.sqrt(trials + 1)))
        if len(exposed) and not self.is_settled:
            cause = (
                f"Sampling is not uniform: {len(exposed):,} of the records are used more often than"
                " the rest."
            )
            self.test_steps(
                "exposed-records",
                Placement("spread", exposed, min(usual.group, len(exposed))),
                mechanism,
                0.2,
                cause,
            )

    def test_mechanism(self, mechanism: SampledGaussian) -> None:
        assert self.log
        claim, group = self.claim, _group_size(mechanism, self.claim.records)
        self.checks.append(check_accounting(claim, mechanism))
        weak, has_noise = self.quiet_placement()
        # A first look settles gross faults quickly.
        bases: tuple[Basis, ...] = "coordinates", "spread"
        single, spread = (
            self.play_steps(
                Played(Placement(basis, self.everyone, group)),
                mechanism,
                0.06,
                _ENOUGH_CANARIES / 15,
            )
            for basis in bases
        )
        self.checks += self.log.checks(self.alarm)
        if not (
            self.is_settled
            or judging.against_mechanism("", spread, claim, mechanism, self.alarm).violation
        ):
            self._follow_up(mechanism, spread, weak)

        cause = (
            (None if has_noise else "No noise is added.")
            or diagnosis.reused_noise(spread)
            or (weak and diagnosis.missing_noise(weak))
            or diagnosis.too_strong(spread, single, mechanism, claim.records, self.log.rate)
        )
        main = judging.against_mechanism("each-step", spread, claim, mechanism, self.alarm)
        self.note(
            judging.with_mechanism_bound(main, spread, claim, mechanism, self.error, self.alarm),
            cause,
        )
        self.findings.insert(0, self.findings.pop())
        self.note(
            judging.against_mechanism("single-weights", single, claim, mechanism, self.alarm), cause
        )
        self.test_runs(
            "whole-run",
            Placement("spread", self.everyone),
            0.15,
            min(claim.rounds, _MOST_ROUNDS_IN_A_RUN),
            None,
        )


def _group_size(mechanism: SampledGaussian, records: int) -> int:
    per_record = mechanism.sample_rate * math.sqrt(mechanism.steps) / mechanism.noise_multiplier
    return max(
        int(min(round(_GROUP_SIGNAL / per_record), records // 8, 4 / mechanism.sample_rate)), 1
    )


def _likelihood(mechanism: SampledGaussian, group: int) -> Scorer:
    signal_for = cache(lambda steps_seen: judging.group_signal(mechanism, group, steps_seen))

    def score(standard: Floats) -> Floats:
        signal = signal_for(len(standard))
        return np.asarray(signal.log_ratio(standard * signal.noise).sum(axis=0))

    return score


def _opposed(mechanism: SampledGaussian) -> Scorer:
    """If the batch is clipped as a whole, the canary turns a shift of -1 into one of +1."""
    doubled = _likelihood(replace(mechanism, noise_multiplier=mechanism.noise_multiplier / 2), 1)
    return lambda standard: doubled(standard + 1 / mechanism.noise_multiplier)


def verify(
    update: Update,
    *,
    records: int,
    rounds: int,
    epsilon: float,
    delta: float,
    sample_rate: float | None = None,
    noise_multiplier: float | None = None,
    steps_per_round: int | None = None,
    seconds: float = _SECONDS,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    progress: Progress = quiet,
) -> Audit:
    """Audit `update(model, dataset, loss_fn)`, which trains `model` in place for one round.

    Guarantee: if `rounds` calls are (ε, δ)-DP for each record, and each is any post-processing of
    the stated mechanism (where one is stated), the verdict is `violation` with chance at most
    `false_alarm_rate`.
    """
    claim = Claim.of(
        records, rounds, epsilon, delta, sample_rate, noise_multiplier, steps_per_round
    )
    limits.check_range("time in seconds", seconds, 0.1, 1e6)
    limits.check_range("false-alarm rate", false_alarm_rate, 1e-12, 0.05)
    examination = _Examination(update, claim, seconds, false_alarm_rate, progress)
    with on_one_core(), threadpool_limits(1):  # the probe is tiny
        if claim.mechanism:
            examination.test_mechanism(claim.mechanism)
        else:
            examination.test_claim_alone()
    progress("Calling the function", seconds, seconds, "")
    found = Audit(
        findings=list(examination.findings),
        checks=examination.checks,
        false_alarm_rate=false_alarm_rate,
    )
    return conclude(found, has_claim=True)


def assert_private(
    update: Update,
    *,
    records: int,
    rounds: int,
    epsilon: float,
    delta: float,
    sample_rate: float | None = None,
    noise_multiplier: float | None = None,
    steps_per_round: int | None = None,
    seconds: float = _SECONDS,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    progress: Progress = quiet,
) -> Audit:
    """`verify` for a test suite. It also fails if the audit was too weak to say anything."""
    audit = verify(
        update,
        records=records,
        rounds=rounds,
        epsilon=epsilon,
        delta=delta,
        sample_rate=sample_rate,
        noise_multiplier=noise_multiplier,
        steps_per_round=steps_per_round,
        seconds=seconds,
        false_alarm_rate=false_alarm_rate,
        progress=progress,
    )
    if audit.verdict != "no-violation-found":
        raise AssertionError("\n".join([f"{audit.verdict}: {audit.summary}", *audit.problems]))
    return audit
