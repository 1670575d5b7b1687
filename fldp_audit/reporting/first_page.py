"""Page one, in plain words for someone who does not know ε."""

import math
from collections.abc import Iterator
from statistics import median

from fldp_audit.auditing.estimators.scores import interval
from fldp_audit.auditing.findings import Audit, Finding, Verdict
from fldp_audit.presentation.blocks import Banner, Block, Bullets, Heading, Paragraph, Table, Tone
from fldp_audit.presentation.rounding import percent, rounded_up
from fldp_audit.reporting.report import RunReport
from fldp_audit.study import OBSERVERS

VERDICTS: dict[Verdict | None, tuple[str, Tone]] = {
    "violation": ("Violation", "bad"),
    "no-violation-found": ("No violation found", "good"),
    "inconclusive": ("Inconclusive", "caution"),
    "no-claim": ("No privacy claimed", "bad"),
    None: ("Not audited", "caution"),
}
_CLIENTS_SHOWN = 4
_UNITS = {
    "record": "each row of data",
    "person": "each person, with all their rows",
    "client": "each site, with all its data",
}


def best_membership(run: RunReport, *, trusted: bool = False) -> Finding | None:
    """Among the observers who are not trusted, or among those who are."""
    findings = run.audit.findings if run.audit else []
    attacks = [
        each
        for each in findings
        if each.membership and (each.observer in run.plan.trusted) == trusted
    ]
    return max(attacks, key=lambda each: (each.tpr_at_1pct_fpr or 0, each.auc or 0), default=None)


def _meaning(audit: Audit | None) -> str:
    if audit is None:
        return (
            "The guarantee below is calculated, but no attack has tested it. Run fldp-audit audit."
        )
    if audit.verdict == "violation":
        return (
            f"{audit.summary} {audit.problems[0]} Do not release the model, and do not rely on the"
            " figures below."
        )
    if audit.verdict == "no-claim":
        return (
            "Treat the model and the updates as being as sensitive as the data. The attacks below"
            " show only the least that leaks."
        )
    if audit.verdict == "inconclusive":
        return f"{audit.summary} The guarantee below is calculated, not confirmed."
    return (
        "We attacked this training, and it leaked no more than its guarantee allows. Had even"
        f" {audit.detectable_noise_shortfall:.0%} of the protective noise been missing, we would"
        " have noticed. A test cannot prove that there is no fault, nor that the guarantee is"
        " strong enough for your purpose."
    )


def verdict_banner(run: RunReport) -> Banner:
    title, tone = VERDICTS[run.audit.verdict if run.audit else None]
    text = _meaning(run.audit)
    if run.audit and "violation" in run.audit.earlier_verdicts and run.audit.verdict != "violation":
        text, tone = (
            f"An earlier audit of this run found a violation, which still stands. {text}",
            "bad",
        )
    return Banner(title, text, tone)


def _protection(run: RunReport) -> Iterator[Block]:
    yield Heading("Who is protected against whom")
    if run.analysis is None:
        yield Paragraph("Nobody, against anyone.")
        return
    yield Paragraph(
        f"The guarantee covers {_UNITS[run.plan.unit]}. Its strength is the number ε: the smaller,"
        f" the less anyone can learn. It holds with δ = {rounded_up(run.plan.delta)}, a tiny allowance for"
        " exceptions. The worst-off site comes first."
    )
    epsilons = {(each.client, each.observer): each.epsilon for each in run.guarantees}
    names = [run.ledger.accounts[index].client for index in run.ledger.by_exposure()]

    def cells(name: str, prefix: str = "ε = ") -> list[str]:
        values = (epsilons[name, observer] for observer in OBSERVERS)
        return [
            "Not protected (ε = ∞)" if math.isinf(value) else prefix + rounded_up(value)
            for value in values
        ]

    shown = _CLIENTS_SHOWN if len(names) > _CLIENTS_SHOWN + 1 else len(names)
    rows = [[name, *cells(name)] for name in names[:shown]]
    if shown < len(names):
        rows.append([f"The other {len(names) - shown:,} sites", *cells(names[shown], "ε ≤ ")])
    yield Table(["Site", "Against the server", "Against another site", "Against the public"], rows)
    if run.plan.trust == "distributed":
        yield Paragraph(
            "This relies on secure aggregation, which was simulated as an ideal sum. A deployment"
            " must provide it.",
            small=True,
        )


