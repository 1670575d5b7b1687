"""What an attack on one sensitive column found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context
from fldp_audit.findings.recovery import COLUMNS, RecoveryFinding
from fldp_audit.presentation.blocks import Block, Heading, Paragraph, Table


@dataclass(frozen=True, kw_only=True)
class AttributeFinding(RecoveryFinding):
    family: Literal["attribute"] = tag("attribute")
    column: str
    values: int  # among which the attack chose
    commonest: float  # the share of the commonest of them

    @classmethod
    def _results(cls, findings: Sequence[Self], title: str | None = None) -> Iterator[Block]:
        rows = [[each.column, each.observer, *each.cells()] for each in findings]
        yield Table(["Column", "Observer", *COLUMNS], rows, 2, title)
        for each in (each for each in findings if each.beyond_allowed):
            yield Paragraph(
                f"{each.column}, by the {each.observer}: {each.beyond_allowed}", small=True
            )

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        yield from cls._results(findings, "Attribute inference on real rows")

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("Real rows: attribute inference")
        yield Paragraph(
            "The attacker knew all of a row but one column, and guessed that column. Success is the"
            " share of training rows that it got right. The baseline is its share of held-out rows:"
            " what the other columns tell of anyone, which no guarantee limits. Only the gap between"
            " the two comes from being in the data. A number counts as right within its quarter of the rows."
        )
        yield from cls._results(findings)
