"""What an attack on a site's properties found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context, Finding
from fldp_audit.presentation.blocks import Block, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent, rounded_up


@dataclass(frozen=True)
class PropertyLeak:
    group: str
    low: float
    high: float
    share_error: float  # the mean absolute error of the estimated share
    share_error_by_chance: float
    onset_accuracy: float | None  # of naming the round in which the group appeared
    onset_chance: float | None
    auc_allowed: float | None  # only a guarantee for whole clients limits it

    def cells(self) -> list[str]:
        error = (
            f"{100 * self.share_error:.1f} points (chance {100 * self.share_error_by_chance:.0f})"
        )
        onset = "–"
        if self.onset_accuracy is not None:
            onset = f"{self.onset_accuracy:.0%} (chance {self.onset_chance:.0%})"
        allowed = "no limit" if self.auc_allowed is None else rounded_up(self.auc_allowed, 2)
        return [allowed, error, onset]


@dataclass(frozen=True, kw_only=True)
class PropertyFinding(Finding):
    family: Literal["property"] = tag("property")
    property: PropertyLeak

    on_real_rows = True

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        rows = [
            [e.property.group, e.observer, f"{e.auc:.3f}", percent(e.tpr_at_1pct_fpr)]
            for e in findings
        ]
        header = ["Group", "Observer", "AUC", "TPR at 1% FPR"]
        yield Table(header, rows, 2, "Property inference on real rows")
        yield Paragraph(findings[0].summary, small=True)

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("Sites: property inference")
        yield Paragraph(
            f"The {findings[0].observer} tried to learn one group's share of a site's data."
            f" {findings[0].summary}"
        )
        yield Table(
            [
                "Observer",
                "AUC, low or high",
                "Allowed",
                "Error of the share",
                "Round of arrival found",
            ],
            [[each.observer, each.auc_text, *each.property.cells()] for each in findings],
        )
