import math
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from fldp_audit.cli import main
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.study.options import PARTS

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

STEPS = "--sample-rate", 0.01, "--steps", 1000, "--delta", 1e-5
SMALL = "--data", "breast-cancer", "--rounds", 5


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        ("run --help", {"numpy", "rich", "pydantic"}),
        (
            "epsilon --noise-multiplier 1 " + " ".join(map(str, STEPS)),
            {"torch", "matplotlib", "scipy.stats"},
        ),
    ],
)
def test_quick_commands_import_nothing_heavy(arguments, heavy):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fldp_audit", *arguments.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & heavy


def test_every_command_has_help_and_json(cli):
    for name, command in main.commands.items():
        for words in [[name, each] for each in getattr(command, "commands", ())] or [[name]]:
            assert "--json" in cli(*words, "--help").stdout


def test_run_gives_the_fixed_keys_and_a_report(cli, tmp_path, audit_work):
    audit_work(0.5)
    values = cli("run", *SMALL, "--epsilon", 3, "--out", tmp_path / "run", "--json").values
    assert values["accuracy"] > 0.85
    assert values["verdict"] == "no-violation-found"
    assert values["guarantees"][0].keys() >= {
        "client",
        "observer",
        "unit",
        "epsilon",
        "delta",
        "sample_rate",
        "noise_multiplier",
        "steps",
    }
    fixed = {
        "attack",
        "family",
        "observer",
        "auc",
        "tpr_at_1pct_fpr",
        "claimed_epsilon",
        "epsilon_lower_bound",
        "epsilon_mechanism_bound",
    }
    assert all(finding.keys() >= fixed for finding in values["findings"])
    assert len(values["baselines"]["sites_alone"]) == 5
    assert "No violation found" in (tmp_path / "run/report.html").read_text()
    assert "Audited ε at least" in cli("run", "--resume", "--out", tmp_path / "run").stdout


def test_a_violation_exits_with_3(cli, tmp_path, monkeypatch):
    cli("train", *SMALL, "--epsilon", 1, "--out", tmp_path / "run")
    monkeypatch.setattr(SecureRandom, "fill_normal", lambda _, out, scale=1: out.fill(0))
    assert (
        "violation"
        in cli(
            "audit", tmp_path / "run", "--attack", "canary", "--audit-seconds", 0.5, status=3
        ).stdout
    )
    monkeypatch.undo()
    assert "still stands" in cli("audit", tmp_path / "run", "--attack", "loss", status=3).stdout


def test_a_users_model_may_print_and_run_on_opacus(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\nprint('hello')\ndef make(shape, n):\n    return"
        " nn.Sequential(nn.Linear(shape[0], 4), nn.PReLU(), nn.Linear(4, n))\n"
    )
    for engine in "fast", "opacus":
        result = cli(
            "train",
            *SMALL,
            "--no-privacy",
            "--model",
            f"{tmp_path}/net.py:make",
            "--engine",
            engine,
            "--out",
            tmp_path / engine,
            "--json",
        )
        assert result.values["guarantees"][0]["epsilon"] == "inf"
        assert "hello" in result.stderr


def test_an_option_wins_over_the_study_file(cli, tmp_path):
    (tmp_path / "study.toml").write_text(
        'data = "digits"\nno-privacy = true\nlocal_epochs = 2\nclients = 3\n'
    )
    plan = cli(
        "check", tmp_path / "study.toml", "--epsilon", 2, "--local-steps", 7, "--json"
    ).values["plan"]
    assert (plan["epsilon"], len(plan["clients"]), plan["clients"][0]["steps"]) == (2, 3, 7)


