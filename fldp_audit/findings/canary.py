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


@dataclass(frozen=True)
class TwinCounts:
    """Each test has its threshold at a rank among the runs without the canary, and a share of the error."""

    runs_a_side: int
    ranks: list[int]
    hits: list[float]
    shares: list[float]
    alpha: float
    false_alarm_rate: float


@dataclass(frozen=True, kw_only=True)
class OneRunCounts:
    """Guesses of "present" at fixed thresholds, and for two bounds the guesses made and those wrong."""

    canaries: int
    right: list[int]
    wrong: list[int]
    guesses: list[tuple[int, int]]
    alpha: float
    false_alarm_rate: float


@dataclass(frozen=True, kw_only=True)
class CanaryFinding(Finding):
    family: Literal["canary"] = tag("canary")
    assumption: str | None = None  # behind `epsilon_mechanism_bound`
    epsilon_gaussian_bound: float | None = None  # holds if the trade-off curve is Gaussian
    gap: Gap | None = None
    measured_on: str | None = None
    counts: TwinCounts | OneRunCounts | None = None  # from which the bounds and the power follow

    on_real_rows = False

    def _bounds(self) -> list[str]:
        return [
            rounded_up(self.claimed_epsilon),
            rounded_down(self.epsilon_lower_bound),
            rounded_down(self.epsilon_mechanism_bound),
        ]

    def _power(self) -> str:
        if self.violation:
            return "violation"
        shortfall = self.detectable_noise_shortfall
        return "–" if shortfall is None else f"{shortfall:.0%}"

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        rows = [[e.attack, e.observer, e.client or "–", *e._bounds()] for e in findings]
        yield Table(
            ["Game", "Observer", "Client", *_BOUNDS], rows, 3, "Canaries, at 95% confidence"
        )
        yield from (Paragraph(each._setting()) for each in cls._first_of_each_game(findings))

    @classmethod
    def _first_of_each_game(cls, findings: Sequence[Self]) -> list[Self]:
        first = {each.attack: each for each in reversed(findings) if each.measured_on}
        return list(reversed(first.values()))

    def _setting(self) -> str:
        if self.attack == "one-run":
            return (
                f"The one-run game was measured on {self.measured_on}. If the trade-off curve is"
                f" Gaussian, it shows an ε of at least {rounded_down(self.epsilon_gaussian_bound)}."
            )
        return f"The first {self.attack} game was measured on {self.measured_on}."

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("The worst case: canaries")
        yield Paragraph(
            "A canary is a made-up record that is as conspicuous as a record can be. The canary"
            " game trains a small twin of this run many times, with and without one, and lets each"
            " observer guess which. The one-run game plants many at once in the real model, among"
            " made-up rows. “ε at least” holds for any mechanism. “As stated mechanism” also assumes"
            " Gaussian noise on Poisson batches. All these bounds hold together with"
            f" {context.confidence:.0%} confidence, and a verdict of violation is false at most"
            f" {context.false_alarm_rate:.1%} of the time."
        )
        rows = [
            [
                each.attack,
                each.observer,
                each.client or "–",
                f"{each.trials:,}",
                *each._bounds(),
                each._power(),
            ]
            for each in findings
        ]
        header = ["Game", "Observer", "Site", "Trials", *_BOUNDS, "Missing noise it would find"]
        yield Table(header, rows, 3)
        yield from (Paragraph(e._setting(), small=True) for e in cls._first_of_each_game(findings))
        notes = [
            f"{'Passed' if e.passed else 'FAILED'}: {e.summary}"
            for e in context.checks
            if not e.of_real_run
        ]
        if notes := notes + [f"FAILED: {each.summary}" for each in findings if each.violation]:
            yield Bullets(notes)
        if context.with_figures:
            from fldp_audit.findings import figures  # matplotlib is slow to import

            of_worst = [
                each
                for each in findings
                if (each.client, each.attack) == (findings[0].client, findings[0].attack)
            ]
            caption = (
                "Canary attacks on a twin of the worst-off site. An untrusted observer's curve that is"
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
