"""What a game with a made-up record found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context, Finding
from fldp_audit.presentation.blocks import Block, Bullets, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import rounded_down, rounded_up

_BOUNDS = ["Claimed ε", "ε at least", "As stated mechanism"]


@dataclass(frozen=True)
class Gap:
    """These add up to the claimed ε less `epsilon_lower_bound`. They are estimates."""

    accountant_slack: float
    unseen_by_observer: float
    limits_of_sample: float


@dataclass(frozen=True, kw_only=True)
class CanaryFinding(Finding):
    family: Literal["canary"] = tag("canary")
    assumption: str | None = None  # behind `epsilon_mechanism_bound`
    gap: Gap | None = None

    on_real_rows = False

    def _bounds(self) -> list[str]:
        return [
            rounded_up(self.claimed_epsilon),
            rounded_down(self.epsilon_lower_bound),
            rounded_down(self.epsilon_mechanism_bound),
        ]

    def _power(self) -> str:
        shortfall = self.detectable_noise_shortfall
        return "violation" if self.violation else "–" if shortfall is None else f"{shortfall:.0%}"

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        rows = [[e.attack, e.observer, e.client or "–", *e._bounds()] for e in findings]
        yield Table(
            ["Game", "Observer", "Client", *_BOUNDS], rows, 3, "Canaries, at 95% confidence"
        )

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("The worst case: canaries")
        yield Paragraph(
            "A canary is a made-up record that is as conspicuous as a record can be. We trained a"
            " small twin of this run many times, with and without one, and let each observer guess"
            " which. “ε at least” holds for any mechanism. “As stated mechanism” also assumes"
            " Gaussian noise on Poisson batches. All these bounds hold together with"
            f" {context.confidence:.0%} confidence, and a verdict of violation is false at most"
            f" {context.false_alarm_rate:.1%} of the time."
        )
        rows = [
            [each.observer, each.client or "–", f"{each.trials:,}", *each._bounds(), each._power()]
            for each in findings
        ]
        yield Table(["Observer", "Site", "Runs", *_BOUNDS, "Missing noise it would find"], rows, 2)
        notes = [f"{'Passed' if e.passed else 'FAILED'}: {e.summary}" for e in context.checks]
        if notes := notes + [f"FAILED: {each.summary}" for each in findings if each.violation]:
            yield Bullets(notes)
        if context.with_figures:
            from fldp_audit.findings import figures  # matplotlib is slow to import

            of_worst = [each for each in findings if each.client == findings[0].client]
            caption = (
                "Canary attacks on the worst-off site. An untrusted observer's curve that is"
                " clearly above the black line breaks the claim."
            )
            curves = {each.observer.capitalize(): each.roc for each in of_worst if each.roc}
            drawn = [figures.rocs(curves, context.allowed_roc, caption)]
            parts = {
                each.observer.capitalize(): (
                    each.epsilon_lower_bound or 0,
                    each.gap.limits_of_sample,
                    each.gap.unseen_by_observer,
                    each.gap.accountant_slack,
                )
                for each in of_worst
                if each.gap
            }
            yield Figures([*drawn, figures.gap(parts)] if parts else drawn)
