"""What a membership attack on real rows found."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from fldp_audit.common.serial import tag
from fldp_audit.findings.base import Context, Finding, Interval
from fldp_audit.findings.limits import beyond_limit
from fldp_audit.presentation.blocks import Block, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent
from fldp_audit.study import Observer

_MOST_GROUPS_SHOWN = 10


@dataclass(frozen=True)
class Rate:
    """`tpr` is None where there are too few non-members to measure so small an `fpr`."""

    fpr: float
    tpr: float | None
    interval: Interval | None
    allowed: float | None  # by the guarantee

    def cells(self) -> list[str]:
        measured = "too few rows"
        if self.interval:
            low, high = self.interval
            measured = f"{percent(self.tpr)} ({100 * low:.1f}–{100 * high:.1f})"
        return [measured, percent(self.allowed, up=True)]


@dataclass(frozen=True)
class Subgroup:
    name: str
    members: int
    auc: float
    tpr_at_1pct_fpr: float | None


@dataclass(frozen=True)
class Membership:
    members: int
    non_members: int
    shadow_models: int
    rates: list[Rate]
    by_class: list[Subgroup]
    by_client: list[Subgroup]
    holder_accuracy: float | None = None  # of naming the client that holds a member
    holder_chance: float | None = None


@dataclass(frozen=True, kw_only=True)
class MembershipFinding(Finding):
    family: Literal["membership"] = tag("membership")
    membership: Membership

    on_real_rows = True

    @classmethod
    def best(
        cls, findings: Sequence[Self], trusted: tuple[Observer, ...], *, by_trusted: bool = False
    ) -> Self | None:
        """Among the observers who are not trusted, or among those who are."""
        chosen = (each for each in findings if (each.observer in trusted) == by_trusted)
        return max(chosen, key=lambda each: each.strength, default=None)

    def in_plain_words(self, limit: int = 100) -> str:
        """Of 100 members, at 1 false accusation in 100. The reader was told that `limit` is the most."""
        rate = self.membership.rates[0]
        if rate.tpr is None or rate.interval is None:
            rows = self.membership.non_members
            return f"with {rows} held-out rows, our attacks cannot measure so small a rate"
        found = round(100 * rate.tpr)
        low, high = math.floor(100 * rate.interval[0]), math.ceil(100 * rate.interval[1])
        text = f"our best attack found {found} (likely {low} to {high})"
        if rate.interval[0] > rate.fpr:
            text += ", which is more than chance"
        else:
            text += ", which is within chance"
            if self.auc_interval and self.auc_interval[0] > 0.5:
                text += ", though it beats guessing if more false accusations are allowed"
        return ". ".join(filter(None, (text, beyond_limit(found, 100 * rate.interval[0], limit))))

    @classmethod
    def in_terminal(cls, findings: Sequence[Self]) -> Iterator[Block]:
        rows = [
            [
                each.attack,
                each.observer,
                f"{each.auc:.3f}",
                percent(each.tpr_at_1pct_fpr),
                percent(each.membership.rates[0].allowed, up=True),
            ]
            for each in findings
        ]
        header = ["Attack", "Observer", "AUC", "TPR at 1% FPR", "Allowed"]
        yield Table(header, rows, 2, "Membership inference on real rows")

    def _subgroups(self) -> Iterator[Block]:
        details = self.membership
        rows = [
            [f"{kind} {e.name}", f"{e.members:,}", f"{e.auc:.2f}", percent(e.tpr_at_1pct_fpr)]
            for kind, groups in (("Class", details.by_class), ("Site", details.by_client))
            for e in groups[:_MOST_GROUPS_SHOWN]
        ]
        text = f"The strongest was {self.attack}, by the {self.observer}."
        if details.holder_accuracy is not None:
            text += (
                f" It names the site that holds a member {details.holder_accuracy:.0%} of the time,"
                f" where chance gives {details.holder_chance:.0%}."
            )
        yield Paragraph(f"{text} These are its most exposed classes and sites." if rows else text)
        if rows:
            yield Table(["Group", "Members", "AUC", "TPR at 1% FPR"], rows)

    @classmethod
    def in_report(cls, findings: Sequence[Self], context: Context) -> Iterator[Block]:
        yield Heading("Real rows: membership inference")
        counts = max((each.membership for each in findings), key=lambda details: details.members)
        shadows = max(each.membership.shadow_models for each in findings)
        helped = f", some with the help of {shadows} shadow models" if shadows else ""
        yield Paragraph(
            f"Each attack tried to tell {counts.members:,} training rows from"
            f" {counts.non_members:,} that were held out at random{helped}. An AUC of 0.5 is"
            " chance. Brackets give 95% intervals, each on its own; the best of many attacks tends"
            " to look better than it is."
        )
        rows = [
            [e.observer, e.attack, e.auc_text, *(c for r in e.membership.rates for c in r.cells())]
            for e in findings
        ]
        rates = ["TPR at 1% FPR", "Allowed", "TPR at 0.1% FPR", "Allowed"]
        yield Table(["Observer", "Attack", "AUC", *rates], rows, 2)
        if context.with_figures:
            from fldp_audit.findings import figures  # matplotlib is slow to import

            best: dict[Observer, MembershipFinding] = {}
            for each in sorted(findings, key=lambda each: each.strength, reverse=True):
                best.setdefault(each.observer, each)
            curves = {
                f"{e.observer.capitalize()}: {e.attack}": e.roc for e in best.values() if e.roc
            }
            caption = "Each observer's best attack on real rows."
            yield Figures([figures.rocs(curves, context.allowed_roc, caption)])
        trusted = context.trusted
        if strongest := cls.best(findings, trusted, by_trusted=True) or cls.best(findings, trusted):
            yield from strongest._subgroups()