def _found(finding: Finding | None) -> str:
    if finding is None or finding.membership is None:
        return "no attack on real members was run"
    rate = finding.membership.rates[0]
    if rate.tpr is None or rate.interval is None:
        return (
            f"with {finding.membership.non_members} held-out rows, our attacks cannot measure so"
            " small a rate"
        )
    low, high = (100 * each for each in rate.interval)
    return (
        f"our best attack found {100 * rate.tpr:.0f} (likely {math.floor(low)} to"
        f" {math.ceil(high)})"
    )


def _risk(run: RunReport) -> Iterator[Block]:
    yield Heading("The risk")
    opening = (
        "Suppose that an attacker tries to tell who was in the training data. At 1 false accusation"
        " in 100,"
    )
    if run.analysis is None:
        yield Paragraph(
            f"{opening} nothing limits how many of 100 members they can identify;"
            f" {_found(best_membership(run))}."
        )
        return
    most = math.ceil(100 * run.analysis.tpr_at_1pct_fpr)
    who = "no attacker other than the server" if run.plan.trusted else "no attacker"
    claimed = "the claim is that " if run.audit and run.audit.verdict == "violation" else ""
    text = (
        f"{opening} {claimed}{who} can identify more than {most} of 100 members;"
        f" {_found(best_membership(run))}. Guessing finds 1."
    )
    if run.plan.trusted:
        text += (
            " Nothing limits the trusted server; as the server,"
            f" {_found(best_membership(run, trusted=True))}."
        )
    yield Paragraph(text)


def _cost(run: RunReport) -> Iterator[Block]:
    def row(name: str, accuracy: float) -> list[str]:
        low, high = interval(round(accuracy * run.training.test_rows), run.training.test_rows)
        return [name, percent(accuracy), f"{percent(low)} to {percent(high)}"]

    yield Heading("What privacy cost in accuracy" if run.analysis else "Accuracy")
    rows, baselines = [row("This model", run.training.accuracy)], run.audit and run.audit.baselines
    if baselines:
        alone = [each.accuracy for each in baselines.sites_alone]
        rows += [row("Together, without privacy", baselines.without_privacy)] * bool(run.analysis)
        rows += [
            row("A typical site alone, without privacy", median(alone)),
            row("The best site alone, without privacy", max(alone)),
        ]
    yield Table([f"On {run.training.test_rows:,} held-out rows", "Accuracy", "95% interval"], rows)
    note = (
        "The comparison models were discarded, never released."
        if baselines
        else "To compare with training without privacy, audit with --baselines."
    )
    yield Paragraph(note, small=True)


def _not_covered(run: RunReport) -> Iterator[Block]:
    yield Heading("What is not covered")
    site = "Properties of a whole site, such as its share of one patient group."
    leaks = [
        each
        for each in (run.audit.findings if run.audit else [])
        if each.property and each.auc_interval and each.auc_interval[0] > 0.5
    ]
    if leaks:
        best = max(leaks, key=lambda each: each.auc or 0)
        site += (
            f" The {best.observer} could rank two sites by such a share correctly {best.auc:.0%} of"
            " the time."
        )
    public = (
        "The number of sites and their names"
        if run.plan.unit == "client"
        else "Each site's name and size"
    )
    yield Bullets(
        [site] * (run.plan.unit != "client" or run.analysis is None)
        + ["A person with several rows, who is less protected than one row is."]
        * (run.plan.unit == "record")
        + [
            "Tuning and earlier runs on the same data. Each spends privacy of its own.",
            (
                f"{public}, the columns' names and kinds, and the label's values. They are treated"
                " as public."
            ),
            (
                "This report's own measurements on real rows: the accuracies, the attacks on real"
                " members, and how many rows they used."
            ),
        ]
    )


def first_page(run: RunReport) -> Iterator[Block]:
    yield verdict_banner(run)
    yield from _protection(run)
    yield from _risk(run)
    yield from _cost(run)
    if run.analysis:
        yield from _not_covered(run)
