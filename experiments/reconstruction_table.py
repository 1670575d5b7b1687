"""What the server reads back from updates, without privacy and at ε = 3, as means of several runs."""

import time
from statistics import mean
from typing import Any, NamedTuple

from torch import nn

from fldp_audit import api
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.findings import ReconstructionFinding
from fldp_audit.presentation.rounding import percent


def tableak_network(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(shape[0], 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, outputs)
    )


_ADULT = {"data": "adult", "model": f"{__file__}:tableak_network"}
_MNIST = {"data": "mnist", "model": "mlp"}


class _Case(NamedTuple):
    data: dict[str, Any]
    batch: int
    steps: int = 1  # a round
    attack: str = "reconstruction"


_CASES = {
    "adult-8": _Case(_ADULT, batch=8),
    "adult-32": _Case(_ADULT, batch=32),
    "adult-8-steps": _Case(_ADULT, batch=8, steps=5),
    "mnist-16": _Case(_MNIST, batch=16),
    "mnist-4-steps": _Case(_MNIST, batch=4, steps=4),
    "adult-active": _Case(_ADULT, batch=128, attack="trap-layer"),
    "mnist-active": _Case(_MNIST, batch=128, attack="trap-layer"),
}
_PRIVACY: dict[str, dict[str, Any]] = {"no-dp": {"no_privacy": True}, "epsilon3": {"epsilon": 3}}
_RUNS = 3


def _measure(notebook: Notebook, name: str, case: str, privacy: str, seed: int) -> Result:
    data, batch, steps, attack = _CASES[case]
    data = {"data": "breast-cancer", "model": "mlp"} if notebook.quick else data
    run = api.train(
        out=notebook.folder / "runs" / name,
        resume=True,
        rounds=4,
        batch_size=batch,
        local_steps=steps,
        seed=seed,
        **data,
        **_PRIVACY[privacy],
    )
    start = time.perf_counter()
    audit = api.audit(
        run.folder, attack=attack, observer="server", audit_seconds=1 if notebook.quick else None
    )
    found = next(each for each in audit.of_family(ReconstructionFinding) if each.attack == attack)
    figures = {key: getattr(found, key) for key in ("success", "baseline", "whole", "is_chance")}
    return {"case": case, "privacy": privacy, "seconds": time.perf_counter() - start, **figures}


def _row(case: str, results: list[Result]) -> list[str]:
    data, batch, steps, attack = _CASES[case]
    cells = [
        data["data"],
        "active" if attack == "trap-layer" else "curious",
        str(batch),
        str(steps),
    ]
    for privacy in _PRIVACY:
        if not (own := [each for each in results if each["privacy"] == privacy]):
            cells += ["–"] * 2
            continue
        success, baseline, whole = (
            percent(mean(e[key] for e in own)) for key in ("success", "baseline", "whole")
        )
        cells += [f"{success} ({baseline})", whole]
    return [*cells, f"{max(each['seconds'] for each in results):.0f} s"]


def conduct(notebook: Notebook) -> list[Table]:
    parts = {
        f"{case}-{privacy}-{seed}": (case, privacy, seed)
        for case in (["adult-8"] if notebook.quick else _CASES)
        for privacy in _PRIVACY
        for seed in range(1 if notebook.quick else _RUNS)
    }
    results = notebook.measure(parts, lambda name, part: _measure(notebook, name, *part))
    rows = [
        _row(case, own) for case in _CASES if (own := [e for e in results if e["case"] == case])
    ]
    header = [
        "Data",
        "Server",
        "Batch",
        "Steps",
        "No DP (baseline)",
        "Whole",
        "ε = 3 (baseline)",
        "Whole",
        "Slowest",
    ]
    return [Table("Reconstruction, with the labels unknown", header, rows, text_columns=2)]
