"""Checking, training and auditing one study.

Every option in docs/reference.md is a keyword. `study` is a `Study` or a study file, and keywords
win over it.
"""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, Unpack

import torch

from fldp_audit.api import training
from fldp_audit.api.cohorts import refuse_unaffordable
from fldp_audit.api.describing import described_model
from fldp_audit.api.results import Preview, Run
from fldp_audit.api.simulation import Simulation, stored_study
from fldp_audit.api.upgrading import opened_for_writing, rewrite_reports
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import require_dask
from fldp_audit.findings import Audit
from fldp_audit.models import Factory
from fldp_audit.models.architecture import Architecture
from fldp_audit.models.own_loss import Loss
from fldp_audit.privacy.counts_planning import held_out_units
from fldp_audit.privacy.ledger import Guarantee, Ledger
from fldp_audit.scoring.metrics import Scores
from fldp_audit.store.contents import MEASUREMENTS, OUTCOME
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.shared import holds_run
from fldp_audit.study import AuditOptions, Study, flag
from fldp_audit.study.keywords import AuditKeywords, StudyKeywords, spelled_out

StudySource = Study | str | Path | None


def _folder_for(out: str | Path | None) -> Path:
    """Without `out`, the run lasts as long as this process."""
    if out is None:
        out = Path(scratch := tempfile.mkdtemp(prefix="fldp-audit-"), "run")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(out)


def _guarantees(ledger: Ledger, simulation: Simulation | None) -> list[Guarantee]:
    published = [account.client for account in ledger.accounts]
    own_name = dict(
        zip(published, simulation.holdings.names if simulation else published, strict=True)
    )
    return [replace(each, client=own_name[each.client]) for each in ledger.guarantees()]


def vet_audit(options: AuditOptions, dataset: Dataset | None) -> None:
    from fldp_audit.auditing.referee import Referee  # slow to import, and `train` does without

    if options.scheduler:
        require_dask()
    Referee(options, dataset)


class _Opened(NamedTuple):
    """A run with what its folder's owner has. A coordinator has no simulation, since it has no rows."""

    folder: RunFolder
    study: Study
    architecture: Architecture
    simulation: Simulation | None

    @classmethod
    def with_rows(cls, folder: RunFolder, simulation: Simulation, progress: Progress) -> Self:
        simulation.encode_once(folder, progress)
        return cls(folder, simulation.study, simulation.architecture, simulation)

    @classmethod
    def again(cls, folder: RunFolder, progress: Progress, **moved: Any) -> Self:
        about = folder.shared.manifest.description
        if not about.holds_rows:
            study = stored_study(folder, **moved)
            return cls(
                folder,
                study,
                Architecture(study.model, folder.shared.manifest.schema, study.split.seed),
                None,
            )
        if about.site is None:
            return cls.with_rows(folder, Simulation.reopen(folder, **moved), progress)
        from fldp_audit.api.federated.site_rows import reopen_at_site

        return cls.with_rows(folder, reopen_at_site(folder, **moved), progress)


def _scores(folder: RunFolder) -> list[Scores]:
    manifest = folder.shared.manifest
    if manifest.description.holds_rows:
        measured = folder.measured.read(MEASUREMENTS)
        return list(measured.scorecard or [measured.overall(manifest.schema.task.headline)])
    from fldp_audit.reporting.report import published_scores

    found = published_scores(manifest.schema, manifest.plan, folder.shared.read(OUTCOME))
    return found or [Scores("", "All", held_out_units(manifest.schema), {})]


def _finish_training(opened: _Opened, asked: Study, progress: Progress, *, audits: bool) -> None:
    folder, stored, _, simulation = opened
    patience = asked.given.get("patience", stored.runtime.patience)
    with folder.locked():
        if folder.shared.is_finished:
            return
        if simulation is None:
            from fldp_audit.api.federated.coordinating import resume_across_sites

            resume_across_sites(
                folder,
                opened.architecture,
                asked.runtime.coordinator or stored.runtime.coordinator,
                patience,
                progress,
            )
        elif folder.shared.manifest.description.federation:
            from fldp_audit.api.federated.one_machine import train_on_one_machine

            train_on_one_machine(
                folder, simulation, progress, patience, asked.audit if audits else None
            )
        else:
            training.train_to_the_end(folder, simulation, progress)


