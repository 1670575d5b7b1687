"""Regression, survival and a user's own loss; and a run that starts from another."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import fldp_audit
from fldp_audit import Refusal, accountants
from fldp_audit.models.own_loss import OwnLoss
from fldp_audit.schema import Classification, Regression, Survival
from fldp_audit.store.shared import SharedFolder

ROWS = 3000


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    age, smokes = random.normal(60, 10, ROWS), random.random(ROWS) < 0.4
    hazard = np.exp((age - 60) / 10 + smokes) / 500
    until, censored = random.exponential(1 / hazard), random.uniform(0, 900, ROWS)
    return pd.DataFrame(
        {
            "site": random.choice(["North", "South"], ROWS),
            "age": age,
            "smokes": smokes,
            "cost": 5000 + 80 * age + 900 * smokes + random.normal(0, 500, ROWS),
            "days": np.minimum(until, censored).round(),
            "died": until < censored,
            "rare": random.random(ROWS) < np.exp((age - 60) / 10) / 40,
        }
    )


LABELS = {
    "classification": {"label": "rare"},
    "regression": {"label": "cost", "task": "regression"},
    "survival": {"label": "days", "event": "died", "task": "survival"},
}


def study(frame, task, **options):
    roles = LABELS[task]
    columns = ["site", "age", "smokes", *(roles[key] for key in roles.keys() & {"label", "event"})]
    return {"data": frame[columns], "client_column": "site", "epsilon": 8} | roles | options


def slope(run, column):
    return next(each["value"] for each in run.estimator.coefficients() if each["column"] == column)


def test_each_task_finds_its_effects_in_their_own_units(frame):
    numbers, times = (
        fldp_audit.train(**study(frame, task, knots=0)) for task in ("regression", "survival")
    )
    assert (numbers.accuracy, numbers.metrics["r2"]) == (None, pytest.approx(0.77, abs=0.05))
    assert [slope(numbers, "age"), slope(numbers, "smokes")] == pytest.approx([80, 900], rel=0.1)
    assert numbers.metrics["mae"] == pytest.approx(400, rel=0.1)
    assert [slope(times, "age"), slope(times, "smokes")] == pytest.approx([0.1, 1], rel=0.3)
    assert times.predict([{"age": 60, "smokes": False}])[0] == pytest.approx(1 / 500, rel=0.3)
    assert times.estimator.score(frame, frame[["days", "died"]]) == pytest.approx(
        times.metrics["c_index"], abs=0.04
    )


def test_a_budget_too_small_for_the_columns_still_finds_the_labels_scale(frame):
    wide = study(frame[:300], "regression", epsilon=1)
    wide["data"] = wide["data"].assign(**{f"x{n}": 0.5 for n in range(30)})
    run = fldp_audit.train(**wide)
    assert run.plan.counts_label_alone
    assert np.median(run.predict(wide["data"])) == pytest.approx(10_000, rel=0.5)
    with pytest.raises(Refusal, match="Give its range"):
        fldp_audit.check(**wide | {"epsilon": 0.1})


@pytest.mark.usefixtures("coarse", "undrawn")
def test_rare_risks_are_calibrated_and_a_model_that_flags_nobody_is_called_so(frame):
    run = fldp_audit.train(**study(frame, "classification"))
    assert run.estimator.predict_proba(frame)[:, 1].mean() == pytest.approx(
        frame["rare"].mean(), rel=0.2
    )
    for page in (
        fldp_audit.write_report(run.folder, format="md"),
        run.folder / "shared/model-card.md",
    ):
        assert (
            "better than the trivial predictor"
            in page.read_text("utf-8").split("Training and acc")[0]
        )


@pytest.mark.usefixtures("coarse")
@pytest.mark.parametrize("task", ["regression", "survival"])
def test_every_game_is_played_for_each_task(frame, task, audit_work):
    audit_work(1)
    options = {"rounds": 4, "observer": ["server", "public"], "group": "smokes", "baselines": True}
    run = fldp_audit.run(**study(frame[:800], task, **options))
    played = {each.attack for each in run.audit.findings}
    assert played >= {
        "canary",
        "one-run",
        "loss",
        "lira",
        "rmia",
        "gradient-alignment",
        "loss-change",
        "property",
    }
    assert run.audit.verdict == "no-violation-found"
    assert (
        run.audit.baselines.without_privacy > 0.65
    )  # a C-index of 0.5 is chance, give or take 0.03
    assert "smokes: yes" in run.report.read_text("utf-8")
    assert not fldp_audit.recheck(fldp_audit.write_report(run.folder, format="json")).problems


@pytest.mark.parametrize(
    "task", [Classification("y", ("a", "b", "c")), Regression("y"), Survival("y", "e")]
)
def test_each_gradient_is_that_of_the_loss(task):
    outputs = 3 * torch.randn(40, task.outputs, generator=torch.Generator().manual_seed(0))
    labels = task.made_up_labels(torch.arange(40))
    (exact,) = torch.autograd.grad(task.losses(outputs.requires_grad_(), labels).sum(), outputs)
    torch.testing.assert_close(task.output_gradient(outputs[None], labels[None])[0], exact)


def test_numbers_are_not_made_into_classes_and_events_are_checked(frame):
    counts = frame[["age"]].assign(label=np.arange(ROWS) % 21)
    with pytest.raises(Refusal, match=r"21 different numbers\. Give --task regression"):
        fldp_audit.check(data=counts, epsilon=3)
    assert len(fldp_audit.check(data=counts, epsilon=3, task="classification").classes) == 21
    for changes, message in (
        ({"died": 1 + frame["died"]}, "1 where it was seen"),
        ({"days": -1}, "negative"),
    ):
        with pytest.raises(Refusal, match=message):
            fldp_audit.check(**study(frame.assign(**changes), "survival"))


def upper_quantile(outputs, labels):
    return torch.maximum(0.9 * (labels - outputs[:, 0]), 0.1 * (outputs[:, 0] - labels))


def with_a_branch(outputs, labels):
    return torch.stack(
        [
            (e - y) ** 2 if y > 0 else (e - y).abs()
            for e, y in zip(outputs[:, 0], labels, strict=True)
        ]
    )


def test_a_users_own_loss_trains_and_is_witnessed(frame):
    options = study(frame, "regression", loss=upper_quantile)
    run = fldp_audit.train(**options)
    assert (run.audit, (run.predict(frame) > frame["cost"]).mean()) == (
        None,
        pytest.approx(0.9, abs=0.04),
    )
    with pytest.raises(Refusal, match="loss="):
        fldp_audit.audit(run.folder, data=options["data"])
    assert (
        fldp_audit.train(
            **study(frame[:100], "regression", loss=with_a_branch, rounds=1, epsilon=99)
        ).audit
        is None
    )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (functional.cross_entropy, 'reduction="none"'),
        (lambda outputs, _: outputs[:, 0].log_softmax(0), "depends on the others"),
        (lambda outputs, _: outputs[:, 0] * torch.rand(len(outputs)), "random"),
    ],
)
def test_a_loss_that_is_not_each_records_own_is_refused(frame, loss, message):
    with pytest.raises(Refusal, match=message):
        fldp_audit.check(**study(frame, "classification", loss=loss))


def test_a_loss_that_writes_to_its_input_changes_no_other_record():
    def loss(outputs, labels):
        outputs.detach().add_(5)
        return torch.ones(10).gather(0, (labels + 5).long()) * (outputs[:, 0] - 5 - labels) ** 2

    own = OwnLoss(loss, Regression("y"))
    usual, odd = (
        own.output_gradient(torch.zeros(3, 1), torch.tensor([0.1, -0.2, last]))
        for last in (0.0, 99.0)
    )
    assert torch.equal(usual[:2], odd[:2])


def test_a_run_on_public_data_hides_no_private_run_before_it(frame):
    def train(**options):
        return fldp_audit.train(**study(frame, "regression", rounds=1, **options)).folder

    public = train(public_data=True)
    assert (
        fldp_audit.train(**study(frame, "regression", rounds=1, start_from=public)).plan.earlier.mu
        == 0
    )
    for options, message in (
        ({"epsilon": 9}, "both runs together"),
        ({"epsilon": None, "no_privacy": True}, "no guarantee"),
    ):
        between = train(start_from=train(), public_data=True, **options)
        with pytest.raises(Refusal, match=message):
            train(start_from=between, epsilon=1)


def test_a_later_run_claims_no_stronger_observer(frame):
    options = study(frame, "regression", rounds=1, client_column=None, drop=["site"], clients=4)
    first = fldp_audit.train(**options | {"trust": "distributed", "epsilon": 3})
    for changes, message in (
        ({"trust": "local"}, "secure aggregation"),
        ({"trust": "central", "colluders": 2}, "--colluders 1"),
    ):
        with pytest.raises(Refusal, match=message):
            fldp_audit.check(**options | changes, start_from=first.folder)


@pytest.mark.usefixtures("coarse", "undrawn")
def test_a_run_starts_from_an_earlier_one_and_pays_for_both(frame):
    first = fldp_audit.train(**study(frame, "regression", epsilon=3, batch_size=300, rounds=8))
    again = study(
        frame[::-1], "regression", start_from=first.folder, rounds=1, seed=1, learning_rate=1e-6
    )
    second = fldp_audit.run(**again | {"epsilon": 4, "attack": "loss"})
    np.testing.assert_allclose(second.predict(frame), first.predict(frame), rtol=1e-3)
    assert second.plan.preprocessing is None

    # Whichever way a unit was used in each run, the two runs' own events stay within the claim.
    ledgers = [SharedFolder(each.folder).final_ledger() for each in (first, second)]
    for before in ledgers[0].spendings:
        for after in ledgers[1].spendings:
            events = before.events + after.only("training", "evaluation").events
            assert 3 < accountants.spend([events], 1e-5).at_least <= second.epsilon <= 4
    report = fldp_audit.write_report(second.folder, format="json")
    assert not fldp_audit.recheck(report).problems
    assert json.loads(report.read_text())["runs"][0]["plan"]["earlier"]["mu"] > 0.7

    exposed = fldp_audit.train(
        **study(frame, "regression", epsilon=None, no_privacy=True, rounds=1)
    )
    people = again["data"].assign(person=np.arange(ROWS))
    for changes, message in (
        ({"epsilon": 3}, "both runs together"),
        ({"start_from": exposed.folder}, "has no guarantee"),
        ({"data": people, "person_column": "person"}, "same units"),
        ({"data": again["data"].assign(more=1.5)}, "'more'"),
    ):
        with pytest.raises(Refusal, match=message):
            fldp_audit.check(**again | changes)
