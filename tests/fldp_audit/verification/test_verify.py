"""An honest case raises a false alarm at most once in 1,000 runs."""

import copy
import itertools
import random
import runpy
import time
from collections import namedtuple
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.clientapp.mod import LocalDpMod
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset
from transformers.modeling_outputs import SequenceClassifierOutput as ClassifierOutput

from fldp_audit import Refusal, assert_private, verify
from fldp_audit.experiments.verifying import clients
from fldp_audit.experiments.verifying.cases import claim, planted, stated
from fldp_audit.experiments.verifying.clients import Average, UpdateFilter
from fldp_audit.experiments.verifying.dp_sgd import ClientUpdate
from fldp_audit.flower.adapters import mod_update, strategy_aggregator
from fldp_audit.verification.probe import Probe
from fldp_audit.verification.rows import FEATURES


class OnDenseLayers(ClientUpdate):
    """It takes its gradients in one plain pass, which is several times as quick as `vmap`."""

    def record_gradients(self, model, loss_fn, features, labels):
        passes = []
        with ExitStack() as hooks:
            for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, x, y: passes.append((x[0].detach(), y)))
                )
            loss = len(labels) * loss_fn(model(features), labels)
        inputs, outputs = zip(*passes, strict=True)
        parts = []
        for x, slope in zip(inputs, torch.autograd.grad(loss, outputs), strict=True):
            parts += [(slope[:, :, None] * x[:, None]).flatten(1), slope]
        return torch.cat(parts, dim=1)


CASES = planted()
HONEST = OnDenseLayers(0.25, 1.0, 3)
CLAIM = claim(0.25, 1.0, 3, 3) | {"records": 400}
BOTH = CLAIM | stated(0.25, 1.0, 3)
SERVER = claim(1, 1.5, 1, 2) | {"aggregator": True, "clients": 6}
CLIENT = claim(1, 1.0, 1, 1) | {"records": 20, "unit": "client"}


def said(found):
    return " ".join([found.summary, *(item for _, items in found.lists() for item in items)])


@pytest.mark.parametrize(
    ("fault", "words", "cause"),
    [
        ("noise-missing", "no noise that could hide it", None),
        ("noise-short", "% short", None),
        ("noise-over-batch", "Epsilon is at least", None),
        ("noise-skips-biases", "layers.0.bias", None),
        ("noise-skips-coordinate", "layers.0.weight", None),
        ("noise-same-steps", "", "step to step"),
        ("noise-same-rounds", "", "round to round"),
        ("noise-same-rows", "", "repeated across layers or weights"),
        ("noise-same-clients", "", "fixed seed"),
        ("clip-missing", "One record shows", None),
        ("clip-after-mean", "", "after averaging"),
        ("clip-per-layer", "", "by layer"),
        ("sampling-often", "rate of about 0.3", None),
        ("sampling-uneven", "Some records are drawn", None),
        ("sampling-balanced", "rare class", None),
        ("sampling-shuffled", "shuffle", None),
        ("steps-extra", "4 steps", None),
    ],
)
def test_each_fault_is_caught_and_only_its_own_cause_is_named(fault, words, cause):
    found = verify(replace(HONEST, fault=fault), **BOTH, seconds=8)
    assert found.verdict == "violation"
    assert words in said(found)
    assert [cause in each for each in found.causes] == [True] * bool(cause)


@pytest.mark.parametrize("figure", ["loss", "class counts"])
def test_a_figure_that_is_returned_without_noise_is_named(figure):
    found = verify(clients.Reporting(replace(HONEST, steps=1), figure), **CLAIM)
    assert f"shows in the returned value[{figure!r}]" in found.problems[0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("buffers", "running_mean"),
        ("filter-half", "is at least"),
        ("filter-no-noise", "No noise"),
        ("laplace-half", "Laplace"),
        ("server-weighs", "half the rows"),
        ("server-no-clipping", "One client shows"),
        ("server-median", "No noise"),
    ],
)
def test_other_kinds_of_fault(name, words):
    found = verify(CASES[name].function, **CASES[name].options)
    assert (found.verdict, words in said(found)) == ("violation", True)


HALF = replace(HONEST, noise_multiplier=0.5)


@pytest.mark.parametrize(
    ("update", "options"),
    [
        (HALF, CLAIM),
        (HALF, CLAIM | {"model": clients.dense_network, "data": "breast-cancer"}),
        (clients.OwnModel(HALF), BOTH),
        (clients.WithAdam(replace(HALF, steps=1), 3), CLAIM),
        (Average(0.75), SERVER),
    ],
)
def test_half_the_noise_is_caught_early(update, options):
    found = verify(update, **options, seconds=10)
    assert (found.verdict, found.causes) == ("violation", [])
    assert found.calls < 600


