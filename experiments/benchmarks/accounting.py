"""Our `prv` beside dp-accounting, Opacus and prv-accountant. No contestant keeps a cache."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from fldp_audit.accountants import SampledGaussian, calibrate, epsilon, spend, spend_by_round
from fldp_audit.common.errors import Refusal
from fldp_audit.experiments.benchmarks.timing import best_seconds
from fldp_audit.experiments.notebook import Notebook, Result, Table

Case = tuple[float, float, int, float]  # sample rate, σ, steps, δ

_CASES: list[Case] = [
    (0.2, 3.0, 50, 2e-5),
    (128 / 6000, 0.73, 1410, 1 / 12000),
    (0.05, 1.5, 600, 1e-6),
    (0.01, 1.0, 10_000, 1e-5),
    (0.004, 1.1, 15_000, 1e-5),
    (0.0005, 0.6, 4000, 1e-7),
    (0.001, 0.9, 200_000, 1e-6),
    (0.001, 2.0, 1_000_000, 1e-6),
]
_GRIDS = [step * 10.0**-power for power in range(1, 7) for step in (5, 2, 1)]
_COMMAND = """
import sys
from fldp_audit.cli import main
from fldp_audit.experiments.benchmarks.timing import peak_megabytes
try:
    main("epsilon --sample-rate 0.01 --noise-multiplier 1 --steps 10000 --delta 1e-5".split())
finally:
    print(peak_megabytes())
"""


def _google_step(rate: float, sigma: float, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        sigma, sampling_prob=rate, value_discretization_interval=grid
    )


def _google(case: Case, grid: float) -> float:
    rate, sigma, steps, delta = case
    return float(_google_step(rate, sigma, grid).self_compose(steps).get_epsilon_for_delta(delta))


def _ours(case: Case) -> float:
    return epsilon(sample_rate=case[0], noise_multiplier=case[1], steps=case[2], delta=case[3])


def _coarsest_grid(case: Case) -> float:
    """What someone who knew the answer would pick to get within 0.1% of it."""
    exact = spend([[SampledGaussian(*case[:3])]], case[3]).epsilon
    return next(grid for grid in _GRIDS if _google(case, grid) <= 1.001 * exact)


def _one_epsilon(case: Case) -> Result:
    import prv_accountant
    from opacus.accountants import PRVAccountant

    rate, sigma, steps, delta = case
    opacus, step = PRVAccountant(), prv_accountant.PoissonSubsampledGaussianMechanism(rate, sigma)
    opacus.history = [(sigma, rate, steps)]
    contestants: dict[str, Callable[[], object]] = {
        "ours": partial(_ours, case),
        "dp-accounting": partial(_google, case, _coarsest_grid(case)),
    }
    if (
        steps < 100_000
    ):  # beyond, these two take minutes; they run at their default, coarser accuracy
        contestants["opacus"] = lambda: opacus.get_epsilon(delta)
        contestants["prv-accountant"] = lambda: prv_accountant.PRVAccountant(
            step, 0.01, delta / 1000, steps
        ).compute_epsilon(delta, [steps])
    return {name: best_seconds(work) for name, work in contestants.items()}


def _calibration(case: Case) -> Result:
    import dp_accounting as google
    from opacus.accountants.utils import get_noise_multiplier

    rate, _, steps, delta = case
    target, grid = _ours(case), _coarsest_grid(case)

    def event(sigma: float) -> Any:
        return google.SelfComposedDpEvent(
            google.PoissonSampledDpEvent(rate, google.GaussianDpEvent(sigma)), steps
        )

    accountant = partial(google.pld.PLDAccountant, value_discretization_interval=grid)
    contestants: dict[str, Callable[[], object]] = {
        "ours": lambda: calibrate(sample_rate=rate, epsilon=target, steps=steps, delta=delta),
        "dp-accounting": lambda: google.calibrate_dp_mechanism(
            accountant, event, target, delta, tol=1e-4
        ),
        "opacus": lambda: get_noise_multiplier(
            target_epsilon=target,
            target_delta=delta,
            sample_rate=rate,
            steps=steps,
            accountant="prv",
        ),
    }
    return {name: best_seconds(work) for name, work in contestants.items()}


def _every_round(case: Case, rounds: int) -> Result:
    rate, sigma, steps, delta = case
    grid = _coarsest_grid((rate, sigma, steps * rounds, delta))

    def google() -> None:
        total = one_round = _google_step(rate, sigma, grid).self_compose(steps)
        for _ in range(rounds):
            total.get_epsilon_for_delta(delta)
            total = total.compose(one_round)

    return {
        "ours": best_seconds(
            lambda: spend_by_round([[SampledGaussian(rate, sigma, steps)]] * rounds, delta)
        ),
        "dp-accounting": best_seconds(google),
    }


def _whole_process() -> Result:
    def launch(code: str) -> str:
        return subprocess.run(
            [sys.executable, "-c", code], check=True, capture_output=True, text=True
        ).stdout

    timings = {
        "ours": best_seconds(lambda: launch(_COMMAND), for_seconds=1),
        "opacus": best_seconds(lambda: launch("import opacus")),
    }
    return timings | {"megabytes": float(launch(_COMMAND).split()[-1])}


def _label(case: Case) -> str:
    return f"q {case[0]:.2g}, σ {case[1]:g}, {case[2]:,} steps"


def _row(result: Result) -> list[str]:
    peers = [
        f"{result[name] / result['ours']:,.1f}x" if name in result else "–"
        for name in ("dp-accounting", "opacus", "prv-accountant")
    ]
    memory = f", {result['megabytes']:.0f} MB" if "megabytes" in result else ""
    return [result["job"], f"{1000 * result['ours']:.3g} ms{memory}", *peers]


def conduct(notebook: Notebook) -> list[Table]:
    if not find_spec("dp_accounting"):
        raise Refusal(
            "This benchmark needs dp-accounting. Install fldp-audit with its 'dev' extra."
        )
    cases, rounds = (_CASES[:1], 20) if notebook.quick else (_CASES, 1000)
    parts: dict[str, tuple[str, Callable[[], Result]]] = {}
    parts |= {
        f"epsilon-{n}": (f"One ε: {_label(case)}", partial(_one_epsilon, case))
        for n, case in enumerate(cases)
    }
    parts |= {
        f"calibrate-{n}": (f"Calibrate: {_label(case)}", partial(_calibration, case))
        for n, case in enumerate(cases[:4])
    }
    parts["by-round"] = (
        f"ε after each of {rounds:,} rounds of 47 steps",
        partial(_every_round, (128 / 6000, 1.0, 47, 1e-5), rounds),
    )
    parts["process"] = "The epsilon command, against importing Opacus", _whole_process
    with warnings.catch_warnings(action="ignore"):
        results = notebook.measure(parts, lambda _, part: {"job": part[0]} | part[1]())
    rows = [_row(result) for result in results]
    if single := [
        each["dp-accounting"] / each["ours"]
        for each in results
        if each["name"].startswith("epsilon")
    ]:
        rows.insert(
            len(single), ["One ε: geometric mean", "", f"{geometric_mean(single):.1f}x", "", ""]
        )
    return [
        Table(
            "How many times as long each peer takes",
            ["Job", "Ours", "dp-accounting", "Opacus", "prv-accountant"],
            rows,
        )
    ]
