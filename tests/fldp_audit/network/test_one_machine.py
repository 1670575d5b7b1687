"""--runtime flower, where the owner of all the rows deals them to sites."""

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.api.simulation import Simulation
from fldp_audit.data.shares import read_share, write_share

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

TABLE = {"label": "ill", "client_column": "site", "drop": "patient"}
CASES = {
    "people": TABLE | {"person_column": "patient", "group": "ward", "trust": "distributed"},
    "survival": TABLE | {"task": "survival", "label": "dose", "event": "ill", "text": "ward"},
    "clients": TABLE | {"unit": "client", "trust": "central", "model": "mlp"},
    "images": {"data": "digits", "clients": 2, "max_records": 200},
    "pixels": {"data": "digits", "clients": 2, "max_records": 200, "model": "small-cnn"},
}


@pytest.fixture
def frame(clinic):
    return pd.DataFrame(clinic[1], columns=clinic[0])


@pytest.mark.usefixtures("without_processes")
@pytest.mark.parametrize("case", CASES)
def test_it_has_the_simulations_plan_and_guarantees(case, frame, tmp_path):
    options = {"data": frame, "epsilon": 20, "rounds": 3} | CASES[case]
    real, simulated = (
        fldp_audit.train(**options, runtime="flower", out=tmp_path / "run"),
        fldp_audit.check(**options),
    )
    assert (real.plan, real.guarantees, real.audit) == (simulated.plan, simulated.guarantees, None)
    assert len(list(real.folder.glob("private/rounds/*"))) == 3
    assert not list(real.folder.rglob("*.share"))


@pytest.mark.usefixtures("without_processes")
@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
def test_without_noise_it_trains_the_simulations_model(trust, frame):
    options = TABLE | {"data": frame, "no_privacy": True, "rounds": 5, "trust": trust}
    real, simulated = (
        fldp_audit.train(**options, runtime=each) for each in ("flower", "simulation")
    )
    torch.testing.assert_close(
        real.model.state_dict(), simulated.model.state_dict(), atol=1e-4, rtol=1e-4
    )


def test_a_share_has_one_clients_rows_on_their_own_sides(frame, tmp_path):
    simulation = Simulation.prepare(fldp_audit.Study(data=frame, epsilon=3, **CASES["people"]))
    whole, encoding = simulation.holdings, simulation.schema.encoding
    write_share(tmp_path / "share", whole, simulation.schema, 1)
    own, schema = read_share(tmp_path / "share", "cpu")
    assert (len(own.dataset), schema.clients) == (
        (frame["site"] == "South").sum(),
        simulation.schema.clients[1:2],
    )
    for here, there in (
        (own.split.members[0], whole.split.members[1]),
        (own.held_out[0], whole.held_out[1]),
    ):
        assert own.records(encoding).features[here].equal(whole.records(encoding).features[there])
        assert np.array_equal(own.row_weights(here, 1), whole.row_weights(there, 1))


@pytest.mark.usefixtures("without_processes")
def test_a_run_keeps_its_runtime_when_it_is_resumed(clinic_options, tmp_path):
    def crash(task, done, *_):
        if (task, done) == ("Training", 2):
            raise KeyboardInterrupt

    options = clinic_options | {"epsilon": 3, "rounds": 4, "out": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        fldp_audit.train(**options, runtime="flower", progress=crash)
    with pytest.raises(Refusal, match="--runtime was flower"):
        fldp_audit.train(**options, runtime="simulation", resume=True)
    run = fldp_audit.run(out=tmp_path / "run", resume=True, audit_seconds=0.3, attack="membership")
    assert {each.observer for each in run.audit.findings} == {"server", "client", "public"}
    assert (
        len(list(run.folder.glob("private/federation/site-*/studies/*/private/report.html"))) == 3
    )
    assert "real, but on one machine" in run.report.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"clients": 40}, "at most 32 sites"),
        (
            {"model": lambda shape, outputs: torch.nn.Linear(shape[0], outputs)},
            "Code never travels",
        ),
        ({"trust": "distributed", "dropouts": 1}, "are for the simulation"),
    ],
)
def test_what_it_cannot_run_leaves_no_folder(options, said, tmp_path):
    with pytest.raises(Refusal, match=said):
        fldp_audit.train(
            **{"data": "breast-cancer", "clients": 3} | options,
            epsilon=3,
            runtime="flower",
            out=tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_real_flower_processes_train_and_are_gone_afterwards(cli, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    study = (
        "--data",
        "breast-cancer",
        "--clients",
        2,
        "--epsilon",
        8,
        "--rounds",
        4,
        "--trust",
        "distributed",
    )
    values = cli(
        "train",
        *study,
        "--runtime",
        "flower",
        "--patience",
        120,
        "--out",
        tmp_path / "run",
        "--json",
    ).values
    assert values["guarantees"] == cli("check", *study, "--json").values["guarantees"]
    assert values["accuracy"] > 0.8
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [
        each
        for each in psutil.process_iter(["cmdline"])
        if str(tmp_path) in str(each.info["cmdline"])
    ]
    assert not list(tmp_path.rglob("flower/apps"))
