"""A clip norm that follows a quantile. An honest case raises a false alarm less than once in 10⁹ runs."""

from types import SimpleNamespace

import numpy as np
import pytest

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.sites import counting
from fldp_audit.sites.norms import asked_rows
from fldp_audit.store.contents import OUTCOME
from fldp_audit.store.shared import SharedFolder

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

STILL = {"data": "digits", "epsilon": 30, "rounds": 4, "learning_rate": 1e-6}


@pytest.mark.parametrize(
    ("quantile", "options"),
    [
        (0.5, {"clip_norm": 0.2}),
        (0.8, {"clip_norm": 50, "trust": "central"}),
        (0.5, {"clip_norm": 1e-4, "unit": "client", "clients": 100, "trust": "distributed"}),
    ],
)
def test_the_clip_norm_finds_the_quantile_and_the_queries_are_paid(quantile, options, monkeypatch):
    norms, honest = [], counting.norms_of
    monkeypatch.setattr(
        counting, "norms_of", lambda *given: norms.append(honest(*given)) or norms[-1]
    )
    run = fldp_audit.train(**STILL | options, clip_quantile=quantile)
    found = SharedFolder(run.folder).read(OUTCOME).clip_norms
    assert found[-1] == pytest.approx(np.quantile(norms[-1], quantile), rel=0.5)
    (charge,) = Ledger.forecast(run.plan).worst_account.trained.only("clipping").charges
    assert (run.audit, charge.count, len(norms)) == (None, len(found), len(found))
    assert 29.9 < run.epsilon <= 30


def test_it_goes_on_after_a_crash(tmp_path, clinic_options):
    def crash(stage, done, *_):
        if (stage, done) == ("Training", 2):
            raise KeyboardInterrupt

    options = clinic_options | {
        "person_column": "patient",
        "drop": None,
        "epsilon": 20,
        "rounds": 4,
        "model": "mlp",
    }
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.train(**options, clip_quantile=0.5, out=tmp_path / "run", progress=crash)
    run = fldp_audit.train(out=tmp_path / "run", resume=True)
    assert run.audit is None
    assert "0.5 quantile" in fldp_audit.write_report(run.folder, format="md").read_text("utf-8")


def test_the_witness_sees_training_that_ignores_the_new_clip_norm(monkeypatch):
    monkeypatch.setattr(Plan, "with_clip_norm", lambda plan, _: plan)
    run = fldp_audit.train(**STILL, clip_norm=0.2, clip_quantile=0.5)
    assert run.audit.verdict == "violation"


def test_records_are_asked_in_the_order_of_the_split():
    split = SimpleNamespace(members=[np.array([5, 4, 0, 1])])
    assert asked_rows(SimpleNamespace(unit="record", split=split), 2)[0].tolist() == [5, 0]


def test_too_few_units_are_refused():
    with pytest.raises(Refusal, match="too few sites"):
        fldp_audit.check(data="digits", unit="client", clients=5, epsilon=3, clip_quantile=0.5)
