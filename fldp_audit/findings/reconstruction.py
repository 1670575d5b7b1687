"""What was read back from updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context
from fldp_audit.findings.recovery import COLUMNS, RecoveryFinding
from fldp_audit.presentation.blocks import Block, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent

_MOST_COLUMNS = 16
_ROWS_SHOWN = 2


@dataclass(frozen=True)
class Version:
    """A row as text, with which of its values are right, or an image as a PNG file in base 64."""

    cells: list[str]
    right: list[bool]
    image: str | None = None


@dataclass(frozen=True)
class Example:
    original: Version
    recovered: Version
    without_privacy: Version | None


@dataclass(frozen=True, kw_only=True)
class ReconstructionFinding(RecoveryFinding):
    """`success` is the share of a table's values, or else of whole records, that came back."""

    family: Literal["reconstruction"] = tag("reconstruction")
    is_active: bool
    source: str  # which updates were attacked, as a sentence
    whole: float  # the share of rows with every value right
    whole_baseline: float
    favours_members: bool  # by any measure, such as a blurred likeness that counts as no success
    labels_right: float | None  # of classes
    without_privacy: float | None  # the success on the same rows; None if the run had no privacy
    columns: list[str]  # empty for images and arrays
    examples: list[Example]  # the rows that came back best

    @property
    def is_chance(self) -> bool:
        return super().is_chance and not self.favours_members

    @property
    def who(self) -> str:
        return f"active server ({self.attack})" if self.is_active else f"curious {self.observer}"

    @classmethod
    def _table(cls, findings: Sequence[Self], title: str | None = None) -> Table:
        rows = [
            [
                each.who,
                f"{each.trials:,}",
                *each.cells(),
                f"{each.whole:.0%} ({each.whole_baseline:.0%})",
                percent(each.without_privacy),
            ]
            for each in findings
        ]
        header = ["Observer", "Rows", *COLUMNS, "Whole (baseline)", "Without privacy"]
        return Table(header, rows, 1, title)

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        yield cls._table(findings, "Reconstruction of real rows")

    def versions(self, example: Example) -> dict[str, Version]:
        if example.without_privacy is None:
            return {"Original": example.original, "Recovered": example.recovered}
        return {
            "Original": example.original,
            "Without privacy": example.without_privacy,
            "From this run": example.recovered,
        }

    def _examples(self, context: Context) -> Iterator[Block]:
        caption = f"The rows that the {self.who} read back best"
        if self.is_chance:
            caption += (
                ". What came from this run is no closer to them than to rows that were not in it"
            )
        if self.columns:
            shown = [pair for e in self.examples[:_ROWS_SHOWN] for pair in self.versions(e).items()]
            rows = [
                [name, *(each.cells[at] + " ✗" * (not each.right[at]) for _, each in shown)]
                for at, name in enumerate(self.columns[:_MOST_COLUMNS])
            ]
            more = len(self.columns) - _MOST_COLUMNS
            yield Paragraph(
                f"{caption}. A cross marks a wrong value."
                + f" {more:,} columns are not shown." * (more > 0)
            )
            yield Table(["Column", *(name for name, _ in shown)], rows, len(shown) + 1)
        elif context.with_figures and self.examples[0].original.image:
            from fldp_audit.findings import figures  # matplotlib is slow to import

            images = [
                {k: v.image or "" for k, v in self.versions(e).items()} for e in self.examples
            ]
            yield Figures([figures.side_by_side(images, f"{caption}.")])

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("Real rows: reconstruction")
        measure = (
            "values that came back, a number counting within 0.319 standard deviations"
            if findings[0].columns
            else "records that came back at 30 dB or better"
        )
        yield Paragraph(
            f"The attacker rebuilt rows from updates. Success is the share of {measure}. Guesses are"
            " paired with the real rows as well as can be, so the baseline pairs unrelated rows in the"
            " same way. Guesses that fit the real rows better than others count as a leak, however low"
            " the success. An active server crafts the model that it sends. Without privacy, the same rows"
            " make one plain step. A failed attack shows only the least that leaks."
        )
        yield cls._table(findings)
        yield Paragraph(" ".join(f"The {e.who}: {e.source}" for e in findings), small=True)
        best = max(findings, key=lambda each: (each.without_privacy or 0, each.success))
        if best.examples:
            yield from best._examples(context)
