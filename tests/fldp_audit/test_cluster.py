"""A real scheduler and two workers on 127.0.0.1."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import Client

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.auditing import canaries, referee
from fldp_audit.engine import workers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")

    def start(*arguments):
        common = (
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            folder / "scheduler.json",
        )
        return subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *common],
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )

    processes = [
        start("scheduler", "--port", "0"),
        *(start("worker", "--no-nanny", "--nthreads", "1") for _ in range(2)),
    ]
    try:
        with Client(scheduler_file=str(folder / "scheduler.json"), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads((folder / "scheduler.json").read_text())["address"], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_sweep_runs_on_the_cluster(cluster, tmp_path):
    points = fldp_audit.sweep(
        over={"epsilon": [1, 8]},
        out=tmp_path,
        scheduler=cluster[0],
        data="digits",
        rounds=3,
        attack="loss",
    )
    assert [round(point.run.epsilon) for point in points] == [1, 8]
    assert all(point.run.audit.findings for point in points)


def test_an_audit_is_complete_although_a_worker_dies(cluster, tmp_path, monkeypatch):
    address, processes = cluster
    monkeypatch.setattr(referee, "_SECONDS", 1e4)
    monkeypatch.setattr(canaries, "_TRIALS", 400_000)
    monkeypatch.setattr(canaries, "_LARGEST_BLOCK", 5000)
    blocks, honest = [], workers.Workers.map

    def spy(*arguments, **settings):
        for result in honest(*arguments, **settings):
            if isinstance(result, np.ndarray):
                blocks.append(result.tobytes())
            yield result

    def kill_one(task, done, total, note):
        if task.startswith("Canaries") and done == 3:
            processes[0].kill()
            time.sleep(0.1)

    monkeypatch.setattr(workers.Workers, "map", spy)
    run = fldp_audit.train(data="digits", epsilon=3, rounds=40, clients=2, out=tmp_path / "run")
    found = fldp_audit.audit(
        run.folder,
        scheduler=address,
        attack=["canary", "learned"],
        observer="server",
        progress=kill_one,
    )
    assert processes[0].poll() is not None
    assert (found.verdict, found.headline.trials) == ("no-violation-found", 400_000)
    assert len(set(blocks)) == len(blocks)
    assert found.findings[-1].membership.shadow_models == 64


def test_a_bad_address_is_refused():
    with pytest.raises(Refusal, match="Cannot reach"), workers.workers_at("nonsense://127.0.0.1:1"):
        pass
