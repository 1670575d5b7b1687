"""Training into a folder, under crashes, full disks and races."""

import errno
import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path
from subprocess import PIPE

import pytest
import torch

import fldp_audit
from fldp_audit import Failure, Refusal
from fldp_audit.common import atomic
from fldp_audit.data import loading
from fldp_audit.sites.site import Site
from fldp_audit.store.contents import ATTACKS, AUDIT, MEASUREMENTS
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.journal import Journal
from fldp_audit.store.shared import holds_run

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

QUICK = {"epsilon": 3, "rounds": 3}


class Killed(BaseException):
    pass


@pytest.fixture
def finished(tmp_path, clinic_options):
    return fldp_audit.run(
        out=tmp_path / "run", audit_seconds=0.2, attack="loss", **clinic_options, **QUICK
    )


def test_the_shared_part_has_the_model_and_nothing_private(tmp_path, finished):
    assert stat.S_IMODE((finished.folder / "private").stat().st_mode) == 0o700
    assert {path.suffix for path in finished.folder.rglob("*.*")} == {
        ".json",
        ".safetensors",
        ".html",
        ".md",
        ".csv",
        ".sqlite",
    }
    origin = json.loads((finished.folder / "private/study.json").read_text())
    shutil.rmtree(finished.folder / "private")
    everything = b"".join(path.read_bytes() for path in finished.folder.rglob("*.*"))
    for secret in str(tmp_path), origin["data_fingerprint"], "P0001", "Stroke":
        assert secret.encode() not in everything
    x = torch.randn(4, finished.model[1].in_features)
    assert fldp_audit.load_model(finished.folder)(x).equal(finished.model(x))
    assert fldp_audit.write_report(finished.folder, format="json").exists()
    with pytest.raises(Refusal, match="data owner"):
        fldp_audit.audit(finished.folder)


def test_nothing_is_overwritten_and_a_refusal_leaves_nothing(tmp_path, finished, clinic_options):
    for out in finished.folder, tmp_path, tmp_path / "clinic.csv":
        with pytest.raises(Refusal, match="already"):
            fldp_audit.train(out=out, **clinic_options, **QUICK)
    with pytest.raises(Refusal, match="images"):
        fldp_audit.train(out=tmp_path / "new", model="cnn", **clinic_options, **QUICK)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clinic.csv", "run"]


@pytest.mark.parametrize(
    "fault",
    [Killed(), OSError(errno.ENOSPC, "No space left on device")],
    ids=["killed", "disk full"],
)
def test_a_fault_at_any_write_is_resumed_and_the_ledger_never_lags(
    tmp_path, clinic_options, monkeypatch, fault
):
    real_sync, real_commit, real_answer = os.fsync, Journal.sync, Site.answer
    examined, read, real_load = set(), {}, loading.load

    def load(options, **how):  # the file never changes
        if (key := repr((options, how))) not in read:
            read[key] = real_load(options, **how)
        return read[key]

    monkeypatch.setattr(loading, "load", load)
    for fatal in count(0, 1 if isinstance(fault, Killed) else 3):
        out, syncs, released = tmp_path / f"run{fatal}", count(), {}

        def sync(_, syncs=syncs, fatal=fatal):
            if next(syncs) == fatal:
                raise fault

        def commit(journal):  # the fault comes just before it, or just after
            sync(None)
            real_commit(journal)
            sync(None)

        def answer(site, request, released=released):
            release = real_answer(site, request)
            earlier = released.setdefault((request.purpose, request.number), release.values)
            assert earlier.tolist() == release.values.tolist()
            return release

        monkeypatch.setattr(Site, "answer", answer)
        monkeypatch.setattr(atomic.os, "fsync", sync)
        monkeypatch.setattr(Journal, "sync", commit)
        options = (
            clinic_options | QUICK | {"trust": "central", "drop": ("patient", "visit", "ward")}
        )
        try:
            fldp_audit.train(out=out, **options)
            break
        except type(fault):
            pass
        monkeypatch.setattr(atomic.os, "fsync", real_sync)
        monkeypatch.setattr(Journal, "sync", real_commit)
        if holds_run(out):
            examined.add(len(released))
            with Journal.opened(out / "private") as journal:
                assert all(map(journal.has_charged, released))
            assert len(released) == 8 or not (out / "shared/model.safetensors").exists()
        resumed = fldp_audit.train(out=out, resume=True, **options)
        assert (resumed.guarantees[-1].steps, len(released)) == (3, 8)
        assert 2.99 < resumed.epsilon <= 3
        assert not list(out.rglob("*.partial"))
    assert fatal > 30
    assert examined >= {0, 8}
    assert len(examined) > 5


