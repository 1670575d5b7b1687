"""Page one, in plain words for someone who does not know ε."""

import math
from collections.abc import Iterator

from fldp_audit.findings import AttributeFinding, MembershipFinding, ReconstructionFinding, Verdict
from fldp_audit.findings.verdict import UNWITNESSED
from fldp_audit.presentation.blocks import Banner, Block, Bullets, Heading, Paragraph, Table, Tone
from fldp_audit.presentation.plain_text import counted
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting import federation, results
from fldp_audit.reporting.bounds import insiders, members_allowed, of_100
from fldp_audit.reporting.quality import quality
from fldp_audit.reporting.report import RunReport
from fldp_audit.study import OBSERVERS

VERDICTS: dict[Verdict | None, tuple[str, Tone]] = {
    "violation": ("Violation", "bad"),
    "no-violation-found": ("No violation found", "good"),
    "inconclusive": ("Inconclusive", "caution"),
    "no-claim": ("No privacy claimed", "bad"),
    None: ("Not audited", "caution"),
}
_CLIENTS_SHOWN = 3
# Of 100 members, how many the guarantee may let an attacker identify at 1 false accusation in 100.
_WEAK_ABOVE, _VERY_WEAK_ABOVE = 30, 90


def _meaning(run: RunReport) -> str:
    audit = run.audit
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
            "Treat the model and the updates as being as sensitive as the data. An attack shows only"
            " the least that leaks."
        )
    if audit.verdict == "inconclusive":
        return f"{audit.summary} The guarantee below is calculated, not confirmed."
    examined = "We attacked this training's method"
    if audit.seal:
        examined = federation.who_watched(run) + (
            ". We attacked its method" if audit.headline else ""
        )
    return (
        f"{examined}, and it leaked no more than its guarantee allows. Had even"
        f" {audit.detectable_noise_shortfall:.0%} of the protective noise been missing,"
        f" {audit.power_from} would have shown it. A test cannot prove that there is no fault, nor"
        " that the guarantee is strong enough for your purpose."
    )


def _is_from_format_1(run: RunReport) -> bool:
    return bool(run.description.first_format == 1 and run.analysis and not run.schema.public_data)


def is_weak(run: RunReport) -> bool:
    return run.analysis is not None and members_allowed(run) > _WEAK_ABOVE


def weakness(run: RunReport, subject: str = "This guarantee") -> Banner:
    most = members_allowed(run)
    members = "practically all" if most == 100 else f"up to {most} of 100"
    return Banner(
        "Weak guarantee",
        f"{subject} would let an attacker identify {members} who were in the data, at 1 false"
        f" accusation in 100. We call a guarantee weak if it allows more than {_WEAK_ABOVE} of 100."
        " No audit makes it stronger; training with a smaller ε does.",
        "bad" if most > _VERY_WEAK_ABOVE else "caution",
    )


def verdict_banner(verdict: Verdict | None, text: str, *, is_weak: bool) -> Banner:
    """Keeping a weak promise earns no calm colour."""
    title, tone = VERDICTS[verdict]
    return Banner(title, text, "caution" if is_weak and tone == "good" else tone)


def banners(run: RunReport) -> Iterator[Banner]:
    if _is_from_format_1(run) and run.description.options.get("partition") == "dirichlet":
        yield Banner(
            "No guarantee for the file",
            "Release 0.1.0 dealt these rows to sites by their labels. The figures below hold for"
            " the sites as dealt, but one changed label in the file moves many rows. Train again"
            " with another partition.",
            "bad",
        )
    if run.measurements and run.measurements.suspicions:
        yield Banner(
            "A check on the real rows failed",
            f"{' '.join(run.measurements.suspicions)} Either this site's training is at fault, or"
            " the coordinator crafted the model to provoke this. The verdict below leaves it out,"
            " and nobody else was told.",
            "bad",
        )
    if is_weak(run):
        yield weakness(run)
    meaning = _meaning(run)
    if run.analysis and not run.testimony and UNWITNESSED not in meaning:
        meaning += f" {UNWITNESSED}"
    yield verdict_banner(run.audit.verdict if run.audit else None, meaning, is_weak=is_weak(run))


def _protection(run: RunReport) -> Iterator[Block]:
    yield Heading("Who is protected against whom")
    if run.analysis is None:
        yield Paragraph("Nobody, against anyone.")
        return
    yield Paragraph(
        f"The guarantee covers {UNITS[run.plan.unit].covers}, whether trained on or held out. Its"
        " strength is the number ε: the smaller, the less anyone can learn. It holds with δ ="
        f" {rounded_up(run.plan.delta)}, a tiny allowance for exceptions. The worst-off site comes first."
    )
    epsilons = {(each.client, each.observer): each.epsilon for each in run.guarantees}
    names = [run.ledger.accounts[index].client for index in run.ledger.by_exposure]

    def cells(sites: list[str], prefix: str = "ε = ") -> list[str]:
        values = (max(epsilons[name, observer] for name in sites) for observer in OBSERVERS)
        return [
            "Not protected (ε = ∞)" if math.isinf(value) else prefix + rounded_up(value)
            for value in values
        ]

    shown = _CLIENTS_SHOWN if len(names) > _CLIENTS_SHOWN + 1 else len(names)
    rows = [[name, *cells([name])] for name in names[:shown]]
    if shown < len(names):
        rows.append([f"The other {len(names) - shown:,} sites", *cells(names[shown:], "ε ≤ ")])
    yield Table(["Site", "Against the server", "Against another site", "Against the public"], rows)
    if text := " ".join(filter(None, conditions(run))):
        yield Paragraph(text, small=True)


