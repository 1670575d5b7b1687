"""What `verify` found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fldp_audit.findings import Audit, Finding
from fldp_audit.presentation.blocks import (
    Banner,
    Block,
    Bullets,
    Facts,
    Heading,
    Paragraph,
    Table,
    Tone,
)
from fldp_audit.presentation.rounding import rounded_down

_BANNERS: dict[str, tuple[str, Tone]] = {
    "violation": ("The claim is refuted", "bad"),
    "inconclusive": ("Inconclusive", "caution"),
    "no-violation-found": ("No violation found", "good"),
}


def _power(finding: Finding) -> str:
    if finding.violation:
        return "violation"
    shortfall = finding.detectable_noise_shortfall
    return "–" if shortfall is None else f"{shortfall:.0%}"


@dataclass(frozen=True, kw_only=True)
class Verification(Audit):
    """`problems` refute ε. `differences` are from the stated mechanism, and `notes` refute nothing."""

    causes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    to_settle: list[str] = field(default_factory=list)
    claim: str = ""
    measured_on: str = ""
    calls: int = 0
    seconds: float = 0.0

    @property
    def problems(self) -> list[str]:
        """The failed checks, and the game that refutes the claim most clearly."""
        refuting = sorted(
            (each for each in self.findings if each.violation),
            key=lambda each: max(each.epsilon_lower_bound or 0, each.epsilon_mechanism_bound or 0),
        )
        return [e.summary for e in self.checks if not e.passed] + [e.summary for e in refuting[-1:]]

    def lists(self) -> list[tuple[str, list[str]]]:
        """Those that have entries, under their headings."""
        headed = (
            ("Why epsilon is refuted", self.problems),
            ("How the mechanism differs from the one stated", self.differences),
            ("Causes that were tested", self.causes),
            ("What would settle it", self.to_settle),
            ("Notes", self.notes),
        )
        return [(heading, items) for heading, items in headed if items]

    def games(self) -> Table:
        rows = [
            [
                each.attack,
                f"{each.trials:,}",
                rounded_down(each.epsilon_lower_bound),
                rounded_down(each.epsilon_mechanism_bound),
                _power(each),
            ]
            for each in self.findings
        ]
        header = [
            "Game",
            "Canaries",
            "ε at least",
            "If Gaussian or as stated",
            "Missing noise it would find",
        ]
        return Table(header, rows, 1, f"Canaries, at {self.confidence:.0%} confidence")

    def blocks(self, function: str) -> Iterator[Block]:
        yield Heading("Audit of training code", 1)
        title, tone = _BANNERS[self.verdict]
        yield Banner(title, self.summary, tone)
        yield Facts(
            [
                ("Function", function),
                ("Claim", self.claim),
                ("Examined on", self.measured_on),
                ("Work", f"{self.calls:,} calls in {self.seconds:.0f} s"),
            ]
        )
        for heading, items in self.lists():
            yield Heading(heading)
            yield Bullets(items)
        yield Heading("Evidence")
        if passed := [each.summary for each in self.checks if each.passed]:
            yield Bullets(passed)
        if self.findings:
            yield Paragraph(
                "A canary is a made-up unit whose gradient is as conspicuous as it can be. “ε at least”"
                " holds for any function. The next column also assumes Gaussian noise or the stated kind"
                f" of mechanism. All these bounds hold together with {self.confidence:.0%} confidence."
                " The last column comes from planting less noise in the recorded game and judging it again."
            )
            yield self.games()
        yield Paragraph(
            "An audit can refute a claim, and can never prove one. This one saw only what the function"
            " returned or left in the model, and not what it may write, log or send by itself.",
            small=True,
        )
