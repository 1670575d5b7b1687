"""What the findings of attacks that read values back have in common."""

import math
from dataclasses import dataclass
from typing import Literal

from fldp_audit.findings.base import Finding, Interval
from fldp_audit.findings.limits import beyond_limit
from fldp_audit.presentation.rounding import percent

_FEWEST_TO_JUDGE = 10


@dataclass(frozen=True, kw_only=True)
class RecoveryFinding(Finding):
    """All are shares from 0 to 1. `baseline` is the same attack's success where nothing can leak."""

    success: float
    success_interval: Interval  # at 95%
    baseline: float
    allowed: float  # by the guarantee, at the baseline's upper limit; 1 where there is none
    baseline_limit: float
    gain_interval: Interval  # of the success less the baseline, at 95%

    on_real_rows = True

    @property
    def is_chance(self) -> bool:
        """Whether luck could explain all that the attack got beyond its baseline."""
        return self.gain_interval[0] <= 0

    @property
    def strength(self) -> tuple[float, float]:
        return not self.is_chance, self.success - self.baseline

    @property
    def result(self) -> Literal["a leak", "chance", "too few rows"]:
        if not self.is_chance:
            return "a leak"
        return "too few rows" if self.trials < _FEWEST_TO_JUDGE else "chance"

    @property
    def likely(self) -> str:
        """The success's interval, rounded outwards."""
        low, high = self.success_interval
        return f"{math.floor(100 * low)}–{math.ceil(100 * high)}%"

    @property
    def beyond_allowed(self) -> str:
        """Sentences on a success that is above what is allowed, or nothing."""
        meaning = beyond_limit(self.success, self.success_interval[0], self.allowed)
        return (
            meaning and f"The success is {percent(self.success)} (likely {self.likely}). {meaning}."
        )

    def cells(self) -> list[str]:
        return [
            f"{percent(self.success)} ({self.likely})",
            percent(self.baseline),
            "no limit" if self.allowed == 1 else percent(self.allowed, up=True),
            self.result,
        ]


COLUMNS = ["Success (likely)", "Baseline", "Allowed", "Result"]
