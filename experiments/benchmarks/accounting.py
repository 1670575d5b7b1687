"""Our `prv` beside dp-accounting, Opacus and prv-accountant. No contestant keeps a cache."""

import math
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from fldp_audit.accountants import (
    AnyEvent,
    DiscreteGaussian,
    Neighbours,
    PrvAccountant,
    SampledGaussian,
    SampledLaplace,
    TruncatedGaussian,
    calibrate,
    epsilon,
    spend,
    spend_by_round,
)
from fldp_audit.common.errors import Refusal
from fldp_audit.experiments.benchmarks.timing import best_seconds
from fldp_audit.experiments.notebook import Notebook, Result, Table


class Case(NamedTuple):
    rate: float
    sigma: float
    steps: int
    delta: float


_CASES = [
    Case(rate=0.2, sigma=3.0, steps=50, delta=2e-5),
    Case(rate=128 / 6000, sigma=0.73, steps=1410, delta=1 / 12000),
    Case(rate=0.05, sigma=1.5, steps=600, delta=1e-6),
    Case(rate=0.01, sigma=1.0, steps=10_000, delta=1e-5),
    Case(rate=0.004, sigma=1.1, steps=15_000, delta=1e-5),
    Case(rate=0.0005, sigma=0.6, steps=4000, delta=1e-7),
    Case(rate=0.001, sigma=0.9, steps=200_000, delta=1e-6),
    Case(rate=0.001, sigma=2.0, steps=1_000_000, delta=1e-6),
]
_SCHEDULES = [(0.01, 3.0, 1.5), (0.002, 1.5, 0.8), (0.0002, 0.65, 2.0)]  # rate, first σ, last σ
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
    return epsilon(
        sample_rate=case.rate, noise_multiplier=case.sigma, steps=case.steps, delta=case.delta
    )


def _coarsest_grid(case: Case) -> float:
    """What someone who knew the answer would pick to get within 0.1% of it."""
    exact = spend([[SampledGaussian(case.rate, case.sigma, case.steps)]], case.delta).epsilon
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
    # These two run at their default, coarser accuracy, and still take minutes on longer runs.
    if steps < 100_000:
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
    grid = _coarsest_grid(case._replace(steps=steps * rounds))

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


# For each family of events: how many random settings, since some take dp-accounting seconds.
_FAMILIES = {
    "Poisson": 30,
    "Swap": 10,
    "Group of 2": 3,
    "Truncated": 10,
    "Sampled Laplace": 10,
    "Discrete Gaussian": 10,
}
_SEED = 2027
# The powers of ten between which the rate, σ, the steps and δ are drawn.
_LOG_LEAST, _LOG_MOST = (-3.5, -0.25, 1, -9), (-0.5, 0.7, 5, -4)


def _contest(family: str, case: Case) -> tuple[AnyEvent, Neighbours, Callable[..., Any]]:
    """Our event and neighbours, and how dp-accounting makes one step of the same."""
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution as google

    rate, sigma, steps, _ = case
    sampled, one = SampledGaussian(rate, sigma, steps), Neighbours()
    gaussian = partial(google.from_gaussian_mechanism, sigma, sampling_prob=rate)
    match family:
        case "Swap":
            swap = partial(gaussian, neighboring_relation=NeighboringRelation.REPLACE_ONE)
            return sampled, Neighbours("replace"), swap
        case "Group of 2":
            chances = [(1 - rate) ** 2, 2 * rate * (1 - rate), rate**2]
            group = partial(google.from_mixture_gaussian_mechanism, sigma, [0, 1, 2], chances)
            return sampled, Neighbours(group_size=2), group
        case "Truncated":
            records = 100_000
            size = math.ceil(rate * records + 5 * math.sqrt(rate * records))
            cut = partial(
                google.from_truncated_subsampled_gaussian_mechanism, records, rate, size, sigma
            )
            return (
                TruncatedGaussian(rate, sigma, steps, records=records, max_batch_size=size),
                one,
                cut,
            )
        case "Sampled Laplace":
            laplace = partial(google.from_laplace_mechanism, sigma, sampling_prob=rate)
            return SampledLaplace(rate, sigma, steps), one, laplace
        case "Discrete Gaussian":
            discrete = partial(google.from_discrete_gaussian_mechanism, 10 * sigma)
            return DiscreteGaussian(10 * sigma, steps), one, discrete
    return sampled, one, gaussian


