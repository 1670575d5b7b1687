"""One study trained into a run folder, from wherever it had got to."""

import logging
import platform
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import NamedTuple
from uuid import uuid4

from torch import Tensor, nn

from fldp_audit.api.cohorts import charging, mark_finished
from fldp_audit.api.continuation import Continuation
from fldp_audit.api.owners_log import OwnersLog
from fldp_audit.api.simulation import Simulation, storable, with_absolute_paths
from fldp_audit.api.witnessing import is_witnessed, publish
from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.earlier_readings import is_earlier
from fldp_audit.data.embedding import public_name
from fldp_audit.federation.coordinator import Coordinator
from fldp_audit.flower import require_flower
from fldp_audit.models.architecture import Architecture
from fldp_audit.network.parties import refuse_odd_name
from fldp_audit.network.proposals import refuse_unfit
from fldp_audit.network.protocol import refuse_too_large
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.sites.site import Site
from fldp_audit.store.contents import (
    MANIFEST,
    MEASUREMENTS,
    ORIGIN,
    Description,
    Federation,
    Manifest,
    Outcome,
)
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.study import AuditOptions, Study, flag
from fldp_audit.study.options import TRAINING_PARTS
from fldp_audit.witness.witness import Witness

logger = logging.getLogger(__name__)

MOST_SITES_ON_ONE_MACHINE = 32
SITES_OWN_DATA = "the sites' own data"
_PACKAGES = "fldp-audit", "torch", "numpy", "scipy", "opacus", "prv-accountant", "scikit-learn"
_version = cache(version)


def model_name(model: object) -> str:
    return PurePath(model).name if isinstance(model, str) else "a model from Python"


def describe(study: Study) -> Description:
    flags = {each.name for part in TRAINING_PARTS for each in part.flags()}
    # The name of an ignored file may be a patient's.
    flags -= {"data", "model", "ignore_file", "patience"}
    # A switch that is off, or a list that is empty, has no form on the command line.
    shown = {k: v for k, v in study.given.items() if k in flags and v is not False and v != ()}
    # A path is cut to its last part, and a function in memory has no form on the command line.
    shown |= {
        k: PurePath(shown[k]).name
        for k in shown.keys() & {"loss", "start_from", "cohort", "coordinator"}
        if isinstance(shown[k], str)
    }
    shown = {
        k: public_name(v) if k == "encoder" else v for k, v in shown.items() if not callable(v)
    }
    data = study.data.data
    return Description(
        run_id=uuid4().hex,
        started=date.today().isoformat(),
        data=PurePath(data).name if isinstance(data, str | PurePath) else "data in memory",
        model=model_name(study.model.model),
        options=serial.plain(shown),
        disclosure=study.disclosure,
        federation=Federation("owner") if study.runtime.is_real else None,
        versions={"python": platform.python_version()}
        | {name: _version(name) for name in _PACKAGES},
    )


def refuse_unfit_for_one_machine(simulation: Simulation) -> None:
    if not simulation.study.runtime.is_real:
        return
    require_flower()
    refuse_unfit(simulation.study)
    if (sites := len(simulation.schema.clients)) > MOST_SITES_ON_ONE_MACHINE:
        raise Refusal(
            f"--runtime flower starts two processes for each site, and so takes at most"
            f" {MOST_SITES_ON_ONE_MACHINE} sites, not {sites:,}."
        )
    refuse_too_large(simulation.architecture.trainer(simulation.schema.encoding).layout.size)
    for client in simulation.schema.clients:
        refuse_odd_name(client.name)


def begin(
    study: Study,
    out: Path,
    dataset: Dataset | None,
    vet: Callable[[Dataset], object] | None,
    amend: Callable[[Plan], Plan] | None = None,
    *,
    remarks: bool = True,
) -> tuple[RunFolder, Simulation]:
    """Whatever is refused here leaves no folder behind, and is told to the data's owner alone."""
    RunFolder.refuse_occupied(out)
    simulation = Simulation.prepare(study, dataset)
    plan = amend(simulation.plan()) if amend else simulation.plan()
    if vet:
        vet(simulation.holdings.dataset)
    simulation.vet_model()
    if study.runtime.is_real and amend:
        raise Refusal(
            "--total-epsilon is for the simulation. Across sites, each one's cap covers all trials."
        )
    refuse_unfit_for_one_machine(simulation)
    if remarks and not study.data.is_built_in:
        for remark in simulation.review().remarks:
            logger.warning("%s", remark)
    manifest = Manifest(describe(simulation.study), simulation.schema, plan)
    with charging(study.privacy.cohort, manifest, out):
        folder = RunFolder.create(out, manifest, simulation.origin(), simulation.architecture.start)
    return folder, simulation


