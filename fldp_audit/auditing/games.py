"""What every attack family is to the referee."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

from torch import Tensor

from fldp_audit.auditing.cost import Cost
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.engine import Trainer
from fldp_audit.engine.workers import Workers
from fldp_audit.findings import AnyFinding, Check
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.study import OBSERVERS, AuditOptions, Observer


class Skipped(Exception):
    """A game that cannot be played on this run. The message says why."""


@dataclass(frozen=True)
class PublicRun:
    """A finished run as `shared/` has it. What a game finds from this alone may be published."""

    plan: Plan
    ledger: Ledger
    trainer: Trainer
    final: Tensor

    @cached_property
    def cost(self) -> Cost:
        return Cost.of(self.trainer)

    @property
    def has_claim(self) -> bool:
        return self.ledger.is_private


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """A part of the audit's work and of its one error budget."""

    seconds: float  # of work, as `Cost` counts it
    deadline: float  # on the monotonic clock, and infinite without --audit-seconds
    grace: float
    alpha: float  # the chance that any bound shown is too high
    false_alarm_rate: float  # the chance that honest training is called a violation
    workers: Workers
    progress: Progress

    def __getstate__(self) -> dict[str, Any]:
        """On a worker of a cluster, which has another clock and shows no progress."""
        left = self.deadline - time.monotonic()
        return vars(self) | {"deadline": left, "workers": Workers(), "progress": quiet}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, deadline=time.monotonic() + state["deadline"])

    @property
    def is_over(self) -> bool:
        """Then a game does no more than the least that gives a finding."""
        return time.monotonic() > self.deadline

    @property
    def is_long_over(self) -> bool:
        """Then it gives up."""
        return time.monotonic() > self.deadline + self.grace

    def part(self, fraction: float) -> Self:
        return replace(
            self,
            seconds=fraction * self.seconds,
            alpha=fraction * self.alpha,
            false_alarm_rate=fraction * self.false_alarm_rate,
        )


@dataclass
class Result:
    findings: list[AnyFinding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    private_files: dict[str, str] = field(default_factory=dict)  # by name

    def add(self, other: "Result") -> None:
        self.findings += other.findings
        self.checks += other.checks
        self.skipped += other.skipped
        self.private_files |= other.private_files


Run = TypeVar("Run", bound=PublicRun)


class Game(ABC, Generic[Run]):
    """Its type of run says what it needs. The fractions are relative to those of the other games."""

    family: ClassVar[str]
    time_fraction: ClassVar[float]
    alpha_fraction: ClassVar[float] = 0.0  # none for a game that shows no bound and accuses nobody

    def __init__(self, options: AuditOptions) -> None:
        self.options = options
        self.observers: tuple[Observer, ...] = tuple(
            each for each in OBSERVERS if each in options.observer or not options.observer
        )

    @property
    def names(self) -> list[str]:
        """What `--attack` may say to ask for this game, or a part of it."""
        return [self.family]

    @property
    def is_requested(self) -> bool:
        return not self.options.attack or bool(set(self.names) & set(self.options.attack))

    @abstractmethod
    def play(self, run: Run, allowance: Allowance) -> Result:
        """May raise `Skipped`."""
