"""A real federation on 127.0.0.1, to whose sites the owner of all the rows deals them."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from fldp_audit.api.cohorts import charging, mark_finished
from fldp_audit.api.federated.coordinating import flower_post, train_across
from fldp_audit.api.owners_log import OwnersLog
from fldp_audit.api.simulation import Simulation, with_absolute_paths
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.common.progress import Progress
from fldp_audit.data.shares import SHARE_FILE, write_share
from fldp_audit.federation.coordinator import Round
from fldp_audit.flower import processes
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.proposals import propose
from fldp_audit.network.remote import Post, RemoteSites
from fldp_audit.network.site_folder import Rules, SiteFolder
from fldp_audit.store.contents import MEASUREMENTS
from fldp_audit.store.files import Files, damaged
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.store.rounds import has_round, read_round
from fldp_audit.study import AuditOptions, Study

_MOST_EXITS = 3  # of one process
_SITES_AUDIT_SECONDS = 10.0  # for all together. The owner's own audit is the full one.


def _rules(study: Study, home: Path, audit: AuditOptions | None, sites: int) -> Rules:
    """Its owner has chosen the study for this site, and pays for it from any cohort."""
    seconds = min((audit and audit.audit_seconds) or np.inf, _SITES_AUDIT_SECONDS) / sites
    options = {
        "data": str(home / SHARE_FILE),
        "device": study.model.device,
        "engine": study.model.engine,
    }
    return Rules(
        options=options | {"attack": "membership", "audit_seconds": max(seconds, 0.1)},
        cohort=None,
        allow_trust=study.privacy.trust,
        allow_models=tuple(filter(None, (study.model.model, study.model.loss))),
        audits=audit is not None,
    )


def _parties(
    folder: RunFolder, simulation: Simulation, audit: AuditOptions | None
) -> tuple[CoordinatorFolder, list[SiteFolder]]:
    """Those of an earlier start keep their keys and ledgers."""
    home = folder.private.path.resolve() / "federation"
    clients = simulation.schema.clients
    sites = []
    with Journal.opened(folder.private.path) as journal:
        has_begun = journal.requests_charged()
    for path in home / "coordinator", *(home / f"site-{k + 1}" for k in range(len(clients))):
        if has_begun and not path.exists():
            raise damaged(path, "it is missing")
    if not (home / "coordinator").exists():  # `started` picks the port that is really used
        CoordinatorFolder.create(home / "coordinator", "coordinator", f"{processes.LOOPBACK}:9092")
    coordinator = CoordinatorFolder(home / "coordinator")
    study = with_absolute_paths(simulation.study)
    for number, client in enumerate(clients):
        path = home / f"site-{number + 1}"
        rules = _rules(study, path, audit, len(clients))
        sites.append(
            SiteFolder(path) if path.exists() else SiteFolder.create(path, client.name, rules, {})
        )
        sites[-1].set_rules(rules)
    for party in coordinator, *sites:
        party.pin([coordinator.card, *(site.card for site in sites)])
    return coordinator, sites


@contextmanager
def started(
    coordinator: CoordinatorFolder, sites: Sequence[SiteFolder], patience: float
) -> Iterator[tuple[Post, Callable[[], None]]]:
    """The superlink and each site. The second of the pair restarts any that has ended."""
    address = f"{processes.LOOPBACK}:{processes.free_port()}"
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // len(sites), 1))}
    with ExitStack() as running:
        children = [running.enter_context(processes.superlink(coordinator, address))]
        for site in sites:
            command = "fldp-audit", "site", "serve", site.path, "--superlink", address
            child = processes.Child(
                f"The site {site.card.name}", command, site.path / "site.log", threads
            )
            children.append(running.enter_context(child))
        for child in children:
            running.callback(child.ask_to_stop)  # all at once, before any is waited for

        def tend() -> None:
            for child in children:
                if child.keep_alive() and child.exits > _MOST_EXITS:
                    raise Failure(f"{child.name} keeps ending. {child.exit_reason}")

        with flower_post(
            coordinator, [site.card for site in sites], patience, address, tend
        ) as post:
            yield post, tend


class _LogOfAllSites(OwnersLog):
    """The owner takes the updates from the sites' own folders. The coordinator may never have had them."""

    def __init__(self, folder: RunFolder, simulation: Simulation, kept_at: Sequence[Files]) -> None:
        super().__init__(folder, simulation)
        self._kept_at = kept_at

    def keep(self, finished: Round) -> None:
        for private in (each for each in self._kept_at if has_round(each, finished.number)):
            kept = read_round(private, finished.number, "cpu")
            self.hear(kept.number, np.zeros_like(kept.clients), kept.clients, kept.updates)
        super().keep(finished)


def train_on_one_machine(
    folder: RunFolder,
    simulation: Simulation,
    progress: Progress,
    patience: float,
    audit: AuditOptions | None,
) -> None:
    """As `train_to_the_end`. With `audit`, each site also attacks its own rows and writes its own reports."""
    manifest, cohort = folder.shared.manifest, simulation.study.privacy.cohort
    run_id = manifest.description.run_id
    with charging(cohort, manifest, folder.path):
        coordinator, sites = _parties(folder, simulation, audit)
    if not (proposal := coordinator.begun(run_id)):
        dealt = Study.of(simulation.study, {"encoder": None, "columns": None})
        proposal = propose(dealt, run_id, [site.card for site in sites])
        coordinator.begin(proposal, folder.path)

    log = _LogOfAllSites(
        folder, simulation, [Files(site.study(run_id).run / "private") for site in sites]
    )

    def before_publishing(weights: Tensor) -> None:
        folder.measured.write(MEASUREMENTS, log.finished(weights))
        while audit and (left := sum(bool(site.awaiting_audit()) for site in sites)):
            progress("The sites' own audits", len(sites) - left, len(sites), "")
            tend()
            time.sleep(0.2)
        if audit:
            progress("The sites' own audits", len(sites), len(sites), "")

    with ExitStack() as dealt_out:
        for number, site in enumerate(sites):
            dealt_out.callback((site.path / SHARE_FILE).unlink, missing_ok=True)
            write_share(site.path / SHARE_FILE, simulation.holdings, simulation.schema, number)
        progress("Starting the sites", 0, 1, "")
        post, tend = dealt_out.enter_context(started(coordinator, sites, patience))
        remote = RemoteSites(coordinator, proposal, post)
        try:
            remote.schema(patience)
            remote.agree(manifest.plan)
            progress("Starting the sites", 1, 1, "")
            train_across(folder, simulation.architecture, remote, progress, log, before_publishing)
        except Refusal as refusal:
            raise Failure(
                f"{refusal} Each site's site.log is under {coordinator.path.parent}."
            ) from refusal
    mark_finished(cohort, manifest, folder.path)
