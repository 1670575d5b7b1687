"""A study across sites, as its coordinator runs it. Nothing here holds a row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import numpy as np
from torch import Tensor

from fldp_audit.api import training
from fldp_audit.api.owners_log import OwnersLog
from fldp_audit.api.simulation import code_fingerprint, storable, with_absolute_paths
from fldp_audit.api.witnessing import is_witnessed, publish
from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.progress import Progress
from fldp_audit.federation.coordinator import Coordinator
from fldp_audit.federation.messages import Release, Request, TrainingRequest
from fldp_audit.flower import require_flower
from fldp_audit.models.architecture import Architecture
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.identities import Card
from fldp_audit.network.proposals import (
    TRAVELLING,
    plan_of,
    propose,
    refuse_undeclared,
    refuse_unfit,
)
from fldp_audit.network.protocol import refuse_too_large
from fldp_audit.network.remote import Post, RemoteSites
from fldp_audit.privacy.defaults import default_model
from fldp_audit.store.contents import Federation, Manifest, Origin, digests_of
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.study import AuditOptions, RuntimeOptions, Study, flag, name_key
from fldp_audit.witness.parties import joined
from fldp_audit.witness.witness import Witness

_FOR_THE_COORDINATOR = {
    *TRAVELLING,
    *RuntimeOptions.names(),
    *AuditOptions.names(),
    "sites",
    "person_column",  # it says that the unit is the person; each site names its own
    "device",
    "engine",
}


@contextmanager
def flower_post(
    coordinator: CoordinatorFolder,
    sites: Sequence[Card],
    patience: float,
    address: str | None = None,
    tend: Callable[[], None] | None = None,
) -> Iterator[Post]:
    require_flower()
    from fldp_audit.flower.link import Link

    with Link(
        address or coordinator.card.address or "", coordinator.authority, sites, patience, tend
    ) as link:
        yield link


def train_across(
    folder: RunFolder,
    architecture: Architecture,
    sites: RemoteSites,
    progress: Progress,
    log: OwnersLog | None = None,
    before_publishing: Callable[[Tensor], None] = lambda _: None,
) -> None:
    """Guarantee: each request is in the coordinator's ledger, on disk, before any site is asked."""
    manifest = folder.shared.manifest
    plan = manifest.plan
    with Journal.opened(folder.private.path) as journal:
        witness = Witness(plan, None, architecture, journal) if is_witnessed(plan) else None

        def runtime(request: Request) -> Sequence[Release]:
            if not journal.has_charged(key := (request.purpose, request.number)):
                journal.enter(key, request.digest(), plan.costs(*key))
            journal.sync()
            if witness:
                witness.asked(request)
            releases = sites.ask(plan, manifest.schema, request)
            if witness and isinstance(request, TrainingRequest):
                witness.trained(request, np.sum([each.values for each in releases], axis=0))
            return releases

        coordinator = Coordinator(plan, manifest.schema, runtime, journal)
        if witness:
            coordinator.on_pooled = witness.pooled
            coordinator.server.on_noise = witness.server_added
        ledger, model, outcome, weights = training.conduct(
            coordinator, journal, architecture, progress, log
        )
        words = sites.close(
            outcome, weights.numpy(), digests_of(*serial.plain([manifest, ledger, outcome]))
        )
        seen = joined(plan, witness.conclude(ledger, model, outcome), words) if witness else None
    before_publishing(weights)
    publish(folder.shared, ledger, model, outcome, seen, tuple(words))


def _for_the_sites(study: Study) -> Study:
    refuse_unfit(study)
    usual = Study().settings()
    others = study.given.keys() - _FOR_THE_COORDINATOR
    if changed := [name for name in others if study.given[name] != usual[name]]:
        name = min(changed)
        raise Refusal(
            f"{flag(name)} does not go with --coordinator, since each site has its own data and budget."
            f" Remove `{name}` from the study."
        )
    unit = study.privacy.unit or ("person" if study.data.person_column else "record")
    study = Study.of(study, {"unit": unit})
    refuse_undeclared(study)
    return study


def _chosen_sites(coordinator: CoordinatorFolder, names: Sequence[str]) -> list[Card]:
    pinned = {name_key(card.name): card for card in coordinator.pinned("site")}
    if not pinned:
        raise Refusal(
            f"No site is pinned. Pin each with: fldp-audit coordinator pin {coordinator.path} CARD"
        )
    if unpinned := [name for name in names if name_key(name) not in pinned]:
        raise unknown("site", unpinned[0], [card.name for card in pinned.values()])
    return [card for key, card in pinned.items() if not names or key in map(name_key, names)]


def run_across_sites(study: Study, out: Path, progress: Progress) -> RunFolder:
    """The folder is made once every site has approved the study and agreed to its plan."""
    RunFolder.refuse_occupied(out)
    study = _for_the_sites(study)
    coordinator = CoordinatorFolder(study.runtime.coordinator or "")
    patience = study.runtime.patience
    cards = _chosen_sites(coordinator, study.data.sites)
    proposal = coordinator.proposed(propose(study, uuid4().hex, cards), out)
    with flower_post(coordinator, cards, patience) as post:
        sites = RemoteSites(coordinator, proposal, post)
        schema = sites.schema(patience)
        plan = plan_of(proposal, schema)
        study = Study.of(study, {"model": study.model.model or default_model(schema)})
        architecture = Architecture(study.model, schema, study.split.seed)
        refuse_too_large(architecture.trainer(schema.encoding).layout.size)
        sites.agree(plan)
        about = replace(
            training.describe(study),
            run_id=proposal.run_id,
            data=training.SITES_OWN_DATA,
            federation=Federation("coordinator"),
        )
        origin = Origin(
            storable(with_absolute_paths(study).settings()), "", "", code_fingerprint(study.model)
        )
        coordinator.begin(proposal, out)
        folder = RunFolder.create(out, Manifest(about, schema, plan), origin)
        with folder.locked():
            train_across(folder, architecture, sites, progress)
    return folder


def resume_across_sites(
    folder: RunFolder,
    architecture: Architecture,
    path: str | None,
    patience: float,
    progress: Progress,
) -> None:
    coordinator = CoordinatorFolder(path or "")
    if not (proposal := coordinator.begun(folder.shared.manifest.description.run_id)):
        raise Refusal(
            f"The study in {folder.path} was not begun by the coordinator in {coordinator.path}."
        )
    with flower_post(coordinator, coordinator.sites_of(proposal), patience) as post:
        train_across(folder, architecture, RemoteSites(coordinator, proposal, post), progress)
