"""One verdict, which stands, and which `recheck` derives again. Honest cases fail once in 1,000 seeds."""

import json
import shutil
from functools import reduce

import numpy as np
import pytest
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fldp_audit
from fldp_audit.auditing import canaries, games, referee
from fldp_audit.auditing.twin import Twin
from fldp_audit.engine import trainer
from fldp_audit.federation import transcript
from fldp_audit.store.shared import SharedFolder

pytestmark = pytest.mark.usefixtures("undrawn", "vetted_once")

SMALL = {"data": "breast-cancer", "clients": 2, "epsilon": 4, "rounds": 5, "local_steps": 1}


@pytest.fixture(autouse=True)
def little_work(monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: (None, None))
    monkeypatch.setattr(canaries, "_TRIALS", 100_000)


def quieter(monkeypatch, kept, honest=trainer._noise):
    monkeypatch.setattr(
        trainer, "_noise", lambda random, out, stds, steps: honest(random, out, stds * kept, steps)
    )


def report_of(folder):
    return json.loads(fldp_audit.write_report(folder, format="json").read_text())


def test_the_twins_named_shortfall_is_found_and_the_violation_stands(tmp_path, monkeypatch):
    folder = fldp_audit.train(out=tmp_path / "a", **SMALL).folder
    asked = {"attack": "canary", "observer": "server"}
    first = fldp_audit.audit(folder, **asked)
    assert first.power_from in first.summary
    assert "witness" in first.power_from
    with monkeypatch.context() as patch:
        quieter(patch, 1 - first.headline.detectable_noise_shortfall)
        assert any(fldp_audit.audit(folder, **asked).headline.violation for _ in range(3))
    for path in (folder / "shared").glob("audit*.json"):
        path.unlink()
    assert report_of(folder)["verdict"] == "violation"
    assert fldp_audit.audit(folder, attack="loss", audit_seconds=0.1).verdict == "violation"
    assert report_of(folder)["verdict"] == "violation"
    assert fldp_audit.recheck(folder / "report.json").passed


