"""The audit of our own trainer. An honest case raises a false alarm at most once in 1,000 seeds."""

import math

import pandas as pd
import pytest
import torch

import fldp_audit
from fldp_audit.accountants import epsilon
from fldp_audit.auditing import canaries, judging, referee
from fldp_audit.engine import record_gradients, sampling, stacked, trainer, vectors, vetting
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.trust import Distributed
from fldp_audit.store.shared import SharedFolder

pytestmark = pytest.mark.usefixtures("vetted_once")

CELLS = [
    (trust, unit)
    for trust in ("local", "distributed", "central")
    for unit in ("record", "person", "client")
]


@pytest.fixture
def audited(tmp_path, monkeypatch, clinic):
    """Audits by a number of trials, so that a slow machine gets the same result."""
    monkeypatch.setattr("fldp_audit.api.runs.rewrite_reports", lambda _: None)
    monkeypatch.setattr(referee, "_SECONDS", 1e4)
    monkeypatch.setattr(referee, "GAMES", (canaries.Canaries,))

    def audit(
        trust="local", unit="record", *, trials=40_000, observer=(), shortfall=False, **options
    ):
        monkeypatch.setattr(canaries, "_TRIALS", trials)
        if not shortfall:
            monkeypatch.setattr(judging, "_shortfall", lambda *_: None)
        data = options.pop("data", pd.DataFrame(clinic[1], columns=clinic[0]))
        roles = {
            "label": "ill",
            "drop": ["site", "patient"],
            "person_column": "patient" if unit == "person" else None,
        }
        settings = {"epsilon": 5, "rounds": 6, "clients": 4, "batch_size": 20, "local_steps": 1} | (
            roles if isinstance(data, pd.DataFrame) else {}
        )
        run = fldp_audit.train(
            data=data, out=tmp_path / "run", trust=trust, unit=unit, **settings | options
        )
        strongest = "server" if trust == "local" else "client"
        return fldp_audit.audit(
            run.folder, data=data, attack="canary", observer=observer or strongest
        )

    return audit


@pytest.mark.usefixtures("coarse")
@pytest.mark.parametrize(("trust", "unit"), CELLS)
def test_honest_training_is_audited_close_to_its_claim(audited, trust, unit):
    # A server draws too little noise for so small a model to give the witness its power.
    found = audited(
        trust, unit, trials=1_000_000, clients_per_round=3, shortfall=trust == "central"
    )
    finding = found.headline
    assert found.verdict == "no-violation-found"
    assert (
        0.4 * finding.claimed_epsilon
        < finding.epsilon_lower_bound
        < finding.epsilon_mechanism_bound
    )
    assert 0.9 < finding.epsilon_mechanism_bound / finding.claimed_epsilon < 1.01


@pytest.mark.parametrize(("trust", "unit"), CELLS)
def test_without_its_noise_each_cell_is_a_violation(audited, monkeypatch, trust, unit):
    monkeypatch.setattr(SecureRandom, "fill_normal", lambda _, out, scale=1: out.fill(0))
    found = audited(trust, unit, clients_per_round=3)
    assert found.verdict == "violation"
    assert found.headline.epsilon_lower_bound > found.headline.claimed_epsilon


def unclipped(squares, clip_norm):
    return torch.ones_like(squares)


def forgetful(trust, clients):
    return clients


def quieter(plan, honest=Plan.server_noise_std.func):
    return 0.8 * honest(plan)


def each_row_in_full(records, *arguments, honest=sampling.Records.padded):
    rows, shares = honest(records, *arguments)
    return rows, shares.ceil()


def more_often(random, chance, shape, honest=SecureRandom.coins):
    return honest(random, chance * 1.5, shape)