def test_the_ledger_and_each_file_wait_for_the_disk(tmp_path, monkeypatch):
    """The other tests do not wait."""
    synced = []
    monkeypatch.setattr(sqlite3, "connect", sqlite3.dbapi2.connect)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    Journal.create(tmp_path)
    with Journal.opened(tmp_path) as journal:
        assert journal._first("PRAGMA synchronous") == (2,)  # FULL
    atomic.write_atomically(tmp_path / "file", "whole")
    paths = [tmp_path / "file", tmp_path] if os.name == "posix" else [tmp_path / "file"]
    assert synced == [path.stat().st_ino for path in paths]


def test_a_run_is_never_trained_again_without_its_ledger(tmp_path, clinic_options):
    def kill(task, done, total, note):
        if done == 2:
            raise Killed

    with pytest.raises(Killed):
        fldp_audit.train(out=tmp_path / "run", progress=kill, **clinic_options, **QUICK)
    assert [path.name for path in (tmp_path / "run/shared").iterdir()] == ["run.json"]
    ledger = tmp_path / "run/private/ledger.sqlite"
    for damage in lambda: os.truncate(ledger, 5000), lambda: os.truncate(ledger, 0), ledger.unlink:
        damage()
        with pytest.raises(Refusal, match=r"ledger\.sqlite is damaged"):
            fldp_audit.train(out=tmp_path / "run", resume=True)


def test_divergence_is_told_only_once_it_is_paid_for(tmp_path):
    options = {"data": "digits", "model": "mlp", "no_privacy": True, "learning_rate": 1e12}
    messages = []
    for _ in range(2):
        with pytest.raises(Failure, match="diverged in round") as failure:
            fldp_audit.train(out=tmp_path / "run", resume=True, **options)
        messages.append(str(failure.value))
    with Journal.opened(tmp_path / "run/private") as journal:
        (paid,) = set(journal.totals().values())
    assert all(f"round {paid}." in message for message in messages)


def test_measurements_on_private_rows_cannot_be_written_to_shared(finished):
    folder = RunFolder(finished.folder)
    exact = {file: folder.private.read(file) for file in (ATTACKS, MEASUREMENTS)}
    for file, content in (exact | {AUDIT: finished.audit}).items():
        with pytest.raises(AssertionError, match="nobody paid"):
            folder.shared.write(file, content)


def test_the_disclosure_is_edited_without_training_again(finished):
    model = (finished.folder / "shared/model.safetensors").read_bytes()
    fldp_audit.train(out=finished.folder, resume=True, disclosure={"purpose": "Triage at night"})
    assert (finished.folder / "shared/model.safetensors").read_bytes() == model
    for report in finished.report, finished.confidential_report:
        assert "Triage at night" in report.read_text(encoding="utf-8")


def test_a_renamed_column_is_named(clinic_options, finished):
    path = Path(clinic_options["data"])
    text = path.read_text()
    for name, message in (
        ("Age", "'age' is now named 'Age'"),
        ("years", "'age' is now named 'years'"),
    ):
        path.write_text(text.replace("age", name, 1))
        with pytest.raises(Refusal, match=message):
            fldp_audit.audit(finished.folder)


