"""Training into a run folder, so that a run killed at any moment can go on."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fldp_audit.common import serial
from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import Dataset
from fldp_audit.federation.ledger import Ledger
from fldp_audit.federation.rounds import Federations
from fldp_audit.federation.setup import Setup, Workbench, model_fingerprint, with_absolute_paths
from fldp_audit.federation.watching import KeptRound, Watcher
from fldp_audit.store.contents import Checkpoint, Manifest, Origin, Outcome, Score, describe
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.transcript import packed
from fldp_audit.study import Study, flag

_SECONDS_BETWEEN_COMMITS = 1.0
_MOST_SCORES = 60
_ROWS_SCORED_ON_THE_WAY = 10_000

Vet = Callable[[Study, Dataset], None]  # may refuse a study before its folder is made


def _storable(study: Study) -> Study:
    """Data and models that live in memory are not stored."""
    return replace(
        study,
        data=study.data if isinstance(study.data, str) else None,
        model=study.model if isinstance(study.model, str) else None,
    )


def reopen(folder: RunFolder, *, data: Any = None, model: Any = None) -> Setup:
    """The run's setup. `data` and `model` stand in for what was in memory or has moved."""
    origin = folder.read(Origin)
    study = replace(
        origin.study,
        data=origin.study.data if data is None else data,
        model=model or origin.study.model,
    )
    if study.data is None or study.model is None:
        raise Refusal(
            "This run's data or model was passed from Python. Pass it again, as data= or model=."
        )
    if model_fingerprint(study) != origin.model_fingerprint:
        raise Refusal(f"The model's file has changed since this run was trained: {study.model}.")
    try:
        setup = Setup(study)
    except Refusal as refusal:
        raise Refusal(
            f"The data has changed or moved since this run was trained. {refusal}"
        ) from refusal
    if setup.dataset.fingerprint() != origin.data_fingerprint:
        raise Refusal(
            "The data has changed since this run was trained, so the two no longer belong together."
        )
    if setup.split.fingerprint() != origin.split_fingerprint:
        raise Refusal(
            "The seed gives another split than when this run was trained. Use the versions in"
            " run.json."
        )
    return setup


def _refuse_changes(stored: Study, asked: Study) -> None:
    before, now, unset = (serial.plain(_storable(study)) for study in (stored, asked, Study()))
    for name in sorted(now.keys() - {"data", "disclosure", *Study.names_in("Audit")}):
        if now[name] not in (before[name], unset[name]):
            raise Refusal(
                f"A run resumes with its own settings, and its {flag(name)} was {before[name]}, not"
                f" {now[name]}."
            )


def _begin(
    study: Study, out: Path, vet: Vet | None, dataset: Dataset | None
) -> tuple[RunFolder, Setup]:
    RunFolder.refuse_occupied(out)
    setup = Setup(study, dataset)
    plan = setup.plan()
    if vet:
        vet(study, setup.dataset)
    setup.trainer(setup.blind_codes())  # a model that is refused leaves no folder behind
    stored = _storable(with_absolute_paths(setup.study))
    origin = Origin(
        stored, setup.dataset.fingerprint(), setup.split.fingerprint(), model_fingerprint(study)
    )
    manifest = Manifest(describe(setup.study, setup.dataset), plan)
    return RunFolder.create(out, manifest, origin, Ledger.open(plan)), setup


def _run_rounds(folder: RunFolder, setup: Setup, progress: Progress) -> Workbench:
    plan, ledger = folder.read(Manifest).plan, folder.read(Ledger)
    saved = folder.load_checkpoint(ledger)
    state = saved[0] if saved else Checkpoint(setup.preprocess(plan), [], [], 0.0)
    if not saved and plan.preprocessing:
        ledger.charge_preprocessing(plan.preprocessing)
    bench = Workbench.of(setup, plan, state.codes)
    weights = (saved[1].to(setup.study.device) if saved else bench.initial_weights())[None]
    if weights.shape[1] != bench.clients.trainer.layout.size:
        raise Refusal("The model has changed since this run was trained.")
    federation = Federations(bench.clients, setup.holdings, setup.study.seed)
    pending: list[KeptRound] = []
    watcher, sample = (
        Watcher.within_limits(plan, weights.shape[1]),
        bench.held_out(_ROWS_SCORED_ON_THE_WAY),
    )
    scored_every, note = math.ceil(plan.rounds / _MOST_SCORES), ""

    progress("Training", ledger.rounds_done, plan.rounds, note)
    last_commit = time.monotonic()
    for index in range(ledger.rounds_done, plan.rounds):
        if federation.releases(index):
            ledger.charge_round(plan.charged(index))
            weights, kept = watcher.watch(federation, weights, index)
            pending += kept
            state.kept_rounds += [each.number for each in kept]
        ledger.rounds_done = done = index + 1
        if not weights.isfinite().all():
            raise Failure(
                f"Training diverged in round {done}. Start again with a smaller --learning-rate."
            )
        if done == plan.rounds or done % scored_every == 0:
            state.history.append(
                Score(
                    done, *bench.score(weights, bench.held_out() if done == plan.rounds else sample)
                )
            )
        if done == plan.rounds or time.monotonic() - last_commit > _SECONDS_BETWEEN_COMMITS:
            state.seconds += time.monotonic() - last_commit
            folder.commit(ledger, state, weights[0], dict(map(packed, pending)))
            last_commit, pending = time.monotonic(), []
            # Shown only now: nothing that depends on a round leaves before the ledger has it.
            note = f"accuracy {state.history[-1].accuracy:.1%}" if state.history else ""
        progress("Training", done, plan.rounds, note)

    trainer = setup.trainer(state.codes)  # a new model, which no private row has passed through
    trainer.layout.load(trainer.model, weights[0])
    outcome = Outcome(
        state.history, len(setup.split.test), state.codes, trainer.input_shape, trainer.layout.size
    )
    folder.release(trainer.model.state_dict(), outcome)
    return bench


def train_into(
    study: Study,
    out: Path,
    *,
    resume: bool = False,
    progress: Progress = quiet,
    vet: Vet | None = None,
    dataset: Dataset | None = None,
) -> tuple[RunFolder, Workbench]:
    """Train to the end of the plan. With `resume`, an existing run goes on from its last commit."""
    if resume and RunFolder.holds_run(out):
        folder = RunFolder(out)
        _refuse_changes(folder.read(Origin).study, with_absolute_paths(study))
        setup = reopen(folder, data=study.data, model=study.model)
    elif resume and study.data is None:
        raise Refusal(f"There is no run in {out} to resume. Repeat the first command.")
    else:
        folder, setup = _begin(study, out, vet, dataset)
    with folder.locked():
        return folder, _run_rounds(folder, setup, progress)
