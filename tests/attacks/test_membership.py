"""Each test that a score is at chance allows 4.5 standard errors."""

from dataclasses import fields
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import torch

import fldp_audit
from fldp_audit.attacks import ClientView, MembershipAttack, PublicView, registry
from fldp_audit.attacks.views import view_of
from fldp_audit.auditing import shadow_models
from fldp_audit.federation.transcript import Coverage, KeptRound
from fldp_audit.privacy.mechanisms import ClientPlan, DpSgd
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.trust import Distributed, Local
from fldp_audit.sites.local_training import StackedClients

ATTACKS = {"loss", "lira", "lira-offline", "rmia", "loss-change", "gradient-alignment", "learned"}


@pytest.fixture
def attacked(tmp_path, monkeypatch):
    """Random labels on random rows, so that all that a model learns is who was in it."""
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
    monkeypatch.setattr(shadow_models, "_MOST_SHADOWS", 16)
    random = np.random.default_rng(0)
    data = random.standard_normal((1000, 300), np.float32), random.integers(0, 4, 1000)

    def attack(name="membership", **options):
        run = fldp_audit.train(
            data=data,
            out=tmp_path / "run",
            **{"clients": 5, "rounds": 4, "test_share": 0.4, "local_steps": 2, "batch_size": 60}
            | options,
        )
        return fldp_audit.audit(run.folder, data=data, attack=name, audit_seconds=600).findings

    return attack


def test_every_attack_finds_a_planted_leak(attacked, tmp_path):
    findings = attacked(no_privacy=True, learning_rate=0.1)
    assert {each.attack for each in findings} == ATTACKS
    assert min(each.auc for each in findings) > 0.7
    best = {
        observer: max(each.tpr_at_1pct_fpr for each in findings if each.observer == observer)
        for observer in ("server", "public")
    }
    assert best["server"] > best["public"] > 0.1
    details = next(
        each.membership
        for each in findings
        if (each.attack, each.observer) == ("gradient-alignment", "server")
    )
    assert details.holder_accuracy > 0.75 > 0.25 > details.holder_chance
    assert (len(details.by_class), len(details.by_client), details.rates[1].tpr) == (4, 5, None)
    assert len((tmp_path / "run/private/most-exposed.csv").read_text().splitlines()) == 101


def test_every_attack_is_at_chance_where_nothing_leaks(attacked):
    findings = attacked(noise_multiplier=1e4)
    assert {each.attack for each in findings} == ATTACKS
    for finding in findings:
        assert abs(finding.auc - 0.5) < 4.5 / np.sqrt(3 * finding.trials)


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_every_attack_stays_under_the_guarantees_curve(attacked, trust):
    findings = attacked(epsilon=4, trust=trust, local_steps=2 if trust == "local" else 1)
    assert {each.attack for each in findings} == ATTACKS
    for finding in findings:
        rate = finding.membership.rates[0]
        assert rate.interval[0] < rate.allowed < 0.2


def test_nothing_but_the_rows_tells_an_attack_who_was_a_member(attacked, monkeypatch):
    class Positional(MembershipAttack):
        name, observers, shadows_needed = "positional", ("public",), 2

        def scores(self, view, knowledge):
            return clue(knowledge).astype(float)

    clues = [
        lambda known: np.arange(len(known.labels)),
        lambda known: np.arange(len(known.labels)) % 2,
        lambda known: known.sites,
        lambda known: known.shadows.included[0],
    ]
    monkeypatch.setattr(registry, "_BUILT_IN", [Positional])
    for clue in clues:  # noqa: B007
        (finding,) = attacked("positional", no_privacy=True, resume=True)
        assert abs(finding.auc - 0.5) < 4.5 / np.sqrt(3 * finding.trials)


def test_a_view_holds_only_what_its_observer_sees():
    clients = tuple(
        ClientPlan(name, units, 1.0, 1, 0.0) for name, units in zip("abc", (1, 2, 5), strict=True)
    )
    plan = Plan(
        trust=Distributed(),
        unit="record",
        clients=clients,
        rounds=1,
        mechanism=DpSgd(learning_rate=1, clip_norm=1),
        delta=1e-5,
    )

    def seen(observer, updates):
        after = (torch.tensor([1.0, 2, 5]) @ updates) / 8
        return view_of(
            observer, plan, after, [KeptRound(0, torch.zeros(1), after, np.arange(3), updates)]
        )

    one, other = torch.tensor([[3.0], [5], [1]]), torch.tensor([[3.0], [0], [3]])
    for observer in "server", "client":
        assert seen(observer, one).rounds[0].updates.equal(seen(observer, other).rounds[0].updates)
    assert isinstance(seen("client", one), ClientView)
    assert seen("client", one).rounds[0].updates.item() == pytest.approx(15 / 7)
    assert [field.name for field in fields(PublicView)] == ["final"]


@pytest.mark.parametrize(
    ("parameters", "rounds", "clients"),
    [(50, 32, 16), (1_199_882, 5, 16), (30_000_000, 1, 0), (10**8, 0, 0)],
)
def test_what_is_kept_has_a_limit(parameters, rounds, clients):
    plan = Plan(
        trust=Local(),
        unit="record",
        clients=(ClientPlan("a", 1, 1.0, 1, 1.0),) * 1000,
        rounds=500,
        mechanism=DpSgd(learning_rate=1, clip_norm=1),
        delta=1e-5,
    )
    coverage = Coverage.within_limits(plan, parameters)
    assert (len(coverage.rounds), coverage.most_clients) == (rounds, clients)


def test_shadows_train_as_the_target_did(attacked, monkeypatch):
    seen, build = [], StackedClients.__init__

    def spy(federations, clients, holdings, *rest):
        seen.append((clients.plan, {len(own) for own in holdings}))
        build(federations, clients, holdings, *rest)

    monkeypatch.setattr(StackedClients, "__init__", spy)
    attacked("rmia", epsilon=3)
    (plan, sizes), *shadows = seen
    assert shadows
    assert all(own_plan == plan and max(own_sizes) == max(sizes) for own_plan, own_sizes in shadows)


def test_a_plug_in_attack_runs_by_its_name(attacked, monkeypatch):
    monkeypatch.syspath_prepend("docs/examples")
    monkeypatch.setattr(
        registry,
        "entry_points",
        lambda group: [EntryPoint("entropy", "entropy_attack:EntropyAttack", group)],
    )
    (finding,) = attacked("entropy", no_privacy=True, model="mlp", learning_rate=0.3, rounds=60)
    assert (finding.attack, finding.observer) == ("entropy", "public")
    assert finding.auc > 0.5 + 4.5 / np.sqrt(3 * finding.trials)