def _race(family: str, case: Case) -> tuple[float, float] | None:
    """Our seconds and dp-accounting's. None for an ε of no interest, or one that it cannot reach."""
    event, neighbours, step = _contest(family, case)

    def ours() -> float:
        return PrvAccountant().epsilon([event], case.delta, neighbours=neighbours).epsilon

    def google(grid: float) -> float:
        composed = step(value_discretization_interval=grid).self_compose(case.steps)
        return float(composed.get_epsilon_for_delta(case.delta))

    if not 0.1 < (exact := ours()) < 50:
        return None
    quick_grids = _GRIDS[:15]  # down to 1e-5
    grid = next((each for each in quick_grids if google(each) <= 1.001 * exact), None)
    if grid is None:
        return None
    own_seconds = best_seconds(ours, for_seconds=0.03)
    return own_seconds, best_seconds(partial(google, grid), for_seconds=0.1)


def _random_settings(family: str, count: int) -> Result:
    generator, races = np.random.default_rng(_SEED), list[tuple[float, float]]()
    while len(races) < count:
        rate, sigma, steps, delta = (10 ** generator.uniform(_LOG_LEAST, _LOG_MOST)).tolist()
        if race := _race(family, Case(rate, sigma, round(steps), delta)):
            races.append(race)
    ratios = [theirs / ours for ours, theirs in races]
    return {
        "settings": count,
        "ours": geometric_mean(ours for ours, _ in races),
        "mean": geometric_mean(ratios),
        "worst": min(ratios),
    }


def _schedule(rate: float, first: float, last: float) -> Result:
    started = time.perf_counter()
    spend([[SampledGaussian(rate, s) for s in np.geomspace(first, last, 100_000).tolist()]], 1e-5)
    return {"ours": time.perf_counter() - started}


def _label(case: Case) -> str:
    return f"q {case.rate:.2g}, σ {case.sigma:g}, {case.steps:,} steps"


def _row(result: Result) -> list[str]:
    peers = [
        f"{result[name] / result['ours']:,.1f}x" if name in result else "–"
        for name in ("dp-accounting", "opacus", "prv-accountant")
    ]
    memory = f", {result['megabytes']:.0f} MB" if "megabytes" in result else ""
    ours = f"{result['ours']:.3g} s" if result["ours"] >= 1 else f"{1000 * result['ours']:.3g} ms"
    return [result["job"], ours + memory, *peers]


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
        partial(_every_round, Case(128 / 6000, sigma=1.0, steps=47, delta=1e-5), rounds),
    )
    parts |= {
        f"schedule-{n}": (
            f"100,000 σ from {first:g} to {last:g}, q {rate:g}",
            partial(_schedule, rate, first, last),
        )
        for n, (rate, first, last) in enumerate([] if notebook.quick else _SCHEDULES)
    }
    parts["process"] = "The epsilon command, against importing Opacus", _whole_process
    for family, count in ({"Swap": 1} if notebook.quick else _FAMILIES).items():
        name = "random-" + family.lower().replace(" ", "-")
        parts[name] = family, partial(_random_settings, family, count)
    with warnings.catch_warnings(action="ignore"):
        results = notebook.measure(parts, lambda _, part: {"job": part[0]} | part[1]())
    random = [result for result in results if "worst" in result]
    results = [result for result in results if "worst" not in result]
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
        ),
        Table(
            "How many times as long dp-accounting takes for one ε, on random settings",
            ["Event", "Settings", "Ours", "Geometric mean", "Worst"],
            [
                [
                    each["job"],
                    str(each["settings"]),
                    f"{1000 * each['ours']:.2g} ms",
                    f"{each['mean']:.1f}x",
                    f"{each['worst']:.1f}x",
                ]
                for each in random
            ],
        ),
    ]
