"""The studies at a site, as its operator sees and decides them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fldp_audit.common.errors import Refusal
from fldp_audit.network.identities import Card
from fldp_audit.network.proposals import study_of
from fldp_audit.network.site_folder import (
    Rules,
    Sent,
    SiteFolder,
    State,
    StudyFile,
)
from fldp_audit.privacy.defaults import MAX_DELTA
from fldp_audit.store.balances import Balance, show_cohort
from fldp_audit.store.cohort_file import CohortFile

if TYPE_CHECKING:
    from fldp_audit.data.review import Review


@dataclass(frozen=True, kw_only=True)
class StudyAtSite:
    id: str
    state: State
    sites: list[str]
    settings: dict[str, Any]  # all that the coordinator asks for
    code: dict[str, str]
    would_reach: float | None  # about what the site will have spent after it, if it has not begun
    sent: list[Sent]
    suspicions: tuple[str, ...]  # of the witness, on real rows
    folder: str | None  # with the site's own reports


@dataclass(frozen=True, kw_only=True)
class SiteStatus:
    name: str
    fingerprint: str
    rules: Rules
    pinned: list[Card]
    budget: Balance | None
    studies: list[StudyAtSite]


@dataclass(frozen=True, kw_only=True)
class Approval:
    """`units` and `held_out` are all that the coordinator is told of the rows."""

    id: str
    unit: str
    units: int
    held_out: int
    review: "Review"  # how each column was read; it holds real values


def _described(site: SiteFolder, file: StudyFile) -> StudyAtSite:
    proposal = file.proposal
    names = {e.fingerprint: e.name for e in (site.card, *site.pinned("site"))}
    assert proposal
    would_reach, asked = None, study_of(proposal).privacy
    if site.cohort and asked.epsilon and file.state in ("waiting", "approved"):
        would_reach = (
            CohortFile(site.cohort).read().about_after(asked.epsilon, asked.delta or MAX_DELTA)
        )
    return StudyAtSite(
        id=file.run_id,
        state=file.state,
        sites=[names.get(each, each) for each in proposal.roster],
        settings=proposal.settings,
        code=proposal.code,
        would_reach=would_reach,
        sent=file.sent(),
        suspicions=file.suspicions,
        folder=str(file.run) if file.run.exists() else None,
    )


def _find(site: SiteFolder, study: str) -> StudyFile:
    found = [each for each in site.studies() if study and each.run_id.startswith(study.lower())]
    if len(found) != 1:
        raise Refusal(
            f"{len(found) or 'No'} studies at this site begin with {study!r}. List them with:"
            f" fldp-audit site show {site.path}"
        )
    return found[0]


def show_site(path: str | Path, study: str | None = None) -> SiteStatus:
    """The site's rules and budget, and each study or the one whose identifier begins with `study`."""
    site = SiteFolder(path)
    return SiteStatus(
        name=site.card.name,
        fingerprint=site.card.fingerprint,
        rules=site.rules,
        pinned=[*site.pinned("coordinator"), *site.pinned("site")],
        budget=show_cohort(site.cohort) if site.cohort else None,
        studies=[
            _described(site, each) for each in ([_find(site, study)] if study else site.studies())
        ],
    )


def approve_study(path: str | Path, study: str, *, dry_run: bool = False) -> Approval:
    """Read the site's rows as a waiting study asks, and let it start. With `dry_run`, only read them."""
    from fldp_audit.api.federated.admission import admitted
    from fldp_audit.api.federated.site_rows import consent_to

    site = SiteFolder(path)
    file = _find(site, study)
    if file.state != "waiting" or not (proposal := file.proposal):
        raise Refusal(
            f"The study {file.run_id[:8]} does not wait for approval: it is {file.state}."
        )
    consent, simulation = consent_to(site, proposal, admitted(site, proposal))
    simulation.vet_model()
    review, (own,) = simulation.review(), consent.offer.schema.clients
    if not dry_run:
        file.keep(consent)
    return Approval(
        id=file.run_id,
        unit=simulation.schema.unit,
        units=own.units,
        held_out=own.held_out,
        review=review,
    )


def refuse_study(path: str | Path, study: str) -> None:
    """For good, also in mid-study. What a study has been charged stays spent."""
    if (file := _find(SiteFolder(path), study)).state == "finished":
        raise Refusal(f"The study {file.run_id[:8]} is over.")
    file.refuse()
