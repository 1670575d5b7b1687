"""Calibration, trade-off curves and the comparison."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

from fldp_audit.accountants import (
    Gaussian,
    RandomisedResponse,
    Refusal,
    SampledGaussian,
    Setting,
    TradeOff,
    calibrate,
    calibrate_rounds,
    calibrate_to_risk,
    compare,
    epsilon,
    get_accountant,
)


@settings(max_examples=25)
@given(
    st.floats(-3, 0), st.floats(-2, 3), st.integers(1, 5000), st.sampled_from([1e-3, 1e-5, 1e-12])
)
def test_calibration_round_trips(log_rate, log_target, steps, delta):
    setting = {"sample_rate": 10**log_rate, "steps": steps, "delta": delta}
    sigma = calibrate(epsilon=10**log_target, **setting)
    assert epsilon(noise_multiplier=sigma, **setting) <= 10**log_target
    assert sigma == 1e-3 or epsilon(noise_multiplier=0.99 * sigma, **setting) > 10**log_target


def test_calibration_to_a_tiny_target():
    assert calibrate(
        sample_rate=128 / 6000, epsilon=1 / 30, steps=47, delta=1 / 360_000
    ) == pytest.approx(13.9, abs=0.02)
    with pytest.raises(Refusal, match="out of reach"):
        calibrate(sample_rate=1, epsilon=1e-6, steps=10**6, delta=1e-12)


def test_the_most_rounds():
    rounds = calibrate_rounds(
        sample_rate=0.05, noise_multiplier=1.2, steps_per_round=20, epsilon=5, delta=1e-5
    )
    within, beyond = (
        epsilon(sample_rate=0.05, noise_multiplier=1.2, steps=20 * n, delta=1e-5)
        for n in (rounds, rounds + 1)
    )
    assert within <= 5 < beyond
    assert calibrate_rounds(sample_rate=1, noise_multiplier=0.5, epsilon=0.1, delta=1e-5) == 0
    assert (
        0
        < calibrate_rounds(
            sample_rate=0.05,
            noise_multiplier=1.2,
            steps_per_round=20,
            epsilon=5,
            delta=1e-5,
            budget="per-round",
        )
        < rounds / 4
    )


def test_calibration_to_an_attack_risk_matches_the_gaussians_closed_form():
    assert calibrate_to_risk(sample_rate=1, steps=4, advantage=0.2) == pytest.approx(
        1 / norm.ppf(0.6), rel=2e-3
    )
    assert calibrate_to_risk(sample_rate=1, steps=1, tpr=0.1, fpr=0.01) == pytest.approx(
        1 / (norm.ppf(0.1) - norm.ppf(0.01)), rel=2e-3
    )


def test_the_curve_lies_just_above_the_gaussians():
    fpr = np.geomspace(1e-8, 0.999, 50)
    exact, curve = norm.cdf(norm.ppf(fpr) + 1.5), TradeOff.of([Gaussian(2, 9)])
    assert (exact <= curve.tpr(fpr)).all()
    assert curve.tpr(fpr) == pytest.approx(exact, rel=5e-3)
    assert curve.advantage == pytest.approx(2 * norm.cdf(0.75) - 1, rel=1e-3)


def test_mu_covers_the_curve_where_the_central_limit_does_not():
    events = [SampledGaussian(0.2, 3, 50)]
    fit = TradeOff.of(events).gaussian_fit()
    assert 0.2 * np.sqrt(50 * np.expm1(1 / 9)) < fit.mu < 0.6
    assert 0 < fit.regret < 0.02
    prv = get_accountant("prv")
    assert (
        prv.epsilon([Gaussian(1 / fit.mu)], 1e-7).epsilon
        >= prv.epsilon(events, 1e-7 + fit.slack).at_least
    )


def test_mu_of_randomised_response_touches_its_corner():
    fit = TradeOff.of([RandomisedResponse(1)]).gaussian_fit()
    assert fit.mu == pytest.approx(2 * norm.ppf(np.e / (1 + np.e)), rel=1e-3)
    assert fit.regret > 0.05


def test_the_comparison_on_the_papers_setting():
    setting = Setting.of_epochs(
        records=6000, batch_size=128, rounds=30, delta=1 / 12_000, epsilon=10
    )
    rows = {(row.accountant, row.budget): row for row in compare(setting)}
    assert len(rows) == 10
    assert rows["prv", "whole-run"].noise_multiplier == pytest.approx(0.701, abs=1e-3)
    even = rows["rdp", "per-round"]
    assert (even.noise_multiplier, even.epsilon_spent) == pytest.approx((2.25, 1.27), abs=0.01)
    assert "87% of the budget unused" in even.comment
    assert all(9.99 <= row.epsilon <= 10 for row in rows.values())
