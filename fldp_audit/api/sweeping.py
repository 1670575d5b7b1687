"""One run for every combination of some options."""

import hashlib
import io
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, Unpack
from urllib.parse import quote
from zipfile import ZipFile

from fldp_audit.accountants.limits import check_range
from fldp_audit.api import training
from fldp_audit.api.cohorts import refuse_unaffordable
from fldp_audit.api.results import Run
from fldp_audit.api.runs import StudySource, check, run_study
from fldp_audit.api.simulation import load_data, with_absolute_paths
from fldp_audit.api.tuning import is_tuning, tune
from fldp_audit.api.upgrading import opened_for_writing
from fldp_audit.common.atomic import partial_name, rename_folder
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import workers_at
from fldp_audit.privacy.plan import Plan
from fldp_audit.reporting.writing import write_editions
from fldp_audit.store.shared import holds_run
from fldp_audit.study import DataOptions, Study
from fldp_audit.study.keywords import StudyKeywords, spelled_out

MAX_RUNS = 200
_OPTIONS_OF_READING = {*DataOptions.names(), "model"}
_LONGEST_NAME = 80  # Windows allows 260 characters for a whole path


@dataclass(frozen=True)
class Point:
    options: dict[str, Any]
    run: Run


def _full_name(options: Mapping[str, Any]) -> str:
    texts = {
        name: f"{value:.12g}" if isinstance(value, float) else Path(str(value)).name
        for name, value in options.items()
    }
    return (
        "_".join(f"{name.replace('_', '-')}={quote(text, safe='')}" for name, text in texts.items())
        or "run"
    )


def _folders(out: Path, names: Iterable[str]) -> Iterator[Path]:
    """A run keeps the folder that it has. A new one gets a name that any system can hold."""
    existing = {path.name for path in out.glob("*")}
    taken = {name.lower() for name in existing}  # Windows and macOS ignore case
    for name in names:
        ending = f"-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        short = name[: _LONGEST_NAME - len(ending)] + ending
        fits = len(name) <= _LONGEST_NAME and not name.endswith(".") and name.lower() not in taken
        chosen = name if name in existing or (fits and short not in existing) else short
        taken.add(chosen.lower())
        yield out / chosen


class _Data(NamedTuple):
    given: Any  # a name, a path, or what was passed from Python
    dataset: Dataset


def _run_elsewhere(job: tuple[dict[str, Any], _Data]) -> bytes:
    """The finished folder, packed. A worker that dies takes its unreleased run with it."""
    options, data = job
    study, dataset = Study.of(None, options | {"data": data.given, "scheduler": None}), data.dataset
    # Other runs on this worker have the same rows, and each keeps its features in its own folder.
    dataset = replace(dataset, embedded={k: copy(each) for k, each in dataset.embedded.items()})
    with TemporaryDirectory() as scratch, io.BytesIO() as packed:
        folder = Path(scratch, "run")
        run_study(study, folder, dataset=dataset)
        with ZipFile(packed, "w") as archive:
            for path in folder.rglob("*"):
                archive.write(path, path.relative_to(folder))
        return packed.getvalue()


def _unpack(packed: bytes, folder: Path) -> None:
    draft = partial_name(folder)
    try:
        (draft / "private").mkdir(mode=0o700, parents=True)
        with ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(draft)
        rename_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _run_on_cluster(
    scheduler: str, runs: Mapping[Path, tuple[dict[str, Any], Study]], progress: Progress
) -> None:
    """Runs that read the data in the same way share one copy of it."""
    read: dict[str, _Data] = {}
    with workers_at(scheduler) as workers:
        jobs = []
        for point, study in runs.values():
            reading = _full_name({k: point[k] for k in point if k in _OPTIONS_OF_READING})
            options = dict(with_absolute_paths(study).given)
            given = options.pop("data")
            if reading not in read:
                read[reading] = workers.shared(_Data(given, load_data(study)))
            jobs.append((options, read[reading]))
        finished = zip(runs, workers.map(_run_elsewhere, jobs), strict=True)
        for done, (folder, packed) in enumerate(finished, start=1):
            _unpack(packed, folder)
            progress("Runs on the cluster", done, len(runs), "")


@spelled_out
def sweep(
    study: StudySource = None,
    /,
    *,
    over: Mapping[str, Sequence[Any]],
    out: str | Path,
    total_epsilon: float | None = None,
    against: Literal["everyone", "public"] = "everyone",
    progress: Progress = quiet,
    **options: Unpack[StudyKeywords],
) -> list[Point]:
    """Run each combination of the values in `over` into a folder under `out`, and report on all.

    Called again, it goes on where it stopped. Every run spends its own budget; the report adds them up.
    With `total_epsilon`, only the best run is kept, in `out` itself, and that ε covers all the trials.
    If it need hold only `against` the public, private selection may leave each trial more.

    >>> sweep("study.toml", over={"epsilon": [1, 3, 8]}, out="runs/sweep")  # doctest: +SKIP
    """
    if (count := math.prod(map(len, over.values()))) > MAX_RUNS:
        raise Refusal(f"That makes {count:,} runs; the limit is {MAX_RUNS}.")
    base, named = Study.of(study, options), {}
    for values in product(*over.values()):
        chosen = Study.of(base, dict(zip(over, values, strict=True)))
        point = {name: chosen.settings()[name] for name in over}
        named[_full_name(point)] = point, chosen
    if len(named) < count or not named:
        raise Refusal("Each option of a sweep needs one or more values, all with different names.")
    if against not in ("everyone", "public") or (against == "public" and total_epsilon is None):
        raise Refusal("--against is everyone or public, and goes with --total-epsilon.")
    if total_epsilon is not None:
        check_range("total epsilon", total_epsilon, 1e-3, 1e3)
        settings, studies = zip(*named.values(), strict=True)
        best, run = tune(
            studies,
            list(over),
            total_epsilon,
            Path(out),
            progress,
            against_public_only=against == "public",
        )
        return [Point(settings[best], run)]
    if holds_run(Path(out)) or is_tuning(Path(out)):
        raise Refusal(f"{out} holds a single run. Choose another --out.")
    runs = dict(zip(_folders(Path(out), named), named.values(), strict=True))
    new = {folder: chosen for folder, (_, chosen) in runs.items() if not holds_run(folder)}
    plans: dict[str | None, list[Plan]] = {}
    for folder, (_, chosen) in runs.items():  # no budget is spent on a sweep that cannot finish
        if folder in new:
            plans.setdefault(chosen.privacy.cohort, []).append(check(chosen).plan)
        else:
            training.refuse_changes(opened_for_writing(folder), chosen, whole=True)

    for cohort, own in plans.items():
        refuse_unaffordable(cohort, own, "This sweep")

    if base.audit.scheduler and new and not any(plans):  # a cohort is charged here, before training
        _run_on_cluster(base.audit.scheduler, {folder: runs[folder] for folder in new}, progress)
    points: list[Point] = []
    for folder, (point, chosen) in runs.items():
        progress("Runs", len(points), len(runs), folder.name)
        points.append(Point(point, run_study(chosen, folder, progress, resume=True)))
    progress("Runs", len(runs), len(runs), "")
    write_editions(list(runs), Path(out))
    return points
