"""Quicker ways to the same audit, each held against the plain way."""

from dataclasses import replace

import numpy as np
import pytest

import fldp_audit
from fldp_audit.attacks.canary import Signal
from fldp_audit.auditing.power import detectable_shortfall
from fldp_audit.auditing.twin import Twin, twin_trainer
from fldp_audit.privacy.ledger import Ledger


def test_each_observer_of_shared_runs_gets_the_scores_of_its_own_view():
    """A log ratio has mean ∓μ²/2 and deviation μ. Each of 8 checks allows 4.5 standard errors."""
    plan, runs = fldp_audit.check(data="breast-cancer", clients=3, epsilon=8, rounds=3).plan, 40_000
    server, client, public = (
        Twin.of(plan, Ledger.forecast(plan), 0, each) for each in ("server", "client", "public")
    )
    assert (client.has_runs_of(public), server.has_runs_of(client)) == (True, False)
    mus = [each.signal().shifts[0] / each.signal().noise * 3**0.5 for each in (public, client)]
    assert mus[0] < 0.9 * mus[1]
    scores = public.play_with([client], twin_trainer("cpu"), runs)
    for mu, own in zip(mus, scores, strict=True):
        assert own.mean(axis=1) == pytest.approx(
            [-(mu**2) / 2, mu**2 / 2], abs=4.5 * mu / runs**0.5
        )
        assert own.std(axis=1) == pytest.approx([mu, mu], rel=4.5 / (2 * runs) ** 0.5)


def test_the_closed_forms_of_a_gaussian_signal_agree_with_the_tables():
    gaussian = Signal.of_draws(1.0, [1.0], 2, 7.0)
    same = replace(gaussian, shifts=np.array([2.0, 2.0]), chances=np.array([0.5, 0.5]))
    observed, fpr = np.linspace(-40, 40, 99, dtype=np.float32), np.geomspace(1e-6, 0.9, 20)
    assert (gaussian.is_gaussian, same.is_gaussian) == (True, False)
    assert gaussian.log_ratio(observed) == pytest.approx(same.log_ratio(observed), abs=1e-4)
    assert gaussian.gaussian_tpr(10, fpr) == pytest.approx(same.curve(10).tpr(fpr), rel=0.02)


@pytest.mark.parametrize("truth", [0.003, 0.07, 0.6, 0.99])
@pytest.mark.parametrize("guess", [0.001, 0.07, 0.3, 0.99])
def test_a_wrong_guess_never_changes_the_stated_power(truth, guess):
    def caught_from(shortfall):
        return lambda kept: 1 - kept >= shortfall

    plain = detectable_shortfall(caught_from(truth))
    assert detectable_shortfall(caught_from(truth), caught_from(guess)) == plain
