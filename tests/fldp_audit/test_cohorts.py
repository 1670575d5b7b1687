"""A budget that lasts across runs."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import fldp_audit
from fldp_audit import Refusal, accountants
from fldp_audit.privacy.cohort import Cohort
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.store.cohort_file import CohortFile

pytestmark = pytest.mark.usefixtures("vetted_once")

SMALL = {"data": "breast-cancer", "clients": 2, "rounds": 2, "epsilon": 3}


@pytest.fixture
def cohort(tmp_path):
    fldp_audit.init_cohort(tmp_path / "people.json", epsilon=5, delta=1e-5)
    return tmp_path / "people.json"


def charged(cohort):
    return len(fldp_audit.show_cohort(cohort).runs)


def test_runs_are_charged_until_the_cap_and_what_is_left_can_be_spent(
    tmp_path, cli, clinic_options
):
    file = tmp_path / "people.json"
    cli("cohort", "init", file, "--epsilon", 5, "--delta", 1e-5)
    assert (
        "never started again"
        in cli("cohort", "init", file, "--epsilon", 9, "--delta", 1e-5, status=2).stderr
    )
    first = fldp_audit.train(**SMALL, cohort=file)
    assert cli("cohort", "show", file, "--json").values["epsilon"] == pytest.approx(3, rel=1e-3)
    second = fldp_audit.train(
        **clinic_options, unit="record", epsilon=2, batch_size=20, rounds=5, cohort=file
    )
    events = [
        e for run in (first, second) for e in Ledger.forecast(run.plan).worst_account.trained.events
    ]
    balance = fldp_audit.show_cohort(file)
    assert accountants.spend([events], 1e-5).epsilon <= balance.epsilon < 4.5

    options = (
        "--data",
        "digits",
        "--rounds",
        1,
        "--cohort",
        file,
        "--out",
        tmp_path / "run",
        "--epsilon",
    )
    assert "leaves room for one run" in cli("train", *options, 1.02 * balance.left, status=2).stderr
    assert not (tmp_path / "run").exists()
    cli("train", *options, balance.left)
    assert 4.99 < fldp_audit.show_cohort(file).epsilon <= 5
    assert "logreg on digits" in cli("cohort", "show", file).stdout
    assert str(tmp_path) not in (tmp_path / "run/shared/run.json").read_text()


def test_one_run_may_take_the_whole_cap(cohort):
    fldp_audit.train(**SMALL | {"epsilon": 5}, cohort=cohort)
    assert fldp_audit.show_cohort(cohort).left < 0.2


def test_racing_runs_do_not_overspend(cohort, tmp_path):
    (link := tmp_path / "link.json").symlink_to(cohort)

    def train(number):
        try:
            return fldp_audit.train(**SMALL, cohort=(cohort, link)[number % 2])
        except Refusal:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(train, range(4))))) == charged(cohort) == 2


def test_a_crash_is_paid_once_and_a_copy_pays_again(cohort, tmp_path, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    options = SMALL | {"epsilon": 1, "cohort": cohort}
    with monkeypatch.context() as patch:
        patch.setattr(CohortFile, "write", crash)
        with pytest.raises(KeyboardInterrupt):
            fldp_audit.train(**options, out=tmp_path / "run")
    assert charged(cohort) == 0
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.train(out=tmp_path / "run", resume=True, progress=crash)
    assert charged(cohort) == 1
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    for name, count in ("run", 1), ("copy", 2), ("copy", 2):
        fldp_audit.train(out=tmp_path / name, resume=True)
        assert charged(cohort) == count
    shutil.rmtree(tmp_path / "run")
    fldp_audit.train(out=(tmp_path / "backup").rename(tmp_path / "run"), resume=True)
    assert charged(cohort) == 3


def test_a_sweep_that_cannot_finish_spends_nothing(cohort, tmp_path):
    with pytest.raises(Refusal, match="This sweep would take"):
        fldp_audit.sweep(**SMALL, over={"seed": [0, 1, 2]}, cohort=cohort, out=tmp_path / "sweep")
    assert charged(cohort) == 0


def test_an_earlier_run_is_paid_for_once(cohort):
    options = SMALL | {"epsilon": 2}
    inside, outside = fldp_audit.train(**options, cohort=cohort), fldp_audit.train(**options)
    fldp_audit.train(**SMALL, start_from=inside.folder, cohort=cohort)
    assert fldp_audit.show_cohort(cohort).epsilon == pytest.approx(3, rel=0.01)
    fldp_audit.train(**SMALL, start_from=outside.folder, cohort=cohort)
    assert fldp_audit.show_cohort(cohort).runs[-1].epsilon == pytest.approx(3, rel=0.01)


def test_changing_a_person_swaps_a_site():
    plan = fldp_audit.check(**SMALL, unit="client").plan
    mu, _ = Cohort(epsilon=9, delta=1e-5).cost(plan)
    assert mu == pytest.approx(2 * Ledger.forecast(plan).gaussian_fit().mu, rel=1e-3)


def test_what_no_budget_can_cover_is_refused(cohort, clinic_options, tmp_path):
    by_ward = {
        "drop": "site",
        "client_column": "ward",
        "person_column": "patient",
        "unit": "client",
    }
    for options, message in (
        (SMALL | {"epsilon": None, "no_privacy": True}, "no guarantee"),
        (clinic_options | {"epsilon": 1, "public_data": True}, "exact figures"),
        (clinic_options | {"epsilon": 1}, "--person-column"),
        (clinic_options | {"epsilon": 1, "drop": None, "keep": "patient"}, "--person-column"),
        (clinic_options | by_ward | {"epsilon": 1}, "several sites"),
        (SMALL | {"cohort": ""}, "empty"),
        (SMALL | {"cohort": tmp_path / "other.json"}, "no cohort at"),
    ):
        with pytest.raises(Refusal, match=message):
            fldp_audit.train(**{"cohort": cohort} | options)
    assert charged(cohort) == 0


def test_a_stored_cohort_opens_and_a_damaged_one_is_refused(tmp_path):
    stored = Path(__file__).parent / "stored/cohort-1.json"
    assert fldp_audit.show_cohort(stored).epsilon == pytest.approx(4.377, abs=1e-3)
    values = json.loads(stored.read_text())
    values["entries"][0]["mu"] = -1
    (tmp_path / "edited.json").write_text(json.dumps(values))
    with pytest.raises(Refusal, match="damaged"):
        fldp_audit.show_cohort(tmp_path / "edited.json")


def test_the_slack_of_many_runs_fits_in_its_part_of_delta():
    cohort, plan = Cohort(epsilon=1000, delta=1e-5), fldp_audit.check(**SMALL).plan
    entry = CohortFile(Path(__file__).parent / "stored/cohort-1.json").read().entries[0]
    for _ in range(100):
        cohort = cohort.with_entry(replace(entry, slack=cohort.cost(plan)[1]))
    assert math.fsum(each.slack for each in cohort.entries) < 1e-8
    with pytest.raises(Refusal, match="δ"):
        cohort.with_entry(replace(entry, slack=1e-8))
