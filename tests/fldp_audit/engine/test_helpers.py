"""Helper processes change how soon a step is done, and nothing else."""

import multiprocessing
import os
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import fldp_audit
from fldp_audit.engine import Cohort, Recipe, Records, Trainer, helpers, randomness
from fldp_audit.engine.batched import Batched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has helpers.")

PARENT = os.getpid()


class Net(nn.Module):
    def __init__(self, change=lambda net, x: x):
        super().__init__()
        self.change, self.first, self.last = change, nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(x + self.change(self, self.first(x)))


@pytest.fixture(autouse=True)
def two_eager_cores(monkeypatch):
    monkeypatch.setattr(helpers.Helpers, "_are_worth_it", True)
    monkeypatch.setattr(randomness, "os", os)  # seeded keys would be copied by a fork
    cores, before = torch.get_num_threads(), set(multiprocessing.active_children())
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(cores)
    for child in set(multiprocessing.active_children()) - before:
        child.kill()


@pytest.fixture
def own_steps(monkeypatch):
    """Those that this process has done."""
    steps, add = [], Batched.add_gradients
    monkeypatch.setattr(Batched, "add_gradients", lambda *each: (steps.append(1), add(*each)))
    return steps


def updates(trainer, features=None, clip_norm=0.1):
    """Without noise or sampling. All four clients have the same rows."""
    features = torch.arange(48.0).view(8, 6).sin() if features is None else features
    cohort = Cohort.of([np.arange(8)] * 4, sample_rate=1, noise_multiplier=0, steps=3)
    start, records = (
        trainer.layout.weights_of(trainer.model),
        Records(features, torch.arange(8) % 3),
    )
    each = trainer.updates(start, records, cohort, Recipe(1, clip_norm=clip_norm))
    return torch.cat([update for _, update in each])


def unhelped(trainer, **options):
    torch.set_num_threads(1)
    found = updates(deepcopy(trainer), **options)
    torch.set_num_threads(2)
    return found


@pytest.mark.parametrize("clip_norm", [0.1, None])
def test_helpers_do_all_steps_and_give_the_same_updates(clip_norm, own_steps):
    trainer = Trainer(Net(), (6,), 3)
    for features in torch.randn(2, 8, 6):
        expected = unhelped(trainer, features=features, clip_norm=clip_norm)
        own_steps.clear()
        with torch.no_grad():  # which a fork copies
            torch.testing.assert_close(updates(trainer, features, clip_norm), expected)
        assert not own_steps


def test_another_loss_gets_other_helpers():
    trainer = Trainer(Net(), (6,), 3)
    assert updates(trainer).any()
    assert not updates(trainer.with_loss(lambda outputs, _: 0 * outputs)).any()


@pytest.mark.parametrize(
    "draw", [lambda x: nn.functional.dropout(x, 0.5), lambda x: x * torch.rand_like(x)]
)
def test_helpers_share_no_draws(draw, own_steps):
    trainer = Trainer(Net(lambda net, x: draw(x) if net.training else x), (6,), 3)
    own_steps.clear()
    assert len(updates(trainer).unique(dim=0)) == 4
    assert not own_steps


def dies(net, x):
    return x if os.getpid() == PARENT else os._exit(1)


def hangs(net, x):
    while os.getpid() != PARENT:
        pass
    return x


def refuse(*_):
    raise OSError("Cannot allocate memory")


@pytest.mark.parametrize(
    "trouble", ["death", "hang", "no fork", "no autograd", "long batch", "idleness"]
)
def test_where_no_helper_answers_this_process_does_the_step(trouble, own_steps, monkeypatch, capfd):
    trainer = Trainer(Net({"death": dies, "hang": hangs}.get(trouble, lambda _, x: x)), (6,), 3)
    expected = unhelped(trainer)
    if trouble == "hang":
        monkeypatch.setattr(helpers, "_SPARE_SECONDS", 0.2)
    elif trouble == "no fork":
        monkeypatch.setattr(os, "fork", refuse)
    elif trouble == "no autograd":
        monkeypatch.setattr(torch.Tensor, "backward", refuse)
    elif trouble == "long batch":
        monkeypatch.setattr(helpers, "_BATCH_VALUES", 42)
    elif trouble == "idleness":
        monkeypatch.setattr(helpers, "_IDLE_SECONDS", 1e-6)
    own_steps.clear()
    torch.testing.assert_close(updates(trainer), expected)
    assert own_steps
    assert not capfd.readouterr().err


def test_the_owner_hears_once_of_a_record_that_fails_in_a_helper(own_steps, caplog):
    trainer = Trainer(Net(lambda _, x: x.view(5) if x.isnan().any() else x), (6,), 3)
    features = torch.ones(8, 6)
    features[3] = torch.nan
    own_steps.clear()
    assert updates(trainer, features).isfinite().all()
    assert not own_steps
    assert caplog.text.count("The model fails on some records") == 1


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_witness_examines_a_helpers_sums_though_the_model_has_dropout(
    is_faulty, tmp_path, monkeypatch
):
    add, factor = Batched.add_gradients, lambda: 1 + (is_faulty and os.getpid() != PARENT)
    monkeypatch.setattr(
        Batched, "add_gradients", lambda *each: add(*each[:-1], each[-1] * factor())
    )
    rows = np.random.default_rng(0).normal(size=(90, 6))
    run = fldp_audit.train(
        data=(rows, np.arange(90) % 3),
        model=lambda *_: Net(lambda net, x: nn.functional.dropout(x, 0.5, net.training)),
        clients=2,
        rounds=2,
        epsilon=3,
        clip_norm=0.1,
        out=tmp_path / "run",
    )
    assert (run.audit and run.audit.verdict) == ("violation" if is_faulty else None)


def test_a_copy_of_a_trainer_as_for_a_cluster_has_no_helpers():
    trainer = Trainer(nn.Sequential(nn.Linear(6, 3), nn.ELU()), (6,), 3)
    updates(trainer)
    assert trainer._helpers.idle
    assert not deepcopy(trainer)._helpers.idle