@pytest.mark.parametrize(
    ("study", "arguments", "cause"),
    [
        ("epsilom = 3", [], "Did you mean 'epsilon'"),
        ("rounds = true", [], "true or false"),
        ("rounds = 'many'", [], "rounds: Input should be a valid integer"),
        ("[columns.a]\nrnage = [0, 1]", [], "columns.a.rnage: Unknown key"),
        ("rounds = ", [], "cannot be read"),
        ("", ["--epsilon", "nan"], "--epsilon must be"),
        ("", ["--epsilon", 1, "--no-privacy"], "only one of"),
        ("", ["--epsilon", 1, "--clients", 10**6], "--clients must be"),
        ("", ["--epsilon", 1, "--attack", "lyra"], "Did you mean 'lira'"),
        ("", ["--epsilon", 1, "--model", "nowhere.py:make"], "no file"),
        ("", ["--epsilon", 1, "--partition", "natural"], "no sites"),
        ("", ["--epsilonn", 1], "No such option"),
        pytest.param(
            "",
            ["--epsilon", 1, "--device", "cuda"],
            "needs a GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU"),
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_leaves_nothing(
    cli, tmp_path, study, arguments, cause
):
    (tmp_path / "study.toml").write_text(study)
    result = cli(
        "run",
        tmp_path / "study.toml",
        "--data",
        "digits",
        *arguments,
        "--out",
        tmp_path / "run",
        "--json",
        status=2,
    )
    assert cause in result.stderr
    assert list(result.values) == ["error"]
    assert not (tmp_path / "run").exists()


def test_init_writes_a_study_that_runs_and_holds_no_private_value(
    cli, tmp_path, clinic, clinic_options
):
    path = tmp_path / "studies/clinic.toml"
    cli("init", clinic_options["data"], "--label", "ILL", "--client-column", "site", "--out", path)
    text = path.read_text()
    assert not [cell for row in clinic[1] for cell in (*row[:2], *row[3:6]) if cell in text]
    assert all(f"{option.name} = " in text for part in PARTS for option in part.flags())
    assert (tomllib.loads(text)["person_column"], tomllib.loads(text)["data"]) == (
        "patient",
        "../clinic.csv",
    )
    assert "No budget was spent" in cli("check", path).stdout
    assert "already exists" in cli("init", "digits", "--out", path, status=2).stderr


def test_a_sweep_resumes_and_reports_on_all_runs(cli, tmp_path):
    arguments = "sweep", *SMALL, "--attack", "loss", "--out", tmp_path, "--json", "--epsilon"
    first = cli(*arguments, "1,8").values["runs"]
    again = cli(*arguments, "1, 3,8.0").values["runs"]
    assert [run["options"] for run in again] == [{"epsilon": 1}, {"epsilon": 3}, {"epsilon": 8}]
    assert again[::2] == first
    assert "All runs together" in (tmp_path / "report.html").read_text()
    cli(*arguments, "2,-1", status=2)
    assert "--trust was local" in cli(*arguments, "1,2", "--trust", "central", status=2).stderr
    assert not (tmp_path / "epsilon=2").exists()


def test_a_sweep_notices_an_option_that_went_back_to_its_default(cli, tmp_path):
    arguments = "sweep", *SMALL, "--attack", "loss", "--out", tmp_path, "--epsilon", "1,3"
    cli(*arguments, "--trust", "central")
    for changed in ["--trust", "local"], []:
        assert "--trust was central" in cli(*arguments, *changed, status=2).stderr


def test_the_accounting_commands(cli, tmp_path):
    sigma = cli("calibrate", *STEPS, "--epsilon", 2, "--json").values["noise_multiplier"]
    values = cli("epsilon", *STEPS, "--noise-multiplier", sigma, "--risk", "--json").values
    assert 1.998 < values["epsilon"] <= 2
    assert cli("calibrate", *STEPS[:4], "--advantage", values["advantage"], "--json").values[
        "noise_multiplier"
    ] == pytest.approx(sigma, rel=2e-3)
    assert cli("epsilon", *STEPS, "--noise-multiplier", 0, "--json").values["epsilon"] == "inf"
    cli(
        "train",
        *SMALL,
        "--epsilon",
        2,
        "--budget",
        "per-round",
        "--accountant",
        "rdp",
        "--out",
        tmp_path / "run",
    )
    rows = cli("compare", tmp_path / "run", "--plot", tmp_path / "rounds.png", "--json").values[
        "rows"
    ]
    assert all(row["epsilon_spent"] <= row["epsilon"] <= 2 for row in rows)
    assert (tmp_path / "rounds.png").read_bytes().startswith(b"\x89PNG")


def test_verify_from_the_command_line(cli, tmp_path):
    claim = "--records 1000 --rounds 20 --delta 1e-5 --sample-rate 0.1 --steps-per-round 10 --seconds 0.1"
    command = "verify", "docs/examples/opacus_client.py:update", *claim.split()
    assert (
        "fits one round"
        in cli(*command, "--noise-multiplier", 1.1, "--epsilon", 2.9, status=3).stdout
    )
    (schedule := tmp_path / "noise.txt").write_text("1.3\n" * 10)
    weak = "--noise-schedule", schedule, "--epsilon", 6.4, "--must-detect", 0.01
    found = cli(*command, *weak, "--out", tmp_path / "code.md", "--json", status=4).values
    assert (found["verdict"], len(found["to_settle"])) == ("inconclusive", 1)
    assert "What would settle it" in (tmp_path / "code.md").read_text()


def test_opacus_can_use_our_accountant():
    from opacus import PrivacyEngine

    import fldp_audit.opacus_accountant  # noqa: F401

    engine = PrivacyEngine(accountant="fldp-prv")
    for _ in range(10):
        engine.accountant.step(noise_multiplier=1.0, sample_rate=0.2)
    assert (len(engine.accountant), engine.get_epsilon(1e-5)) == (
        10,
        pytest.approx(4.984, rel=1e-3),
    )


def test_the_survey(cli, tmp_path, clinic_options):
    """The two honest mechanisms raise a false alarm at most once in 1,000 runs."""
    local, central, constant = cli(
        "survey",
        "--people",
        10_000,
        "--epsilon",
        math.log(3),
        "--plot",
        tmp_path / "errors.svg",
        "--json",
    ).values["rows"]
    assert (local["rmse"], central["rmse"]) == pytest.approx((0.00866, 0.000122), rel=0.01)
    assert abs(local["estimate"] - 0.3) < 5 * local["rmse"]
    assert 1.07 < local["epsilon_lower_bound"] < 1.1
    assert [row["verdict"] for row in (local, central, constant)] == ["no-violation-found"] * 2 + [
        "violation"
    ]
    rows = cli(
        "survey",
        "--data",
        clinic_options["data"],
        "--column",
        "age",
        "--range",
        0,
        100,
        "--epsilon",
        2,
        "--json",
    ).values["rows"]
    assert [row["mechanism"] for row in rows] == ["local-laplace", "curator-mean", "curator-sum"]
    assert all(
        abs(row["estimate"] - 55 * scale) < 2 * scale + 10 * row["rmse"]
        for row, scale in zip(rows, (1, 1, 600), strict=True)
    )


@pytest.mark.usefixtures("public_data")
def test_the_heart_run(cli, tmp_path):
    values = cli(
        "train",
        "--data",
        "heart",
        "--partition",
        "natural",
        "--model",
        "logreg",
        "--epsilon",
        3,
        "--out",
        tmp_path / "run",
        "--json",
    ).values
    assert values["accuracy"] >= 0.72
    assert len(values["guarantees"]) == 12
    epsilons = [each["epsilon"] for each in values["guarantees"]]
    assert epsilons == pytest.approx([3, 1.62, 1.39] * 4, abs=0.01)


def test_a_wheel_has_every_file_and_runs_beside_a_users_attacks_py(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "-z"], encoding="utf-8").split("\0")[:-1]
    source = tmp_path / "source"
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, source / name, follow_symlinks=False)
    pip = "-m pip install --quiet --no-deps --no-build-isolation --no-compile --target"
    subprocess.run([sys.executable, *pip.split(), tmp_path / "site", source], check=True)
    packaged = [
        name
        for name in tracked
        if name.split("/")[0] in ("fldp_audit", "accountants", "attacks", "experiments")
        and not Path(name).is_symlink()
    ]
    installed = {
        str(path.relative_to(tmp_path / "site"))
        for path in (tmp_path / "site/fldp_audit").rglob("*")
        if path.is_file()
    }
    assert installed == {f"fldp_audit/{name.removeprefix('fldp_audit/')}" for name in packaged}

    (tmp_path / "attacks.py").write_text("raise SystemExit('the wrong module')")
    code = (
        "import fldp_audit as f; f.run(data='breast-cancer', epsilon=3, rounds=1, attack='loss',"
        " out='run'); print(f.attacks.__file__)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": "site"},
        text=True,
    )
    assert Path(output.strip()).is_relative_to(tmp_path / "site")
    assert (tmp_path / "run/report.html").exists()


def test_a_printed_delta_is_rounded_up(cli, tmp_path):
    options = [
        "--data",
        "breast-cancer",
        "--clients",
        "2",
        "--rounds",
        "1",
        "--epsilon",
        "3",
        "--delta",
        "8.333e-5",
    ]
    assert "8.34e-05" in cli("train", *options, "--out", tmp_path / "run").stdout
    cli("report", tmp_path / "run", "--format", "md")
    text = (tmp_path / "run/report.md").read_text(encoding="utf-8").replace("\\", "")
    assert "δ = 8.34e-05" in text
    assert "8.3e-05" not in text
    assert "8.33e-05" not in text
