"""Recomputing a report's numbers from the ledgers inside it."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from fldp_audit.accountants import Bound, spend
from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.findings.testimony import Testimony
from fldp_audit.network.identities import is_signed_by
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.privacy.cover import cover_of
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.spending import Spending
from fldp_audit.reporting.analysis import analyse, second_opinion
from fldp_audit.reporting.rederiving import audit_problems, rederived
from fldp_audit.reporting.report import Report, RunReport, assemble, published_scores
from fldp_audit.store import migration
from fldp_audit.store.contents import FORMAT, MODEL_FILE, digests_of
from fldp_audit.study import OBSERVERS
from fldp_audit.witness.parties import joined

_TOLERANCE = 1e-3  # another machine may choose another grid
_SECOND_OPINIONS = 4  # for the worst-off clients by the slow package; Rényi checks the rest
_MOST_PROBLEMS = 20
_FIRST_WITH_SWAPS = 3
_FIRST_WITH_RISKS = _FIRST_WITH_MODEL_HASH = 4


@dataclass(frozen=True)
class Recheck:
    passed: bool
    accountants: list[str]
    problems: list[str]
    notes: list[str]


def _absolute_tolerance(place: str) -> float:
    """For the figures that may be so near 0 that a relative tolerance is too strict."""
    if place.endswith("mu_regret"):
        return 1e-4
    return 1e-12 if "allowed_roc" in place else 0


def _differences(stated: Any, found: Any, place: str) -> Iterator[str]:
    if isinstance(stated, dict) and isinstance(found, dict) and stated.keys() == found.keys():
        for key in stated:
            yield from _differences(stated[key], found[key], f"{place}.{key}")
    elif isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        for index, pair in enumerate(zip(stated, found, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]")
    elif isinstance(stated, float) and isinstance(found, float):
        if not math.isclose(stated, found, rel_tol=_TOLERANCE, abs_tol=_absolute_tolerance(place)):
            yield f"{place.lstrip('.')} is {stated:.6g}, but the rest gives {found:.6g}."
    elif stated != found:
        yield f"{place.lstrip('.')} is {str(stated)[:60]}, but the rest gives {str(found)[:60]}."


def _ledger_problems(run: RunReport) -> Iterator[str]:
    """The ledger must pay for all that the plan ran."""
    sizes = [[(each.name, each.units) for each in part.clients] for part in (run.plan, run.schema)]
    if sizes[0] != sizes[1] or run.plan.sites_per_person != run.schema.sites_per_person:
        yield "the plan's sites and sizes are not those of the data."
    if Ledger.forecast(run.plan) != run.ledger:
        yield "the ledger does not record what the plan ran."
    if run.plan.cover and any(
        _differences(serial.plain(run.plan.cover), serial.plain(cover_of(run.plan)), "")
    ):
        yield "the other sites' noise is not what the plan gives."
    if chosen := run.ledger.selection:
        trial = replace(run.ledger, selection=None).gaussian_fit(slack=chosen.delta)
        if trial.mu > chosen.mu * (1 + _TOLERANCE):
            yield "this trial reveals more than private selection was told."
    if (
        run.plan.epsilon
        and run.analysis
        and run.analysis.epsilon > run.plan.epsilon * (1 + _TOLERANCE)
    ):
        yield f"the budget of {run.plan.epsilon:g} was exceeded."


def _binding_problems(testimony: Testimony, stored: dict[str, Any]) -> Iterator[str]:
    for name, found in digests_of(stored, stored["ledger"], stored["training"]).items():
        if testimony.digests.get(name) != found:
            yield f"what {name} held is not what was witnessed."


def _word_problems(run: RunReport, testimony: Testimony) -> Iterator[str]:
    """The report must say no more than the sites signed. Whose keys those are, only their cards show."""
    is_real = run.description.federation and run.description.site is None
    if [word.site for word in testimony.sites] != [e.name for e in run.plan.clients if is_real]:
        yield "the sites' words are not those of the sites that took part."
        return
    for word in testimony.sites:
        if (
            not is_signed_by(word, word.signing_key)
            or not word.digests.items() <= testimony.digests.items()
        ):
            yield f"{word.site!r} did not sign that word on this run."
    if testimony.sites and (seen := testimony.examination):
        whole = replace(seen, rounds=len(run.plan.released_rounds), limits=[])
        least = joined(run.plan, whole, testimony.sites)
        if (
            (least.problems, least.is_wary) != (seen.problems, seen.is_wary)
            or least.rounds < seen.rounds
            or least.noise_values < seen.noise_values
        ):
            yield "the witness's result is better than the sites' words."


def _accountant_problems(run: RunReport, used: set[str]) -> Iterator[str]:
    """No stated ε may lie below what either accountant proves, nor the two contradict each other."""
    ledger, stated = run.ledger, {(e.client, e.observer): e.epsilon for e in run.guarantees}
    bounds: dict[Spending, tuple[Bound, Bound]] = {}
    observers = [each for each in OBSERVERS if each not in ledger.trusted]
    for observer, index in product(observers, ledger.by_exposure):
        account = ledger.seen_by(observer).accounts[index]
        lowest = min(
            stated.get((account.client, e), 0)
            for e in OBSERVERS
            if ledger.seen_by(e) is ledger.seen_by(observer)
        )
        for spent in (each for each in (account.trained, account.held_out) if each.charges):
            if spent not in bounds:
                if len(bounds) < _SECOND_OPINIONS:
                    second = second_opinion(spent.events, ledger.delta, quick=False)
                else:
                    second = spend([spent.events], ledger.delta, "rdp")
                bounds[spent] = spend([spent.events], ledger.delta), second
            first, second = bounds[spent]
            used |= {first.method, second.method}
            least = max(first.at_least, second.at_least)
            if least > min(first.epsilon, second.epsilon):
                yield f"{first.method} and {second.method} disagree on {account.client!r}."
            if lowest < least:
                yield f"no epsilon below {least:.6g} is valid for {account.client!r}."


def _read(path: Path) -> tuple[Report, dict[str, Any]]:
    """The report, and its JSON as it was stored."""
    try:
        values = json.loads(path.read_bytes())
        if values["format"] not in range(1, FORMAT + 1):
            raise Refusal(
                f"it has format {values['format']}, and this release reads up to {FORMAT}"
            )
        is_old = values["format"] == 1
        report = serial.parse(Report, migration.report(values) if is_old else values)
        if not report.runs or not all(run.ledger.accounts for run in report.runs):
            raise Refusal("it holds no ledger")
        if not all(
            each.runs and 0 <= min(each.runs) <= max(each.runs) < len(report.runs)
            for each in report.combined
        ):
            raise Refusal("it combines runs that it does not hold")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as problem:
        raise Refusal(f"{path} is not a JSON report of fldp-audit: {problem}.") from problem
    return report, values


def _with_mu_of_format_1(run: RunReport, notes: list[str]) -> RunReport:
    """Format 1 gave the μ of the client with the largest ε, which need not be the largest."""
    if run.analysis is None:
        return run
    fit = run.ledger.worst_account.trained.curve().gaussian_fit()
    if run.analysis.mu > fit.mu * (1 + _TOLERANCE):
        notes.append(
            f"The stated μ is one site's. For all sites it is {rounded_up(run.analysis.mu)}."
        )
    return replace(run, analysis=replace(run.analysis, mu=fit.mu, mu_regret=fit.regret))


def recheck(path: str | Path) -> Recheck:
    """Whether every ε, bound and verdict in a JSON report follows from the rest. It needs no data.

    It cannot show that the ledger is a true record of training; the audit tests that.
    """
    report, values = _read(Path(path))
    used, problems, notes = set[str](), list[str](), list[str]()
    runs, is_old = [], values["format"] == 1
    for number, stated in enumerate(report.runs, start=1):
        try:
            quality = published_scores(stated.schema, stated.plan, stated.training)
            analysis = analyse(stated.ledger)
            if analysis and values["format"] < _FIRST_WITH_SWAPS:
                analysis = replace(analysis, swap=None)
            if analysis and values["format"] < _FIRST_WITH_RISKS:
                analysis = replace(analysis, risks=None)
            run = replace(
                stated,
                guarantees=stated.ledger.guarantees(),
                analysis=analysis,
                quality=quality[0].metrics if quality else None,
                quality_by=tuple(quality[1:]),
            )
            found = [*_ledger_problems(run), *_accountant_problems(stated, used)]
            if run.testimony:
                found += _binding_problems(run.testimony, values["runs"][number - 1])
                found += _word_problems(run, run.testimony)
                has_hash = run.model_sha256 or values["format"] >= _FIRST_WITH_MODEL_HASH
                if has_hash and run.model_sha256 != run.testimony.digests.get(MODEL_FILE):
                    found.append("the model's SHA-256 is not the one that was witnessed.")
            elif run.plan.witness_delta:
                found.append("the witness's testimony is missing.")
            found += audit_problems(run)
            run = rederived(run, is_old=is_old)
        except (ValueError, LookupError, ArithmeticError) as problem:
            return Recheck(
                False, [], [f"In run {number}, the ledger or the audit is malformed: {problem}"], []
            )
        problems += [f"In run {number}, {problem}" for problem in found]
        runs.append(_with_mu_of_format_1(run, notes) if is_old else run)
    groups = None
    if is_old:
        groups = [each.runs for each in report.combined]
        notes.append("This report is from release 0.1.0, and its measurements are unprotected.")
        if len(runs) > 1 and groups != [list(range(len(runs)))]:
            notes.append("It does not combine all its runs, although they may share people.")
    rebuilt = assemble(runs, written=report.written, disjoint=report.disjoint, groups=groups)
    problems += _differences(
        serial.plain(report), serial.plain(replace(rebuilt, format=report.format)), ""
    )
    return Recheck(
        not problems, sorted(used), list(dict.fromkeys(problems))[:_MOST_PROBLEMS], notes
    )
