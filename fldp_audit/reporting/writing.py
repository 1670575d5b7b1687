"""A report as a file, in the edition that may be published or the confidential one."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.presentation.plain_text import one_line
from fldp_audit.presentation.typesetting import Typesetter
from fldp_audit.reporting.report import Report, build_report, with_measurements
from fldp_audit.reporting.standalone import rendered
from fldp_audit.store.contents import TRIALS_FILE
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.shared import SharedFolder, holds_run

logger = logging.getLogger(__name__)

FORMATS = "html", "md", "pdf", "json", "registry"
_BY_SUFFIX = {each: each for each in FORMATS[:-1]} | {"yaml": "registry", "yml": "registry"}
_PARTS = "shared", "private"


def render(report: Report, format: str) -> bytes | str:
    if format == "json":
        return serial.dumps(report, indent=1) + "\n"
    if format == "registry":
        from fldp_audit.reporting.registry import render_registry

        return render_registry(report)
    # This is slow to import, and JSON and `recheck` do without.
    from fldp_audit.reporting.document import CONFIDENTIAL, document, names_in, title_of

    blocks = list(map(Typesetter(names_in(report)).set, document(report)))
    title = one_line(title_of(report))
    mark = CONFIDENTIAL if report.edition == "confidential" else ""
    return rendered(format, blocks, title, mark)


def _confidential(public: Report, folders: Sequence[str | Path]) -> Report:
    has_secrets = [run.description.holds_rows and not run.schema.public_data for run in public.runs]
    if not any(has_secrets):
        return public
    runs = [
        with_measurements(run, RunFolder(folder).private) if has_secret else run
        for run, folder, has_secret in zip(public.runs, folders, has_secrets, strict=True)
    ]
    return replace(public, edition="confidential", runs=runs)


def _write(report: Report, format: str, path: Path) -> Path:
    content, secret = render(report, format), report.edition == "confidential"
    path.parent.parent.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(0o700 if secret else 0o777, exist_ok=True)
    write_atomically(path, content, owner_only=secret)
    return path


def _refuse_target(path: Path, *, confidential: bool) -> None:
    """A report never replaces other files, nor a confidential one a report that may be published."""
    target, is_report = path.resolve(), path.suffix.lower()[1:] in ("", *_BY_SUFFIX)
    part = next((p for p in target.parents if holds_run(p.parent) and p.name in _PARTS), None)
    is_own = part and part.name == "private" and target.parent == part and path.stem == "report"
    if path.is_dir() or (part and not is_own) or (path.exists() and not is_report):
        raise Refusal(f"The report would replace {path}, which is no report. Choose another --out.")
    has_editions = holds_run(target.parent) or (target.parent / "private/report.html").exists()
    if confidential and has_editions and path.stem == "report":
        raise Refusal(
            f"{path} is the place of the report that may be published. Choose another --out."
        )


def _runs_in(sweep: Path) -> list[Path]:
    """In the order of the numbers in their names."""

    def in_order(path: Path) -> list[float | str]:
        parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)", path.name)
        return [float(part) if place % 2 else part for place, part in enumerate(parts)]

    found = (each for each in sweep.glob("[!.]*") if holds_run(each))
    return [] if holds_run(sweep) else sorted(found, key=in_order)


def write_report(
    *folders: str | Path,
    format: str | None = None,
    out: str | Path | None = None,
    confidential: bool = False,
    disjoint: bool = False,
) -> Path:
    """Write the report on one or more runs or folders of runs, and return its path.

    It may be published, unless `confidential` asks for the full edition with the measurements on
    real rows. By default it is `report.html` in the only folder or else here, or in `private/`
    below that. `disjoint` is your word that no unit is in two of the runs. The format "registry"
    is a record of one run for the OpenDP deployments registry, by default `report.yaml`.

    >>> write_report("runs/heart", format="pdf")  # doctest: +SKIP
    """
    suffix = Path(out).suffix.lower()[1:] if out else ""
    format = format or _BY_SUFFIX.get(suffix, "html")
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if format == "registry" and confidential:
        raise Refusal("A registry record is made to be published. Leave out --confidential.")
    name = "report.yaml" if format == "registry" else f"report.{format}"
    is_own = len(folders) == 1 and (holds_run(Path(folders[0])) or _runs_in(Path(folders[0])))
    home = Path(folders[0]) if is_own else Path()
    folders = tuple(run for each in folders for run in _runs_in(Path(each)) or [Path(each)])
    path = Path(out) if out else (home / "private" if confidential else home) / name
    _refuse_target(path, confidential=confidential)
    opened = [SharedFolder(folder) for folder in folders]
    for folder, shared in zip(folders, opened, strict=True):
        if shared.manifest.plan.tuning and any(
            (e / TRIALS_FILE).is_file() for e in shared.path.resolve().parents
        ):
            raise Refusal(f"{folder} is one trial of an unfinished sweep, and must stay private.")
        if shared.format == 1 and not shared.manifest.schema.public_data:
            logger.warning(
                "%s is from release 0.1.0, and its shared/ holds unprotected figures. Its owner can"
                " replace them with: fldp-audit upgrade",
                folder,
            )
    if confidential and not any(each.manifest.description.holds_rows for each in opened):
        raise Refusal(
            "A coordinator has no rows, and so no confidential report. Each site has its own."
        )
    report = build_report(opened, disjoint=disjoint)
    return _write(_confidential(report, folders) if confidential else report, format, path)


def write_editions(folders: Sequence[Path], home: Path) -> tuple[Path, Path | None]:
    """`home/report.html`, and `home/private/report.html` unless all the data is public."""
    public = build_report([SharedFolder(folder) for folder in folders])
    path = _write(public, "html", home / "report.html")
    full = _confidential(public, folders)
    return path, None if full is public else _write(full, "html", home / "private/report.html")
