"""Sweeps under one total ε, and the figures of a sweep."""

import json
from types import SimpleNamespace

import pytest

import fldp_audit
from fldp_audit import Refusal, accountants
from fldp_audit.accountants.selection import Selection
from fldp_audit.api import tuning
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.trial_budgets import share_budget
from fldp_audit.reporting.sweep_figures import axis_of

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

QUICK = {"rounds": 8, "attack": "loss", "audit_seconds": 0.2}
RATES = {"learning_rate": [1e-6, 0.5, 1e-5]}


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda folder: (folder.path, None))


@pytest.fixture
def plans(monkeypatch):
    """Of every trial that is trained."""
    seen, honest = [], tuning.training.train_to_the_end

    def train(folder, *rest):
        honest(folder, *rest)
        seen.append(folder.shared.manifest.plan)

    monkeypatch.setattr(tuning.training, "train_to_the_end", train)
    return seen


def report_of(folder):
    path = fldp_audit.write_report(folder, format="json")
    assert not fldp_audit.recheck(path).problems
    return json.loads(path.read_text())["runs"][0]


def test_the_best_alone_is_released_and_its_claim_covers_all_trials(
    tmp_path, clinic_options, plans
):
    def crash(stage, done, *_):
        if (stage, done) == ("Trials", 2):
            raise KeyboardInterrupt

    out, cohort = tmp_path / "best", tmp_path / "people.json"
    fldp_audit.init_cohort(cohort, epsilon=13, delta=1e-5)
    options = (
        clinic_options
        | QUICK
        | {"over": RATES, "out": out, "cohort": cohort, "unit": "record", "centre_inputs": "yes"}
    )
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.sweep(**options, total_epsilon=12, progress=crash)
    assert [each.name for each in out.iterdir()] == ["private"]
    with pytest.raises(Refusal, match="must stay private"):
        fldp_audit.write_report(out / "private/trials")
    with pytest.raises(Refusal, match="other options"):
        fldp_audit.sweep(**options, total_epsilon=11)
    (point,) = fldp_audit.sweep(**options, total_epsilon=12)
    assert (point.options, point.run.folder, len(plans)) == ({"learning_rate": 0.5}, out, 3)
    assert len(list(out.rglob("model.safetensors"))) == 1

    own = (Ledger.forecast(each).without_other_runs().worst_account.trained for each in plans)
    together = accountants.spend([each.events for each in own], 1e-5).at_least
    assert 11.7 < together <= point.run.epsilon <= 12
    assert fldp_audit.show_cohort(cohort).epsilon == pytest.approx(together, rel=0.01)
    assert report_of(out)["plan"]["tuning"]["settings"] == 3
    assert fldp_audit.sweep(**options, total_epsilon=12)[0].options == point.options
    assert len(plans) == 3


def test_private_selection_hides_the_number_of_trials(tmp_path, plans, monkeypatch):
    monkeypatch.setattr(Selection, "draw", lambda *_: 2)
    over = {"learning_rate": [0.1 * step for step in range(1, 11)]}
    options = QUICK | {
        "data": "breast-cancer",
        "clients": 2,
        "total_epsilon": 3.5,
        "against": "public",
    }
    (point,) = fldp_audit.sweep(**options, over=over, out=tmp_path / "best")
    report = report_of(tmp_path / "best")
    assert (len(plans), report["plan"]["tuning"]["mean_trials"]) == (2, 10)
    assert [each["epsilon"] for each in report["guarantees"][:3]] == [
        "inf",
        "inf",
        point.run.epsilon,
    ]
    assert 3.45 < point.run.epsilon <= 3.5 < report["analysis"]["swap"]["epsilon"]
    assert "against the public alone" in fldp_audit.write_report(
        tmp_path / "best", format="md"
    ).read_text("utf-8")
    with pytest.raises(Refusal, match="private selection"):
        fldp_audit.check(data="breast-cancer", clients=2, epsilon=9, start_from=tmp_path / "best")


@pytest.mark.parametrize(("settings", "selects"), [(1, False), (10, True)])
def test_selection_is_used_where_it_beats_composition(settings, selects):
    def plans_at(epsilon):
        return [fldp_audit.check(data="breast-cancer", clients=2, epsilon=epsilon).plan] * settings

    best, composed = (share_budget(plans_at, 3.5, may_select=each) for each in (True, False))
    assert bool(best.tunings[0].mean_trials) == (best.epsilon > composed.epsilon) == selects


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": {"trust": ["local", "central"]}}, "--trust cannot vary"),
        ({"epsilon": 3}, "--epsilon does not go"),
        ({"total_epsilon": None, "against": "public"}, "goes with --total-epsilon"),
        ({"total_epsilon": -1}, "total epsilon"),
    ],
)
def test_what_one_total_cannot_cover_is_refused(tmp_path, options, message):
    with pytest.raises(Refusal, match=message):
        fldp_audit.sweep(
            **{"data": "digits", "over": RATES, "total_epsilon": 3, "out": tmp_path / "out"}
            | options
        )
    assert not (tmp_path / "out").exists()


def test_another_runs_private_part_is_not_overwritten(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/study.json").touch()
    with pytest.raises(Refusal, match="not an empty folder"):
        fldp_audit.sweep(data="digits", over=RATES, total_epsilon=3, out=tmp_path)


def test_the_axis_is_the_option_that_was_varied():
    runs = [SimpleNamespace(analysis=SimpleNamespace(epsilon=each)) for each in (1, 1, 3, 3)]
    rates, models = [0.01, 0.1, 1, 10], ["mlp", "$my$.py:net"] * 2
    by_rate = axis_of(runs, {"model": models, "learning_rate": rates})
    assert (by_rate.title, by_rate.places, by_rate.is_logarithmic) == (
        "--learning-rate",
        rates,
        True,
    )
    assert by_rate.others == ["--model mlp", "--model as run 2"] * 2
    assert list(axis_of(runs, {"model": models}).ticks.values()) == ["mlp", "as run 2"]
    assert axis_of(runs, {"model": models, "epsilon": [1, 1, 3, 3]}).places == [1, 1, 3, 3]


def test_report_takes_a_folder_of_runs(tmp_path, cli):
    for rounds in 10, 2:
        fldp_audit.train(
            data="breast-cancer", epsilon=3, rounds=rounds, out=tmp_path / f"rounds={rounds}"
        )
    cli("report", tmp_path, "--format", "json")
    assert [
        each["plan"]["rounds"]
        for each in json.loads((tmp_path / "report.json").read_text())["runs"]
    ] == [2, 10]
