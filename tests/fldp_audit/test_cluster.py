"""A real scheduler and two workers on 127.0.0.1. They die in the last test, and are replaced."""

import os
import sys
import time
from functools import partial

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from distributed import Client, LocalCluster, comm
from distributed.utils import get_mp_context

import fldp_audit
from fldp_audit import Failure, Refusal
from fldp_audit.auditing import canaries, one_run, properties, referee, shadow_models
from fldp_audit.auditing.recovery import reconstruction
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine.cluster import Cluster
from fldp_audit.engine.workers import workers_at

LIBRARIES = ["distributed", "pandas", "fldp_audit.api.sweeping", "fldp_audit.auditing.referee"]
MODEL = """
from torch import nn

class Own(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, 16), nn.Linear(16, outputs)

    def forward(self, rows):
        return self.last(self.first(rows).relu())

def build(shape, outputs):
    return Own(shape[0], outputs)
"""


@pytest.fixture(scope="module")
def cluster():
    """Workers are forked from a process that has loaded the libraries, so they start at once."""
    method = "forkserver" if sys.platform == "linux" else "spawn"
    with dask.config.set({"distributed.worker.multiprocessing-method": method}):
        get_mp_context().set_forkserver_preload(LIBRARIES)
        with (
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            ) as started,
            Client(started, set_as_default=False) as observer,
        ):
            yield observer


@pytest.fixture
def address(cluster):
    return cluster.scheduler.address


@pytest.fixture
def sent(monkeypatch):
    """The bytes of each task and each parcel that the scheduler is sent."""
    messages, honest = [], comm.tcp.to_frames

    async def spy(message, *arguments, **settings):
        frames = await honest(message, *arguments, **settings)
        parts = message if isinstance(message, list) else [message]
        if any(
            isinstance(each, dict) and each.get("op") in ("update-graph", "register_worker_plugin")
            for each in parts
        ):
            messages.append(b"".join(frames))
        return frames

    monkeypatch.setattr(comm.tcp, "to_frames", spy)
    return messages


def parcels_held(cluster):
    def count(dask_worker):
        return sum(type(each).__name__ == "_Parcel" for each in dask_worker.plugins.values())

    return list(cluster.run(count).values())


@pytest.mark.usefixtures("coarse", "undrawn")
def test_a_sweep_sends_its_data_once(address, sent, tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: (None, None))
    images = np.random.default_rng(0).integers(0, 256, (400, 50), np.uint8)
    points = fldp_audit.sweep(
        over={"epsilon": [1, 8]},
        out=tmp_path,
        scheduler=address,
        data={"x": images, "y": images[:, 0] % 2},
        clients=2,
        rounds=3,
        attack="loss",
    )
    assert [round(point.run.epsilon) for point in points] == [1, 8]
    assert all(point.run.audit.findings for point in points)
    assert sum(images.tobytes() in message for message in sent) == 1


@pytest.mark.usefixtures("coarse")
def test_every_game_runs_there_on_one_copy_of_the_rows(
    address, sent, tmp_path, monkeypatch, clinic
):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
    for module, name, value in (
        (canaries, "_TRIALS", 10_000),
        (one_run, "_MOST_TRAININGS", 2),
        (shadow_models, "_MOST_SHADOWS", 6),
        (properties, "_MOST_TRIALS", 12),
        (reconstruction, "_MOST_UPDATES", 1),
        (reconstruction, "_STEPS", 10),
        (reconstruction, "_FEWEST_STEPS", 10),
    ):
        monkeypatch.setattr(module, name, value)
    encoded, honest_records = [], Holdings.records
    tasks, honest_start = [], Cluster.start

    def records(*arguments):
        encoded.append(honest_records(*arguments))
        return encoded[-1]

    def start(workers, task):
        work = task.func
        while isinstance(work, partial):
            work = work.func
        tasks.append(work.__module__.rpartition(".")[2])
        return honest_start(workers, task)

    monkeypatch.setattr(Holdings, "records", records)
    monkeypatch.setattr(Cluster, "start", start)
    (tmp_path / "own.py").write_text(MODEL)
    data = pd.DataFrame(clinic[1], columns=clinic[0])
    run = fldp_audit.train(
        data=data,
        label="ill",
        drop=["site", "patient"],
        model=f"{tmp_path / 'own.py'}:build",
        epsilon=3,
        rounds=2,
        clients=2,
        out=tmp_path / "run",
    )
    found = fldp_audit.audit(
        run.folder, data=data, scheduler=address, observer="server", active=True, sensitive="ward"
    )
    assert not found.skipped
    assert {each.attack for each in found.findings} == {
        *("canary", "one-run", "loss-change", "gradient-alignment", "learned", "property"),
        *("trap-layer", "trap-weights", "attribute", "reconstruction"),
    }
    assert set(tasks) == {
        *("twin", "one_run", "shadows", "membership", "properties"),
        *("active", "attributes", "passive"),
    }
    rows = encoded[-1].features.numpy().tobytes()
    assert sum(message.count(rows) for message in sent) == 1
    assert not any(b"P0001" in message for message in sent)  # a column that the model does not use