@torch.inference_mode(False)  # whatever mode the caller is in
def _train(
    study: Study,
    out: Path,
    progress: Progress,
    *,
    resume: bool,
    dataset: Dataset | None = None,
    audits: bool = False,
) -> tuple[_Opened, Run]:
    edited, vet = False, partial(vet_audit, study.audit) if audits else None
    moved = {"data": study.data.data, "model": study.model.model, "loss": study.model.loss}
    moved["device"] = study.given.get("device")
    if resume and holds_run(out):
        folder = opened_for_writing(out)
        if folder.shared.manifest.description.site is not None:
            raise Refusal(
                f"{out} is a site's part of a study, which only its coordinator can resume."
            )
        training.refuse_changes(folder, study)
        with folder.locked():
            opened = _Opened.again(folder, progress, **moved)
            edited = training.update_disclosure(folder, study)
    elif study.runtime.coordinator is not None:
        from fldp_audit.api.federated.coordinating import run_across_sites

        vet_audit(study.audit, None)
        opened = _Opened.again(run_across_sites(study, out, progress), progress)
    elif resume and study.data.data is None:
        raise Refusal(f"There is no run in {out} to resume. Repeat the first command.")
    else:
        opened = _Opened.with_rows(*training.begin(study, out, dataset, vet), progress)
    _finish_training(opened, study, progress, audits=audits)
    folder, simulation = opened.folder, opened.simulation
    if edited and (out / "report.html").exists():
        rewrite_reports(folder)
    shared, standing = folder.shared, folder.shared.standing_audit()
    rows = simulation.holdings.dataset if simulation else None
    result = Run(
        folder=folder.path,
        released=described_model(folder, opened.study, opened.architecture, rows, anew=edited),
        scores=_scores(folder),
        guarantees=_guarantees(shared.final_ledger(), simulation),
        plan=shared.manifest.plan,
        federation=shared.manifest.description.federation,
        audit=standing if standing and standing.problems else None,
    )
    return opened, result


@torch.inference_mode(False)
def run_study(
    study: Study,
    out: Path,
    progress: Progress = quiet,
    *,
    resume: bool = False,
    dataset: Dataset | None = None,
) -> Run:
    from fldp_audit.api.auditing import audit_folder

    opened, result = _train(study, out, progress, resume=resume, dataset=dataset, audits=True)
    folder, stored, architecture, simulation = opened
    if (found := folder.whole_audit()) is None:
        options = study if study.data.data is not None else Study.of(stored, study.given)
        found = audit_folder(
            folder, architecture, simulation, options.audit, progress, cheap_baselines=True
        )
    report, confidential = rewrite_reports(folder)
    return replace(result, audit=found, report=report, confidential_report=confidential)


@spelled_out
@torch.inference_mode(False)
def check(study: StudySource = None, /, **options: Unpack[StudyKeywords]) -> Preview:
    """Validate the data, the model and the plan, without training or spending any budget.

    >>> check(data="digits", clients=3, epsilon=3).plan.rounds
    200
    """
    if (chosen := Study.of(study, options)).runtime.coordinator is not None:
        raise Refusal(
            "A coordinator has no rows to check. Each site checks its own when it approves the study."
        )
    simulation = Simulation.prepare(chosen)
    plan, schema, split = simulation.plan(), simulation.schema, simulation.holdings.split
    vet_audit(simulation.study.audit, simulation.holdings.dataset)
    simulation.vet_model()
    training.refuse_unfit_for_one_machine(simulation)
    refuse_unaffordable(simulation.study.privacy.cohort, [plan])
    return Preview(
        plan=plan,
        guarantees=_guarantees(Ledger.forecast(plan), simulation),
        task=schema.task.type,
        columns={code.name: code.kind for code in schema.columns},
        classes=list(getattr(schema.task, "classes", ())),
        model=training.model_name(simulation.study.model.model),
        training_rows=sum(map(len, split.members)),
        test_rows=len(split.test),
        review=simulation.review(),
    )


@spelled_out
def train(
    study: StudySource = None,
    /,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: Progress = quiet,
    **options: Unpack[StudyKeywords],
) -> Run:
    """Train into the new folder `out`, or with `resume` go on with the run in it.

    Without `out`, the run is in a temporary folder that is removed when Python ends.

    >>> train(data="digits", clients=3, epsilon=3, out="runs/digits").accuracy  # doctest: +SKIP
    """
    return _train(Study.of(study, options), _folder_for(out), progress, resume=resume)[1]


@spelled_out
def run(
    study: StudySource = None,
    /,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: Progress = quiet,
    **options: Unpack[StudyKeywords],
) -> Run:
    """Train, audit, and write `report.html` and the confidential `private/report.html` into `out`.

    >>> run("study.toml", epsilon=1, out="runs/first").audit.verdict  # doctest: +SKIP
    """
    return run_study(Study.of(study, options), _folder_for(out), progress, resume=resume)


@spelled_out
@torch.inference_mode(False)
def audit(
    folder: str | Path,
    *,
    data: Any = None,
    model: Factory | str | None = None,
    loss: Loss | str | None = None,
    progress: Progress = quiet,
    **options: Unpack[AuditKeywords],
) -> Audit:
    """Attack a finished run. `data`, `model` and `loss` are needed if they were in memory, or have moved.

    >>> audit("runs/first", attack="canary", thorough=True).summary  # doctest: +SKIP
    """
    from fldp_audit.api.auditing import audit_folder

    if foreign := sorted(options.keys() - set(AuditOptions.names())):
        raise Refusal(f"{flag(foreign[0])} is no option of an audit.")
    chosen, opened = Study.of(None, options).audit, opened_for_writing(folder)
    opened.shared.read(OUTCOME)  # refuses an unfinished run before its data is loaded
    *_, architecture, simulation = _Opened.again(
        opened, progress, data=data, model=model, loss=loss
    )
    found = audit_folder(opened, architecture, simulation, chosen, progress)
    rewrite_reports(opened)  # older ones would show an outdated verdict
    return found
