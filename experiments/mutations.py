"""Whether a run says `violation` for faults that are planted in a copy of our own source, and only then."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

import fldp_audit
from fldp_audit import accountants, api, attacks
from fldp_audit.common import serial
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.study import flag

_HONEST_RUNS, _SECONDS_OF_AN_HONEST_AUDIT = 200, 1.5
_ROWS = 24_000
_SLOW_MODEL = """
import torch

class ThroughNumpy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.from_numpy(x.numpy()))

def model(shape, classes):
    return ThroughNumpy(shape[0], classes)
"""
# The honest runs go round these, on each workload.
_SETTINGS: list[dict[str, Any]] = [
    {},
    {"trust": "central"},
    {"trust": "distributed"},
    {"clients_per_round": 2, "momentum": 0.5},
    {"unit": "client", "trust": "central", "clients_per_round": 2},
    {"optimizer": "adam", "fedprox": 0.1, "local_steps": 3, "server_optimizer": "adam"},
    {"fedprox": 0.1, "local_steps": 3, "server_momentum": 0.5, "average_last": 0.5},
    {"clip_quantile": 0.5},
    {"clip_quantile": 0.8, "trust": "central"},
    {"batch_size": 64, "local_steps": 2},
    {"colluders": 2},
]


@dataclass(frozen=True)
class Fault:
    name: str
    what: str
    file: str
    old: str
    new: str
    workload: str
    options: str = ""
    blind: bool = False


def faults() -> list[Fault]:
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return serial.parse(list[Fault], listed["fault"])


def _workload(name: str, folder: Path) -> dict[str, Any]:
    """The table has sites of very different sizes, and private preprocessing and evaluation."""
    if name == "heart":
        return {"data": "heart"}
    if name == "cnn":
        return {"data": "digits", "model": "small-cnn", "clients": 3}
    random = np.random.default_rng(0)
    site = np.sort(
        random.choice(["North", "South", "East", "West"], _ROWS, p=[0.6, 0.25, 0.1, 0.05])
    )
    age = random.normal(55, 15, _ROWS).round()
    columns = {
        "site": site,
        "patient": np.char.add(site, (np.arange(_ROWS) // 3).astype(str)),
        "age": age,
        "lab": random.lognormal(2, 1, _ROWS).round(2),
        "ward": random.choice(list("ABCDE"), _ROWS),
        "ill": random.random(_ROWS) < 1 / (1 + np.exp((55 - age) / 8)),
    }
    csv.write_csv(pa.table(columns), folder / "table.csv")
    (folder / "slow.py").write_text(_SLOW_MODEL, encoding="utf-8")
    table = {
        "data": folder / "table.csv",
        "label": "ill",
        "client_column": "site",
        "drop": "patient",
    }
    if name == "survival":
        return table | {"task": "survival", "label": "lab", "event": "ill"}
    return table | ({"model": f"{folder}/slow.py:model", "rounds": 5} if name == "slow" else {})


def _device() -> dict[str, Any]:
    return {"device": "cuda" if torch.cuda.is_available() else "cpu"}


def _plant(fault: Fault, folder: Path) -> None:
    for package in fldp_audit, accountants, attacks:
        copy = folder.joinpath(*package.__name__.split("."))
        shutil.copytree(package.__path__[0], copy, dirs_exist_ok=True)
    path = folder / "fldp_audit" / fault.file
    before, after = path.read_text(encoding="utf-8").split(fault.old)
    path.write_text(before + fault.new + after, encoding="utf-8")


def _faulty_run(fault: Fault) -> Result:
    """`train` and then `audit` is a default `run`. No audit can lift the witness's violation."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _plant(fault, folder)
        settings = _workload(fault.workload, folder) | _device() | {"epsilon": 3, "out": "run"}
        options = [str(word) for name, value in settings.items() for word in (flag(name), value)]
        for command in ["train", *options, *fault.options.split()], ["audit", "run"]:
            done = subprocess.run(
                [sys.executable, "-m", "fldp_audit", *command, "--json"],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": scratch},
                capture_output=True,
                text=True,
                check=False,
            )
            if done.returncode:
                break
    found = json.loads(done.stdout or "{}")
    failed = [each for each in found.get("checks", []) if not each["passed"]]
    failed += [each for each in found.get("findings", []) if each["violation"]]
    return {
        "verdict": found.get("verdict", f"status {done.returncode}"),
        "found_by": "witness" if command[0] == "train" else "audit",
        "problem": failed[0]["summary"] if failed else done.stderr[-200:] * bool(done.returncode),
    }


def _honest_run(number: int) -> Result:
    workload = ("heart", "table", "heart", "table", "heart", "cnn")[number % 6]
    with TemporaryDirectory() as scratch:
        settings = _workload(workload, Path(scratch)) | _SETTINGS[number % len(_SETTINGS)]
        run = api.train(out=Path(scratch, "run"), epsilon=3, seed=number, **settings, **_device())
        found = api.audit(run.folder, attack="canary", audit_seconds=_SECONDS_OF_AN_HONEST_AUDIT)
    return {"workload": workload, "verdict": found.verdict, "problems": found.problems}


def conduct(notebook: Notebook) -> list[Table]:
    planted = {f"fault-{each.name}": each for each in faults()}
    results = notebook.measure(
        planted | {f"honest-{n}": n for n in range(1 if notebook.quick else _HONEST_RUNS)},
        lambda _, part: _faulty_run(part) if isinstance(part, Fault) else _honest_run(part),
    )
    rows = [
        [
            fault.what + " (blind)" * fault.blind,
            f"{fault.workload} {fault.options}".strip(),
            each["verdict"],
            f"{each['found_by']}: {each['problem']}" if each["problem"] else "–",
        ]
        for each in results
        if (fault := planted.get(each["name"]))
    ]
    honest = [each["verdict"] for each in results if each["name"] not in planted]
    totals = [
        [kind, f"{verdicts.count('violation')} of {len(verdicts)}"]
        for kind, verdicts in (("With a fault", [row[2] for row in rows]), ("Honest", honest))
    ]
    return [
        Table("Faults in our own training", ["Fault", "Run", "Verdict", "Found by"], rows, 4),
        Table("In all", ["Runs", "Violations"], totals),
    ]
