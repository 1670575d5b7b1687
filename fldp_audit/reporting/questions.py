"""The risks and attacks that EDPB Opinion 28/2024 names, each with its bound and its test."""

from collections.abc import Iterator

from fldp_audit.findings import (
    AttributeFinding,
    ReconstructionFinding,
    RecoveryFinding,
)
from fldp_audit.presentation.blocks import Block, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import rounded_down, rounded_up
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting import results
from fldp_audit.reporting.bounds import NO_LIMIT, bounds, how_often, members_allowed, scope
from fldp_audit.reporting.federation import confidential_edition
from fldp_audit.reporting.report import RunReport

_NOT_TESTED = "Not tested."
_RARE, _COMMON = 1e-4, 0.1  # the chances of guessing a whole record, and one value


def _at(run: RunReport, chance: float, attack: str) -> str:
    risks = run.analysis and run.analysis.risks
    most = how_often(next(getattr(e, attack) for e in risks if e.chance == chance) if risks else 1)
    limit = "Practically no limit" if most == NO_LIMIT else f"At most {most}"
    return f"{limit}, where a guess gets {how_often(chance)}."


def _on_real_rows(run: RunReport, found: list[str]) -> str:
    """The public edition reads the same whether or not the test was run."""
    if run.measurements is None:
        return f"Any test on real rows is in {confidential_edition(run)}."
    return "\n".join(found) or "Not tested on real rows."


def _allowed(finding: RecoveryFinding) -> str:
    most = how_often(finding.allowed)
    if most == NO_LIMIT:
        return "No bound limits this test."
    return f"For this test and its baseline, the bound is {most}. {finding.beyond_allowed}".rstrip()


def _attributes(run: RunReport) -> Iterator[str]:
    """The best for each column, of the observers who are not trusted and of those who are."""
    findings = sorted(run.on_real_rows(AttributeFinding), key=lambda each: each.strength)
    for each in {(e.column, e.observer in run.plan.trusted): e for e in findings}.values():
        yield f"{results.attribute(run, each)} {_allowed(each)}"


def _reconstructions(run: RunReport) -> Iterator[str]:
    findings = sorted(run.on_real_rows(ReconstructionFinding), key=lambda each: each.strength)
    for each in {(e.is_active, e.observer in run.plan.trusted): e for e in findings}.values():
        yield f"{results.reconstruction(run, each)} {_allowed(each)}"


def _memberships(run: RunReport) -> Iterator[str]:
    for is_trusted, limit in (False, members_allowed(run)), (True, 100):
        if best := run.best_membership(by_trusted=is_trusted):
            yield (
                f"On real rows, as {results.who(run, best.observer)}, {best.in_plain_words(limit)}."
                f" Its AUC is {best.auc_text}, where guessing gets 0.5."
            )


def _canary(run: RunReport) -> str:
    canary = run.audit.headline if run.audit else None
    if canary is None or canary.epsilon_lower_bound is None:
        return "Not tested on made-up records."
    violation = " That is a violation." if canary.violation else ""
    return (
        f"On made-up records, as {results.who(run, canary.observer)}, we showed an ε of at least"
        f" {rounded_down(canary.epsilon_lower_bound)}, where guessing shows 0 and the claim is"
        f" {rounded_up(canary.claimed_epsilon)}.{violation}"
    )


def _inferences(run: RunReport) -> Iterator[str]:
    if run.on_real_rows(AttributeFinding):
        yield "For a member's values, see attribute inference."
    if site := results.best_property(run):
        yield f"Of whole sites: {results.site_property(run, site)}"
        if not run.on_real_rows(AttributeFinding):
            yield "Of a member's values: not tested."


def _rows(run: RunReport) -> Iterator[tuple[str, str, str]]:
    most = members_allowed(run)
    alike = "What holds for people in general is not limited"
    sites = "." if UNITS[run.plan.unit].is_whole_site else ", nor are a whole site's properties."
    members = "Practically no limit" if most == 100 else f"At most {most} of 100 members"
    yield (
        "Singling out: describing one person's record so that it fits no other",
        _at(run, _RARE, "singling_out"),
        _NOT_TESTED,
    )
    yield (
        "Linkability: matching records of the same person",
        "None of its own. Matching a known record to this data is membership inference.",
        _NOT_TESTED,
    )
    yield (
        "Inference: deducing something new",
        f"For a member's own values, as for attribute inference. {alike}{sites}",
        _on_real_rows(run, list(_inferences(run))),
    )
    yield (
        "Attribute inference: finding one value of a known member",
        _at(run, _COMMON, "attribute_inference"),
        _on_real_rows(run, list(_attributes(run))),
    )
    yield (
        "Membership inference: telling who was in the data",
        f"{members} at 1 false accusation in 100, where a guess finds 1.",
        f"{_canary(run)}\n{_on_real_rows(run, list(_memberships(run)))}",
    )
    yield (
        "Exfiltration: getting training data out",
        "From the model or the updates, as for reconstruction. None for theft from a site's systems.",
        _NOT_TESTED,
    )
    yield (
        "Regurgitation of training data: the model repeats a record",
        "As for reconstruction.",
        _NOT_TESTED,
    )
    yield (
        "Model inversion: working back from the model to its inputs",
        "For one record, as for reconstruction. What is typical of a class is not limited.",
        _NOT_TESTED,
    )
    yield (
        "Reconstruction: rebuilding a record",
        _at(run, _RARE, "reconstruction"),
        _on_real_rows(run, list(_reconstructions(run))),
    )


def questions(run: RunReport) -> Iterator[Block]:
    yield Heading("The regulator's questions", new_page=True)
    yield Paragraph(
        "Opinion 28/2024 of the European Data Protection Board names these risks and attacks. A bound"
        " limits every attack, known or not. A test shows only the least that leaks, and a result"
        " within chance is one that luck could explain. This table draws no legal conclusion, such"
        " as that the model is anonymous."
    )
    yield Paragraph(scope(run))
    is_refuted = run.analysis and run.audit and run.audit.verdict == "violation"
    rows = [
        [risk, bound if run.analysis else "No bound.", test] for risk, bound, test in _rows(run)
    ]
    yield Table(
        ["Risk", "Bound, only claimed" if is_refuted else "Bound", "Test and result"], rows, 3
    )
    yield from bounds(run)