@pytest.mark.parametrize(("trust", "kept"), [("local", 1), ("local", 0.6), ("central", 1)])
def test_canaries_in_one_training_of_the_real_model(tmp_path, monkeypatch, trust, kept):
    options = {"data": "digits", "model": "small-cnn", "clients": 4, "rounds": 20, "trust": trust}
    folder = fldp_audit.train(out=tmp_path / "a", **SMALL | options).folder
    quieter(monkeypatch, kept)
    (found,) = fldp_audit.audit(folder, attack="one-run").findings
    assert (found.violation, found.epsilon_mechanism_bound > 4.3) == (kept < 1, kept < 1)
    assert 0.2 < found.epsilon_lower_bound < found.epsilon_gaussian_bound
    assert found.epsilon_mechanism_bound > 3
    assert "of the real model" in found.measured_on


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict") / "a"
    fldp_audit.train(out=folder, **SMALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
        patch.setattr(referee, "_SECONDS", 0.3)
        fldp_audit.audit(folder, attack=["canary", "loss"], observer="public")
    return fldp_audit.write_report(folder, format="json")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("audit.findings.0.epsilon_lower_bound", 9.0),
        ("audit.findings.0.epsilon_mechanism_bound", 0.123),
        ("audit.findings.0.detectable_noise_shortfall", 0.001),
        ("audit.findings.0.counts.alpha", 0.5),
        ("audit.findings.1.epsilon_gaussian_bound", 3.0),
        ("audit.findings.2.membership.rates.0.allowed", 0.9),
        ("audit.detectable_noise_shortfall", 0.01),
        ("audit.verdict", "inconclusive"),
        ("testimony.detectable_noise_shortfall", 0.01),
        ("testimony.examination.problems.noise", "It was missing."),
        ("testimony", None),
        ("plan.clients.0.units", 100_000),
    ],
)
def test_recheck_derives_each_number_again(stored, tmp_path, path, value):
    report = json.loads(stored.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    reduce(lambda part, key: part[key], parents, report["runs"][0])[last] = value
    (tmp_path / "edited.json").write_text(json.dumps(report))
    assert not fldp_audit.recheck(tmp_path / "edited.json").passed


def test_an_unedited_report_passes(stored):
    assert fldp_audit.recheck(stored).problems == []


def test_a_person_pays_and_is_attacked_in_her_sites_turns_only(tmp_path):
    row = np.arange(1200)
    table = {"x": row % 7, "y": row % 3 == 0, "who": row // 2, "site": (row // 2 + row % 2) % 10}
    roles = {"label": "y", "person_column": "who", "client_column": "site", "public_data": True}
    plan = {"clients_per_round": 1, "rounds": 60, "local_steps": 1, "noise_multiplier": 8}
    run = fldp_audit.train(data=table, out=tmp_path / "a", **roles, **plan)
    ledger = SharedFolder(run.folder).final_ledger()
    assert ({each.steps for each in run.guarantees}, run.audit) == ({12}, None)
    server, public = (Twin.of(run.plan, ledger, 0, each) for each in ("server", "public"))
    assert server.observations == 12
    assert public.signal().noise == pytest.approx(8 * 60**0.5, rel=0.05)


@pytest.mark.usefixtures("coarse")
@pytest.mark.parametrize(
    "noise", [{"noise_multiplier": 0.3}, {"noise_multiplier": 1e6}, {"epsilon": 500}]
)
def test_extreme_noise_gets_a_report(tmp_path, audit_work, noise):
    audit_work(0.3)
    settings = SMALL | {"epsilon": None, "rounds": 60, "attack": "canary"} | noise
    run = fldp_audit.run(out=tmp_path / "a", **settings)
    assert report_of(run.folder)["verdict"] in ("no-violation-found", "inconclusive")


def test_without_kept_rounds_the_attacks_that_need_them_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_BYTES", 10)
    found = fldp_audit.run(out=tmp_path / "a", attack="membership", audit_seconds=2, **SMALL).audit
    assert {each.observer for each in found.findings} == {"public"}
    assert any("No round" in note for note in found.skipped)


@pytest.mark.usefixtures("coarse")
def test_a_slow_clock_changes_no_effort_unless_there_is_a_cap(tmp_path, monkeypatch):
    folder, asked = fldp_audit.train(out=tmp_path / "a", **SMALL).folder, {"observer": "server"}
    monkeypatch.setattr(referee, "_SECONDS", 1)
    idle = fldp_audit.audit(shutil.copytree(folder, tmp_path / "b"), **asked)
    hours = iter(range(0, 10**9, 3600))
    for module in games, referee:
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: next(hours)}))
    busy, capped = fldp_audit.audit(folder, **asked), fldp_audit.audit(folder, audit_seconds=5)
    efforts = [[(each.attack, each.trials) for each in found.findings] for found in (idle, busy)]
    assert efforts[0] == efforts[1]
    assert [each.attack for each in capped.findings] == ["canary"]


class Packing(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.recurrent = nn.GRU(1, classes, batch_first=True)

    def forward(self, x):
        lengths = 1 + (x[:, :2] > 0).sum(dim=1)
        packed = pack_padded_sequence(x[:, :3, None], lengths, True, enforce_sorted=False)
        return self.recurrent(packed)[1][0]


@pytest.mark.usefixtures("coarse")
def test_a_model_that_packs_its_batch_is_witnessed_and_audited(tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.auditing.checks._NOISE_VALUES", 4000)  # it has only 30 weights
    settings = SMALL | {"model": Packing, "rounds": 2, "batch_size": 8, "audit_seconds": 0.5}
    found = fldp_audit.run(out=tmp_path / "a", attack="canary", **settings).audit
    assert (found.problems, sum(check.of_real_run for check in found.checks)) == ([], 6)
