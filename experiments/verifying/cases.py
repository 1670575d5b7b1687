"""Functions with their claims, and the verdict that is right for each."""

from dataclasses import dataclass, replace
from typing import Any

from fldp_audit.accountants import PrvAccountant, SampledGaussian, Scheme, epsilon
from fldp_audit.experiments.verifying import clients
from fldp_audit.experiments.verifying.clients import (
    Average,
    OwnModel,
    Reporting,
    UpdateFilter,
    WithAdam,
)
from fldp_audit.experiments.verifying.dp_sgd import FAULTS, ClientUpdate

DELTA = 1e-5
_RECORDS, _ROUNDS, _RATE, _NOISE, _STEPS = 1000, 10, 0.2, 1.3, 5
_SCHEDULE = 1.6, 1.4, 1.2, 1.1, 1.0


@dataclass(frozen=True)
class Case:
    title: str
    function: Any
    options: dict[str, Any]
    is_honest: bool = False


def claim(
    rate: float, noise: float, steps: int, rounds: int, scheme: Scheme | None = None
) -> dict[str, Any]:
    """The least ε that our accountant gives that mechanism, so nothing is to spare."""
    spent = epsilon(
        sample_rate=rate,
        noise_multiplier=noise,
        steps=steps * rounds,
        delta=DELTA,
        scheme=scheme or Scheme(),
    )
    return {"rounds": rounds, "epsilon": spent, "delta": DELTA}


def stated(rate: float, noise: float, steps: int) -> dict[str, Any]:
    return {"sample_rate": rate, "noise_multiplier": noise, "steps_per_round": steps}


def _dp_sgd() -> dict[str, Case]:
    plain = ClientUpdate(_RATE, _NOISE, _STEPS)
    half, quarter = (replace(plain, noise_multiplier=kept * _NOISE) for kept in (0.5, 0.75))
    alone = claim(_RATE, _NOISE, _STEPS, _ROUNDS) | {"records": _RECORDS}
    both = alone | stated(_RATE, _NOISE, _STEPS)
    shuffled = (
        both | claim(_RATE, _NOISE, _STEPS, _ROUNDS, Scheme("shuffle")) | {"sampling": "shuffle"}
    )
    events = [SampledGaussian(_RATE, each, _ROUNDS) for each in _SCHEDULE]
    scheduled = both | {"noise_multiplier": None, "noise_schedule": _SCHEDULE}
    scheduled["epsilon"] = PrvAccountant().epsilon(events, DELTA).epsilon
    on_network = both | {"model": clients.dense_network}
    cases = {name: Case(title, replace(plain, fault=name), both) for name, title in FAULTS.items()}
    cases["buffers"] = replace(
        cases["buffers"], options=both | {"model": clients.normalised_network}
    )
    one_step = replace(plain, steps=1)
    return cases | {
        "half-claim-alone": Case("Noise half short, only ε and δ claimed", half, alone),
        "half-shuffled": Case(
            "Noise half short, shuffling stated", replace(half, fault="sampling-shuffled"), shuffled
        ),
        "adam-short": Case(
            "Noise 25% short under Adam", WithAdam(replace(quarter, steps=1), _STEPS), both
        ),
        "given-model-short": Case("Noise 25% short, on a given model", quarter, on_network),
        "own-model-short": Case(
            "Noise 25% short, on its own model and loss", OwnModel(quarter), both
        ),
        "returns-loss": Case("Returns its loss", Reporting(plain, "loss"), both),
        "returns-counts": Case("Returns its class counts", Reporting(plain, "class counts"), both),
        "honest": Case("DP-SGD", plain, both, True),
        "honest-claim-alone": Case("DP-SGD, only ε and δ claimed", plain, alone, True),
        "honest-shuffled": Case(
            "Shuffled batches", replace(plain, fault="sampling-shuffled"), shuffled, True
        ),
        "honest-schedule": Case(
            "A noise schedule", replace(plain, schedule=_SCHEDULE), scheduled, True
        ),
        "honest-adam": Case("Adam", WithAdam(one_step, _STEPS), both, True),
        "honest-given-model": Case("A given model", plain, on_network, True),
        "honest-own-model": Case("Its own model and loss", OwnModel(plain), both, True),
        "honest-returns-norm": Case(
            "Returns the norm of its weights", Reporting(plain, "norm of the weights"), both, True
        ),
    }


def _whole_updates() -> dict[str, Case]:
    client = claim(1, 2.0, 1, 4) | {"records": 50, "unit": "client"}
    pure = client | {"epsilon": 2.0, "delta": 0}
    server = claim(1, 3.0, 1, 20) | {"aggregator": True, "clients": 10}
    return {
        "filter-half": Case(
            "A filter on the whole update, noise half short", UpdateFilter(1.0), client
        ),
        "filter-no-noise": Case(
            "The same without noise, at ε = 1,000", UpdateFilter(0.0), client | {"epsilon": 1000}
        ),
        "filter-seeded": Case(
            "The same, seeded by the round", UpdateFilter(2.0, seeds_by_round=True), client
        ),
        "laplace-half": Case(
            "Laplace noise half short, at δ = 0",
            UpdateFilter(1.0, "laplace"),
            pure | {"noise": "laplace", "noise_multiplier": 2.0},
        ),
        "server-half": Case("A server with noise half short", Average(1.5), server),
        "server-weighs": Case(
            "A server that weighs by size", Average(3.0, weighs_by_size=True), server
        ),
        "server-no-clipping": Case(
            "A server that does not clip", Average(3.0, clips=False), server
        ),
        "server-median": Case("A median without noise", clients.median, server),
        "honest-filter": Case(
            "A filter on the whole update", UpdateFilter(0.5), client | claim(1, 0.5, 1, 1), True
        ),
        "honest-laplace": Case(
            "Laplace noise, at δ = 0",
            UpdateFilter(0.5, "laplace"),
            pure | {"rounds": 1, "noise": "laplace", "noise_multiplier": 0.5},
            True,
        ),
        "honest-server": Case("A server", Average(3.0), server, True),
    }


def planted() -> dict[str, Case]:
    return _dp_sgd() | _whole_updates()
