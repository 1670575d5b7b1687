"""Rewriting a format 1 folder as format 2, so that its `shared/` may be published."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from fldp_audit.common.atomic import sync_folder, write_atomically
from fldp_audit.privacy.plan import Plan, Purpose
from fldp_audit.store import migration
from fldp_audit.store.contents import FILES, LEDGER, MANIFEST, MEASUREMENTS, ORIGIN, File
from fldp_audit.store.files import Files, damaged, read_json
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import JOURNAL_FILE, Journal

logger = logging.getLogger(__name__)

_OLD_FILES = "shared/*.json", "private/study.json", "private/checkpoint-*", "report.html"


def _keep_originals(folder: Path) -> None:
    originals, draft = folder / migration.ORIGINALS, folder / f"{migration.ORIGINALS}-draft"
    if not originals.exists():
        for path in (path for pattern in _OLD_FILES for path in folder.glob(pattern)):
            copy = draft / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(copy, path.read_bytes())
        draft.rename(originals)
        sync_folder(originals.parent)


class _Checkpoint(NamedTuple):
    rounds_done: int
    weights: bytes
    codes: list[migration.Json]
    measured: migration.Json


def _checkpoint(originals: Path) -> _Checkpoint | None:
    """The state that the old ledger had paid for."""
    if not (done := read_json(originals / "shared" / LEDGER.name).get("rounds_done")):
        return None
    path = originals / f"private/checkpoint-{done}.safetensors"
    try:
        with safe_open(path, "np") as file:
            weights, note = file.get_tensor("weights"), json.loads(file.metadata()["note"])
        measured = {name: note[name] for name in ("kept_rounds", "seconds")}
        measured["history"] = migration.history(note["history"])
        return _Checkpoint(done, weights.astype("<f4").tobytes(), note["codes"], measured)
    except (SafetensorError, OSError, ValueError, TypeError, KeyError) as problem:
        raise damaged(path, problem) from problem


def _write_journal(private: Path, plan: Plan, saved: _Checkpoint | None) -> None:
    for stale in private.glob(f"{JOURNAL_FILE}*"):
        stale.unlink()
    Journal.create(private)
    if saved is None:
        return
    passes = plan.preprocessing.passes if plan.preprocessing else 0
    paid: dict[Purpose, int] = {"preprocessing": passes, "training": saved.rounds_done}
    with Journal.opened(private) as journal:
        for purpose, count in paid.items():
            for number in range(count):
                if events := plan.costs(purpose, number):
                    journal.enter((purpose, number), b"", events)
        journal.save("preprocessing", passes, json.dumps(saved.codes).encode())
        journal.save("training", saved.rounds_done, saved.weights)
        journal.save("measurements", saved.rounds_done, json.dumps(saved.measured).encode())
        journal.sync()


def _parsed(documents: dict[str, migration.Json], part: Path) -> list[tuple[Files, File[Any], Any]]:
    """Each file with its place and its content, the manifest last."""
    files = []
    for name in sorted(documents, key=lambda name: name == MANIFEST.name):
        kind = next(each for each in FILES if name.startswith(Path(each.name).stem))
        file = replace(kind, name=name)
        files.append((Files(part), file, Files(part, documents).read(file)))
    return files


def upgrade(folder: RunFolder) -> RunFolder:
    """The manifest is written last, so an upgrade that is cut short is simply done again."""
    with folder.locked():
        if RunFolder(folder.path).shared.format != 1:  # another process was first
            return RunFolder(folder.path)
        originals = folder.path / migration.ORIGINALS
        source = originals if originals.exists() else folder.path
        new, saved = migration.folder(folder.shared.path), _checkpoint(source)
        origin = read_json(source / "private" / ORIGIN.name)
        new.private[ORIGIN.name] = origin | {"settings": origin.get("study")}
        if saved:
            new.shared[MANIFEST.name]["schema"] |= migration.columns(saved.codes)
            (new.shared | new.private).get(MEASUREMENTS.name, {}).update(saved.measured)
        # A damaged file is refused here, before anything has changed.
        files = _parsed(new.private, folder.private.path) + _parsed(new.shared, folder.shared.path)
        _keep_originals(folder.path)
        _write_journal(folder.private.path, folder.shared.manifest.plan, saved)
        for pattern in "report.html", f"shared/{LEDGER.name}", "private/checkpoint-*":
            for path in folder.path.glob(pattern):
                path.unlink()
        for part, file, content in files:
            part.write(file, content)
    logger.warning(
        "%s now has format 2, and its old files are in %s. Other reports and copies of shared/ from"
        " before hold unprotected figures.",
        folder.path,
        originals,
    )
    return RunFolder(folder.path)
