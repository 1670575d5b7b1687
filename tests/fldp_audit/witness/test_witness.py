"""The witness of the real run. An honest case raises a false alarm less than once in a trillion runs."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.accountants import epsilon
from fldp_audit.engine import sampling, stacked, trainer, vetting
from fldp_audit.federation import server
from fldp_audit.federation.server import Server
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.trust import Distributed
from fldp_audit.scoring.tallies import Tallies
from fldp_audit.sites import counting
from fldp_audit.store.shared import SharedFolder
from fldp_audit.witness import spot_checks, tails

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")


@pytest.fixture
def train(tmp_path, clinic_options):
    def train(name="run", **options):
        settings = clinic_options | {"epsilon": 3, "rounds": 24, "batch_size": 20, "local_steps": 1}
        return fldp_audit.train(out=tmp_path / name, **settings | options)

    return train


def seen(run):
    return SharedFolder(run.folder).testimony().examination


class RarelyRandom(nn.Linear):
    def __init__(self, shape, classes):
        super().__init__(shape[0], classes)

    def forward(self, x):
        return super().forward(x) * (torch.rand(len(x), 1) < 0.99)


def with_dropout(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.Dropout(0.5), nn.ReLU(), nn.Linear(8, classes))


@pytest.mark.parametrize(
    "options",
    [
        {"local_steps": None, "local_epochs": 0.5, "momentum": 0.9, "model": "mlp"},
        {"trust": "distributed", "dropouts": 1, "dropout_rate": 0.3},
        {"trust": "central", "unit": "client", "clients_per_round": 1},
        {"trust": "central", "learning_rate": 1e-9},
        {"person_column": "patient", "clients_per_round": 2, "batch_size": 1},
        {"model": with_dropout, "learning_rate": 100},
        {"model": RarelyRandom},
        {"engine": "opacus", "clip_norm": 1e-6},
    ],
)
def test_honest_training_passes_in_every_round(train, options):
    run = train(**options)
    assert (run.audit, seen(run).problems) == (None, {})
    assert seen(run).rounds == sum(map(run.plan.is_released, range(24)))


def test_wide_records_are_no_violation():
    pixels = np.random.default_rng(0).integers(256, size=(200, 1, 128, 128), dtype=np.uint8)
    data = {"x": pixels, "y": np.arange(200) % 2}
    run = fldp_audit.train(data=data, model="logreg", epsilon=30, rounds=1)
    assert (run.plan.centring.is_measured, seen(run).problems) == (True, {})


def test_a_row_that_overflows_is_no_violation(tmp_path):
    def model(shape, classes):
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, classes))

    x = np.random.default_rng(0).normal(size=(100, 6))
    x[:10, 1] = 1e30
    assert (
        fldp_audit.train(
            data=(x, x[:, 0] > 0), model=model, epsilon=3, rounds=5, out=tmp_path / "a"
        ).audit
        is None
    )


def test_a_buffer_that_differs_in_each_build_is_refused(train):
    def model(shape, classes):
        layer = nn.Linear(shape[0], classes)
        layer.register_buffer("table", torch.tensor(np.random.default_rng().random(3)))
        return layer

    with pytest.raises(Refusal, match="'table' is not trained"):
        train(model=model)


def scaled(honest, factor):
    return lambda *arguments: factor * honest(*arguments)


def too_often(random, trials, rate, honest=sampling.successes):
    return honest(random, trials, min(1.5 * rate, 1))


def stretched(dataset, rows, weights, binnings, honest=counting.histograms):
    return np.roll(honest(dataset, rows, weights, binnings), 1)


def about_the_median(tallies, outputs, labels, honest=Tallies.of):
    return honest(tallies, outputs - np.median(outputs, axis=0), labels)


@pytest.mark.parametrize(
    ("aspect", "fault", "options"),
    [
        ("clipping", (stacked, "clip_factors", scaled(stacked.clip_factors, 1.2)), {}),
        ("sampling", (sampling, "successes", too_often), {}),
        ("counts", (NoisyCounts, "add_noise", lambda _, counts, *__, **___: counts), {}),
        ("counts", (counting, "histograms", stretched), {}),
        ("counts", (Tallies, "of", about_the_median), {}),
        ("rounds", (Server, "_gain", scaled(Server._gain, 2)), {"centre_inputs": "no"}),
        (
            "noise",
            (server, "noise_like", lambda total, _: 0 * total),
            {"trust": "central", "learning_rate": 1e-6},
        ),
        (
            "ledger",
            (Distributed, "honest_shares", lambda _, clients: clients),
            {"trust": "distributed"},
        ),
    ],
)
def test_a_fault_that_is_gone_by_the_audit_is_a_violation(train, aspect, fault, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vetting._Comparison, "_wrong_parameter", lambda *_: None)
        patch.setattr(*fault)
        run = train(**options)
    assert aspect in seen(run).problems
    assert run.audit.verdict == "violation"


def test_what_the_witness_found_is_reported_and_cannot_be_edited_out(train, monkeypatch):
    with monkeypatch.context() as patch:
        quieter(patch, 0.9)
        run = train()
    report = json.loads(fldp_audit.write_report(run.folder, format="json").read_text())
    assert report["verdict"] == "violation"
    testimony = json.loads((path := run.folder / "shared/witness.json").read_text())
    testimony["examination"]["problems"] = {}
    path.write_text(json.dumps(testimony))
    with pytest.raises(Refusal, match="Restore it"):
        fldp_audit.audit(run.folder)


def quieter(monkeypatch, shortfall, honest=trainer._noise):
    monkeypatch.setattr(
        trainer,
        "_noise",
        lambda random, out, stds, steps: honest(random, out, stds * (1 - shortfall), steps),
    )


def test_the_shortfall_that_it_names_is_found(train, monkeypatch):
    """At the stated power of 95%, this fails less than once in 400 seeds."""
    monkeypatch.setattr(spot_checks, "_FREE_SECONDS", 0)  # they are about clipping
    shortfall = SharedFolder(train().folder).testimony().detectable_noise_shortfall
    quieter(monkeypatch, shortfall)
    assert shortfall < 0.3
    assert sum("noise" in seen(train(str(n))).problems for n in range(12)) >= 9


def test_a_violation_outlives_a_crash_and_a_resume_is_no_violation(train, monkeypatch):
    def crash(stage, done, total, note):
        if done == 15:
            raise KeyboardInterrupt

    for name in "honest", "faulty":
        with monkeypatch.context() as patch:
            quieter(patch, 0.9 * (name == "faulty"))
            with pytest.raises(KeyboardInterrupt):
                train(name, progress=crash)
    honest, faulty = (seen(train(name, resume=True)) for name in ("honest", "faulty"))
    assert (honest.problems, honest.starts, list(faulty.problems)) == ({}, 2, ["noise"])
    assert 20 < honest.rounds < 24


def test_the_false_alarms_are_paid_for_from_delta(train):
    run = train()
    ledger, worst = (
        SharedFolder(run.folder).final_ledger(),
        max(run.guarantees, key=lambda e: e.epsilon),
    )
    setting = {"sample_rate": worst.sample_rate, "noise_multiplier": worst.noise_multiplier}
    alpha = math.exp(-ledger.witness_surprise())
    left = worst.delta - alpha * (1 + math.exp(worst.epsilon))
    assert 0 < alpha < ledger.witness_delta < worst.delta / 1000
    assert epsilon(**setting, steps=worst.steps, delta=left) < worst.training_epsilon


def test_each_bound_is_above_the_true_tail():
    for count, ratio in (1, 9.0), (30, 0.3), (30, 2.5), (5000, 0.9), (5000, 1.1):
        true = min(stats.chi2.logcdf(count * ratio, count), stats.chi2.logsf(count * ratio, count))
        assert -true / 3 < tails.size_is_off(count * ratio, count) < -true
    for hits, trials, chance in (9, 10, 0.1), (0, 300, 0.1), (700, 1000, 0.5):
        true = min(
            stats.binom.logcdf(hits, trials, chance), stats.binom.logsf(hits - 1, trials, chance)
        )
        assert -true / 3 < tails.count_is_off(hits, trials, chance) < -true


def test_parts_of_different_runs_are_refused(train, tmp_path):
    whole, other = train("own", rounds=2).folder, train("other", rounds=1).folder
    fldp_audit.audit(other, attack="one-run", audit_seconds=0.1)
    parts = "ledger.json", "model.safetensors", "training.json", "witness.json", "audit.json"
    for name in *parts, None:
        own = shutil.copytree(whole, tmp_path / f"with {name}")
        if name:
            shutil.copy(other / "shared" / name, own / "shared")
        else:
            (own / "shared/witness.json").unlink()
        for command in fldp_audit.audit, fldp_audit.write_report:
            with pytest.raises(Refusal, match="do not belong together" if name else "missing"):
                command(own)


def test_measurements_of_another_run_are_refused(train):
    own, other = train("own", rounds=2).folder, train("other", rounds=1).folder
    shutil.copy(other / "private/measurements.json", own / "private")
    with pytest.raises(Refusal, match="from another run"):
        fldp_audit.write_report(own, confidential=True)
