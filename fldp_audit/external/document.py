"""An exposure as blocks, for the terminal and for a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fldp_audit.external.case import Claim
from fldp_audit.external.exposure import Exposure, Outcome
from fldp_audit.findings import (
    CONFIDENCE,
    AttributeFinding,
    Context,
    MembershipFinding,
    ReconstructionFinding,
    Roc,
)
from fldp_audit.presentation.blocks import Banner, Block, Bullets, Facts, Heading, Paragraph, Tone
from fldp_audit.presentation.plain_text import counted

TITLE = "Attacks on a trained model"
_BANNERS: dict[Outcome, tuple[str, Tone]] = {
    "leak": ("The attacks found a leak", "bad"),
    "nothing-found": ("These attacks found nothing", "caution"),
    "inconclusive": ("Inconclusive", "caution"),
}
# In place of each family's own opening, which speaks of a run of ours.
_OPENINGS: dict[Any, str] = {
    MembershipFinding: (
        "Each attack tried to tell {members:,} members from {non_members:,} non-members. The public"
        " has the model alone, and the server the updates too. An AUC of 0.5 is chance, and so is a"
        " true positive rate (TPR) that equals the false positive rate (FPR). Brackets give 95%"
        " intervals, each on its own; the best of many attacks tends to look better than it is."
    ),
    AttributeFinding: (
        "The attacker knew all of a row but one column, and guessed that column. Success is the share"
        " of members that it got right. The baseline is its share of non-members: what the other"
        " columns tell of anyone, which no guarantee limits. Only the gap between the two comes from"
        " being in the data. A number counts as right within its quarter of the rows."
    ),
    ReconstructionFinding: (
        "The server rebuilt rows from updates. Success is the share of a table's values that came"
        " back, a number counting within 0.319 standard deviations, or else of records at 30 dB or"
        " better. Guesses are paired with the members as well as can be, so the baseline pairs"
        " non-members in the same way. Without privacy, the same rows make one plain step. Nothing is"
        " limited for rows that are known to have been drawn, since a claim may rest on sampling."
    ),
}


def facts(exposure: Exposure) -> list[tuple[str, str]]:
    fit, shift = exposure.fit, exposure.shift
    rows = (
        f"{counted(exposure.members, 'member')} and {counted(exposure.non_members, 'non-member')}"
    )
    updates = f", with {counted(exposure.updates, 'update')}" if exposure.updates else ""
    low, high = shift.auc_interval
    verdict = "They differ" if shift.tables_differ else "No difference was detected"
    claim = "None was given."
    if exposure.claimed_epsilon is not None:
        claim = f"ε = {exposure.claimed_epsilon:g} at δ = {exposure.claimed_delta:g}, on your word."
    return [
        ("Attacked", f"{rows}{updates}."),
        ("Inputs", exposure.reading["inputs"]),
        ("Outputs", exposure.reading["outputs"]),
        (
            "Fit",
            f"The {fit.metric} is {fit.shown(fit.members)} on members and {fit.shown(fit.non_members)}"
            f" on non-members. A constant gets {fit.shown(fit.constant)}.",
        ),
        (
            "Baseline",
            f"Without the model, a classifier tells the tables apart with an AUC of {shift.auc:.2f}"
            f" ({low:.2f}–{high:.2f}). {verdict} (p = {shift.p_value:.2g}).",
        ),
        ("Claim", claim),
    ]


def tables(exposure: Exposure) -> Iterator[Block]:
    """For the terminal."""
    for family in _OPENINGS:
        if findings := exposure.of_family(family):
            yield from family.in_terminal(findings)
    yield from (Paragraph(e.source) for e in exposure.of_family(ReconstructionFinding))


def _meaning(exposure: Exposure) -> list[str]:
    items = [
        "The members were not chosen by this audit's coins. The results hold only if the two tables"
        " are a random split of one source, with one row for each person. The baseline tests that,"
        " and can miss a difference.",
        "If they are, a leak is reported by luck in about"
        f" {exposure.false_alarm_rate:.0%} of cases at most, for all the attacks together. The"
        " tables below judge each attack on its own, at 95%.",
        "A leak is the least that an attacker can learn. An attack that fails shows no privacy, and"
        " an average says little about the most exposed person.",
    ]
    if exposure.claimed_epsilon is not None:
        items.append(
            "Allowed is the most that any attack could reach if the claim is true for one row, and"
            " covers all that its observer sees. A claim about the final model alone does not limit"
            " the server. A result within it does not confirm the claim."
        )
    return items


def document(exposure: Exposure) -> Iterator[Block]:
    title, tone = _BANNERS[exposure.outcome]
    yield Banner(title, exposure.summary, tone)
    yield Heading(TITLE, 1)
    yield Facts(facts(exposure))
    if exposure.warnings:
        yield from (Heading("Warnings"), Bullets(exposure.warnings))
    yield from (Heading("What this shows"), Bullets(_meaning(exposure)))
    yield from (Heading("What was not examined"), Bullets(exposure.not_examined))
    allowed, fpr = None, np.geomspace(1e-5, 1, 100)
    if exposure.claimed_epsilon is not None and exposure.claimed_delta is not None:
        claim = Claim(exposure.claimed_epsilon, exposure.claimed_delta)
        allowed = Roc(fpr.tolist(), claim.allowed(fpr).tolist())
    context = Context(
        allowed_roc=allowed,
        trusted=(),
        checks=[],
        confidence=CONFIDENCE,
        false_alarm_rate=exposure.false_alarm_rate,
        with_figures=True,
    )
    counts = vars(exposure.of_family(MembershipFinding)[0].membership)
    for family, opening in _OPENINGS.items():
        if findings := exposure.of_family(family):
            heading, _, *rest = family.in_report(findings, context)
            yield from (heading, Paragraph(opening.format(**counts)), *rest)
