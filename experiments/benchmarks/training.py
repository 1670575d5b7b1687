"""A private round beside Opacus's faster mode. Each contestant runs in a process of its own."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

from fldp_audit.engine import Records, Trainer
from fldp_audit.engine.trainer import keep_freed_memory
from fldp_audit.experiments.benchmarks.timing import best_seconds, in_new_process, peak_megabytes
from fldp_audit.experiments.benchmarks.workloads import CLASSES, TUNED_ON, Workload
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.models import BUILT_IN
from fldp_audit.privacy.mechanisms import ClientPlan, DpSgd
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.trust import Local
from fldp_audit.sites.local_training import LocalTraining, Replicas


@dataclass(frozen=True)
class _Job:
    model: str
    clients: int = 10
    rows: int = 1000  # of a client
    batch_size: int = 128
    steps: int | None = None
    federations: int = 1
    peers: tuple[str, ...] = ("hooks", "ghost")
    device: str = "cpu"

    @property
    def workload(self) -> Workload:
        tables = {
            "medical": Workload(BUILT_IN["logreg"], (6,), 200),
            "shadow": Workload(BUILT_IN["logreg"], (30,), 10),
        }
        return (TUNED_ON | tables)[self.model]


def _contest(job: _Job, contestant: str, seconds: float) -> tuple[float, float]:
    """The time of one round with its evaluation, and the memory that it adds at its peak."""
    from fldp_audit.experiments.benchmarks.opacus_peer import (
        OpacusFederation,
    )  # both carry its imports

    workload, size = job.workload, job.clients * job.rows
    steps, classes = job.steps or workload.steps, CLASSES if job.model in TUNED_ON else 2
    features, labels = (
        workload.draw((size, *workload.shape)).to(job.device),
        torch.randint(classes, (size,), device=job.device),
    )
    held_out = features[: min(job.clients * steps * job.batch_size, size) // 6]
    model, holdings = (
        workload.factory(workload.shape, classes).to(job.device),
        np.arange(size).reshape(job.clients, -1),
    )
    keep_freed_memory()  # it helps Opacus as much as us
    before = peak_megabytes()
    if contestant == "ours":
        client = ClientPlan("client", job.rows, job.batch_size / job.rows, steps, 1.0)
        plan = Plan(
            trust=Local(),
            unit="record",
            clients=(client,) * job.clients,
            rounds=1,
            mechanism=DpSgd(learning_rate=0.01, clip_norm=1.0),
            delta=1e-5,
        )
        trainer = Trainer(model, workload.shape, classes)
        federations = Replicas(
            LocalTraining(plan, trainer, Records(features, labels)),
            np.tile(holdings, (job.federations, 1)),
        )
        start = trainer.layout.weights_of(model).expand(job.federations, -1)
        taken = best_seconds(
            lambda: trainer.predict(federations.round(start, 0), held_out).cpu(),
            for_seconds=seconds,
        )
    else:
        peer, rows = (
            OpacusFederation(model, contestant, job.batch_size),
            list(torch.from_numpy(holdings).to(job.device)),
        )

        def one_round() -> None:
            peer.round(features, labels, rows, steps)
            peer.predict(held_out).cpu()

        taken = job.federations * best_seconds(
            one_round, for_seconds=seconds
        )  # it can only loop over them
    return taken, peak_megabytes() - before


def _race(job: _Job, seconds: float) -> Result:
    results = {name: in_new_process(_contest, job, name, seconds) for name in ("ours", *job.peers)}
    return {
        "seconds": {name: each[0] for name, each in results.items()},
        "megabytes": {name: each[1] for name, each in results.items()},
    }


def _whole_run(options: dict[str, Any]) -> tuple[float, float]:
    """Through the Python interface, from a data file to a run folder; or the audit of that run."""
    from fldp_audit import api
    from fldp_audit.auditing.twin import Twin, twin_trainer
    from fldp_audit.privacy.ledger import Ledger

    rows, canaries = options.pop("rows"), options.pop("canaries", None)
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, 50), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        before, started = peak_megabytes(), time.perf_counter()
        run = api.train(data=(x, x[:, 0] > 0), epsilon=3, out=Path(folder, "run"), **options)
        if canaries:
            twin = Twin.of(run.plan, Ledger.forecast(run.plan), 0, "server")
            trainer, started = twin_trainer("cpu"), time.perf_counter()
            for _ in range(canaries // 20_000):
                twin.play(trainer, 10_000)
        return time.perf_counter() - started, peak_megabytes() - before


def _growth(grown: str, quick: bool) -> Result:
    base: dict[str, Any] = {
        "rows": 2000 if quick else 50_000,
        "clients": 10,
        "rounds": 3 if quick else 30,
    }
    base |= {"canaries": 100_000} if grown == "canaries" else {}
    small, large = (
        in_new_process(_whole_run, base | {grown: base[grown] * factor}) for factor in (1, 10)
    )
    return {
        "grown": grown,
        "from": base[grown],
        "time": large[0] / small[0],
        "memory": large[1] / small[1],
    }


def _jobs(quick: bool) -> dict[str, _Job]:
    jobs = {name: _Job(name) for name in TUNED_ON}
    jobs["medical-study"] = _Job("medical", rows=10, batch_size=8)
    jobs |= {
        f"{count}-shadow-models": _Job("shadow", rows=100, batch_size=32, federations=count)
        for count in (64, 256)
    }
    # Opacus's hooks would need 20 GB for the large batch.
    jobs["cnn-batch-4096"] = _Job(
        "cnn", clients=2, rows=8192, batch_size=4096, steps=1, peers=("ghost",)
    )
    if quick:
        jobs = {
            name: replace(job, clients=2, steps=1)
            for name, job in jobs.items()
            if job.batch_size <= 128
        }
    if torch.cuda.is_available():
        jobs |= {f"{name}-cuda": replace(job, device="cuda") for name, job in jobs.items()}
    return jobs


def _speed_row(result: Result) -> list[str]:
    seconds, megabytes = result["seconds"], result["megabytes"]
    peer = min((name for name in seconds if name != "ours"), key=seconds.get)
    return [
        result["name"],
        peer,
        f"{seconds['ours']:.3g} s",
        f"{seconds[peer] / seconds['ours']:,.1f}x",
        f"{megabytes['ours']:.0f}",
        f"{megabytes['ghost']:.0f}",
    ]


def conduct(notebook: Notebook) -> list[Table]:
    parts: dict[str, _Job | str] = {
        **_jobs(notebook.quick),
        **{f"ten-times-{each}": each for each in ("rows", "clients", "rounds", "canaries")},
    }
    seconds = 0.05 if notebook.quick else 1.5
    results = notebook.measure(
        parts,
        lambda _, part: (
            _race(part, seconds) if isinstance(part, _Job) else _growth(part, notebook.quick)
        ),
    )
    races = [each for each in results if "seconds" in each]
    rows = [_speed_row(each) for each in races]
    if gains := [
        min(each["seconds"][mode] for mode in ("hooks", "ghost")) / each["seconds"]["ours"]
        for each in races
        if each["name"] in TUNED_ON
    ]:
        rows.insert(len(gains), ["geometric mean", "", "", f"{geometric_mean(gains):.1f}x", "", ""])
    growth = [
        [each["grown"], f"{each['from']:,}", f"{each['time']:.1f}x", f"{each['memory']:.1f}x"]
        for each in results
        if "grown" in each
    ]
    return [
        Table(
            "One private round",
            ["Work", "Opacus's faster mode", "Ours", "Speed-up", "Our MB", "Ghost's MB"],
            rows,
            2,
        ),
        Table("At ten times the size", ["Grown", "From", "Time", "Memory"], growth),
    ]