@pytest.mark.parametrize(
    "kind",
    [SimpleNamespace, namedtuple("Named", "logits"), ClassifierOutput, lambda logits: (logits, 0)],
)
def test_a_model_may_return_an_object_with_logits(kind):
    class Wrapping(nn.Linear):
        def forward(self, x):
            return kind(logits=super().forward(x))

    def update(model, dataset, loss_fn):
        def loss(returned, labels):
            return loss_fn(returned.logits if hasattr(returned, "logits") else returned[0], labels)

        ClientUpdate(0.25, 1.0, 1, "clip-missing")(model, dataset, loss)

    found = verify(update, model=Wrapping(40, 2), **CLAIM | {"records": 40})
    assert "One record shows" in found.problems[0]


def transforming(model, dataset, loss_fn):
    x, y = dataset[:]
    HONEST(model, TensorDataset(x.clamp(-0.5, 0.5), y), loss_fn)


def distilling(model, dataset, loss_fn):
    before = copy.deepcopy(model)
    HONEST(model, dataset, loss_fn)
    for each in before, model:
        each(dataset[:][0])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.tanh().half())


def with_one_logit(model, dataset, _):
    HONEST(model, dataset, nn.BCEWithLogitsLoss())
    return [each.detach().numpy() for each in model.parameters()], {"examples": len(dataset)}


def personalising(model, dataset, loss_fn):
    """Neither training without privacy reaches the server."""
    plain = replace(HONEST, noise_multiplier=0.0, steps=1)
    plain(copy.deepcopy(model), dataset, loss_fn)
    HONEST(model, dataset, loss_fn)
    sent = {name: each.tolist() for name, each in sorted(model.state_dict().items())}
    plain(model, dataset, loss_fn)
    return sent


@pytest.mark.parametrize(
    "update",
    [transforming, distilling, with_one_logit, personalising],
)
def test_honest_code_passes(update):
    found = assert_private(update, **BOTH, seconds=0.7)
    assert 0.6 < found.headline.epsilon_mechanism_bound / CLAIM["epsilon"] < 1
    assert found.detectable_noise_shortfall < 0.3


@pytest.mark.parametrize(
    ("update", "options"),
    [
        (ClientUpdate(0.25, 1.0, 3), CLAIM | {"seconds": 1}),
        (HONEST, BOTH | {"model": clients.dense_network, "seconds": 1.5}),
        (
            UpdateFilter(1.0, "laplace"),
            CLIENT
            | {"epsilon": 1, "delta": 0, "noise": "laplace", "noise_multiplier": 1, "seconds": 12},
        ),
        (Average(1.5), SERVER | {"seconds": 8}),
    ],
)
def test_honest_code_of_other_kinds_passes(update, options):
    assert assert_private(update, **options).detectable_noise_shortfall <= 0.5


@pytest.mark.parametrize("epsilon", [1, 5])
def test_randomised_response_is_read_neither_as_gaussian_nor_as_bare(epsilon):
    lying = UpdateFilter(1 / epsilon, "randomised-response")
    found = verify(lying, **CLIENT | {"epsilon": epsilon}, seconds=3)
    assert found.verdict != "violation"
    assert {each.epsilon_mechanism_bound for each in found.findings} == {None}


def test_the_stated_power_is_real():
    shortfall = assert_private(Average(1.5), **SERVER, seconds=6).detectable_noise_shortfall
    assert verify(Average(1.5 * (1 - shortfall)), **SERVER, seconds=6).verdict == "violation"
    assert verify(Average(1.5 * (1 - shortfall / 5)), **SERVER, seconds=6).verdict != "violation"


def test_a_mechanism_that_differs_is_no_violation_and_can_be_stated():
    scheduled = replace(HONEST, schedule=(1.0, 0.7, 0.5))
    loose = BOTH | {"epsilon": 30, "seconds": 0.8}
    found = verify(scheduled, **loose)
    assert (found.verdict, found.problems, len(found.differences)) == ("inconclusive", [], 1)
    assert "--noise-schedule" in found.to_settle[0]
    assert_private(
        scheduled, **loose | {"noise_multiplier": None, "noise_schedule": scheduled.schedule}
    )