def conditions(run: RunReport) -> Iterator[str]:
    plan = run.plan
    if plan.earlier and plan.earlier.mu:
        yield "This includes the earlier run whose model this one starts from."
    if plan.tuning:
        yield f"This includes picking the best of {counted(plan.tuning.settings, 'setting')}."
    if "client" in plan.trusted:
        yield "The server and the sites saw every trial, so it holds against the public alone."
    elif plan.trust.type == "distributed":
        yield "These figures count on the other sites adding their noise too."
    elif plan.cover:
        yield "The smaller figures count on the other sites adding their noise too."
    yield plan.trust.condition(is_real=bool(run.description.federation))


def _found(run: RunReport, finding: MembershipFinding | None, limit: int = 100) -> str:
    """The end of a sentence on what can be identified."""
    if run.measurements is None:
        return "."
    return f"; {finding.in_plain_words(limit) if finding else 'no attack on real members was run'}."


def _swap(run: RunReport) -> str:
    if not (run.analysis and (swap := run.analysis.swap)):
        return ""
    own_delta = f", δ = {rounded_up(swap.delta)}" if swap.delta > run.plan.delta else ""
    most = of_100(swap.tpr_at_1pct_fpr)
    limit = "there is practically no limit" if most == 100 else f"the limit is {most} of 100"
    return (
        f" For telling which of two values a known member has, such as a diagnosis, {limit}"
        f" (ε = {rounded_up(swap.epsilon)}{own_delta})."
    )


def _membership(run: RunReport) -> str:
    text = (
        "Suppose that an attacker tries to tell who was in the data. At 1 false accusation in 100,"
        " guessing finds 1 of 100 members, and"
    )
    most, trusted = members_allowed(run), run.plan.trusted
    found = _found(run, run.best_membership(), most)
    if run.analysis is None:
        return f"{text} nothing limits how many an attacker can identify{found}"
    claimed = "the claim is that " if run.audit and run.audit.verdict == "violation" else ""
    other = f" other than the {insiders(run)}" if trusted else ""
    if most == 100:
        text += f" the guarantee would let an attacker{other} identify practically all{found}"
    else:
        text += f" {claimed}no attacker{other} can identify more than {most} of 100 members{found}"
    text += _swap(run)
    if trusted:
        found = _found(run, run.best_membership(by_trusted=True))
        text += f" Nothing limits the trusted {insiders(run)}{found}"
    return text


def _risk(run: RunReport) -> Iterator[Block]:
    yield Heading("The risk")
    yield Paragraph(_membership(run))
    sentences = []
    if rebuilt := results.best(run.on_real_rows(ReconstructionFinding)):
        sentences.append(results.reconstruction(run, rebuilt))
    if inferred := results.best(run.on_real_rows(AttributeFinding)):
        sentences.append(results.attribute(run, inferred))
    if sentences:
        yield Paragraph(" ".join(sentences))
    if run.measurements is None:
        yield Paragraph(
            "What attacks find on real rows would itself reveal something about those rows, so it is"
            f" only in {federation.confidential_edition(run)}.",
            small=True,
        )


def _site_properties(run: RunReport) -> str:
    text = "Properties of a whole site, such as its share of one patient group."
    best = results.best_property(run)
    return f"{text} {results.site_property(run, best)}" if best else text


def not_covered(run: RunReport) -> Iterator[str]:
    unit = UNITS[run.plan.unit]
    if not unit.is_whole_site:
        yield _site_properties(run)
    yield from unit.not_covered
    yield from federation.not_covered(run)
    others = (
        "runs other than the one that this starts from"
        if run.plan.earlier
        else "earlier runs on the same data"
    )
    tuning = "Any other tuning" if run.plan.tuning else "Tuning"
    yield f"{tuning} and {others}. Each spends privacy of its own."
    yield (
        f"{unit.public}, the columns' names and kinds, and the label's values. They are treated as"
        " public."
    )
    if _is_from_format_1(run):
        yield (
            "What release 0.1.0, which trained this run, let out: exact figures in its reports, and"
            " classes, kinds and sites per person that a single unit could decide."
        )
    if run.measurements:
        reason = "The data is public." if run.schema.public_data else "So it is confidential."
        yield f"This report's own exact measurements and attacks on real rows. {reason}"


def first_page(run: RunReport) -> Iterator[Block]:
    yield Paragraph(federation.who_held_the_rows(run), small=True)
    yield from banners(run)
    yield from _protection(run)
    yield from _risk(run)
    yield from quality(run)
    if run.analysis:
        yield Heading("What is not covered")
        yield Bullets(list(not_covered(run)))
