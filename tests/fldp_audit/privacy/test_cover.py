"""The claims against observers who see only sums, and for a swap."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import fldp_audit
from fldp_audit import accountants
from fldp_audit.federation.server import Server
from fldp_audit.privacy import cover
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.spending import Spending


def factors(**options):
    plan = fldp_audit.check(**{"data": "digits", "clients": 4, "epsilon": 3} | options).plan
    return {each.observer: (min(each.training), each.counts) for each in plan.cover}


@pytest.mark.parametrize(
    ("options", "variances"),
    [
        ({}, {"client": (3, 3), "public": (4, 4)}),
        ({"colluders": 3}, {"client": (1, 1), "public": (4, 4)}),
        ({"unit": "client", "clients_per_round": 2}, {"client": (1, 3), "public": (2, 4)}),
        ({"trust": "distributed", "dropouts": 1}, {"public": (1.5, 1.5)}),
        ({"trust": "central"}, {}),
        ({"local_steps": 2}, {}),
        ({"optimizer": "adam"}, {}),
        ({"clients": 1}, {}),
    ],
)
def test_the_noise_that_an_observer_does_not_know(options, variances):
    assert factors(**options) == {
        name: pytest.approx(np.sqrt(each), abs=2e-3) for name, each in variances.items()
    }


def test_the_noisiest_others_collude():
    assert cover._in_one_sum(np.array([2.0, 1, 3]), 1) == pytest.approx(
        [5**0.5 / 2, 5**0.5, 10**0.5 / 3]
    )


def test_a_person_at_several_sites_shares_the_cover_among_them(clinic_options):
    people = {"person_column": "patient", "drop": None, "sites_per_person": 2}
    plan = fldp_audit.check(**clinic_options | people, epsilon=3).plan
    assert [each.training[0] for each in plan.cover] == pytest.approx([1, 1.5**0.5], abs=2e-3)


def test_the_real_sums_have_the_noise_that_the_public_claim_counts(monkeypatch):
    """With 65,000 values the deviation is known to 0.3%, so a false alarm is far rarer than one in 10⁹."""
    sums, honest = [], Server.step
    monkeypatch.setattr(
        Server, "step", lambda *given: sums.append(given[2].clone()) or honest(*given)
    )
    options = {
        "partition": "dirichlet",
        "batch_size": 50,
        "local_steps": 1,
        "noise_multiplier": 300,
    }
    run = fldp_audit.train(data="digits", clients=4, rounds=100, **options)
    for client, claim in zip(run.plan.clients, run.guarantees[2::3], strict=True):
        shift = client.units * run.plan.mechanism.update_sensitivity(client)
        assert np.std(sums) / shift == pytest.approx(claim.noise_multiplier, rel=0.02)


@pytest.mark.usefixtures("coarse", "undrawn")
def test_held_out_rows_share_in_the_claim_and_the_report_has_the_swap(clinic_options):
    run = fldp_audit.train(**clinic_options, epsilon=3, rounds=2)
    server, client, public = run.guarantees[:3]
    assert (
        run.epsilon == server.epsilon > client.epsilon > public.epsilon >= public.held_out_epsilon
    )
    assert not run.plan.detail.sites_are_apart

    path = fldp_audit.write_report(run.folder, format="json")
    report = json.loads(path.read_text())
    analysis = report["runs"][0]["analysis"]
    doubled = accountants.spend([[accountants.Gaussian(0.5 / analysis["mu"])]], 1e-5).epsilon
    assert (
        analysis["swap"]["epsilon"]
        == pytest.approx(doubled, rel=1e-3)
        == pytest.approx(6.7, abs=0.05)
    )
    assert "19 of 100 (ε = 6.7" in fldp_audit.write_report(run.folder, format="md").read_text(
        "utf-8"
    )
    for part in "plan", "ledger":
        report["runs"][0][part]["cover"][1]["counts"] *= 1.1
    path.write_text(json.dumps(report))
    assert (
        "In run 1, the other sites' noise is not what the plan gives."
        in fldp_audit.recheck(path).problems
    )


def test_the_witness_holds_the_cover_against_the_plan(monkeypatch):
    monkeypatch.setattr(
        cover, "_in_one_sum", lambda stds, _, honest=cover._in_one_sum: honest(stds, 0)
    )
    run = fldp_audit.train(data="breast-cancer", clients=3, epsilon=3, rounds=2)
    assert "noise of other sites" in run.audit.problems[0]


def test_the_witness_works_the_smaller_claims_out_again(monkeypatch):
    honest = Spending.hidden_by
    monkeypatch.setattr(
        Spending, "hidden_by", lambda spent, *factors: honest(spent, *np.multiply(factors, 1.1))
    )
    run = fldp_audit.train(data="breast-cancer", clients=3, epsilon=3, rounds=2)
    assert "less than the releases cost" in run.audit.problems[0]


def test_an_older_witness_adds_to_the_delta_of_a_swap():
    ledger = Ledger.forecast(fldp_audit.check(data="breast-cancer", epsilon=3).plan)
    older = replace(ledger, witness_covers_swaps=False)
    far = ledger.witness_surprise() - math.log(8 / ledger.witness_delta)
    assert (
        ledger.swap_excess
        == 0
        < math.exp(-older.witness_surprise()) * (1 + math.exp(far))
        <= older.swap_excess
    )