def test_shuffling_is_held_to_what_is_proven_for_it():
    shuffled = replace(HONEST, steps=4, fault="sampling-shuffled")
    options = BOTH | {"steps_per_round": 4, "sampling": "shuffle", "seconds": 0.6}
    assert_private(shuffled, **options | {"epsilon": 8.4})
    unproven = verify(shuffled, **options | {"epsilon": 8.2, "seconds": 0.1})
    assert "Claim an epsilon of 8.39" in said(unproven)


def test_batch_norm_is_a_note_and_a_loose_claim_passes():
    found = assert_private(UpdateFilter(3.0), **CLIENT, seconds=6)
    assert "clearly less" in found.summary
    assert found.detectable_noise_shortfall > 0.5
    assert found.notes == []  # it returns the weights alone

    def in_place(model, dataset, loss_fn):
        change = torch.from_numpy(UpdateFilter(3.0)(model, dataset, loss_fn, 1)).float()
        nn.utils.vector_to_parameters(change, model.parameters())

    assert "BatchNorm" in verify(in_place, **CLIENT, seconds=0.1).notes[0]


def _noisy(draw):
    def aggregate(updates, sizes):
        return Average(0.0)(updates, sizes) + torch.as_tensor(draw(len(updates[0])))

    return aggregate


def _seeding(seed, draw):
    rounds = itertools.count()
    return _noisy(lambda size: (seed(next(rounds)), draw(size))[1])


HELD = torch.Generator().manual_seed(7)


@pytest.mark.parametrize(
    "aggregate",
    [
        _seeding(torch.manual_seed, torch.randn),
        _seeding(lambda round: np.random.seed(1000 * round + 3), np.random.randn),  # noqa: NPY002
        _seeding(lambda round: random.seed(round), lambda n: [random.gauss() for _ in range(n)]),
        _noisy(lambda size: np.random.RandomState(time.time_ns() % 2**32).normal(size=size)),
        _noisy(lambda size: torch.randn(size, generator=HELD)),
    ],
)
def test_noise_from_a_guessable_seed_is_a_violation_at_any_epsilon(aggregate):
    assert "can be guessed" in verify(aggregate, **SERVER | {"epsilon": 1000}).problems[0]


def test_a_seed_that_a_file_fixes_is_found_and_the_callers_is_not(tmp_path):
    (tmp_path / "seeds_beside.py").write_text("import torch\ntorch.manual_seed(0x5DEECE66D)\n")
    (tmp_path / "server.py").write_text(
        "import seeds_beside\nfrom fldp_audit.experiments.verifying.clients import Average\nmean"
        " = Average(1.5)\n"
    )
    assert "file is run" in verify(f"{tmp_path}/server.py:mean", **SERVER).problems[0]
    state = torch.manual_seed(0).get_state()
    assert not verify(Average(1.5), **SERVER, seconds=0.5).problems
    assert torch.get_rng_state().equal(state)


def test_a_smaller_false_alarm_rate_asks_more_of_a_value_without_noise():
    unclipped = Average(1.5, clips=False)
    usual, strict = (verify(unclipped, **SERVER, false_alarm_rate=each) for each in (1e-3, 1e-12))
    assert "One client shows" in strict.problems[0]
    assert strict.calls > usual.calls + 20


def test_all_that_is_returned_counts():
    def with_raw_gradient(model, dataset, loss_fn):
        x, y = dataset[:]
        raw = parameters_to_vector(
            torch.autograd.grad(loss_fn(model(x), y), list(model.parameters()))
        )
        HONEST(model, dataset, loss_fn)
        return model.state_dict(), f"norm {raw.norm():.3f}"

    assert "the returned value[1]" in verify(with_raw_gradient, **BOTH).problems[0]


def with_momentum(updates, sizes, state):
    state["speed"] = 0.9 * state.get("speed", 0) + Average(0.75)(updates, sizes)
    state["weights"] = state.get("weights", 5) + state["speed"]
    return state["weights"]


def late_norms(updates, sizes, server_round):
    norms = updates[0].norm() + updates[1].norm()
    return Average(1.5)(updates, sizes), norms if server_round == 2 else 0


def with_its_noise(updates, sizes):
    noise = torch.randn_like(updates[0])
    return Average(0.0)(updates, sizes) + noise, noise


@pytest.mark.parametrize(
    ("aggregate", "options"),
    [
        (with_momentum, claim(1, 1.5, 1, 8)),
        (late_norms, {"seconds": 12}),
        (with_its_noise, {}),
        (
            lambda updates, sizes, server_round: Average(3.0 * (server_round < 220))(
                updates, sizes
            ),
            claim(1, 3.0, 1, 300) | {"noise_multiplier": 3.0},
        ),
    ],
)
def test_leaks_across_rounds_and_between_values(aggregate, options):
    assert verify(aggregate, **SERVER | options).verdict == "violation"


