"""Private training beside Opacus's faster mode, and beside plain PyTorch without privacy."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch

from fldp_audit import api
from fldp_audit.engine import Records, Trainer
from fldp_audit.engine.trainer import keep_freed_memory
from fldp_audit.experiments.benchmarks.timing import in_new_process, peak_megabytes
from fldp_audit.experiments.benchmarks.workloads import CLASSES, HELD_OUT, TUNED_ON, Workload
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.models import BUILT_IN
from fldp_audit.privacy.mechanisms import ClientPlan, DpSgd
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.trust import Local
from fldp_audit.sites.local_training import LocalTraining, Replicas

_MODELS = TUNED_ON | HELD_OUT
_MODES = "hooks", "ghost"
_HOPELESS = 1.5  # a mode that is so much slower in its first round does not run again
_SECONDS_OF_A_RUN = 3.0  # about, so that the witness has its usual share
_TEST_ROWS = 200
_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class _Job:
    workload: Workload
    clients: int = 4
    rows: int = 1000  # of a client
    most_rounds: int = 12  # that are timed in each of our runs
    runs: int = 3
    federations: int | None = None  # side by side, as for shadow models, and not a whole run
    device: str = "cpu"


class _Contestants:
    """Each gives the seconds of one round with its evaluation."""

    def __init__(self, job: _Job) -> None:
        self._job, self._workload, size = job, job.workload, job.clients * job.rows
        self._features = job.workload.draw((size + _TEST_ROWS, *job.workload.shape))
        self._labels = torch.arange(size + _TEST_ROWS) % CLASSES
        self._holdings = np.arange(size).reshape(job.clients, -1)
        keep_freed_memory()  # it helps the others as much as us

    def _on_device(self) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
        model, device = self._workload.factory(self._workload.shape, CLASSES), self._job.device
        return model.to(device), self._features.to(device), self._labels.to(device)

    def whole_run(self, rounds: int) -> float:
        """With the witness, the ledger and the checkpoints. The first round is left out."""
        job, times = self._job, {}

        def note(stage: str, done: float, total: float, words: str) -> None:
            times[stage, done] = time.perf_counter()

        options: dict[str, Any] = {"device": job.device, "rounds": rounds + 1}
        with tempfile.TemporaryDirectory() as folder:
            api.train(
                data=(self._features.numpy(), self._labels.numpy()),
                model=self._workload.factory,
                task="classification",
                clients=job.clients,
                test_share=_TEST_ROWS / len(self._labels),
                local_steps=self._workload.steps,
                batch_size=self._workload.batch_size,
                noise_multiplier=1.0,
                clip_norm=1.0,
                learning_rate=_LEARNING_RATE,
                out=Path(folder, "run"),
                progress=note,
                **options,
            )
        return (times["Training", rounds + 1] - times["Training", 1]) / rounds

    def replicas(self) -> Callable[[], float]:
        job, workload, (model, features, labels) = self._job, self._workload, self._on_device()
        client = ClientPlan("client", job.rows, workload.batch_size / job.rows, workload.steps, 1.0)
        plan = Plan(
            trust=Local(),
            unit="record",
            clients=(client,) * job.clients,
            rounds=1,
            mechanism=DpSgd(learning_rate=_LEARNING_RATE, clip_norm=1.0),
            delta=1e-5,
        )
        trainer, count = Trainer(model, workload.shape, CLASSES), job.federations or 1
        training = LocalTraining(plan, trainer, Records(features, labels))
        replicas = Replicas(training, np.tile(self._holdings, (count, 1)))
        start = trainer.layout.weights_of(model).expand(count, -1)
        return partial(
            _seconds,
            lambda: trainer.predict(replicas.round(start, 0), features[-_TEST_ROWS:]).cpu(),
        )

    def peer(self, mode: str) -> Callable[[], float]:
        from fldp_audit.experiments.benchmarks.opacus_peer import OpacusFederation

        model, features, labels = self._on_device()
        peer = OpacusFederation(model, mode, self._workload.batch_size)
        holdings = list(torch.from_numpy(self._holdings).to(features.device))

        def one_round() -> None:
            peer.round(features, labels, holdings, self._workload.steps)
            peer.predict(features[-_TEST_ROWS:]).cpu()

        return lambda: (self._job.federations or 1) * _seconds(one_round)  # it can only loop


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _race(job: _Job) -> Result:
    """The contestants take turns, so that a slow spell of the machine falls on all."""
    contestants, first, runners = _Contestants(job), {}, {}
    for mode in (*_MODES, "plain"):
        try:
            runners[mode] = contestants.peer(mode)
            first[mode] = runners[mode]()
        except Exception:
            if mode == "plain":
                raise
            runners.pop(mode, None)  # this mode of Opacus cannot train the model
    fastest = min(first[mode] for mode in _MODES if mode in first)
    runners = {
        mode: run
        for mode, run in runners.items()
        if mode == "plain" or first[mode] < _HOPELESS * fastest
    }
    rounds = min(math.ceil(_SECONDS_OF_A_RUN / first["plain"]), job.most_rounds)
    runners["ours"] = (
        contestants.replicas() if job.federations else partial(contestants.whole_run, rounds)
    )
    runs = [{name: run() for name, run in runners.items()} for _ in range(job.runs)]
    return {"seconds": {name: median(run[name] for run in runs) for name in runners}, "runs": runs}


def _megabytes(job: _Job, contestant: str) -> float:
    """What one round adds at its peak."""
    import opacus  # noqa: F401 (so that neither side pays for its imports)

    contestants, before = _Contestants(job), peak_megabytes()
    (contestants.replicas() if contestant == "ours" else contestants.peer(contestant))()
    return peak_megabytes() - before


def _memory(job: _Job) -> Result:
    return {
        "megabytes": {name: in_new_process(_megabytes, job, name) for name in ("ours", "ghost")}
    }


def _whole_run(options: dict[str, Any]) -> tuple[float, float]:
    """Through the Python interface, from a data file to a run folder; or the audit of that run."""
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


def _parts(quick: bool) -> dict[str, Callable[[], Result]]:
    def logreg(columns: int, steps: int, batch_size: int) -> Workload:
        return Workload(BUILT_IN["logreg"], (columns,), steps, batch_size=batch_size)

    jobs = {name: _Job(workload) for name, workload in _MODELS.items()}
    jobs["medical-study"] = _Job(logreg(6, 200, 8), clients=10, rows=10, federations=1)
    jobs["256-shadow-models"] = _Job(logreg(30, 10, 32), clients=10, rows=100, federations=256)
    if quick:
        jobs = {
            name: replace(
                job, workload=replace(job.workload, steps=1), clients=2, most_rounds=1, runs=1
            )
            for name, job in jobs.items()
        }
    if torch.cuda.is_available():
        jobs |= {f"{name}-cuda": replace(job, device="cuda") for name, job in jobs.items()}
    large = replace(_MODELS["cnn"], steps=1, batch_size=512 if quick else 4096)
    weighed = {name: jobs[name] for name in ("cnn", "resnet", "transformer", "packed-lstm")}
    weighed["cnn-large-batch"] = _Job(large, clients=2, rows=2 * large.batch_size)
    return {
        **{name: partial(in_new_process, _race, job) for name, job in jobs.items()},
        **{f"memory-{name}": partial(_memory, job) for name, job in weighed.items()},
        **{
            f"ten-times-{each}": partial(_growth, each, quick)
            for each in ("rows", "clients", "rounds", "canaries")
        },
    }


def _faster_mode(result: Result) -> str:
    return min((mode for mode in _MODES if mode in result["seconds"]), key=result["seconds"].get)


def _gains(result: Result) -> tuple[float, float]:
    """Over Opacus, and over plain PyTorch."""
    seconds = result["seconds"]
    return seconds[_faster_mode(result)] / seconds["ours"], seconds["plain"] / seconds["ours"]


def _speeds(races: list[Result]) -> Table:
    rows = [
        [each["name"], _faster_mode(each), f"{each['seconds']['ours']:.3g} s"]
        + [f"{gain:,.1f}x" for gain in _gains(each)]
        for each in races
    ]
    for title, names in ("tuned on", TUNED_ON), ("held out", HELD_OUT), ("all", _MODELS):
        if gains := [_gains(each) for each in races if each["name"] in names]:
            means = (f"{geometric_mean(column):.1f}x" for column in zip(*gains, strict=True))
            rows.append([f"geometric mean, {title}", "", "", *means])
    header = [
        "Model",
        "Opacus's faster mode",
        "Our round",
        "Against Opacus",
        "Against plain PyTorch",
    ]
    return Table("One private round", header, rows, 2)


def conduct(notebook: Notebook) -> list[Table]:
    results = notebook.measure(_parts(notebook.quick), lambda _, measure: measure())
    memory = [
        [each["name"].removeprefix("memory-"), *(f"{mb:,.0f}" for mb in each["megabytes"].values())]
        for each in results
        if "megabytes" in each
    ]
    growth = [
        [each["grown"], f"{each['from']:,}", f"{each['time']:.1f}x", f"{each['memory']:.1f}x"]
        for each in results
        if "grown" in each
    ]
    return [
        _speeds([each for each in results if "seconds" in each]),
        Table("Memory that a round adds", ["Model", "Our MB", "Ghost clipping's MB"], memory),
        Table("At ten times the size", ["Grown", "From", "Time", "Memory"], growth),
    ]
