"""Auditing a run folder. The verdict goes to `shared/`, and all that used a row does not."""

from dataclasses import replace

from fldp_audit.api.simulation import Simulation
from fldp_audit.auditing.baselines import train_baselines
from fldp_audit.auditing.games import PublicRun
from fldp_audit.auditing.own_site import at_own_site, note_on_own_site
from fldp_audit.auditing.owned_run import OwnedRun
from fldp_audit.auditing.referee import Referee
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress
from fldp_audit.engine.workers import workers_at
from fldp_audit.federation.checkpoints import saved_progress
from fldp_audit.federation.exhibits import exhibited_rounds
from fldp_audit.findings import Audit, RealRowResults
from fldp_audit.findings.verdict import standing
from fldp_audit.models.architecture import Architecture
from fldp_audit.models.released import with_released_weights
from fldp_audit.store.contents import (
    ATTACKS,
    AUDIT,
    MEASUREMENTS,
    VIOLATION,
    Content,
    File,
)
from fldp_audit.store.files import Files
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.store.rounds import read_exhibits, read_round
from fldp_audit.store.shared import SharedFolder
from fldp_audit.study import AuditOptions

_CHEAP_TRAINING_SECONDS = 4.0


def _replace_keeping(part: Files, file: File[Content], content: Content) -> None:
    """The earlier version goes under the first number that is free."""
    if (earlier := part.read_if_present(file)) is not None:
        number = 1
        while part.has(file.numbered(number)):
            number += 1
        part.write(file.numbered(number), earlier)
    part.write(file, content)


def _refuse_foreign_private_part(folder: RunFolder, run: PublicRun, earlier: Audit | None) -> None:
    """The last checkpoint is the released model. That also binds a run which had no witness."""
    folder.measured.refuse_measurements_of_other_runs(folder.shared.manifest.description.run_id)
    with Journal.opened(folder.private.path) as journal:
        saved = saved_progress(journal, run.plan)
    if saved and not (earlier and earlier.problems) and not saved.weights.equal(run.final.cpu()):
        raise Refusal(
            f"The model in {folder.shared.path} is not the one that {folder.private.path} trained."
            " Restore the folder from a backup."
        )


def _record(shared: SharedFolder, found: Audit, earlier: Audit | None) -> Audit:
    """The audit with all that still stands from the witness and from earlier ones."""
    testimony = shared.testimony()
    verdicts = [*earlier.earlier_verdicts, earlier.verdict] if earlier else []
    found = replace(found, seal=testimony.seal if testimony else None, earlier_verdicts=verdicts)
    audit = standing([earlier, found] if earlier else [found], testimony)
    assert audit
    if audit.verdict == "violation" and not shared.has(VIOLATION):
        shared.write(VIOLATION, audit)
    _replace_keeping(shared, AUDIT, audit)
    return audit


def audit_folder(
    folder: RunFolder,
    architecture: Architecture,
    simulation: Simulation | None,
    options: AuditOptions,
    progress: Progress,
    *,
    cheap_baselines: bool = False,
) -> Audit:
    """The verdict is stored before any row is attacked, so that nothing in the rows can hold it back.

    A coordinator has no `simulation`, and so plays only the games that need no row.
    """
    shared, site = folder.shared, folder.shared.manifest.description.site
    referee = Referee(options, simulation.holdings.dataset if simulation else None)
    if options.baselines and (site is not None or not simulation):
        raise Refusal(
            "--baselines needs all the sites' rows, and nobody in this federation has them."
        )
    with folder.locked(), workers_at(options.scheduler) as workers:
        ledger, encoding = shared.final_ledger(), shared.encoding
        earlier = shared.standing_audit()
        trainer = architecture.trainer(encoding)
        released = with_released_weights(architecture.build(encoding), shared)
        public = PublicRun(
            shared.manifest.plan, ledger, trainer, trainer.layout.weights_of(released)
        )
        _refuse_foreign_private_part(folder, public, earlier)
        if not simulation:
            return _record(shared, referee.examine(public, workers, progress), earlier)
        holdings, measured = simulation.holdings, folder.measured.read(MEASUREMENTS)
        before = folder.measured.read_if_present(ATTACKS)
        rounds = [read_round(folder.private, n, holdings.device) for n in measured.kept_rounds]
        verdict = _record(shared, referee.examine(public, workers, progress), earlier)

        run = OwnedRun(
            plan=public.plan,
            ledger=ledger,
            trainer=trainer,
            final=public.final,
            task=simulation.schema.task,
            holdings=holdings,
            records=holdings.records(encoding),
            rounds=rounds,
            encoding=encoding,
            exhibits=read_exhibits(
                folder.private, exhibited_rounds(public.plan, trainer.layout.size), holdings.device
            ),
        )
        found = referee.attack_rows(
            run if site is None else at_own_site(run, site), workers, progress
        )
        baselines = before.baselines if before else None
        if site is not None:
            found.skipped.append(note_on_own_site(run.plan))
        are_cheap = (
            site is None
            and run.training_seconds < _CHEAP_TRAINING_SECONDS
            and referee.affords(2 * run.training_seconds)
        )
        if options.baselines or (cheap_baselines and are_cheap):
            plain = simulation.plan_without_privacy(run.plan)
            baselines = train_baselines(run, plain, architecture, encoding, progress)
        for name, text in found.private_files.items():
            write_atomically(folder.private.path / name, text)
        results = RealRowResults(
            found.findings, found.skipped, baselines, shared.manifest.description.run_id
        )
        _replace_keeping(folder.measured, ATTACKS, results)
    return verdict.including(results)
