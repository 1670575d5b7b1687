import math
from importlib.metadata import EntryPoint, EntryPoints

import mpmath
import numpy as np
import pytest
from opacus.accountants.analysis import rdp as opacus_rdp

from fldp_audit.accountants import (
    Gaussian,
    Laplace,
    RandomisedResponse,
    Refusal,
    SampledGaussian,
    calibrate,
    epsilon,
    get_accountant,
    registry,
)
from fldp_audit.accountants.rdp import renyi_divergence


@pytest.mark.parametrize(("rate", "sigma"), [(0.01, 1.0), (0.3, 0.5), (0.001, 5.0)])
def test_renyi_agrees_with_opacus(rate, sigma):
    orders = [1.25, 2, 3.7, 16, 63]
    theirs = opacus_rdp.compute_rdp(q=rate, noise_multiplier=sigma, steps=100, orders=orders)
    assert renyi_divergence(SampledGaussian(rate, sigma, 100), np.array(orders)) == pytest.approx(
        theirs, rel=1e-5
    )
    stated = opacus_rdp.get_privacy_spent(orders=orders, rdp=theirs, delta=1e-5)[0]
    assert epsilon(
        sample_rate=rate, noise_multiplier=sigma, steps=100, delta=1e-5, accountant="rdp"
    ) <= stated * (1 + 1e-6)


@pytest.mark.parametrize(
    ("rate", "sigma", "order"), [(1e-6, 1e3, 500), (0.5, 0.1, 3), (0.01, 0.03, 2), (0.02, 2, 40)]
)
def test_renyi_is_just_above_the_exact_sum(rate, sigma, order):
    with mpmath.workdps(60):
        q = mpmath.mpf(rate)
        terms = (
            mpmath.binomial(order, k)
            * q**k
            * (1 - q) ** (order - k)
            * mpmath.exp(k * (k - 1) / (2 * mpmath.mpf(sigma) ** 2))
            for k in range(order + 1)
        )
        exact = mpmath.log(sum(terms)) / (order - 1)
    assert (
        exact
        <= renyi_divergence(SampledGaussian(rate, sigma), np.array([order], float))[0]
        <= exact * (1 + 1e-4)
    )


def test_renyi_has_no_floor():
    sigma = calibrate(
        sample_rate=128 / 6000, epsilon=1 / 30, steps=47, delta=1 / 360_000, accountant="rdp"
    )
    assert 13.9 < sigma < 16
    assert (
        epsilon(sample_rate=0.01, noise_multiplier=1e4, steps=1, delta=1e-9, accountant="rdp")
        < 1e-4
    )


def test_basic_spends_delta_where_it_helps():
    basic = get_accountant("basic")
    assert basic.epsilon([Laplace(2, 4), RandomisedResponse(1)], 1e-12).epsilon == pytest.approx(3)
    alone = basic.epsilon([Gaussian(1)], 1e-5).epsilon
    assert basic.epsilon([Gaussian(1), Laplace(100, 99)], 1e-5).epsilon == pytest.approx(
        alone + 0.99, abs=2e-3
    )


def test_advanced_beats_the_textbook_form():
    textbook = math.sqrt(2 * 1000 * math.log(1e5)) * 0.01 + 1000 * 0.01 * math.expm1(0.01)
    assert (
        0.9 * textbook
        < get_accountant("advanced").epsilon([Laplace(100, 1000)], 1e-5).epsilon
        < textbook
    )


def test_microsoft_refuses_where_it_would_hang_or_drown():
    with pytest.raises(Refusal, match="too large"):
        epsilon(
            sample_rate=0.5,
            noise_multiplier=0.2,
            steps=10**6,
            delta=1e-5,
            accountant="prv-microsoft",
        )
    with pytest.raises(Refusal, match="round-off"):
        epsilon(
            sample_rate=0.1, noise_multiplier=4, steps=10, delta=1e-18, accountant="prv-microsoft"
        )


def test_a_plug_in_is_found_by_entry_point_and_cannot_take_a_built_in_name(monkeypatch):
    monkeypatch.syspath_prepend("docs/examples")
    installed = EntryPoints(
        EntryPoint(name, "zcdp_accountant:ZcdpAccountant", registry.ENTRY_POINT_GROUP)
        for name in ("zcdp", "prv")
    )
    monkeypatch.setattr(registry, "entry_points", lambda group: installed)
    assert (
        registry.accountant_names().count("prv") == registry.accountant_names().count("zcdp") == 1
    )
    assert (get_accountant("zcdp").name, get_accountant("prv").name) == ("zcdp", "prv")
