"""An honest case raises a false alarm at most once in 1,000 runs."""

import copy
import runpy
from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from fldp_audit import Refusal, assert_private, verify
from fldp_audit.accountants import epsilon
from fldp_audit.experiments.faults import FAULTS, ClientUpdate
from fldp_audit.verification import referee

HONEST = ClientUpdate(0.2, 1.0, 3)
MECHANISM = {"sample_rate": 0.2, "noise_multiplier": 1.0, "steps_per_round": 3}
CLAIM = {
    "records": 600,
    "rounds": 4,
    "delta": 1e-5,
    "epsilon": epsilon(sample_rate=0.2, noise_multiplier=1, steps=12, delta=1e-5),
}
WORDS = {
    "noise-missing": "No noise",
    "noise-short": "% short",
    "noise-over-batch": "batch size",
    "noise-skips-biases": "layers.0.bias",
    "noise-skips-coordinate": "1 of the probe's weights",
    "noise-same-steps": "step to step",
    "noise-same-rounds": "round to round",
    "noise-same-layers": "across layers",
    "noise-same-rows": "or coordinates",
    "noise-same-clients": "fixed seed",
    "clip-missing": "clipping missing",
    "clip-wide": "too wide",
    "clip-after-mean": "after averaging",
    "clip-per-layer": "per layer",
    "clip-per-coordinate": "per coordinate",
    "sampling-often": "rate of about 0.2",
    "sampling-uneven": "not uniform",
    "sampling-balanced": "rare classes",
    "sampling-shuffled": "shuffle",
    "steps-extra": "4 steps",
    "buffers": "BatchNorm",
}


@pytest.fixture(autouse=True)
def by_counts(monkeypatch):
    """As if every call took 10 ms, so that a slow machine makes as many."""
    torch.manual_seed(0)

    def calls(examination, share, at_most):
        fitting = min(share * examination.seconds / 0.01, at_most)
        return max(int(fitting / (8 if examination.is_settled else 1)), 1)

    monkeypatch.setattr(referee._Examination, "calls", calls)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught_and_named(fault, monkeypatch):
    monkeypatch.setattr(
        referee,
        "_ENOUGH_CANARIES",
        300_000 if fault in ("noise-short", "clip-wide", "sampling-often") else 45_000,
    )
    found = verify(replace(HONEST, fault=fault), **CLAIM, **MECHANISM, seconds=20)
    assert found.verdict == "violation"
    assert WORDS[fault] in " ".join(found.problems)


def transforming(model, dataset, loss_fn):
    x, y = dataset[:]
    HONEST(model, TensorDataset(x.clamp(-5, 5), y), loss_fn)


def distilling(model, dataset, loss_fn):
    before = copy.deepcopy(model)
    HONEST(model, dataset, loss_fn)
    for each in before, model:
        each(dataset[:][0])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.tanh().half())


@pytest.mark.parametrize(
    "update", [HONEST, replace(HONEST, clip_norm=0.01, learning_rate=5), transforming, distilling]
)
def test_honest_code_passes(update):
    found = assert_private(update, **CLAIM, **MECHANISM, seconds=1.5)
    assert 0.6 < found.headline.epsilon_mechanism_bound / CLAIM["epsilon"] < 1.01
    assert found.detectable_noise_shortfall < 0.3


@pytest.mark.parametrize("update", [lambda *_: None, replace(HONEST, noise_multiplier=8)])
def test_code_that_hides_far_more_than_it_claims_is_inconclusive(update):
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_private(update, **CLAIM, **MECHANISM, seconds=1)


@pytest.mark.parametrize(
    ("fault", "violates"),
    [(None, False), ("noise-missing", True), ("noise-same-clients", True), ("buffers", True)],
)
def test_with_only_a_claim_nothing_is_assumed(fault, violates):
    quieter = epsilon(sample_rate=0.2, noise_multiplier=2, steps=12, delta=1e-5)
    found = verify(
        replace(HONEST, noise_multiplier=2, fault=fault), **CLAIM | {"epsilon": quieter}, seconds=2
    )
    assert (found.verdict == "violation") == violates
    assert all(each.epsilon_mechanism_bound is None for each in found.findings)


def test_the_examples():
    opacus, flower = (
        runpy.run_path(f"docs/examples/{name}_client.py")["update"] for name in ("opacus", "flower")
    )
    stated = {
        "records": 1000,
        "rounds": 20,
        "delta": 1e-5,
        "sample_rate": 0.1,
        "steps_per_round": 10,
        "seconds": 0.8,
    }
    assert_private(opacus, epsilon=6.4, noise_multiplier=1.3, **stated)
    (problem,) = verify(flower, epsilon=2.9, noise_multiplier=1.1, **stated).problems
    assert "fits one round" in problem


def test_bad_calls_are_refused():
    with pytest.raises(Refusal, match="together"):
        verify(HONEST, **CLAIM, sample_rate=0.2)
    with pytest.raises(Refusal, match="ZeroDivisionError"):
        verify(lambda *_: 1 / 0, **CLAIM)