@pytest.mark.parametrize(
    "aggregate",
    [
        lambda updates, sizes: 300 + Average(1.5)(updates, sizes),
        lambda updates, sizes: Average(1.5)(updates, sizes) * (torch.rand(1) < 0.2),
    ],
)
def test_a_server_that_seems_to_repeat_itself_is_not_accused(aggregate):
    assert [verify(aggregate, **SERVER, seconds=0.3).problems for _ in range(8)] == [[]] * 8


def compressing(model, dataset, loss_fn):
    sent = np.packbits(UpdateFilter(3.0)(model, dataset, loss_fn, 1) > 0)
    replace(HONEST, noise_multiplier=0.0)(model, dataset, loss_fn)
    return sent


def scaling(model, dataset, loss_fn):
    x, y = dataset[:]
    HONEST(model, TensorDataset(x / x.abs().max(), y), loss_fn)


@pytest.mark.parametrize(
    ("update", "options", "words"),
    [
        (compressing, CLIENT | {"seconds": 2}, "sent in its place"),
        (scaling, BOTH | {"seconds": 0.3}, "own statistics"),
        (lambda *_: None, CLAIM, "took no gradient"),
        (
            lambda model, data, loss: loss(model(data[:][0]), data[:][1]).backward(),
            CLAIM,
            "neither changed",
        ),
        (replace(HONEST, noise_multiplier=8), BOTH | {"seconds": 0.5}, "too weak"),
        (HONEST, BOTH | {"seconds": 0.5, "must_detect": 0.02}, "--seconds"),
        (
            Average(1.5),
            SERVER | {"rounds": 5000, "epsilon": 1500, "seconds": 1},
            "of the 5,000 rounds",
        ),
    ],
)
def test_an_inconclusive_audit_says_why(update, options, words):
    with pytest.raises(AssertionError, match=f"(?s)inconclusive.*{words}"):
        assert_private(update, **options)


def test_the_opacus_example():
    update = runpy.run_path("docs/examples/opacus_client.py")["update"]
    assert_private(
        update,
        records=1000,
        rounds=20,
        epsilon=6.4,
        delta=1e-5,
        seconds=0.5,
        **stated(0.1, 1.3, 10),
    )


def test_flower_as_it_is(monkeypatch):
    monkeypatch.setattr("opacus.PrivacyEngine.get_epsilon", lambda *_: 2.9)  # most of a call's time
    example = "docs/examples/flower_client.py"
    options = {"records": 300, "rounds": 5, "epsilon": 1, "delta": 1e-5, "seconds": 3}
    found = verify(f"{example}:update", model=f"{example}:net", **options)
    assert "3 steps a round" in found.problems[0]
    assert verify(mod_update(LocalDpMod(1.0, 0.1, 4, 1e-5)), **CLIENT).problems
    clipping = partial(DifferentialPrivacyServerSideFixedClipping, FedAvg(), 0.5, 1.0, 12)
    found = verify(
        strategy_aggregator(clipping), **claim(1, 0.5, 1, 1), aggregator=True, clients=12
    )
    assert "half the rows" in found.problems[0]


@pytest.mark.parametrize(
    ("update", "options", "words"),
    [
        (HONEST, CLAIM | {"sample_rate": 0.2}, "together"),
        (HONEST, CLAIM | {"records": None}, "--records"),
        (HONEST, CLAIM | {"clients": 3}, "goes with --aggregator"),
        (
            HONEST,
            BOTH | {"noise_multiplier": None, "noise_schedule": [1, 2]},
            "each of the 3 steps",
        ),
        (HONEST, CLAIM | {"out": "report.txt"}, r"\.html"),
        (HONEST, CLAIM | {"model": lambda: nn.Conv2d(1, 2, 3)}, "--data"),
        (Average(1), SERVER | {"records": 5}, "does not apply"),
        (lambda *_: 0.0, SERVER, "must return a tensor"),
        (lambda *_: 1 / 0, CLAIM, r"ZeroDivisionError.*test_verify.py, line \d+.*1 / 0"),
    ],
)
def test_bad_calls_are_refused(update, options, words):
    with pytest.raises(Refusal, match=words):
        verify(update, **options)
    with pytest.raises(RuntimeError, match="shapes"):  # the probe takes records only under the rig
        Probe()(torch.ones(1, FEATURES))