@pytest.mark.parametrize(
    ("trust", "unit", "fault", "options"),
    [
        ("local", "record", (stacked, "clip_factors", unclipped), {}),
        ("local", "record", (SecureRandom, "coins", more_often), {}),
        ("local", "person", (sampling.Records, "padded", each_row_in_full), {}),
        ("local", "client", (vectors, "clip_factors", unclipped), {}),
        ("distributed", "record", (Distributed, "honest_shares", forgetful), {"colluders": 2}),
        ("distributed", "person", (sampling.Records, "padded", each_row_in_full), {}),
        ("distributed", "client", (Distributed, "honest_shares", forgetful), {"dropouts": 1}),
        (
            "central",
            "record",
            (Plan, "server_noise_std", property(quieter)),
            {},
        ),
        ("central", "person", (sampling.Records, "padded", each_row_in_full), {}),
        ("central", "client", (SecureRandom, "coins", more_often), {"clients_per_round": 2}),
    ],
)
def test_the_canaries_catch_a_planted_fault_in_each_cell(
    audited, monkeypatch, trust, unit, fault, options
):
    if fault[0] is stacked:  # so that vetting does not pass over the broken backend
        monkeypatch.setattr(vetting._Comparison, "_wrong_parameter", lambda *_: None)
    monkeypatch.setattr(*fault)
    assert audited(trust, unit, trials=100_000, **options).headline.violation


def test_faults_that_only_the_real_model_has(audited, monkeypatch):
    def noise_without_the_last_layer(*arguments, honest=trainer._noise):
        for noise in honest(*arguments):
            noise[:, 1:][:, -10:] = 0
            yield noise

    monkeypatch.setattr(vetting._Comparison, "_wrong_parameter", lambda *_: None)
    monkeypatch.setattr(trainer, "_noise", noise_without_the_last_layer)
    monkeypatch.setattr(
        record_gradients,
        "clip_factors",
        lambda squares, clip_norm: (2 * clip_norm * squares.rsqrt()).clamp(max=1),
    )
    found = audited(data="digits", model="small-cnn", rounds=1)
    assert not found.headline.violation
    assert [check.passed for check in found.checks if not check.of_real_run] == [False, False]
    assert found.verdict == "violation"


def test_weaker_observers_learn_less_and_the_gap_says_why(audited, tmp_path):
    found = audited(
        observer=["server", "client", "public"],
        trials=300_000,
        shortfall=True,
        local_steps=4,
        momentum=0.5,
        accountant="rdp",
    )
    server, client, public = found.findings
    assert found.verdict == "no-violation-found"
    for weaker in client, public:  # 4.5 standard errors from chance, and from the server
        margin = 4.5 / math.sqrt(3 * weaker.trials)
        assert 0.5 + margin < weaker.auc < server.auc - margin
    assert server.detectable_noise_shortfall < client.detectable_noise_shortfall
    claim = SharedFolder(tmp_path / "run").final_ledger().worst_guarantee()
    setting = {key: getattr(claim, key) for key in ("sample_rate", "noise_multiplier", "steps")}
    slack = claim.training_epsilon - epsilon(**setting, delta=claim.delta)
    assert slack > 0.3  # of Rényi's accountant
    for finding in server, client, public:
        assert finding.gap.accountant_slack == pytest.approx(slack, rel=0.01)
        assert finding.gap.limits_of_sample > 0
    unseen = [each.gap.unseen_by_observer for each in (server, client, public)]
    assert 0 < unseen[0] < unseen[1] < unseen[2]


def test_a_trusted_servers_view_is_exposed_and_is_no_violation(audited):
    found = audited("central", observer="server", trials=1_000_000, rounds=18)
    assert (found.headline.claimed_epsilon, found.verdict) == (math.inf, "no-violation-found")
    assert found.headline.epsilon_lower_bound > 5


def test_no_privacy_is_no_claim(audited):
    found = audited(epsilon=None, no_privacy=True)
    assert (found.verdict, found.checks, found.headline.epsilon_mechanism_bound) == (
        "no-claim",
        [],
        None,
    )
