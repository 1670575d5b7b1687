"""Auditing a run folder."""

import csv
import io
import math
import time
from dataclasses import replace

from fldp_audit.attacks import MembershipAttack
from fldp_audit.attacks.registry import membership_attacks
from fldp_audit.auditing.baselines import train_baselines
from fldp_audit.auditing.canaries import MAX_TRIALS, audit_canaries
from fldp_audit.auditing.checks import check_clipping, check_noise
from fldp_audit.auditing.evidence import FinishedRun, Skipped
from fldp_audit.auditing.findings import FALSE_ALARM_RATE, Audit, Check, Family, Finding
from fldp_audit.auditing.membership import Exposure, audit_membership
from fldp_audit.auditing.properties import audit_properties, find_group
from fldp_audit.auditing.verdicts import conclude
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import Workers, workers_at
from fldp_audit.federation.ledger import Ledger
from fldp_audit.federation.setup import Workbench
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.transcript import read_round
from fldp_audit.study import OBSERVERS, Study

# The defaults aim below their promises of a minute (or the training's time) and of ten minutes.
_SECONDS, _SHARE_OF_TRAINING, _THOROUGH_SECONDS = 40.0, 0.7, 480.0
_TRIALS = 8_000_000
_TIME_SHARES: dict[Family, float] = {"canary": 0.35, "membership": 0.5, "property": 0.15}
_CHEAP_TRAINING_SECONDS = 4.0
_NOISE_CHECK_SHARE = 0.1  # of the false-alarm rate


def _chosen(names: tuple[str, ...]) -> tuple[set[Family], dict[str, MembershipAttack]]:
    known = membership_attacks()
    for name in names:
        if name not in known and name not in _TIME_SHARES:
            raise unknown("attack", name, [*_TIME_SHARES, *known])
    attacks = {
        name: each for name, each in known.items() if not names or {name, "membership"} & set(names)
    }
    families = {
        each
        for each in _TIME_SHARES
        if not names or each in names or (each == "membership" and attacks)
    }
    return families, attacks


def check_request(options: Study, dataset: Dataset) -> None:
    """Refuses an audit that could not be run, before any time is spent."""
    families, attacks = _chosen(options.attack)
    if options.property:
        find_group(dataset, options.property)
    if not 0 <= options.property_low < options.property_high <= 1:
        raise Refusal("--property-low must be below --property-high.")
    seeing = {each for attack in attacks.values() for each in attack.observers}
    if families == {"membership"} and options.observer and not seeing & set(options.observer):
        raise Refusal(f"These attacks work from the view of: {', '.join(sorted(seeing))}.")


def _as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write_exposure(folder: RunFolder, run: FinishedRun, exposure: Exposure) -> None:
    setup, text = run.bench.setup, io.StringIO()
    table = csv.writer(text)
    table.writerow(["row", "client", "attack", "observer", "score"])
    for row, score in zip(exposure.rows.tolist(), exposure.scores, strict=True):
        client = _as_cell(setup.split.names[setup.split.client_of[row]])
        table.writerow(
            [
                setup.dataset.describe_row(row),
                client,
                _as_cell(exposure.attack),
                exposure.observer,
                f"{score:.4g}",
            ]
        )
    write_atomically(folder.path / "private/most-exposed.csv", text.getvalue())


def _examine(
    folder: RunFolder, run: FinishedRun, options: Study, workers: Workers, progress: Progress
) -> Audit:
    families, attacks = _chosen(options.attack)
    families |= {"property"} if options.property else set()
    observers = tuple(
        each for each in OBSERVERS if each in options.observer or not options.observer
    )
    total = options.audit_seconds or max(
        _THOROUGH_SECONDS if options.thorough else _SECONDS,
        _SHARE_OF_TRAINING * run.training_seconds,
    )
    seconds = {
        each: total * _TIME_SHARES[each] / sum(map(_TIME_SHARES.__getitem__, families))
        for each in families
    }
    started = time.monotonic()
    has_claim = math.isfinite(run.worst_guarantee("public").epsilon)
    findings: list[Finding] = []
    checks: list[Check] = []
    skipped: list[str] = []

    if "membership" in families:
        try:
            found, exposure, skipped = audit_membership(
                run,
                attacks,
                observers,
                seconds=seconds["membership"],
                workers=workers,
                progress=progress,
            )
            findings += found
            if exposure:
                _write_exposure(folder, run, exposure)
        except Skipped as reason:
            skipped.append(str(reason))
    if "property" in families:
        shares = options.property_low, options.property_high
        try:
            findings += audit_properties(
                run,
                observers,
                options.property,
                shares,
                seconds=seconds["property"],
                progress=progress,
            )
        except Skipped as reason:
            skipped.append(str(reason))
    if "canary" in families:  # last, so that they get the time that is left
        if has_claim:
            checks = [
                check_noise(run.bench, _NOISE_CHECK_SHARE * FALSE_ALARM_RATE),
                check_clipping(run.bench, run.final),
            ]
        findings[:0] = audit_canaries(
            run.plan,
            run.ledger,
            observers,
            seconds=max(seconds["canary"], started + total - time.monotonic()),
            most_trials=MAX_TRIALS if options.thorough or options.audit_seconds else _TRIALS,
            false_alarm_rate=(1 - _NOISE_CHECK_SHARE) * FALSE_ALARM_RATE,
            device=run.bench.setup.study.device,
            workers=workers,
            progress=progress,
        )
    return replace(conclude(findings, checks, has_claim=has_claim), skipped=skipped)


def audit_folder(
    folder: RunFolder,
    bench: Workbench,
    options: Study,
    *,
    cheap_baselines: bool = False,
    progress: Progress = quiet,
) -> Audit:
    """Audit a finished run and store the result. An earlier audit is kept beside it.

    Guarantee: if training follows its plan, the verdict is `violation` with chance at most 0.1%.
    """
    check_request(options, bench.setup.dataset)
    with folder.locked(), workers_at(options.scheduler) as workers:
        ledger, device = folder.read(Ledger), bench.setup.study.device
        state, final = folder.finished_checkpoint(ledger)
        rounds = [read_round(folder, number, device) for number in state.kept_rounds]
        earlier = folder.read(Audit) if folder.has(Audit) else None
        run = FinishedRun(bench, ledger, final.to(device), rounds, state.seconds)
        audit = _examine(folder, run, options, workers, progress)
        if options.baselines or (cheap_baselines and state.seconds < _CHEAP_TRAINING_SECONDS):
            audit = replace(audit, baselines=train_baselines(run, progress))
        if earlier:
            verdicts = [*earlier.earlier_verdicts, earlier.verdict]
            audit = replace(
                audit, baselines=audit.baselines or earlier.baselines, earlier_verdicts=verdicts
            )
            folder.archive(Audit, len(verdicts))
        folder.write(audit)
    return audit