def refuse_changes(folder: RunFolder, asked: Study, *, whole: bool = False) -> None:
    """Of the options that were given or, for a `whole` study, of all that could have been."""
    if asked.model.start_from and Path(asked.model.start_from).is_dir():
        asked = Continuation(asked.model.start_from).study(asked)
    asked = with_absolute_paths(asked)
    stored = folder.private.read(ORIGIN).settings
    before = serial.plain(Study(**stored).settings())
    free = {"data", "disclosure", "patience", "coordinator", "device", *AuditOptions.names()}
    if asked.model.model is None and asked.data.encoder is None:  # both were left to the rule
        free.add("encoder")
    if is_earlier(stored):  # it read such files without being told
        free |= {"encoding", "files", "ignore_file", "keep"}
    about = folder.shared.manifest.description
    before["runtime"] = "flower" if about.federation else "simulation"
    if asked.runtime.runtime is None:
        free.add("runtime")
    if asked.runtime.coordinator and about.holds_rows:
        free.remove("coordinator")
    now = serial.plain(storable(asked.settings() if whole else asked.given))
    for name in sorted(now.keys() - free):
        if now[name] != before[name]:
            raise Refusal(
                f"A run resumes with its own settings, and in {folder.path} {flag(name)} was"
                f" {before[name]}, not {now[name]}."
            )


def update_disclosure(folder: RunFolder, asked: Study) -> bool:
    """It says nothing about training, so it may change at any time. Returns whether it did."""
    manifest = folder.shared.manifest
    if "disclosure" not in asked.given or asked.disclosure == manifest.description.disclosure:
        return False
    description = replace(manifest.description, disclosure=asked.disclosure)
    folder.shared.write(MANIFEST, replace(manifest, description=description))
    return True


class Trained(NamedTuple):
    ledger: Ledger
    model: nn.Module
    outcome: Outcome
    weights: Tensor


def conduct(
    coordinator: Coordinator,
    journal: Journal,
    architecture: Architecture,
    progress: Progress,
    log: OwnersLog | None,
) -> Trained:
    """Guarantee: the result is what the coordinator made of the sites' releases, and the ledger."""
    plan, encoding = coordinator.plan, coordinator.preprocess()
    initial = architecture.initial_weights(encoding).cpu()
    done, weights = coordinator.progress(initial)
    if len(weights) != len(initial):
        raise Refusal("The model has changed since this run was trained.")
    if log:
        log.begin(journal, encoding)
    progress("Training", done, plan.rounds, log.note if log else "")
    for finished in coordinator.train(encoding, initial):
        weights = finished.after
        if log:
            log.record(finished)
        progress("Training", finished.number + 1, plan.rounds, log.note if log else "")
    tallies = coordinator.evaluate(encoding, weights)
    outcome = Outcome(
        encoding.columns,
        len(weights),
        None if tallies is None else tallies.tolist(),
        label=encoding.label,
        scaling=encoding.scaling,
        clip_norms=tuple(coordinator.clip_norms),
    )
    return Trained(
        Ledger.of(plan, journal.totals()), architecture.build(encoding, weights), outcome, weights
    )


def train_to_the_end(folder: RunFolder, simulation: Simulation, progress: Progress) -> None:
    """In the simulation."""
    plan, architecture = folder.shared.manifest.plan, simulation.architecture
    with charging(simulation.study.privacy.cohort, folder.shared.manifest, folder.path):
        pass  # a crash may have come between making the folder and paying for it
    with Journal.opened(folder.private.path) as journal:
        site = Site(plan, plan.everyone, simulation.holdings, architecture, journal)
        coordinator = Coordinator(plan, simulation.schema, lambda ask: [site.answer(ask)], journal)
        if is_witnessed(plan):
            site.witness = Witness(plan, simulation.holdings, architecture, journal)
            coordinator.on_pooled = site.witness.pooled
            coordinator.server.on_noise = site.witness.server_added
        log = OwnersLog(folder, simulation)
        site.listener, site.batch_observer_for = log.hear, log.batch_log_for
        ledger, model, outcome, weights = conduct(coordinator, journal, architecture, progress, log)
        seen = site.witness.conclude(ledger, model, outcome) if site.witness else None
    folder.measured.write(MEASUREMENTS, log.finished(weights))
    publish(folder.shared, ledger, model, outcome, seen)
    mark_finished(simulation.study.privacy.cohort, folder.shared.manifest, folder.path)
