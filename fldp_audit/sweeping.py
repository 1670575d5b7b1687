"""One run for every combination of some options."""

import io
import math
import shutil
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from fldp_audit import api
from fldp_audit.common.atomic import partial_name
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data import loading
from fldp_audit.data.dataset import Dataset
from fldp_audit.engine.workers import workers_at
from fldp_audit.federation.setup import with_absolute_paths
from fldp_audit.reporting import write_report
from fldp_audit.store.folder import RunFolder
from fldp_audit.study import Study

MAX_RUNS = 200


@dataclass(frozen=True)
class Point:
    options: dict[str, Any]
    run: api.Run


def _folder_name(options: Mapping[str, Any]) -> str:
    texts = {
        name: f"{value:.12g}" if isinstance(value, float) else Path(str(value)).name
        for name, value in options.items()
    }
    return (
        "_".join(f"{name.replace('_', '-')}={quote(text, safe='')}" for name, text in texts.items())
        or "run"
    )


def _run_elsewhere(job: tuple[Study, Dataset]) -> bytes:
    """The finished folder, packed. A worker that dies takes its unreleased run with it."""
    study, dataset = job
    with TemporaryDirectory() as scratch, io.BytesIO() as packed:
        api.run_study(replace(study, scheduler=None), Path(scratch, "run"), dataset=dataset)
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(Path(scratch, "run"), ".")
        return packed.getvalue()


def _unpack(packed: bytes, folder: Path) -> None:
    draft = partial_name(folder)
    try:
        (draft / "private").mkdir(mode=0o700, parents=True)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(draft, filter="data")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sweep(
    study: Study | str | Path | None = None,
    /,
    *,
    over: Mapping[str, Sequence[Any]],
    out: str | Path,
    progress: Progress = quiet,
    **options: Any,
) -> list[Point]:
    """Run each combination of the values in `over` into a folder under `out`, and report on all.

    Called again, it goes on where it stopped. Every run spends its own budget; the report adds them up.
    """
    if (count := math.prod(map(len, over.values()))) > MAX_RUNS:
        raise Refusal(f"That makes {count:,} runs; the limit is {MAX_RUNS}.")
    base, runs = api.study_from(study, options), {}
    for values in product(*over.values()):
        chosen = base.changed(**dict(zip(over, values, strict=True)))
        point = {name: getattr(chosen, name) for name in over}
        runs[Path(out, _folder_name(point))] = point, chosen
    if len(runs) < count or not runs:
        raise Refusal("Each option of a sweep needs one or more values, all with different names.")
    if RunFolder.holds_run(Path(out)):
        raise Refusal(f"{out} holds a single run. Choose another --out.")
    new = {
        folder: chosen for folder, (_, chosen) in runs.items() if not RunFolder.holds_run(folder)
    }
    for chosen in new.values():
        api.check(chosen)  # so that no budget is spent on a sweep that cannot finish

    if base.scheduler and new:
        with workers_at(base.scheduler) as workers:
            jobs = [(with_absolute_paths(chosen), loading.load(chosen)) for chosen in new.values()]
            for done, (folder, packed) in enumerate(
                zip(new, workers.map(_run_elsewhere, jobs), strict=True)
            ):
                _unpack(packed, folder)
                progress("Runs on the cluster", done + 1, len(new), "")
    points: list[Point] = []
    for folder, (point, chosen) in runs.items():
        progress("Runs", len(points), len(runs), folder.name)
        points.append(Point(point, api.run_study(chosen, folder, resume=True, progress=progress)))
    progress("Runs", len(runs), len(runs), "")
    write_report(*runs, out=Path(out, "report.html"))
    return points