def test_resuming_notices_an_option_that_went_back_to_its_default(tmp_path):
    fldp_audit.train(out=tmp_path / "run", data="digits", trust="central", **QUICK)
    with pytest.raises(Refusal, match="--trust was central, not local"):
        fldp_audit.train(out=tmp_path / "run", resume=True, trust="local")


HALTING = """
import sys, fldp_audit

def halt(task, done, *_):
    if (task, done) == ("Training", 9):
        print("halted", flush=True)
        sys.stdin.read()

fldp_audit.train(data="digits", epsilon=3, rounds=60, clients=2, out=sys.argv[1], progress=halt)
"""


def test_a_real_kill_and_a_second_process(tmp_path, cli):
    out = tmp_path / "run"
    with subprocess.Popen([sys.executable, "-c", HALTING, out], stdin=PIPE, stdout=PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"halted"
            assert "Another process" in cli("train", "--out", out, "--resume", status=2).stderr
        finally:
            process.kill()
    assert not (out / "shared/training.json").exists()
    values = cli("train", "--out", out, "--resume", "--json").values
    assert {each["steps"] for each in values["guarantees"]} == {60}
    assert values["accuracy"] > 0.8


def test_a_truncated_file_gives_a_clear_error_or_does_not_matter(tmp_path, finished):
    files = [path.relative_to(finished.folder) for path in finished.folder.glob("*/**/*.*")]
    needed = set()
    for index, name in enumerate(files):
        copy = shutil.copytree(finished.folder, tmp_path / f"copy{index}")
        os.truncate(copy / name, (copy / name).stat().st_size // 2)
        try:
            fldp_audit.load_model(copy)
            fldp_audit.audit(copy, attack="loss", audit_seconds=0.1)
        except Refusal as refusal:
            assert f"{name} is damaged" in str(refusal)  # noqa: PT017
            needed.add(name)
    assert set(files) - needed == {
        *(
            Path("private", name)
            for name in ("coefficients.csv", "most-exposed.csv", "report.html")
        ),
        Path("shared/model-card.md"),
    }


def test_changed_data_model_or_settings_are_noticed(tmp_path, clinic_options, finished):
    with pytest.raises(Refusal, match="--epsilon was 3"):
        fldp_audit.train(out=finished.folder, resume=True, epsilon=8)
    path = Path(clinic_options["data"])
    moved = shutil.copy(path, tmp_path / "moved.csv")
    path.write_text(path.read_text().replace("Lung", "Heart", 1))
    for again in (
        lambda: fldp_audit.audit(finished.folder),
        lambda: fldp_audit.train(out=finished.folder, resume=True),
    ):
        with pytest.raises(Refusal, match="data has changed"):
            again()
    assert fldp_audit.audit(finished.folder, data=moved, attack="loss").earlier_verdicts == [
        finished.audit.verdict
    ]
    assert (finished.folder / "shared/audit-1.json").exists()

    model = tmp_path / "model.py"
    model.write_text(
        "from torch import nn\ndef make(shape, classes):\n    return nn.Linear(shape[0], classes)\n"
    )
    fldp_audit.train(out=tmp_path / "own", model=f"{model}:make", **clinic_options, **QUICK)
    model.write_text("raise SystemExit('a changed file must not run')")
    with pytest.raises(Refusal, match="model's file or the loss has changed"):
        fldp_audit.audit(tmp_path / "own")


def test_a_round_with_too_many_dropouts_is_neither_released_nor_charged(tmp_path):
    run = fldp_audit.train(
        out=tmp_path / "run",
        data="digits",
        epsilon=3,
        rounds=20,
        trust="distributed",
        dropouts=1,
        dropout_rate=0.15,
    )
    assert 0 < run.guarantees[0].steps < 20
    assert len(list(run.folder.glob("private/rounds/[0-9]*"))) == run.guarantees[0].steps


def test_a_later_format_is_refused(finished):
    manifest = finished.folder / "shared/run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(Refusal, match="format 99"):
        RunFolder(finished.folder)
