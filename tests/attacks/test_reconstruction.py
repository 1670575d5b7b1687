"""A finding is called a leak by luck in about one audit of 30. The keys and coins here are seeded."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.attacks.reconstruction import Domain, Guesses, Problem, reconstruct
from fldp_audit.attacks.reconstruction.matching import by_matching
from fldp_audit.attacks.reconstruction.traps import Traps, added_layer, trappable
from fldp_audit.auditing.recovery.gain import gain
from fldp_audit.auditing.recovery.marking import Mark, Marker, RealRows, Tally
from fldp_audit.data.dataset import Categories, Dataset
from fldp_audit.engine import Trainer, trainer
from fldp_audit.privacy import risks
from fldp_audit.schema import Classification, Encoding, Regression
from fldp_audit.store.shared import SharedFolder

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

CLASSES = Classification("label", ("a", "b", "c"))
MARK = "<b>zq7</b>"


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)


def network(shape, outputs):
    return nn.Sequential(
        nn.Linear(shape[0], 80), nn.ReLU(), nn.Linear(80, 80), nn.ReLU(), nn.Linear(80, outputs)
    )


def posed(rows, task=CLASSES, build=network, shape=(40,)):
    torch.manual_seed(0)
    model, domain = build(shape, task.outputs), Domain(Encoding(), torch.rand(500, *shape))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    records, labels = (
        torch.rand(rows, *shape).flatten(1),
        task.made_up_labels(torch.arange(rows) // 2),
    )
    blank = Problem(model, task, domain, weights, weights, rows, False)
    gradient = blank.own_gradients(records, labels).sum(dim=0)
    return Problem(model, task, domain, weights, gradient, rows, False), records, labels


@pytest.mark.parametrize("task", [CLASSES, Regression("label")])
def test_the_algebra_gives_back_every_record_and_class(task):
    problem, records, labels = posed(10, task)
    found = reconstruct(problem, 1, 1)
    distances, nearest = torch.cdist(records.double(), found.records.double()).min(dim=1)
    assert (found.exact, distances.max() < 1e-2) == (10, True)
    assert not problem.classes or found.labels[nearest].equal(labels)


def test_matching_approaches_an_image_through_a_convolution():
    def convolutional(_, outputs):
        return nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, outputs))

    problem, records, labels = posed(1, build=convolutional, shape=(1, 6, 6))
    found = by_matching(problem, 1, None, 2, 150)
    assert (found.records - records).norm() < 0.2 * (records - 0.5).norm()
    assert found.labels.equal(labels)


def trapped(rows):
    blank, records, labels = posed(
        rows,
        build=lambda shape, outputs: added_layer(
            Domain(Encoding(), torch.rand(9, *shape)), outputs
        ),
    )
    traps = Traps.set(blank, *trappable(blank))
    return (
        traps,
        Problem(blank.model, CLASSES, blank.domain, traps.weights, blank.gradient, rows, False),
        records,
        labels,
    )


def test_traps_give_back_nine_in_ten_of_128_records():
    traps, problem, records, labels = trapped(128)
    gradient = problem.own_gradients(records, labels).sum(dim=0)
    found = traps.read(
        Problem(problem.model, CLASSES, problem.domain, traps.weights, gradient, 128, False)
    )
    assert (torch.cdist(records.double(), found.records.double()).amin(dim=1) < 1e-2).sum() > 115


@pytest.mark.parametrize("scale", [1.0, 1e12])
def test_one_record_moves_a_crafted_models_step_by_at_most_the_clip_norm(scale):
    traps, problem, records, labels = trapped(8)
    engine = Trainer(problem.model, (40,), 3)
    whole, without = (
        engine.sum_without_dropout(traps.weights * scale, (records, labels, shares), 0.5).clone()
        for shares in (torch.ones(8), torch.arange(8).sign().float())
    )
    assert (whole - without).norm() <= 0.5001
    assert scale > 1 or (whole - without).norm() > 0.499


@pytest.fixture(scope="module")
def table():
    random, rows = np.random.default_rng(0), 600
    columns = {f"x{i}": random.normal(50, 10, rows).round(1) for i in range(16)}
    wards = {"ward": random.choice([f"{MARK}{i}" for i in range(3)], rows)}
    return pd.DataFrame(wards | columns).assign(
        secret=random.choice(["p", "q"], rows),
        label=random.integers(0, 2, rows),
    )


def audited(table, folder, audit, **options):
    options = {
        "clients": 3,
        "rounds": 1,
        "local_steps": 1,
        "batch_size": 4,
        "model": network,
    } | options
    fldp_audit.train(data=table, out=folder, **options)
    return fldp_audit.audit(folder, data=table, model=options["model"], **audit)


def test_the_real_runs_rows_come_back_and_stay_confidential(table, tmp_path):
    asked = {"attack": "reconstruction", "audit_seconds": 5}
    server, client = audited(table, tmp_path, asked, no_privacy=True).findings
    for each in server, client:
        assert (each.success, each.whole, each.labels_right, each.allowed) == (1, 1, 1, 1)
        assert (each.baseline < 0.6, each.is_chance, "real run" in each.source) == (
            True,
            False,
            True,
        )
    example = server.examples[0]
    assert example.recovered.cells == example.original.cells
    assert float(example.original.cells[1]) in table.x0.values

    secret = fldp_audit.write_report(tmp_path, format="md", confidential=True).read_text("utf-8")
    assert ("zq7" in secret, MARK in secret) == (True, False)
    public = fldp_audit.write_report(tmp_path, format="json")
    assert json.loads(public.read_bytes())["runs"][0]["audit"]["findings"] == []
    assert not any(
        b"zq7" in each.read_bytes() for each in (public, *(tmp_path / "shared").iterdir())
    )

    for each in (tmp_path / "private/rounds").glob("exhibit*"):
        each.unlink()
    replayed = fldp_audit.audit(
        tmp_path, data=table, model=network, observer="server", **asked
    ).findings[0]
    assert (replayed.success, "anew" in replayed.source) == (1, True)


def hard_sigmoid(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 32), nn.Hardsigmoid(), nn.Linear(32, outputs))


def test_what_the_algebra_finds_is_kept_where_matching_fails_and_one_row_is_a_leak(table, tmp_path):
    asked = {"attack": ["reconstruction", "trap-weights"], "audit_seconds": 5}
    options = {"no_privacy": True, "model": hard_sigmoid, "batch_size": 1, "rounds": 3}
    audit = audited(table, tmp_path, asked, **options)
    found = audit.findings[0]
    assert (0 < found.exact <= found.trials < 10, found.result) == (True, "a leak")
    for words in "Gradient matching does not work on this model (derivative", "has a bias":
        assert sum(words in each for each in audit.skipped) == 1


def test_an_attack_that_fails_on_the_model_leaves_the_others(table, tmp_path, monkeypatch):
    def fail(*_):
        raise IndexError("No such thing.")

    monkeypatch.setattr("fldp_audit.attacks.attributes.alignment", fail)
    monkeypatch.setattr(Traps, "read", fail)
    asked = {"attack": "trap-layer", "sensitive": "secret"}
    audit = audited(table, tmp_path, asked, no_privacy=True)
    assert [(each.attack, each.observer) for each in audit.findings] == [("attribute", "public")]
    assert sum("does not work on this model (No such thing)" in e for e in audit.skipped) == 3


def test_a_cell_is_right_only_if_the_inputs_tell_it(table, tmp_path):
    place = np.arange(len(table))
    data = table[["x0", "x1", "label"]].assign(
        postcode=[f"PC{each % 300}" for each in place],
        smoker=np.array(["yes", "no", None])[place % 3],
        clipped=1000.0 * (place % 7 + 1),
        note="a slight cough and some fever",
    )
    options = {"keep": "postcode", "text": "note", "columns": {"clipped": {"range": [0, 1]}}}
    options |= {"epsilon": 3, "trust": "central", "batch_size": 8}
    (found,) = audited(data, tmp_path, ACTIVE, **options).findings
    assert (found.whole, found.exact > 9, found.unexamined) == (0, True, ["note"])
    assert found.success < 0.7
    for example in found.examples:
        original, recovered = example.original.cells, example.recovered.cells
        assert recovered[2].startswith("one of ")
        assert example.recovered.right == [a == b for a, b in zip(original, recovered, strict=True)]
    assert any(e.recovered.cells[3] == "missing" for e in found.examples)


def test_features_are_not_called_records_and_an_event_can_be_sensitive(table, tmp_path):
    texts = table[["label"]][:150].assign(
        note=[f"seen on day{e % 50} in bed{e % 7}" for e in range(150)]
    )
    (found,) = audited(texts, tmp_path / "text", ACTIVE, no_privacy=True, text="note").findings
    assert (found.of_features, found.examples) == (True, [])

    times = table[["x0", "x1"]].assign(died=(table.x0 > 50).astype(int))
    options = {"no_privacy": True, "task": "survival", "label": "x1", "event": "died"}
    asked = {"attack": "attribute", "sensitive": "died", "observer": "public"}
    (found,) = audited(times, tmp_path / "times", asked, **options).findings
    assert (found.column, found.values, found.baseline > 0.85) == ("died", 2, True)


def test_sites_that_differ_in_size_and_spread_make_no_leak():
    """The guesses fit every row of the small site and none of the large one, so no luck is involved."""
    random, sites = np.random.default_rng(0), np.repeat([0, 1], [100, 2000])
    values = torch.tensor(random.normal(size=(len(sites), 30)) * (0.01 + sites[:, None])).float()
    labels, place = torch.zeros(len(sites)), np.arange(len(sites))
    dataset = Dataset(Categories(sites, [], []))
    rows = RealRows(dataset, Encoding(), lambda e: (values[e], labels[e]), sites, place)
    marker = Marker(rows, place[::4], place[1::4], random)
    tally, members = Tally(marker), np.concatenate([place[sites == k][2:96:4] for k in (0, 1)])
    tally.add(marker.some_of(members), Guesses(torch.zeros(48, 30), labels[:48]))
    found = tally.gain(Mark.share_right)
    assert (found["success"], found["baseline"]) == pytest.approx((0.5, 0.5))
    assert not tally.favours_members(Mark.share_right)
    tally.strangers = [each._replace(right=0 * each.right) for each in tally.strangers]
    assert not tally.favours_members(Mark.share_right)  # unrelated rows do about as well


ACTIVE = {"attack": "trap-layer", "observer": "server"}


@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
def test_the_guarantee_holds_against_an_active_server_unless_it_is_trusted(table, tmp_path, trust):
    (found,) = audited(table, tmp_path, ACTIVE, epsilon=3, trust=trust, batch_size=32).findings
    assert found.without_privacy > 0.95
    if trust == "central":
        assert (found.whole > 0.9, found.allowed) == (True, 1)
    else:
        assert (found.whole, found.is_chance, found.success < found.allowed < 1) == (0, True, True)
    report = fldp_audit.write_report(tmp_path, format="json", confidential=True)
    assert fldp_audit.recheck(report).passed
    forged = json.loads(report.read_bytes())
    forged["runs"][0]["audit"]["findings"][0]["allowed"] = 0.1
    report.write_text(json.dumps(forged))
    assert not fldp_audit.recheck(report).passed


def test_without_the_noise_an_active_server_reads_rows_through_a_sum(table, tmp_path, monkeypatch):
    fldp_audit.train(
        data=table,
        out=tmp_path,
        clients=3,
        rounds=1,
        batch_size=32,
        model="mlp",
        trust="distributed",
        epsilon=3,
    )
    real = trainer._noise
    monkeypatch.setattr(
        trainer, "_noise", lambda random, out, stds, steps: real(random, out, 0 * stds, steps)
    )
    layer, weights = fldp_audit.audit(
        tmp_path, data=table, attack=["trap-layer", "trap-weights"]
    ).findings
    assert (layer.whole > 0.9, "through a sum" in layer.source) == (True, True)
    assert (weights.whole > 0.15, weights.is_chance) == (True, False)


def test_a_memorised_column_is_inferred_for_members_alone_and_not_under_privacy(table, tmp_path):
    asked = {"attack": "attribute", "sensitive": ["Label", "secret"]}
    training = {"rounds": 25, "local_steps": 20, "batch_size": 40, "test_share": 0.3}
    found = audited(
        table, tmp_path / "open", asked, no_privacy=True, learning_rate=0.3, **training
    ).findings
    assert [(each.column, each.observer) for each in found[::4]] == [
        ("label", "server"),
        ("secret", "client"),
    ]
    assert all(abs(each.baseline - 0.5) < 0.17 for each in found)  # 3.7 standard errors
    assert (found[0].success > 0.8, found[2].is_chance, found[3].is_chance) == (True, False, False)
    private = audited(table, tmp_path / "private", asked, epsilon=0.5, test_share=0.3).findings
    assert [each.success < min(each.allowed, 0.67) for each in private] == [True] * len(found)
    with pytest.raises(Refusal, match="secret"):
        fldp_audit.audit(tmp_path / "open", data=table, model=network, sensitive="secrett")
    with pytest.raises(Refusal, match="--sensitive"):
        fldp_audit.audit(tmp_path / "open", data=table, model=network, attack="attribute")


def test_the_bounds_are_those_of_the_gaussian_mechanism(table, tmp_path):
    run = fldp_audit.train(
        data=table[["x0", "label"]],
        out=tmp_path,
        clients=1,
        rounds=4,
        local_steps=1,
        batch_size=600,
        noise_multiplier=4.0,
        columns={"x0": {"range": [0, 100]}},
    )
    ledger, chance = SharedFolder(run.folder).final_ledger(), 0.1
    for found, mu in (
        (risks.most_recovered(ledger, "server", chance), 4**0.5 / 4),
        (risks.most_inferred(ledger, "server", chance), 2 * 4**0.5 / 4),
        (risks.most_recovered_if_drawn(ledger, "server", chance), 5**0.5 / 4),
    ):
        assert 0 <= found - stats.norm.cdf(stats.norm.ppf(chance) + mu) < 2e-3


def test_the_gains_interval_covers_no_gain():
    """Of 2,000 pairs, 50 are expected below. More than 80 has a chance of 3 in 100,000."""
    scores = np.random.default_rng(0).random((2000, 2, 30)) < 0.7
    assert sum(gain(*pair.astype(float))["gain_interval"][0] > 0 for pair in scores) <= 80
    assert gain(np.ones(30), scores[0, 0] / 2)["gain_interval"][0] > 0
