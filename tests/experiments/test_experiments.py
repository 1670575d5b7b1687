import json
from pathlib import Path

import pytest

import fldp_audit
from fldp_audit import api
from fldp_audit.experiments import mutations, paper

pytestmark = pytest.mark.usefixtures("coarse", "undrawn")


def test_the_paper_keeps_its_results_and_resumes(cli, tmp_path, monkeypatch):
    honest = paper._Part.options
    monkeypatch.setattr(
        paper._Part, "options", lambda part, quick: honest(part, quick) | {"data": "digits"}
    )
    monkeypatch.setattr(
        api, "check", lambda check=api.check, **options: check(**options | {"data": "digits"})
    )
    arguments = "experiment", "--quick", "--out", tmp_path, "--json", "--only", "mnist-*-epsilon10"
    theirs, ours = cli(*arguments).values["rows"]
    assert theirs["epsilon_spent"] < 0.7 * ours["epsilon_spent"] == pytest.approx(7, abs=0.01)
    assert theirs["delta"] == pytest.approx(1 / 200, rel=0.02)
    assert {"mnist.png", "tables.md"} <= {path.name for path in tmp_path.iterdir()}

    monkeypatch.setattr(api, "train", None)
    assert cli(*arguments).values["rows"] == [theirs, ours]
    assert (
        "quick form"
        in cli("experiment", "--out", tmp_path, "--only", "mnist-ours-epsilon10", status=2).stderr
    )
    assert (
        "Unknown part" in cli("experiment", "--out", tmp_path, "--only", "cifar*", status=2).stderr
    )


@pytest.mark.parametrize(
    ("name", "parts", "words"),
    [
        ("trust", ["accuracy-client-central-1", "property-client-1"], "Allowed"),
        ("attacks", ["*-epsilon8"], "most that is allowed"),
        ("reconstruction", ["*-no-dp-0"], "No DP (baseline)"),
        ("faults", ["server-median-0"], "1 of 1"),
        ("mutations", ["fault-noise-short-at-large-sites"], "1 of 1"),
        ("validity", ["steinke-on-no-leak"], "of 5"),
        ("accounting-speed", ["epsilon-0", "by-round"], "geometric mean"),
        ("training-speed", ["dense"], "geometric mean"),
        ("command-speed", ["epsilon"], "Median"),
    ],
)
def test_each_experiment_has_a_quick_form(cli, tmp_path, name, parts, words):
    only = (f"--only={part}" for part in parts)
    assert words in cli("experiment", name, "--quick", "--out", tmp_path, *only).stdout
    assert {json.loads(path.read_text())["quick"] for path in tmp_path.glob("*.json")} == {True}


def test_each_mutation_still_has_its_one_place_in_the_source():
    faults, source = mutations.faults(), Path(fldp_audit.__path__[0])
    assert [
        each.name for each in faults if (source / each.file).read_text().count(each.old) != 1
    ] == []
    assert len(faults) >= 30
