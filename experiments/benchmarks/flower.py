"""A real federation on 127.0.0.1, beside an empty Flower app and beside the simulation."""

import json
import os
import sysconfig
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from fldp_audit import api
from fldp_audit.common.errors import Failure
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.flower import processes, require_flower
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.site_folder import Rules, SiteFolder

_SIMULATED_RUNS = 20
_PATIENCE = 600  # seconds
_EMPTY_APP = """
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {sites}:
        time.sleep(0.2)
    ends = []
    for _ in range({rounds} + 1):
        replies = grid.send_and_receive([Message(RecordDict(), each, "train") for each in nodes])
        assert not any(each.has_error() for each in replies)
        ends.append(time.monotonic())
    pathlib.Path({result!r}).write_text(json.dumps((ends[-1] - ends[0]) / {rounds}))
"""


def _empty_app(home: Path, sites: int, rounds: int) -> Result:
    """As Flower runs any app by default, with the same TLS and node authentication."""
    import httpx

    from fldp_audit.flower.link import app_bundle, register, submit

    address, result = f"{processes.LOOPBACK}:{processes.free_port()}", home / "seconds.json"
    hub = CoordinatorFolder.create(home / "hub", "hub", address)
    rules = Rules(options={}, cohort=None, allow_models=())
    nodes = [SiteFolder.create(home / f"site-{k}", f"site {k}", rules, {}) for k in range(sites)]
    code = _EMPTY_APP.format(sites=sites, rounds=rounds, result=str(result)).encode()
    scripts = {"PATH": os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", "")))}
    deadline = time.monotonic() + _PATIENCE

    def as_shipped(command: list[object], log: Path) -> processes.Child:
        stock = ["subprocess" if each == "process" else each for each in command]
        return processes.Child("Flower", stock, log, scripts)

    def wait() -> None:
        if time.monotonic() > deadline:
            raise Failure("The empty Flower app did not finish.")
        time.sleep(0.2)

    with ExitStack() as running:
        running.enter_context(
            as_shipped(processes.superlink_command(hub, address), hub.path / "log")
        )
        while True:
            wait()
            with suppress(httpx.HTTPError):
                register(address, hub.authority, [each.card for each in nodes])
                break
        for node in nodes:
            node.pin([hub.card])
            command = processes.supernode_command(node, address, processes.free_port())
            running.enter_context(as_shipped(command, node.path / "log"))
        submit(address, hub.authority, app_bundle("empty", code))
        while not (result.exists() and result.stat().st_size):
            wait()
    return {"seconds_a_round": json.loads(result.read_text())}


def _study(home: Path, study: dict[str, Any]) -> Result:
    ends: dict[float, float] = {}

    def note(task: str, done: float, *_: object) -> None:
        if task == "Training":
            ends[done] = time.monotonic()

    started = time.monotonic()
    run = api.run(**study, runtime="flower", out=home / "real", progress=note)
    seconds, rounds = time.monotonic() - started, run.plan.rounds
    simulated = [api.train(**study, out=home / str(k)) for k in range(_SIMULATED_RUNS)]
    accuracies = [each.accuracy or 0 for each in simulated]
    return {
        "seconds": seconds,
        "seconds_a_round": (ends[rounds] - ends[1]) / (rounds - 1),
        "has_same_guarantees": run.guarantees == simulated[0].guarantees,
        "accuracy": run.accuracy,
        "simulated": [mean(accuracies), min(accuracies), max(accuracies)],
    }


def _row(result: Result) -> list[str]:
    first = [result["name"], f"{result['seconds_a_round']:.2f} s"]
    if "seconds" not in result:
        return [*first, "", "", "", ""]
    return [
        *first,
        f"{result['seconds']:.0f} s",
        "the same" if result["has_same_guarantees"] else "DIFFERENT",
        f"{result['accuracy']:.1%}",
        "{:.1%} ({:.1%} to {:.1%})".format(*result["simulated"]),
    ]


def conduct(notebook: Notebook) -> list[Table]:
    require_flower()
    sites, study = 4, {"data": "heart", "epsilon": 3}
    if notebook.quick:
        sites = 2
        study |= {"data": "breast-cancer", "clients": 2, "rounds": 4, "audit_seconds": 1}

    def work(_: str, trust: str | None) -> Result:
        with TemporaryDirectory() as home:
            if trust is None:
                return _empty_app(Path(home), sites, 2 if notebook.quick else 10)
            return _study(Path(home), study | {"trust": trust})

    results = notebook.measure(
        {"empty-app": None, "local": "local", "distributed": "distributed"}, work
    )
    header = ["Work", "A round", "Whole run", "Guarantees", "Accuracy", "Simulated"]
    return [Table(f"{study['data']} on {sites} nodes", header, list(map(_row, results)))]
