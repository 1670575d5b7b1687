"""Which settings travel from a coordinator, and the one plan that follows from them and the sites' offers."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from fldp_audit.common import serial, user_code
from fldp_audit.common.errors import Refusal
from fldp_audit.network.identities import Card, digest_of, is_signed_by
from fldp_audit.network.protocol import MOST_SITES, Offer, Proposal
from fldp_audit.privacy.defaults import default_model, defaults_for
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.planning import make_plan
from fldp_audit.schema import Schema
from fldp_audit.study import PrivacyOptions, Study, TrainingOptions, flag, name_key
from fldp_audit.study.options import CODE

# How a site's rows become records. Each site's operator must approve these before any row is read.
READING = (
    *("label", "task", "event", "classes", "columns", "text", "group", "keep", "drop"),
    *("missing", "encoder", "image_size", "image_colour", "test_share", "reserve", "unit", *CODE),
)
_OWN_TO_EACH_PARTY = {"cohort", "dropouts", "dropout_rate"}
TRAVELLING = (
    {*READING, "seed", "sites_per_person", "disclosure"}
    | {*TrainingOptions.names(), *PrivacyOptions.names()}
) - _OWN_TO_EACH_PARTY

_NOISE_TOLERANCE = 1e-6  # two machines' calibrations differ by round-off


def file_hash(reference: str) -> str:
    return hashlib.sha256(user_code.locate(reference)[0].read_bytes()).hexdigest()


def refuse_unfit(study: Study) -> None:
    """What a federation of separate processes cannot do."""
    privacy, options = study.privacy, study.model
    if study.runtime.runtime == "simulation":
        raise Refusal("--coordinator goes with --runtime flower.")
    if callable(options.model) or callable(options.loss):
        raise Refusal(
            "Code never travels to a site, so a model or a loss must be in a file that each site has."
            " Name it as FILE.py:FUNCTION."
        )
    if privacy.dropouts or privacy.dropout_rate:
        raise Refusal(
            "--dropouts and --dropout-rate are for the simulation. On Flower, a round waits for a"
            " site that is lost."
        )
    if options.start_from:
        raise Refusal(
            "--start-from is for the simulation, since no site could check the earlier run."
        )


def refuse_undeclared(study: Study) -> None:
    """Sites that see only their own rows come to the same schema only if the study declares it."""
    data, privacy = study.data, study.privacy
    if not privacy.epsilon or privacy.stop_at_epsilon:
        raise Refusal(
            "A study across sites needs --epsilon, so that each operator knows what it costs."
        )
    if study.split.sites_per_person and privacy.unit != "person":
        raise Refusal("--sites-per-person goes with --unit person.")
    if (data.columns or data.text) and not data.label:
        raise Refusal("A study across sites needs --label.")
    has_classes = data.classes or data.facts_of_column(data.label or "").categories
    if data.task in (None, "classification") and not has_classes:
        raise Refusal(
            "A study across sites must declare its classes, with --classes, or another --task."
        )
    if len(data.declared_names) < len(data.columns):
        raise Refusal("The study has two columns whose names differ only in case or spacing.")
    unread = {name_key(each) for each in (*data.roles, *data.drop, *data.text) if each}
    for name, facts in data.columns.items():
        if not (facts.kind or facts.categories or name_key(name) in unread):
            raise Refusal(f"A study across sites must declare the kind of the column {name!r}.")
    for name in data.group:
        facts = data.facts_of_column(name)
        if not facts.categories and facts.kind != "yes/no":
            raise Refusal(f"A study across sites must list the categories of the --group {name!r}.")


def reading_of(proposal: Proposal) -> str:
    """Equal for two proposals only if a site would read its rows in the same way for both."""
    settings = proposal.settings
    return serial.dumps([[settings.get(name) for name in READING], proposal.code])


def propose(study: Study, run_id: str, sites: Sequence[Card]) -> Proposal:
    if len(sites) > MOST_SITES:
        raise Refusal(f"A federation on Flower has at most {MOST_SITES} sites, not {len(sites):,}.")
    usual = Study().settings()
    settings = {k: v for k, v in study.settings().items() if k in TRAVELLING and v != usual[k]}
    code = {name: file_hash(settings[name]) for name in CODE if ":" in settings.get(name, "")}
    settings |= {name: PurePath(settings[name]).name for name in code}
    if "encoder" in settings and Path(settings["encoder"]).is_dir():
        settings["encoder"] = PurePath(settings["encoder"]).name
    roster = tuple(card.fingerprint for card in sites)
    return Proposal(run_id=run_id, roster=roster, settings=serial.plain(settings), code=code)


def study_of(proposal: Proposal) -> Study:
    """It names no path, and loads nothing."""
    if forbidden := proposal.settings.keys() - TRAVELLING:
        raise Refusal(f"A coordinator cannot set {flag(min(forbidden)[:40])}.")
    if not all(isinstance(proposal.settings.get(name, ""), str) for name in CODE):
        raise Refusal("A model and a loss are named by text.")
    return Study(**proposal.settings)


def _difference(one: Schema, other: Schema) -> str:
    for code, others in zip(one.columns, other.columns, strict=False):
        if code != others:
            return f"the column {code.name!r}. Declare its kind, and its categories or `verbatim`"
    name = next(each for each in vars(one) if getattr(one, each) != getattr(other, each))
    return f"its {name.replace('_', ' ')}. Declare that in the study file"


def joint_schema(proposal: Proposal, sites: Sequence[Card], offers: Sequence[Offer]) -> Schema:
    """Guarantee: each site on the roster signed its own size for this very proposal."""
    if len(offers) != len(sites):
        raise Refusal(f"There are {len(offers)} offers for {len(sites)} sites.")
    proposed, common = digest_of(proposal), replace(offers[0].schema, clients=())
    for card, offer in zip(sites, offers, strict=True):
        if offer.proposal != proposed or not is_signed_by(offer, card.signing_key):
            raise Refusal(f"The offer of {card.name} is not one that it signed for this study.")
        shapes = offer.schema.clients
        if [e.name for e in shapes] != [card.name] or shapes[0].units < 1 or shapes[0].held_out < 0:
            raise Refusal(f"The offer of {card.name} is not for that one site.")
        if (own := replace(offer.schema, clients=())) != common:
            raise Refusal(
                f"The data of {sites[0].name} and of {card.name} differ in {_difference(common, own)}."
            )
    return replace(common, clients=tuple(offer.schema.clients[0] for offer in offers))


def plan_of(proposal: Proposal, schema: Schema) -> Plan:
    study = study_of(proposal)
    model = study.model.model or default_model(schema)
    defaults = defaults_for(model, schema, study.training, study.privacy)
    return make_plan(study.training, study.privacy, schema, defaults, study.split.seed)


def _agree(own: Any, other: Any, name: str = "") -> bool:
    if isinstance(own, dict) and isinstance(other, dict):
        return own.keys() == other.keys() and all(_agree(own[k], other[k], k) for k in own)
    if isinstance(own, list) and isinstance(other, list):
        return len(own) == len(other) and all(map(_agree, own, other))
    if name.endswith("noise_multiplier") and isinstance(other, float):
        return math.isclose(own, other, rel_tol=_NOISE_TOLERANCE)
    return bool(own == other)


def refuse_other_plan(own: Plan, sent: Plan) -> None:
    """Guarantee: a plan that passes is one that `make_plan` gives, so its costs are what the proofs say."""
    ours, theirs = serial.plain(own), serial.plain(sent)
    differing = [k for k in ours | theirs if not _agree(ours.get(k), theirs.get(k), k)]
    if own.trust.pools_noise and len({each.noise_multiplier for each in sent.clients}) > 1:
        differing.append("clients")
    if differing:
        raise Refusal(
            f"The plan differs in {differing[0]!r} from the one that follows from the study. If no one"
            " has changed it, install the same release of fldp-audit everywhere."
        )
