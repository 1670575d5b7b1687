import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from fldp_audit import Refusal, Study, check
from fldp_audit.accountants import epsilon
from fldp_audit.federation.ledger import BudgetSpent, Ledger
from fldp_audit.federation.planning import PublicShape, make_plan
from fldp_audit.federation.rounds import Federations
from fldp_audit.federation.setup import Setup, Workbench

UNEVEN = PublicShape(["large", "middle", "small"], [200, 90, 15], (5,))


def plan_of(shape=UNEVEN, **options):
    study = Study(**{"model": "logreg", "epsilon": 3, "rounds": 20, "batch_size": 10} | options)
    return make_plan(study, shape, study.unit or "record")


def guarantees(plan, observer="public"):
    return [each for each in Ledger.forecast(plan).guarantees() if each.observer == observer]


def test_each_client_gets_its_own_noise_for_the_whole_run():
    own = guarantees(plan_of(), "server")
    assert [each.sample_rate for each in own] == [10 / 200, 10 / 90, 10 / 15]
    assert [each.steps for each in own] == [400, 180, 40]
    for each in own:
        assert 2.99 <= each.epsilon <= 3
        assert each.epsilon == epsilon(
            sample_rate=each.sample_rate,
            noise_multiplier=each.noise_multiplier,
            steps=each.steps,
            delta=each.delta,
        )


def test_with_one_noise_the_smallest_client_is_the_worst_off():
    assert Ledger.forecast(plan_of(epsilon=None, noise_multiplier=1.5)).by_exposure() == [2, 1, 0]


def test_a_public_schedule_amplifies_nothing():
    plan = plan_of(clients_per_round=2)
    turns = np.bincount(np.ravel(plan.schedule))
    assert np.ptp(turns) <= 1
    for client, each, rounds in zip(plan.clients, guarantees(plan, "server"), turns, strict=True):
        assert (each.sample_rate, each.steps) == (client.sample_rate, client.steps * rounds)


@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
@pytest.mark.parametrize("unit", ["record", "person", "client"])
@pytest.mark.parametrize("budget", ["whole-run", "per-round"])
def test_every_cell_meets_its_target_and_only_a_trusted_server_is_unbounded(trust, unit, budget):
    shape = (
        replace(UNEVEN, units=[1] * 3)
        if unit == "client"
        else replace(UNEVEN, sites_per_person=1 + (unit == "person"))
    )
    plan = plan_of(shape, trust=trust, unit=unit, budget=budget, clients_per_round=2)
    assert 2.99 <= max(each.epsilon for each in guarantees(plan, "client")) <= 3
    assert all(
        math.isinf(each.epsilon) == (trust == "central") for each in guarantees(plan, "server")
    )


def test_colluders_and_dropouts_take_their_shares_of_noise_with_them():
    plan = plan_of(
        PublicShape(list("abcdefghij"), [50] * 10, (5,)),
        trust="distributed",
        colluders=3,
        dropouts=2,
    )
    assert plan.clients[0].noise_multiplier * math.sqrt(5) == pytest.approx(
        guarantees(plan)[0].noise_multiplier
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delta": 1 / 200}, "1/200"),
        ({"epsilon": None}, "one of --epsilon"),
        ({"trust": "central", "local_steps": 2}, "one step a round"),
        ({"trust": "distributed", "local_epochs": 1}, "one step a round"),
        ({"trust": "distributed", "colluders": 2, "dropouts": 1}, "no noise to count on"),
        ({"dropouts": 1}, "distributed"),
        ({"clients_per_round": 4}, "3 clients"),
        ({"epsilon": None, "noise_multiplier": 0.5, "stop_at_epsilon": 0.1}, "Even one round"),
    ],
)
def test_what_no_proof_covers_is_refused(options, cause):
    with pytest.raises(Refusal, match=cause):
        plan_of(**options)


def test_the_default_delta_shrinks_for_large_data():
    assert [
        plan_of(PublicShape(["a"], [n], (5,)), batch_size=None).delta for n in (50_000, 200_000)
    ] == [1e-5, 1e-6]


def test_training_stops_at_the_budget():
    plan = plan_of(epsilon=None, noise_multiplier=3, stop_at_epsilon=3)
    assert (
        max(each.epsilon for each in guarantees(plan))
        <= 3
        < max(each.epsilon for each in guarantees(replace(plan, rounds=plan.rounds + 1)))
    )
    with pytest.raises(BudgetSpent):
        Ledger.forecast(plan).charge_round([0])


def test_a_person_is_the_unit_and_pays_at_each_of_her_sites(
    tmp_path, clinic, clinic_options, write_csv
):
    header, rows = clinic
    travelling = [
        [row[0], ["North", "South"][index % 2], *row[2:]] for index, row in enumerate(rows)
    ]
    options = clinic_options | {"person_column": "patient", "epsilon": 3, "rounds": 5}
    home, away = (
        check(**options),
        check(**options | {"data": write_csv(tmp_path / "away.csv", header, travelling)}),
    )
    assert (home.plan.unit, sum(client.units for client in home.plan.clients)) == ("person", 160)
    assert (home.guarantees[0].steps, away.guarantees[0].steps) == (5, 10)
    with pytest.raises(Refusal, match="--person-column"):
        check(**clinic_options, unit="person", epsilon=3)


def bench_of(**options):
    setup = Setup(Study(data="digits", rounds=1, **options))
    return Workbench.of(setup, setup.plan(), ())


def test_fedavg_is_weighted_by_size():
    bench = bench_of(
        no_privacy=True,
        partition="dirichlet",
        clients=4,
        batch_size=10_000,
        learning_rate=0.3,
        server_learning_rate=0.5,
    )
    after = Federations(bench.clients, bench.setup.holdings).round(
        bench.initial_weights()[None], 0
    )[0]
    trainer, (x, y) = (
        bench.clients.trainer,
        bench.clients.records.take(torch.tensor(bench.setup.training_rows)),
    )
    torch.nn.functional.cross_entropy(trainer.model(x), y).backward()
    torch.testing.assert_close(
        after,
        -0.15
        * trainer.layout.flatten({name: p.grad for name, p in trainer.model.named_parameters()}),
    )


@pytest.mark.parametrize("trust", ["central", "distributed"])
def test_shared_noise_follows_the_weights_of_uneven_clients(trust):
    """A false alarm needs 6 standard errors."""
    bench = bench_of(
        noise_multiplier=5000,
        trust=trust,
        partition="dirichlet",
        clients=5,
        batch_size=30,
        learning_rate=1,
    )
    plan, start = bench.clients.plan, bench.initial_weights().expand(30, -1)
    moved = Federations(bench.clients, bench.setup.holdings * 30).round(start, 0) - start
    one_record = 1 / (plan.clients[0].sample_rate * len(bench.setup.training_rows))
    assert moved.std() / one_record == pytest.approx(5000 * plan.pooled_noise_factor(), rel=0.03)


@pytest.mark.parametrize("fill", [0.0, math.nan])
def test_a_client_whose_update_is_zero_or_nan_goes_on(fill):
    bench = bench_of(unit="client", noise_multiplier=0, clients=2)
    bench.clients.trainer = bench.clients.trainer.with_loss(
        lambda outputs, _: torch.full_like(outputs, fill)
    )
    start = bench.initial_weights()[None]
    assert Federations(bench.clients, bench.setup.holdings).round(start, 0).equal(start)
