"""The sequential tests, on draws whose truth is known."""

import numpy as np
import pytest
import torch
from scipy import stats

from fldp_audit.accountants import Scheme
from fldp_audit.verification import probe
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.secrets_game import Leans
from fldp_audit.verification.signs import Guesses


@pytest.mark.parametrize("family", [probe.SPREAD, probe.SINGLE_WEIGHTS])
def test_a_canary_has_the_gradient_that_it_is_aimed_at(family):
    chosen = np.array([0, 509, 510, 511, 1300, 2047])
    aims, model = family.aims(chosen), probe.Probe()
    for place, (x, pattern) in enumerate(zip(*aims, strict=True)):
        parts = torch.autograd.grad(model(x) @ pattern, list(model.parameters()))
        gradient = torch.cat([each.flatten() for each in parts])
        assert gradient.equal(probe.gradients(aims)[place])
        lengths = family.read((gradient / gradient.norm()).double().numpy()[None])[0]
        assert lengths[chosen[place]] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("weights", [1, 5, probe.SIZE])
def test_an_update_that_never_saw_the_secret_leans_like_a_standard_normal(weights):
    """Whatever the update is like. A false alarm has chance 0.001 in each case."""
    random, update = np.random.default_rng(0), np.zeros(probe.SIZE)
    update[:weights] = random.standard_cauchy(weights)
    assert stats.kstest(probe.random_aims(4000, random)[1](update), "norm").pvalue > 0.001


@pytest.mark.parametrize("are_independent", [True, False])
def test_looking_at_every_call_raises_no_more_false_alarms(are_independent):
    """At a true rate of 10%, more than 22 of 100 has chance 0.0001. Dependent canaries share their noise."""
    random, shifts, alarms = (
        np.random.default_rng(0),
        np.array([0.3, 0.8, 0.8, 2.0] * 5),
        {1: 0, 2: 0},
    )
    for strength in [1] * 100 + [2] * 10:
        guesses = Guesses(are_independent)
        for call in range(60):
            guesses.add(
                shifts, strength * shifts + random.standard_normal(20 if are_independent else 1)
            )
            if call % 6 == 5 and guesses.tally().refutes(1, 0.1):
                alarms[strength] += 1
                break
    assert alarms[1] <= 22
    assert alarms[2] >= 8


def test_the_worst_pure_mechanism_is_reached_and_not_passed():
    """All canaries of a run share one lean, which is exp(1) times as likely to be large.

    At a true rate of 5%, more than 10 of 60 has chance 0.0002.
    """
    random, cut, bounds = np.random.default_rng(0), 1 / (1 + np.e), []
    for _ in range(60):
        is_large, place = random.random(600) < np.e * cut, random.random(600)
        leans = stats.norm.isf(np.where(is_large, cut * place, cut + (1 - cut) * place))
        bounds.append(Leans(np.tile(leans[:, None], 4), 1, 1.0, 1.0, 30.0).least_epsilon(0, 0.05))
    assert sum(each > 1 for each in bounds) <= 10
    assert np.median(bounds) > 0.75


@pytest.mark.parametrize("sampling", ["poisson", "shuffle", "fixed"])
def test_no_guess_at_a_groups_sign_beats_its_shift(sampling):
    """The sum is one attack. Its rate is within 0.005 of the truth but for a chance of 0.0001."""
    random, trials = np.random.default_rng(0), 200_000
    drawn = 3 if sampling == "shuffle" else random.binomial(3 * 5, 0.2, trials)
    right = np.mean(drawn + random.normal(0, 1.3 * np.sqrt(5), trials) > 0)
    allowed = stats.norm.cdf(Mechanism(Scheme(sampling), 0.2, 5, (1.3,)).group_shift(3))
    assert right - 0.005 < allowed < right + (0.03 if sampling == "poisson" else 0.15)
