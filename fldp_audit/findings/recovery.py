"""What the findings of attacks that read values back have in common."""

from dataclasses import dataclass

from fldp_audit.findings.base import Finding, Interval
from fldp_audit.presentation.rounding import percent


@dataclass(frozen=True, kw_only=True)
class RecoveryFinding(Finding):
    """All are shares from 0 to 1. `baseline` is the same attack's success where nothing can leak."""

    success: float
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

    def cells(self) -> list[str]:
        return [
            percent(self.success),
            percent(self.baseline),
            "no limit" if self.allowed == 1 else percent(self.allowed, up=True),
            "chance" if self.is_chance else "a leak",
        ]


COLUMNS = ["Success", "Baseline", "Allowed", "Result"]
