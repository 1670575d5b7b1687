"""A site's own rows, read for a study. All that can be refused here is for the site's operator alone."""

import hashlib
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fldp_audit.api.cohorts import refuse_unchargeable
from fldp_audit.api.simulation import Simulation, deal, load_data, stored_study
from fldp_audit.common.errors import Refusal
from fldp_audit.data.agreement import agree_schema
from fldp_audit.data.dataset import Categories
from fldp_audit.data.holdings import Holdings
from fldp_audit.data.shares import SHARE_FILE, read_share
from fldp_audit.models.own_loss import loss_name
from fldp_audit.network.identities import digest_of, exchange_key_of, new_secret
from fldp_audit.network.protocol import Offer, Proposal
from fldp_audit.network.site_folder import Consent, SiteFolder
from fldp_audit.schema import Schema
from fldp_audit.store.contents import ORIGIN
from fldp_audit.store.folder import RunFolder
from fldp_audit.study import AuditOptions, Study


def _is_dealt(study: Study) -> bool:
    return study.privacy.cohort is None and Path(study.data.data).name == SHARE_FILE


def source_of(site: SiteFolder) -> str:
    """It changes if the data's files do, or what the site says of them. It reads no cell."""
    options = {k: v for k, v in site.rules.options.items() if k not in AuditOptions.names()}
    path, hashes = Path(options.pop("data")), []
    for each in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with each.open("rb") as file:
            hashes.append(
                [str(each.relative_to(path)), hashlib.file_digest(file, "sha256").hexdigest()]
            )
    return digest_of([options, hashes])


def own_rows(study: Study, shuffle_key: str | None) -> Holdings:
    """As those of a single client."""
    if _is_dealt(study):
        return read_share(Path(study.data.data), study.model.device)[0]
    dataset = replace(load_data(study, as_declared=True), sites=None)
    if study.privacy.unit == "person" and not dataset.people:
        # The operator has said that each row is another person.
        dataset = replace(
            dataset, people=Categories(np.arange(len(dataset), dtype=np.int32), [], [])
        )
    alone = Study.of(study, {"clients": 1, "sites_per_person": None})
    return deal(alone, dataset, shuffle_key if dataset.is_ordered_by_label else None)


def own_schema(site: SiteFolder, study: Study, holdings: Holdings, sites: int) -> Schema:
    """Guarantee: besides what the study declares, it has only what `agree_schema` takes to be public."""
    if _is_dealt(study):
        return read_share(Path(study.data.data), "cpu")[1]
    # Only the operator can say that each row is another person.
    refuse_unchargeable(Study.of(study, {"unit": site.own_options.privacy.unit}), holdings)
    named = replace(study.data, sites=(site.card.name,))
    schema = agree_schema(holdings, named, replace(study.split, sites_per_person=1), protects=True)
    return replace(
        schema,
        task=replace(schema.task, own_loss=loss_name(study.model.loss)),
        clients=(replace(schema.clients[0], name=site.card.name),),
        sites_per_person=min(study.split.sites_per_person or 1, sites),
        clients_are_sites=True,
    )


def consent_to(site: SiteFolder, proposal: Proposal, study: Study) -> tuple[Consent, Simulation]:
    """It is not yet stored, and so nothing is yet offered."""
    shuffle_key, secret, source = secrets.token_hex(16), new_secret(), source_of(site)
    holdings = own_rows(study, shuffle_key)
    schema = own_schema(site, study, holdings, len(proposal.roster))
    offer = Offer(proposal=digest_of(proposal), schema=schema, mask_key=exchange_key_of(secret))
    consent = Consent(site.keys.signed(offer), secret, shuffle_key, source)
    return consent, Simulation.of(study, holdings, schema, None)


def among_the_sites(study: Study, holdings: Holdings, schema: Schema, site: int) -> Simulation:
    names = [client.name for client in schema.clients]
    return Simulation.of(study, holdings.as_client(site, names), schema, None)


def reopen_at_site(folder: RunFolder, **moved: Any) -> Simulation:
    origin, manifest = folder.private.read(ORIGIN), folder.shared.manifest
    study, site = stored_study(folder, **moved), manifest.description.site
    assert site is not None
    simulation = among_the_sites(study, own_rows(study, origin.shuffle_key), manifest.schema, site)
    holdings = simulation.holdings
    if (
        holdings.dataset.fingerprint() != origin.data_fingerprint
        or holdings.split.fingerprint() != origin.split_fingerprint
    ):
        raise Refusal(
            f"The data has changed since the study in {folder.path} began. Restore the file as it was."
        )
    return simulation
