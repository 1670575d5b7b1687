"""Charging runs to a cohort."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

from fldp_audit.common.errors import Refusal
from fldp_audit.data.holdings import Holdings
from fldp_audit.privacy.cohort import Cohort, Entry
from fldp_audit.privacy.plan import Plan
from fldp_audit.store.cohort_file import CohortFile
from fldp_audit.store.contents import Manifest
from fldp_audit.study import Study


def _entry(
    cohort: Cohort, plan: Plan, site: int | None, run_id: str = "", folder: str = "", what: str = ""
) -> Entry:
    mu, slack = cohort.cost(plan, site)
    day = date.today().isoformat()
    return Entry(
        run_id=run_id,
        folder=folder,
        day=day,
        what=what,
        unit=plan.unit,
        trust=plan.trust.type,
        mu=mu,
        slack=slack,
    )


def refuse_unchargeable(study: Study, holdings: Holdings) -> None:
    """A cohort's budget is for people, so each must lie within one of the run's units."""
    people = holdings.dataset.people
    if not study.privacy.cohort:
        raise Refusal("--cohort is empty. Name the cohort's file.")
    if study.data.public_data:
        raise Refusal("--public-data publishes exact figures, which no cohort can pay for.")
    if people and holdings.unit != "person":
        codes, owners = people.codes.tolist(), holdings.owner_of.tolist()
        if len(set(zip(codes, owners, strict=True))) > len(set(codes)):
            several = "have several rows" if holdings.unit == "record" else "are at several sites"
            raise Refusal(
                f"A cohort's budget is for people, and some {several}. Use --unit person."
            )
    elif (
        not people and study.privacy.unit != "record" and (found := holdings.dataset.find_people())
    ):
        raise Refusal(
            f"A cohort's budget is for people, and by the column {found[0]!r} some have several rows. Give"
            " it as --person-column, or say with --unit record that each row is another person."
        )


def refuse_unaffordable(
    path: str | None, plans: Iterable[Plan], asking: str = "This run", site: int | None = None
) -> None:
    """It charges nothing."""
    if path:
        cohort = CohortFile(path).read()
        for plan in plans:
            cohort = cohort.with_entry(_entry(cohort, plan, site), asking)


@contextmanager
def charging(path: str | None, manifest: Manifest, folder: Path) -> Iterator[None]:
    """Guarantee: after this block the whole plan is paid for on disk. The block itself must release nothing.

    A run pays once in each place, and until it is finished. So a copy, which draws new noise, pays again.
    """
    if not path:
        yield
        return
    file, about = CohortFile(path), manifest.description
    key = about.run_id, str(folder.resolve())
    file.read()  # a wrong path leaves no lock behind
    with file.locked():
        cohort = file.read()
        if any(
            (each.run_id, each.folder) == key and not each.is_finished for each in cohort.entries
        ):
            yield
            return
        what = f"{about.model} on {about.data}" + (", a trial" if manifest.plan.tuning else "")
        charged = cohort.with_entry(_entry(cohort, manifest.plan, about.site, *key, what))
        yield
        file.write(charged)


def mark_finished(path: str | None, manifest: Manifest, folder: Path) -> None:
    if path:
        file, key = CohortFile(path), (manifest.description.run_id, str(folder.resolve()))
        with file.locked():
            cohort = file.read()
            entries = (
                replace(e, is_finished=True) if (e.run_id, e.folder) == key else e
                for e in cohort.entries
            )
            file.write(replace(cohort, entries=tuple(entries)))
