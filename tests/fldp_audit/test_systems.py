"""Streams that are not UTF-8, and Windows's rules for files, emulated."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import fldp_audit
from fldp_audit.api import sweeping
from fldp_audit.cli import main
from fldp_audit.cli.streams import encodable
from fldp_audit.common.atomic import write_atomically
from fldp_audit.store.journal import Journal

STORED = Path(__file__).parent / "stored"
SMALL = {"data": "breast-cancer", "rounds": 1, "no_privacy": True}


def output(encoding, *arguments):
    result = CliRunner(charset=encoding).invoke(
        main, [*map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout_bytes.decode(encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "cp437"])
def test_help_and_answers_name_the_symbols_that_a_stream_lacks(encoding):
    for command in [], *([name] for name in main.commands):
        assert not re.search(r"\\[ux]", output(encoding, *command, "--help"))
    steps = "--noise-multiplier 1 --sample-rate 0.01 --steps 10 --delta 1e-5"
    words = "ε = .* at δ = " if encoding == "cp437" else "epsilon = .* at delta = "
    assert re.match(words, output(encoding, "epsilon", *steps.split()))


def test_a_name_that_a_stream_lacks_keeps_its_characters_apart():
    stream = SimpleNamespace(encoding="cp1252")
    assert encodable("ε ≤ ∞ at Genève, δε", stream) == r"epsilon <= inf at Genève, \u03b4\u03b5"


def test_a_table_stays_aligned_in_windows_1252(tmp_path, write_csv):
    rows = [[n % 7, n % 2, ["東京", "大阪", "Genève"][n % 3]] for n in range(300)]
    data = write_csv(tmp_path / "sites.csv", ["x", "y", "site"], rows)
    options = "--data", data, "--label=y", "--client-column=site", "--epsilon=3", "--rounds=1"
    shown = output("cp1252", "train", *options, "--out", tmp_path / "run")
    table = [line.rstrip() for line in shown.splitlines() if re.search("sigma|1e-05", line)]
    assert {line.split()[0] for line in table} == {
        "Client",
        r"\u6771\u4eac",
        r"\u5927\u962a",
        "Genève",
    }
    assert len({*map(len, table)}) == 1
    values = json.loads(output("ascii", "train", "--resume", "--out", tmp_path / "run", "--json"))
    assert "東京" in {each["client"] for each in values["guarantees"]}


@pytest.fixture
def windows(monkeypatch):
    """Nothing is renamed onto what exists, nor moved or deleted while it is open or mapped."""
    if sys.platform != "linux":
        pytest.skip("The emulation reads /proc.")

    def strict(name):
        honest = getattr(os, name)

        def act(*paths, **options):
            if name == "rename" and Path(paths[1]).exists():
                raise FileExistsError(paths[1])
            held = Path("/proc/self/maps").read_text().split()
            held += [str(each.resolve()) for each in Path("/proc/self/fd").iterdir()]
            for path in (str(Path(each).resolve()) for each in paths):
                assert not [each for each in held if f"{each}/".startswith(f"{path}/")]
            return honest(*paths, **options)

        return act

    for name in "rename", "replace", "unlink":
        monkeypatch.setattr(os, name, strict(name))
    # Each system's lock deals with its own file.
    monkeypatch.setattr(
        "filelock.FileLock", lambda *_, **__: SimpleNamespace(acquire=int, release=int)
    )


@pytest.mark.usefixtures("windows")
def test_an_empty_folder_becomes_a_run_here_or_from_a_worker(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    made = fldp_audit.train(out=tmp_path / "here", **SMALL).folder
    monkeypatch.setattr(sweeping, "run_study", lambda _, out, dataset: shutil.copytree(made, out))
    (tmp_path / "sent").mkdir()
    data = sweeping._Data(SMALL["data"], sweeping.load_data(fldp_audit.Study(**SMALL)))
    sweeping._unpack(sweeping._run_elsewhere((SMALL, data)), tmp_path / "sent")
    here, sent = (
        {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.*")}
        for folder in (made, tmp_path / "sent")
    )
    assert Path("private/ledger.sqlite") in sent
    assert sent == here
    assert (tmp_path / "sent/private").stat().st_mode & 0o777 == 0o700


@pytest.mark.usefixtures("windows")
def test_an_old_checkpoint_is_let_go_before_it_is_deleted(tmp_path):
    folder = shutil.copytree(STORED / "format-1-private/unfinished", tmp_path / "run")
    assert list(folder.glob("private/checkpoint-*"))
    fldp_audit.upgrade(folder)
    assert not list(folder.glob("private/checkpoint-*"))


def test_the_ledger_opens_where_a_file_address_would_name_a_host(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "as_uri", lambda path: f"file://server{path}")
    (folder := tmp_path / "50% of #1?").mkdir()
    Journal.create(folder)
    base = sqlite3.connect(folder / "ledger.sqlite")
    assert base.execute("SELECT * FROM charges").fetchall() == []
    base.close()


def test_the_benchmarks_load_without_the_resource_module():
    code = "import sys; sys.modules['resource'] = None; import fldp_audit.experiments.benchmarks.timing"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sweeps_folders_suit_windows_and_old_ones_keep_their_names(tmp_path):
    values = "Ill", "ill", "No.", 'a<b>:"|?*', "東" * 60 + "1", "東" * 60 + "2", "old" * 60
    names = [sweeping._full_name({"label": value}) for value in values]
    (tmp_path / names[-1]).mkdir()
    *new, old = folders = list(sweeping._folders(tmp_path, names))
    assert (new[0].name, old.name) == ("label=Ill", "label=" + "old" * 60)
    assert len({folder.name.lower() for folder in new}) == len(new)
    for folder in new:
        assert re.fullmatch(r"[\w=%.-]{1,79}\w", folder.name)
        folder.mkdir()
    assert list(sweeping._folders(tmp_path, names[:0:-1])) == folders[:0:-1]


def test_a_sweeps_list_may_be_longer_than_a_files_name(cli, tmp_path):
    values = ",".join(map(str, range(1, 202)))
    refused = cli("sweep", "--data", "digits", "--epsilon", values, "--out", tmp_path, status=2)
    assert "That makes 201 runs" in refused.stderr


def test_a_file_may_have_the_longest_name_that_the_system_allows(tmp_path):
    write_atomically(tmp_path / ("n" * 255), "whole")
    assert (tmp_path / ("n" * 255)).read_text() == "whole"
