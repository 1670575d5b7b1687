"""Whether a site's rules allow a proposal. No row is in reach, so each refusal may be sent back."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath

from fldp_audit.common.errors import Refusal
from fldp_audit.models import BUILT_IN
from fldp_audit.network.identities import Card
from fldp_audit.network.proposals import file_hash, refuse_undeclared, study_of
from fldp_audit.network.protocol import PROTOCOL, Proposal
from fldp_audit.network.site_folder import STRONGEST_FIRST, Rules, SiteFolder
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.sites.site import RequestRefused
from fldp_audit.store.cohort_file import CohortFile
from fldp_audit.study import PrivacyOptions, Study
from fldp_audit.study.options import CODE

# What is assumed of a study before its plan is known.
_LEAST_USUAL_DELTA = 1e-9
_LEAST_SHARE_SPENT = 0.95  # of its budget


@contextmanager
def telling_refusals() -> Iterator[None]:
    """For work that reads no row. Only its refusals are told to the coordinator."""
    try:
        yield
    except Refusal as refusal:
        raise RequestRefused(str(refusal)) from refusal


def roster_of(site: SiteFolder, proposal: Proposal) -> list[Card]:
    pinned = {card.fingerprint: card for card in (*site.pinned("site"), site.card)}
    roster = proposal.roster
    if site.card.fingerprint not in roster or len(set(roster)) < len(roster):
        raise Refusal("The study must name this site, and each site once.")
    if unpinned := [each for each in roster if each not in pinned]:
        raise Refusal(
            f"The study has a site with the card {unpinned[0][:32]}, which this site has not pinned."
        )
    return [pinned[each] for each in roster]


def _refuse_weaker_trust(privacy: PrivacyOptions, rules: Rules, sites: int) -> None:
    if STRONGEST_FIRST.index(privacy.trust) > STRONGEST_FIRST.index(rules.allow_trust):
        raise Refusal(
            f"The study asks for {privacy.trust} trust, and this site allows none weaker than"
            f" {rules.allow_trust}."
        )
    least = min(rules.colluders, sites - 1)
    if privacy.trust == "distributed" and privacy.colluders < least:
        raise Refusal(f"This site needs noise that holds with --colluders {least}.")


def _own_copy(rules: Rules, option: str, name: str, hashed: str | None) -> str:
    """What the study names is looked up among what the operator allowed, and never opened itself."""
    for allowed in (each for each in rules.allow_models if name in (each, PurePath(each).name)):
        if ":" in PurePath(allowed).name:
            fits = option in CODE and hashed == file_hash(allowed)
        else:
            fits = option == ("model" if allowed in BUILT_IN else "encoder")
        if fits:
            return allowed
    version = ", or not that version of it" if hashed else ""
    raise Refusal(f"This site has not approved {name[:100]!r} as its {option}{version}.")


def _refuse_over_cap(cohort_file: str, privacy: PrivacyOptions) -> None:
    """The exact cost follows from the plan. This spares the operator a study that surely costs too much."""
    assert privacy.epsilon
    cohort = CohortFile(cohort_file).read()
    least = cohort.about_after(
        _LEAST_SHARE_SPENT * privacy.epsilon, privacy.delta or _LEAST_USUAL_DELTA
    )
    if least > cohort.epsilon:
        raise Refusal(
            f"The study would take this site over its cap of {cohort.epsilon:g}, which leaves room for about"
            f" ε = {rounded_down(cohort.left)} with --delta {cohort.delta:g}."
        )


def admitted(site: SiteFolder, proposal: Proposal) -> Study:
    """The study as this site would run it: on its own data, and with its own copy of any code."""
    rules, own = site.rules, site.own_options
    if proposal.protocol != PROTOCOL:
        raise Refusal("The coordinator has another release of fldp-audit.")
    study = study_of(proposal)
    _refuse_weaker_trust(study.privacy, rules, len(roster_of(site, proposal)))
    # Where no model is named, the rule picks a linear one.
    named = {name: study.settings()[name] for name in (*CODE, "encoder")}
    if not (named["model"] or {"logreg", "linear"} & set(rules.allow_models)):
        raise Refusal("This site has not approved a linear model.")
    local = {
        k: _own_copy(rules, k, v, proposal.code.get(k)) for k, v in named.items() if v is not None
    }
    if site.cohort:
        refuse_undeclared(study)
        if own.data.person_column and study.privacy.unit == "record":
            raise Refusal(
                "People may have several rows at this site, so the study needs --unit person."
            )
        if study.privacy.unit == "person" and not (own.data.person_column or own.privacy.unit):
            raise Refusal(
                "This site has not said whose its rows are, with --person-column or --unit record."
            )
        if site.study(proposal.run_id).state in ("waiting", "approved"):
            _refuse_over_cap(site.cohort, study.privacy)
    both = {
        name: (*getattr(study.data, name), *getattr(own.data, name)) for name in ("missing", "keep")
    }
    return Study.of(
        study, own.given | local | both | {"unit": study.privacy.unit, "cohort": site.cohort}
    )
