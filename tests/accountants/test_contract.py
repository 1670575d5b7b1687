"""What every accountant must do, the example plug-in included."""

import math
import runpy
from pathlib import Path

import mpmath
import pytest

from fldp_audit.accountants import (
    BUDGETS,
    Gaussian,
    Laplace,
    RandomisedResponse,
    Refusal,
    SampledGaussian,
    accountant_names,
    calibrate_noise,
    get_accountant,
    spend,
    spend_by_round,
)

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "docs/examples/zcdp_accountant.py")[
    "ZcdpAccountant"
]
MIXED = [SampledGaussian(0.1, 1.5, 20), Gaussian(8, 2), Laplace(5, 3), RandomisedResponse(0.2, 2)]


@pytest.fixture(params=[*accountant_names(), "example"])
def accountant(request):
    return EXAMPLE() if request.param == "example" else get_accountant(request.param)


def gaussian_delta(mu, epsilon):
    with mpmath.workdps(60):
        return mpmath.ncdf(-epsilon / mu + mu / 2) - mpmath.exp(epsilon) * mpmath.ncdf(
            -epsilon / mu - mu / 2
        )


@pytest.mark.parametrize(("sigma", "steps", "delta"), [(1, 1, 1e-5), (4, 30, 1e-8), (0.7, 3, 0.01)])
def test_is_never_below_the_exact_gaussian(accountant, sigma, steps, delta):
    bound = accountant.epsilon([Gaussian(sigma, steps)], delta)
    mu = mpmath.sqrt(steps) / sigma
    assert gaussian_delta(mu, bound.epsilon) <= delta
    assert bound.at_least == 0 or gaussian_delta(mu, bound.at_least) >= delta
    assert (bound.delta, bound.method) == (delta, accountant.name)


def test_is_never_below_the_tight_bracket_on_mixed_events(accountant):
    assert (
        accountant.epsilon(MIXED, 1e-5).epsilon
        >= get_accountant("prv").epsilon(MIXED, 1e-5).at_least
        > 1
    )


def test_nothing_costs_nothing_and_no_noise_costs_everything(accountant):
    for nothing in (
        [],
        [SampledGaussian(0.1, 1, 0)],
        [SampledGaussian(0, 0, 5)],
        [RandomisedResponse(0)],
    ):
        assert accountant.epsilon(nothing, 1e-5).epsilon == 0
        assert accountant.delta(nothing, 0) == 0
    assert accountant.epsilon([Gaussian(1), SampledGaussian(0.1, 0)], 1e-5).epsilon == math.inf
    assert accountant.delta([Laplace(0)], 10) == 1


def test_order_and_grouping_do_not_matter(accountant):
    apart = [Gaussian(3), Laplace(4), Gaussian(3, 2)]
    together = [Laplace(4), SampledGaussian(1, 3, 3)]
    assert accountant.epsilon(apart, 1e-5).epsilon == pytest.approx(
        accountant.epsilon(together, 1e-5).epsilon, rel=1e-3
    )


def test_delta_inverts_epsilon(accountant):
    events = [SampledGaussian(0.2, 2, 5)]
    assert accountant.delta(events, accountant.epsilon(events, 1e-4).epsilon) == pytest.approx(
        1e-4, rel=0.03
    )


def test_an_unknown_event_is_refused(accountant):
    class Shuffled(SampledGaussian):
        pass

    for event in "gaussian", Shuffled(0.1, 1):
        with pytest.raises(Refusal, match="Unknown event"):
            accountant.epsilon([event], 1e-5)


@pytest.mark.parametrize("delta", [0, 1, -1e-5, math.nan, 1e-40, "1e-5"])
def test_a_bad_delta_is_refused(accountant, delta):
    with pytest.raises(Refusal, match="Delta"):
        accountant.epsilon([Gaussian(1)], delta)


@pytest.mark.parametrize("budget", BUDGETS)
def test_calibration_meets_its_target_under_each_budget(accountant, budget):
    sigma = calibrate_noise(
        sample_rate=0.2,
        steps_per_round=2,
        rounds=3,
        epsilon=4,
        delta=1e-5,
        accountant=accountant,
        budget=budget,
    )
    rounds = [[SampledGaussian(0.2, sigma, 2)]] * 3
    by_round = spend_by_round(rounds, 1e-5, accountant, budget)
    assert 3.99 <= spend(rounds, 1e-5, accountant, budget).epsilon <= 4
    assert 0 < by_round[0] < by_round[1] < by_round[2] == pytest.approx(4, abs=0.01)
