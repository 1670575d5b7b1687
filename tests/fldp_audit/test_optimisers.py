"""Each optimiser does what its name says, passes the witness, and is played by the canaries."""

import numpy as np
import pytest
import torch
from torch import nn

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.auditing.twin import Twin, twin_trainer
from fldp_audit.engine import Cohort, Recipe, Records, Trainer
from fldp_audit.federation.server import Server
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.store.shared import SharedFolder

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")


def plan_of(**options):
    return fldp_audit.check(
        data="breast-cancer", clients=2, **{"epsilon": 3, "rounds": 8} | options
    ).plan


@pytest.mark.parametrize("is_adam", [False, True])
def test_clients_step_as_torch_does_with_a_proximal_term(is_adam):
    torch.manual_seed(0)
    model, records = nn.Linear(3, 2), Records(torch.randn(20, 3), torch.arange(20) % 2)
    trainer = Trainer(model, (3,), 2)
    start = trainer.layout.weights_of(model).clone()
    cohort = Cohort.of([np.arange(20)], sample_rate=1.0, noise_multiplier=0, steps=6)
    ((_, ours),) = trainer.updates(start, records, cohort, Recipe(0.1, 0.7, None, is_adam, 2.0))
    own = list(model.parameters())
    optimiser = (
        torch.optim.Adam(own, 0.1, (0.7, 0.99)) if is_adam else torch.optim.SGD(own, 0.1, 0.7)
    )
    for _ in range(6):
        optimiser.zero_grad()
        pull = (torch.cat([each.flatten() for each in own]) - start).square().sum()
        (nn.functional.cross_entropy(model(records.features), records.labels) + pull).backward()
        optimiser.step()
    torch.testing.assert_close(start + ours[0], trainer.layout.weights_of(model))


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_server_steps_as_torch_does_and_releases_the_mean(name):
    plan = plan_of(
        server_optimizer=name, server_momentum=0.7, server_learning_rate=0.1, average_last=0.5
    )
    server, weights = Server(plan), torch.zeros(1, 4)
    theirs, seen = torch.zeros(1, 4, requires_grad=True), []
    optimiser = (
        torch.optim.Adam([theirs], 0.1, (0.7, 0.99))
        if name == "adam"
        else torch.optim.SGD([theirs], 0.1, 0.7)
    )
    updates = torch.randn(8, 1, 4, generator=torch.Generator().manual_seed(0))
    for index, update in enumerate(updates):
        weights, theirs.grad = (
            server.step(weights, update * plan.total_weight(index), index),
            -update,
        )
        optimiser.step()
        seen.append(theirs.detach().clone())
    torch.testing.assert_close(weights, torch.stack(seen[4:]).mean(dim=0))
    if name == "sgd":
        gains = torch.tensor(plan.server.round_gains(8), dtype=torch.float32)
        torch.testing.assert_close(weights[0], 0.1 * gains @ updates[:, 0])


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adam", "local_steps": 5, "batch_size": 30},
        {
            "optimizer": "adam",
            "fedprox": 3,
            "local_steps": 4,
            "model": "mlp",
            "person_column": "patient",
        },
        {"fedprox": 0.5, "momentum": 0.9, "local_epochs": 2, "batch_size": 30},
        {"server_optimizer": "adam", "trust": "central"},
        {"server_momentum": 0.95, "trust": "distributed", "dropouts": 1, "dropout_rate": 0.4},
        {
            "optimizer": "adam",
            "server_optimizer": "adam",
            "fedprox": 0.1,
            "unit": "client",
            "epsilon": 99,
        },
    ],
)
def test_each_learns_passes_the_witness_and_survives_a_crash(tmp_path, clinic_options, options):
    def crash(_, done, *__):
        if done == 9:
            raise KeyboardInterrupt

    settings = clinic_options | {"epsilon": 8, "rounds": 20, "out": tmp_path / "run"} | options
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.train(**settings, progress=crash)
    run = fldp_audit.train(**settings, resume=True)
    assert SharedFolder(run.folder).testimony().examination.problems == {}
    assert run.metrics["auroc"] > 0.75


def test_resuming_keeps_the_optimisers_state(tmp_path, clinic_options):
    def crash(_, done, *__):
        if done == 7:
            raise KeyboardInterrupt

    settings = clinic_options | {"no_privacy": True, "rounds": 10, "server_optimizer": "adam"}
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.train(**settings, out=tmp_path / "run", progress=crash)
    resumed, whole = (
        fldp_audit.train(out=tmp_path / "run", resume=True),
        fldp_audit.train(**settings),
    )
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_adam_before_the_noise_is_refused():
    with pytest.raises(Refusal, match="--server-optimizer adam"):
        plan_of(optimizer="adam", trust="central")


@pytest.mark.parametrize(
    ("observer", "options"),
    [
        ("public", {"server_momentum": 0.9, "average_last": 0.5}),
        ("server", {"fedprox": 2, "local_steps": 4, "learning_rate": 0.3}),
    ],
)
def test_the_twin_sees_what_the_gains_predict(observer, options):
    """Within six standard errors, and the 2% by which the signal's gains are rounded."""
    plan, runs = plan_of(**options), 20_000
    twin = Twin.of(plan, Ledger.forecast(plan), 0, observer)
    signal, (absent, present) = twin.signal(), twin.play(twin_trainer("cpu"), runs)
    mu = signal.shifts @ signal.chances / signal.noise * twin.observations**0.5
    assert (present.mean() - absent.mean()) / absent.std() == pytest.approx(
        mu, abs=6 * (2 / runs) ** 0.5
    )
    assert absent.std() == pytest.approx(mu, rel=0.05)


@pytest.mark.parametrize("option", ["optimizer", "server_optimizer"])
def test_after_adam_the_canaries_bound_epsilon_and_claim_no_power(option):
    observer = "server" if option == "optimizer" else "public"
    run = fldp_audit.run(
        data="breast-cancer",
        clients=1,
        epsilon=6,
        rounds=6,
        attack="canary",
        observer=observer,
        audit_seconds=0.5,
        **{option: "adam"},
    )
    found = run.audit.headline
    assert (run.audit.verdict, found.detectable_noise_shortfall) == ("no-violation-found", None)
    assert 1.5 < found.epsilon_lower_bound < 6
