"""How often each estimator's 95% bound exceeds the true ε of a mechanism that is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fldp_audit.accountants import Event, Gaussian, RandomisedResponse, SampledGaussian, spend
from fldp_audit.auditing import estimators
from fldp_audit.experiments.notebook import Notebook, Result, Table

DELTA = 1e-5
_CANARIES = 4000
_TRIALS = 1000
_RATE, _NOISE, _STEPS = 0.2, 0.8, 4

Coins = NDArray[np.bool_]
Scores = NDArray[np.floating]


def _sampled(present: Coins, random: np.random.Generator) -> Scores:
    shape = _STEPS, len(present)
    seen = present * (random.random(shape) < _RATE) + _NOISE * random.standard_normal(shape)
    return np.asarray(np.log(1 - _RATE + _RATE * np.exp((seen - 0.5) / _NOISE**2)).sum(axis=0))


@dataclass(frozen=True)
class Known:
    events: list[Event]
    scores: Callable[[Coins, np.random.Generator], Scores]  # of the best attack


MECHANISMS = {
    "gaussian": Known(
        [Gaussian(1.0)], lambda present, random: present + random.standard_normal(len(present))
    ),
    "sampled-gaussian": Known([SampledGaussian(_RATE, _NOISE, _STEPS)], _sampled),
    "randomised-response": Known(
        [RandomisedResponse(1.0)],
        lambda present, random: 1.0 * (present ^ (random.random(len(present)) < 1 / (1 + math.e))),
    ),
    "no-leak": Known([], lambda present, random: random.standard_normal(len(present))),
}
ESTIMATORS: dict[str, Callable[..., float]] = {
    "clopper-pearson": estimators.clopper_pearson_bound,
    "steinke": estimators.steinke_bound,
    "mahloujifar": estimators.mahloujifar_bound,
    "mechanism": estimators.mechanism_bound,
}
# An estimator that assumes a curve promises nothing about a mechanism with another.
CASES = [
    (estimator, mechanism)
    for estimator in ESTIMATORS
    for mechanism in MECHANISMS
    if (estimator, mechanism)
    not in {
        ("mahloujifar", "sampled-gaussian"),
        ("mahloujifar", "randomised-response"),
        ("mechanism", "randomised-response"),
    }
]


def measure(estimator: str, mechanism: str, trials: int) -> Result:
    known, bound, random = MECHANISMS[mechanism], ESTIMATORS[estimator], np.random.default_rng(0)
    if (estimator, mechanism) == ("mechanism", "sampled-gaussian"):
        bound = partial(estimators.mechanism_bound, sample_rate=_RATE, steps=_STEPS)
    elif estimator in ("steinke", "mahloujifar"):
        bound = partial(bound, seed=random)
    truth, bounds = spend([known.events], DELTA).epsilon, []
    for _ in range(trials):
        present = random.random(_CANARIES) < 0.5
        scores = known.scores(present, random)
        bounds.append(bound(scores[present], scores[~present], DELTA))
    exceeded = sum(each > truth for each in bounds)
    return {
        "estimator": estimator,
        "mechanism": mechanism,
        "trials": trials,
        "exceeded": exceeded,
        "truth": truth,
        "median": float(np.median(bounds)),
    }


def conduct(notebook: Notebook) -> list[Table]:
    results = notebook.measure(
        {"-on-".join(case): case for case in CASES},
        lambda _, case: measure(*case, 5 if notebook.quick else _TRIALS),
    )
    rows = [
        [
            each["estimator"],
            each["mechanism"],
            f"{each['truth']:.2f}",
            f"{each['median']:.2f}",
            f"{each['exceeded']} of {each['trials']:,}",
        ]
        for each in results
    ]
    return [
        Table(
            f"95% bounds from {_CANARIES:,} canaries",
            ["Estimator", "Mechanism", "True ε", "Median bound", "Too high"],
            rows,
            text_columns=2,
        )
    ]
