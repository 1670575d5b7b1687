"""Secure aggregation. Each statistical test has a false-alarm rate of 1e-6, and is seeded."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import fldp_audit
from fldp_audit.federation import masking
from fldp_audit.federation.masking import (
    MODULUS,
    Masker,
    MaskKeys,
    discrete_gaussian,
    grid_of,
    unmasked_sum,
)
from fldp_audit.federation.messages import TrainingRequest
from fldp_audit.network.identities import exchange_key_of, new_secret
from fldp_audit.schema import Encoding

ALARM, SIZE = 1e-6, 20_000


@pytest.fixture(scope="module")
def plan():
    return fldp_audit.check(
        data="breast-cancer", clients=3, epsilon=3, trust="distributed", rounds=3
    ).plan


@pytest.fixture
def maskers(plan):
    secrets = [new_secret() for _ in range(3)]
    keys = [bytes.fromhex(exchange_key_of(each)) for each in secrets]
    return [
        Masker(plan, MaskKeys(k, bytes.fromhex(secrets[k]), keys, b"a study")) for k in range(3)
    ]


def request(number=0, weight=0.0):
    return TrainingRequest(number, Encoding(), np.full(4, weight, np.float32))


def signed(words):
    return (words.astype(np.int64) + MODULUS // 2) % MODULUS - MODULUS // 2


def looks_uniform(words):
    parts = words % 64, words % np.uint64(MODULUS) >> 56
    return all(
        stats.chisquare(np.bincount(e.astype(int), minlength=64)).pvalue > ALARM / 20 for e in parts
    )


@pytest.mark.parametrize("centre", [0.0, 0.5, -7.25])
def test_the_rounding_is_a_discrete_gaussian_at_the_unrounded_value(centre):
    drawn, points = signed(discrete_gaussian(np.full(400_000, centre))), np.arange(-60, 61)
    chances = np.exp(-((points - centre) ** 2) / (2 * masking.ROUNDING_STD**2))
    expected, seen = len(drawn) * chances / chances.sum(), np.bincount(drawn + 60, minlength=121)
    kept = expected > 20
    assert (
        stats.chisquare(*(np.append(e[kept], e[~kept].sum()) for e in (seen, expected))).pvalue
        > ALARM / 3
    )


def test_a_sum_of_rounded_values_depends_on_their_exact_sum_alone():
    """By exact convolution. Plain rounding would give 1 for one pair, and 0 for the other."""
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workdps(70):

        def chances(centre):
            weights = {
                k: mpmath.exp(-((k - centre) ** 2) / (2 * masking.ROUNDING_STD**2))
                for k in range(-70, 71)
            }
            total = sum(weights.values())
            return {k: each / total for k, each in weights.items()}

        pairs = [
            (chances(mpmath.mpf(a)), chances(mpmath.mpf(b))) for a, b in ((0.75, 0), (0.375, 0.375))
        ]
        for total in range(-12, 13):
            one, other = (sum(a[k] * b.get(total - k, 0) for k in a) for a, b in pairs)
            assert abs(one / other - 1) < 1e-37


def test_the_masks_cancel_in_the_whole_sum_and_in_no_part(plan, maskers):
    values = np.random.default_rng(0).normal(0, 1000, (3, SIZE)).astype(np.float32)
    shares = [each.masked(request(), own) for each, own in zip(maskers, values, strict=True)]
    error = (unmasked_sum(plan, request(), shares) - values.sum(axis=0, dtype=float)) / grid_of(
        plan, request()
    )
    assert stats.kstest(error / (masking.ROUNDING_STD * 3**0.5), "norm").pvalue > ALARM
    assert all(map(looks_uniform, (*shares, shares[0] + shares[1], shares[1] + shares[2])))
    assert masking.ROUNDING_STD * grid_of(plan, request()) < 0.05 * plan.sum_noise_std([0])


@pytest.mark.parametrize(
    "other", [request(1), request(weight=1.0), replace(request(), clip_norm=0.1)]
)
def test_masks_for_different_requests_never_cancel(maskers, other):
    zeros = np.zeros(SIZE)
    shares = [
        maskers[0].masked(other, zeros),
        *(each.masked(request(), zeros) for each in maskers[1:]),
    ]
    assert looks_uniform(np.sum(shares, axis=0, dtype=np.uint64))
    assert looks_uniform(shares[0] - maskers[0].masked(request(), zeros))


def test_a_site_that_offers_anothers_key_does_not_unmask_a_third(plan):
    own, other = new_secret(), new_secret()
    keys = [bytes.fromhex(exchange_key_of(each)) for each in (other, own, other)]
    masker = Masker(plan, MaskKeys(1, bytes.fromhex(own), keys, b"a study"))
    assert looks_uniform(masker.masked(request(), np.zeros(SIZE)))


def test_values_beyond_the_modulus_wrap_around_exactly(plan, maskers):
    huge = 3 * MODULUS * grid_of(plan, request())
    values = [np.array([huge, -huge]), np.array([5.0, 5.0]), np.zeros(2)]
    shares = [each.masked(request(), own) for each, own in zip(maskers, values, strict=True)]
    assert unmasked_sum(plan, request(), shares) == pytest.approx(
        [5, 5], abs=40 * grid_of(plan, request())
    )


def test_large_weights_do_not_round_a_share_of_the_noise():
    import torch

    from fldp_audit.engine import Cohort, Recipe, Records, Trainer

    trainer = Trainer(torch.nn.Linear(50, 2), (50,), 2)
    records = Records(torch.zeros(5, 50), torch.zeros(5, dtype=torch.long))
    cohort = Cohort.of([np.arange(5)], sample_rate=1.0, noise_multiplier=1, steps=1)
    ((_, update),) = trainer.updates(torch.full((102,), 1e6), records, cohort, Recipe(0.1, 0, 1.0))
    assert len(update.unique()) == 102