def test_a_worker_unpacks_one_copy_and_forgets_it_when_the_client_leaves(cluster, address, sent):
    rows = torch.rand(100_000)
    with workers_at(address) as workers:
        held, _ = workers.shared(rows), workers.shared(torch.rand(3))
        copies = set(workers.map(lambda _: (os.getpid(), held.data_ptr()), range(12)))
        assert len(copies) == len({process for process, _ in copies})
        assert rows.nbytes < sum(map(len, sent)) < 1.2 * rows.nbytes
        # What no task refers to was not sent. An earlier client's may still be on its way out.
        wait_until(lambda: parcels_held(cluster) == [1, 1])
    wait_until(lambda: parcels_held(cluster) == [0, 0])
    assert not cluster.run_on_scheduler(
        lambda dask_scheduler: [e for e in dask_scheduler.worker_plugins if e.startswith("Client")]
    )


def wait_until(holds):
    for _ in range(600):
        if holds():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


def test_work_that_cannot_travel_is_a_failure_without_a_traceback(address):
    with workers_at(address) as workers, pytest.raises(Failure, match="cannot be sent"):
        workers.start(partial(print, (each for each in ())))


def test_a_run_that_needs_dask_is_refused_before_it_spends_anything(tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.engine.workers.find_spec", lambda _: None)
    with pytest.raises(Refusal, match="'cluster' extra"):
        fldp_audit.run(
            data="digits", epsilon=3, scheduler="tcp://127.0.0.1:1", out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_a_bad_address_is_refused():
    with pytest.raises(Refusal, match="Cannot reach"), workers_at("nonsense://127.0.0.1:1"):
        pass


@pytest.mark.usefixtures("coarse")
def test_an_audit_is_complete_although_each_worker_dies(cluster, address, tmp_path, monkeypatch):
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
    monkeypatch.setattr(referee, "_SECONDS", 1e4)
    monkeypatch.setattr(canaries, "_TRIALS", 400_000)
    monkeypatch.setattr(canaries, "_LARGEST_BLOCK", 10_000)
    monkeypatch.setattr(shadow_models, "_MOST_SHADOWS", 16)
    monkeypatch.setattr(one_run, "_MOST_TRAININGS", 2)
    blocks, honest, before = [], Cluster.map, cluster.run(os.getpid)
    first, second = before.values()
    alive = {first, second}

    def spy(*arguments, **settings):
        for result in honest(*arguments, **settings):
            if isinstance(result, np.ndarray):
                blocks.append(result.tobytes())
            yield result

    def kill(task, done, total, note):
        """The second dies once it has the rows, so that only workers who joined later are left."""
        victim = {"Canaries seen by the server": first, "Shadow models": second}.get(task)
        if victim in alive:
            alive.remove(victim)
            psutil.Process(victim).kill()

    monkeypatch.setattr(Cluster, "map", spy)
    run = fldp_audit.train(
        data="breast-cancer", epsilon=3, rounds=10, clients=2, out=tmp_path / "run"
    )
    found = fldp_audit.audit(
        run.folder,
        scheduler=address,
        attack=["canary", "learned"],
        observer="server",
        progress=kill,
    )
    assert not alive
    assert (found.verdict, found.headline.trials) == ("no-violation-found", 400_000)
    assert len(set(blocks)) == len(blocks)
    assert found.findings[-1].membership.shadow_models == 16
