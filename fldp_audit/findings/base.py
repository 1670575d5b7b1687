"""What the findings of every attack family have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from fldp_audit.presentation.blocks import Block
from fldp_audit.study import Observer

Interval = tuple[float, float]


@dataclass(frozen=True)
class Roc:
    fpr: list[float]
    tpr: list[float]


@dataclass(frozen=True)
class Check:
    """A direct test of one part of the mechanism."""

    name: str
    passed: bool
    summary: str
    detectable_noise_shortfall: float | None = None
    of_real_run: bool = False  # else it was made afterwards, on made-up records


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a report tells a family about the rest of the run."""

    allowed_roc: Roc | None
    trusted: tuple[Observer, ...]
    checks: list[Check]
    confidence: float
    false_alarm_rate: float
    with_figures: bool


@dataclass(frozen=True, kw_only=True)
class Finding(ABC):
    """A subclass adds its `family`, its own details, and how they are shown."""

    attack: str
    observer: Observer
    client: str | None = None
    summary: str
    violation: bool = False
    trials: int = 0
    auc: float | None = None
    auc_interval: Interval | None = None
    tpr_at_1pct_fpr: float | None = None
    claimed_epsilon: float | None = None
    epsilon_lower_bound: float | None = None  # holds for any mechanism
    epsilon_mechanism_bound: float | None = None  # holds under the family's assumption
    detectable_noise_shortfall: float | None = None
    roc: Roc | None = None

    on_real_rows: ClassVar[bool]  # then it is confidential, and cannot affect the verdict

    @property
    def strength(self) -> tuple[float, float]:
        """By which attacks are ranked."""
        return self.tpr_at_1pct_fpr or 0, self.auc or 0

    @property
    def auc_text(self) -> str:
        low, high = self.auc_interval or (0, 1)
        return f"{self.auc:.2f} ({low:.2f}–{high:.2f})"

    @classmethod
    @abstractmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]: ...

    @classmethod
    @abstractmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]: ...
