"""What an earlier release stored still opens, whole. The files in stored/ are never regenerated.

`format-1-private` has runs on a made-up table that today's rules would refuse: it has a class of two
rows, one `refused` among yes and no, and five people at two sites.
"""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.common import atomic
from fldp_audit.reporting import json_schema
from fldp_audit.store.contents import FILES, FORMAT
from fldp_audit.store.journal import Journal

pytestmark = pytest.mark.usefixtures("undrawn", "vetted_once")

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_is_reported_rechecked_and_audited_again(number, tmp_path, cli):
    folder = shutil.copytree(STORED / f"format-{number}", tmp_path / "run")
    verdict = json.loads((folder / "shared/audit.json").read_text(encoding="utf-8"))["verdict"]
    assert not fldp_audit.recheck(folder / "report.json").problems
    text = fldp_audit.write_report(folder, format="md").read_text("utf-8")
    assert "A stored study" in text
    assert "Real rows: membership inference" in text
    assert sum(each.numel() for each in fldp_audit.load_model(folder).parameters()) == 62

    resumed = cli("train", STORED / "study.toml", "--resume", "--out", folder, "--json").values
    assert all(2.9 < each["epsilon"] <= 3 for each in resumed["guarantees"][::3])
    again = fldp_audit.audit(folder, attack="gradient-alignment", audit_seconds=0.5)
    assert again.findings
    assert again.earlier_verdicts == [verdict]


def test_the_stored_types_are_those_of_this_format():
    now = {file.name: json_schema(file.kind) for file in FILES}
    frozen = json.loads((STORED / f"format-{FORMAT}.schema.json").read_text(encoding="utf-8"))
    assert without_prose(now) == frozen, "A stored type changed. That needs a new format."


def without_prose(schema):
    if isinstance(schema, dict):
        kept = {k: v for k, v in schema.items() if not (k == "description" and isinstance(v, str))}
        return {key: without_prose(value) for key, value in kept.items()}
    return [without_prose(each) for each in schema] if isinstance(schema, list) else schema


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1-private", tmp_path / "old"))


def contents(*paths):
    return {path: path.read_bytes() for each in paths for path in Path(each).rglob("*.*")}


def report_on(folder, **options):
    return json.loads(fldp_audit.write_report(folder, out="new.json", **options).read_bytes())


@pytest.mark.usefixtures("old", "coarse")
@pytest.mark.parametrize("folder", ["records", "clients"])
def test_a_new_report_on_an_old_run_follows_the_new_rule(folder):
    before, training = (
        contents(folder),
        json.loads(Path(folder, "shared/training.json").read_bytes()),
    )
    public, full = report_on(folder), report_on(folder, confidential=True)
    assert contents(folder) == before
    assert fldp_audit.recheck("new.json").passed
    for unpaid in "test_rows", "accuracy", "by_class", "P00":
        assert unpaid not in json.dumps(public)
    measured = full["runs"][0]["measurements"]
    assert measured["history"][-1]["metrics"]["accuracy"] == training["history"][-1]["accuracy"]
    assert report_on(shutil.copytree(f"{folder}/shared", "copy")) == public

    fldp_audit.upgrade(folder)
    assert report_on(folder) == public
    assert report_on(folder, confidential=True)["runs"][0]["audit"] == full["runs"][0]["audit"]
    for unpaid in b"test_rows", b"accuracy", b"by_class", b'"P00':
        assert not any(unpaid in content for content in contents(f"{folder}/shared").values())
    kept = set(contents(folder).values())
    assert [path for path, content in before.items() if content not in kept] == []
    assert fldp_audit.audit(folder, attack="canary", audit_seconds=0.2, observer="public").findings


@pytest.mark.usefixtures("old")
def test_an_old_json_report_is_rechecked_and_still_caught_out():
    found = fldp_audit.recheck("records/report.json")
    assert (found.problems, "unprotected" in found.notes[-1]) == ([], True)
    report = json.loads(Path("records/report.json").read_bytes())
    report["runs"][0]["analysis"]["mu"] *= 0.9
    Path("forged.json").write_text(json.dumps(report))
    assert "analysis.mu" in fldp_audit.recheck("forged.json").problems[0]


@pytest.mark.usefixtures("old")
@pytest.mark.parametrize(("folder", "done"), [("unfinished", 3), ("unstarted", 0)])
def test_an_unfinished_old_run_goes_on_where_it_was(folder, done):
    seen = []
    with pytest.raises(Refusal, match="not finished"):
        fldp_audit.write_report(folder)
    run = fldp_audit.train(out=folder, resume=True, progress=lambda _, at, *__: seen.append(at))
    assert seen == list(range(done, 6))
    assert run.guarantees[0].steps == 2 * sum(map(run.plan.is_released, range(5)))
    assert 20 < run.epsilon <= 30
    assert report_on(folder)["runs"][0]["schema"]["columns"][1]["kind"] == "category"


@pytest.mark.usefixtures("old")
@pytest.mark.parametrize("folder", ["records", "unfinished"])
def test_an_upgrade_that_is_cut_short_is_done_again(folder, monkeypatch):
    def state(path):
        with Journal.opened(path / "private") as journal:
            saved = journal.totals(), journal.load("training")
        return saved, {each.name: each.read_bytes() for each in path.glob("*/*.json")}

    monkeypatch.setattr("fldp_audit.api.upgrading.rewrite_reports", lambda _: None)
    expected, real_sync = state(fldp_audit.upgrade(shutil.copytree(folder, "whole"))), os.fsync
    for fatal in count():
        copy, syncs = shutil.copytree(folder, f"copy{fatal}"), count()

        def sync(descriptor, syncs=syncs, fatal=fatal):
            if next(syncs) == fatal:
                raise KeyboardInterrupt

        monkeypatch.setattr(atomic.os, "fsync", sync)
        try:
            fldp_audit.upgrade(copy)
            break
        except KeyboardInterrupt:
            monkeypatch.setattr(atomic.os, "fsync", real_sync)
        assert state(fldp_audit.upgrade(copy)) == expected
    assert fatal > 10


@pytest.mark.usefixtures("old")
def test_an_old_partition_by_label_is_not_vouched_for():
    path = Path("records/shared/run.json")
    manifest = json.loads(path.read_bytes())
    manifest["description"]["options"]["partition"] = "dirichlet"
    path.write_text(json.dumps(manifest))
    assert "No guarantee for the file" in fldp_audit.write_report("records").read_text("utf-8")


def test_a_run_on_files_that_were_read_by_earlier_rules_is_resumed(tmp_path, monkeypatch):
    """`earlier-rules` has a Windows-1252 site, a stray file, and cells that are now read otherwise."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-2-earlier-rules", tmp_path / "old"))
    assert fldp_audit.train(data="sites", out="run", resume=True).guarantees[0].client == "Genève"
    path = Path("sites/Zug.csv")
    path.write_bytes(path.read_bytes().replace(b"401.9", b"401.8", 1))
    with pytest.raises(Refusal, match="has changed"):
        fldp_audit.train(data="sites", out="run", resume=True)
