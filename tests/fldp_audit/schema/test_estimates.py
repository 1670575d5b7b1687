import numpy as np
import pytest
from scipy import stats

from fldp_audit.schema.estimates import estimate_share


@pytest.mark.parametrize("hits", [0, 1, 37, 120])
def test_without_noise_it_is_clopper_and_pearsons(hits):
    found, known = estimate_share(hits, 120 - hits, 120), stats.binomtest(hits, 120).proportion_ci()
    assert (found.value, found.low, found.high) == pytest.approx((hits / 120, *known), abs=1e-8)


@pytest.mark.parametrize(
    ("units", "share", "noise"), [(120, 0.8, 2.4), (120, 0.97, 50), (12, 0.5, 3), (5000, 0.9, 20)]
)
def test_the_interval_covers_the_sample_and_the_noise(units, share, noise):
    """More than 36 misses in 400 has chance 0.0003 at 95%. Ignoring the noise would fail three cases."""
    random = np.random.default_rng(0)
    hits, errors = random.binomial(units, share, 400), random.normal(0, noise, (2, 400))
    found = [
        estimate_share(right, wrong, units, noise)
        for right, wrong in zip(hits + errors[0], units - hits + errors[1], strict=True)
    ]
    assert sum(not each.low <= share <= each.high for each in found) <= 36
    assert all(0 <= each.low <= each.value <= each.high <= 1 for each in found)
    spread = np.hypot(noise, np.sqrt(units * share * (1 - share))) / units
    assert np.median([each.high - each.low for each in found]) < 4.4 * spread


def test_units_without_held_out_rows_widen_the_interval():
    full, half = estimate_share(900, 100, 1000), estimate_share(450, 50, 1000)
    assert half.value == full.value == 0.9
    assert half.low < full.low < full.high < half.high
