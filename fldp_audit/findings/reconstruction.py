"""What was read back from updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context
from fldp_audit.findings.recovery import COLUMNS, RecoveryFinding
from fldp_audit.presentation.blocks import Block, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.plain_text import counted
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
    exact: int  # rows for which the algebra vouches, and that are the real ones
    labels_right: float | None  # of classes
    without_privacy: float | None  # the success on the same rows; None if the run had no privacy
    columns: list[str]  # empty for images and arrays
    of_features: bool  # an encoder's outputs came back, and no pixel or word
    unexamined: list[str]  # columns of text, which are not marked
    examples: list[Example]  # the rows that came back best

    @property
    def is_chance(self) -> bool:
        return super().is_chance and not self.favours_members and not self.exact

    @property
    def what(self) -> str:
        """Of which the success is a share."""
        if self.of_features:
            return "the encoder's features of the records"
        return "the values in the rows" if self.columns else "the records"

    @property
    def exactly(self) -> str:
        """A sentence on the exact recoveries, or nothing."""
        if not self.exact:
            return ""
        inputs = "features" if self.of_features else "model's inputs"
        return f"The {inputs} for {counted(self.exact, 'row')} came back exactly."

    @property
    def caveat(self) -> str:
        """A sentence on what the success leaves out, or nothing."""
        if self.of_features:
            return (
                "Whether those features give away the images or texts themselves was not examined."
            )
        if self.unexamined:
            return f"The free text in {', '.join(self.unexamined)} was not examined."
        return ""

    @property
    def who(self) -> str:
        return f"active server ({self.attack})" if self.is_active else f"curious {self.observer}"

    @classmethod
    def _results(cls, findings: Sequence[Self], title: str | None = None) -> Iterator[Block]:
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
        yield Table(header, rows, 1, title)
        if (first := findings[0]).caveat:
            yield Paragraph(f"The success counts {first.what}. {first.caveat}", small=True)
        remarks = ((e.who, f"{e.exactly} {e.beyond_allowed}".strip()) for e in findings)
        if text := " ".join(f"The {who}: {remark}" for who, remark in remarks if remark):
            yield Paragraph(text, small=True)

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        yield from cls._results(findings, "Reconstruction of real rows")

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
        if self.result == "chance":
            caption += ". What came from this run fits them no better than luck could explain"
        elif self.result == "too few rows":
            caption += ". They are too few to tell a leak from luck"
        if self.columns:
            shown = [pair for e in self.examples[:_ROWS_SHOWN] for pair in self.versions(e).items()]
            rows = [
                [
                    name,
                    *(each.cells[at] + ("" if each.right[at] else " ✗") for _, each in shown),
                ]
                for at, name in enumerate(self.columns[:_MOST_COLUMNS])
            ]
            more = len(self.columns) - _MOST_COLUMNS
            yield Paragraph(
                f"{caption}. A cross marks a value that is wrong, or that the inputs leave open."
                + (f" {more:,} columns are not shown." if more > 0 else "")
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
            else f"{findings[0].what} that came back at 30 dB or better"
        )
        yield Paragraph(
            f"The attacker rebuilt rows from updates. Success is the share of {measure}. Guesses are"
            " paired with the real rows as well as can be, so the baseline pairs unrelated rows in the"
            " same way, site by site. An exact recovery is a leak however low the success, and so is a"
            " clear likeness. An active server crafts the model that it sends. Without privacy, the same rows"
            " make one plain step. A failed attack shows only the least that leaks."
        )
        yield from cls._results(findings)
        yield Paragraph(" ".join(f"The {e.who}: {e.source}" for e in findings), small=True)
        best = max(findings, key=lambda each: (each.without_privacy or 0, each.success))
        if best.examples:
            yield from best._examples(context)
