"""Sites that keep their own rows and budgets, and a coordinator who has neither."""

import json
import shutil
from itertools import count

import numpy as np
import pytest

import fldp_audit
from fldp_audit import Failure, Refusal
from fldp_audit.engine import randomness, stacked, vetting
from fldp_audit.federation import masking
from fldp_audit.federation.masking import Masker
from fldp_audit.network import protocol
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.sites.site import Site
from fldp_audit.store.journal import Journal
from fldp_audit.witness.spot_checks import SpotChecks

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

MODEL = "from torch import nn\ndef net(shape, outputs):\n    return nn.Linear(shape[0], outputs)\n"


def checked_report(folder, **options):
    path = fldp_audit.write_report(folder, out=folder.parent / "checked.json", **options)
    assert fldp_audit.recheck(path).problems == []
    return json.loads(path.read_bytes())


def text_of(folder, **options):
    return fldp_audit.write_report(folder, format="md", **options).read_text("utf-8")


def ledgers_are_whole(federation, plan):
    federation.restart()
    planned = Ledger.planned(plan)
    for number, site in enumerate(federation.sites):
        with Journal.opened(site.studies()[-1].run / "private") as journal:
            assert journal.totals() == {k: n for k, n in planned.items() if k[0] == number}
    return True


@pytest.mark.parametrize(
    "options",
    [
        {"trust": "local", "local_steps": 2, "batch_size": 40, "optimizer": "adam", "rounds": 12},
        {"trust": "local", "local_steps": 2, "group": "smoker", "clients_per_round": 2},
        {"trust": "distributed", "clip_quantile": 0.5, "clients_per_round": 2, "epsilon": 30},
        {"trust": "central", "unit": "client", "clients_per_round": 2},
        {
            "trust": "distributed",
            "unit": "person",
            "person_column": "patient",
            "sites_per_person": 2,
        },
        {"trust": "central", "task": "regression", "label": "dose", "classes": None},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_study_ends_with_every_ledger_whole_and_every_witness_content(hospitals, options):
    federation = hospitals(epsilon=200)
    run = federation.train(**options)
    assert run.audit is None
    assert run.epsilon == pytest.approx(options.get("epsilon", 20), rel=1e-3)
    assert ledgers_are_whole(federation, run.plan)
    assert min(federation.spent()) > 0.7 * run.epsilon
    (stated,) = checked_report(run.folder)["runs"]
    assert [each["site"] for each in stated["testimony"]["sites"]] == ["North", "South", "West"]
    assert stated["testimony"]["examination"]["rounds"] == run.plan.rounds
    own = federation.sites[1].studies()[0].run
    found = fldp_audit.audit(own, attack=["membership", "property"], audit_seconds=0.3)
    assert {each.observer for each in found.findings} <= {"server", "public"}
    assert found.findings
    assert checked_report(own, confidential=True)["runs"][0]["measurements"]["test_rows"] < 50


def test_three_hospitals_get_a_model_and_reports(hospitals, clinic, write_csv, tmp_path):
    federation = hospitals()
    header, rows = clinic
    order = [7, 6, 4, 3, 2, 0]  # another order, spelling, separator and decimal mark
    cells = [[row[k].replace(".", ",") for k in order] for row in rows if row[1] == "South"]
    write_csv(tmp_path / "South.csv", [header[k].upper() for k in order], cells, delimiter=";")
    run = federation.train(fldp_audit.run, rounds=30, trust="distributed", audit_seconds=0.5)
    assert (run.audit.verdict, run.confidential_report) == ("no-violation-found", None)
    assert run.accuracy > 0.8
    predicted = fldp_audit.predict(run.folder / "shared", write_csv(tmp_path / "all.csv", *clinic))
    assert np.mean(predicted["prediction"] == [row[-1] for row in rows]) > 0.85
    text = text_of(run.folder)
    for said in (
        "each site kept its own rows and budget",
        "only that site's word",
        "Each site masked",
    ):
        assert said in text
    assert "simulated" not in text
    assert "this is the report of South" in text_of(
        federation.sites[1].studies()[0].run, confidential=True
    )
    with pytest.raises(Refusal, match="no confidential report"):
        fldp_audit.write_report(run.folder, confidential=True)
    held = b"".join(
        path.read_bytes() for top in (run.folder, federation.hub) for path in top.rglob("*.*")
    )
    assert not any(value in held for value in (b"P0001", b"Stroke", b"South.csv"))


def test_no_row_is_read_before_the_operator_approves(hospitals, cli, tmp_path):
    federation = hospitals()
    federation.approves, kept = False, (tmp_path / "West.csv").read_bytes()
    (tmp_path / "West.csv").write_text("ill,age\nsecret,1\n")
    with pytest.raises(Failure, match="waits for approval at North, South, West"):
        federation.train(patience=0.1, disclosure={"purpose": "To triage"})
    (study,) = cli("site", "show", tmp_path / "West", "--json").values["studies"]
    assert (study["state"], study["sent"], federation.out.exists()) == ("waiting", [], False)
    shown = cli("site", "show", tmp_path / "West", study["id"][:8]).output
    assert all(each in shown for each in ("To triage", "North, South, West", "column ward"))
    assert (
        "column 'dose'" in cli("site", "approve", tmp_path / "West", study["id"], status=2).output
    )
    (tmp_path / "West.csv").write_bytes(kept)
    assert (
        "Nothing was approved"
        in cli("site", "approve", tmp_path / "West", study["id"], "--dry-run").output
    )
    for path in federation.paths:
        assert "rows are trained on" in cli("site", "approve", path, study["id"][:6]).output
    assert federation.spent() == [0, 0, 0]
    run = federation.train(disclosure={"purpose": "To triage"})
    (study,) = fldp_audit.show_site(tmp_path / "West").studies
    assert (study.state, len(study.sent)) == ("finished", len(run.plan.requests_of(2)) + 1)
    assert "training request 4" in cli("site", "show", tmp_path / "West", study.id).output
    assert "finished" in cli("site", "show", tmp_path / "West").output


def test_an_unattended_site_starts_only_what_reads_its_rows_as_before(hospitals, tmp_path):
    federation = hospitals(unattended=True)
    federation.train(epsilon=2)
    federation.approves = False
    assert federation.train(epsilon=3, rounds=2, out=tmp_path / "second").plan.rounds == 2
    with pytest.raises(Failure, match="waits for approval"):
        federation.train(missing="63", out=tmp_path / "third", patience=0.1)
    with (tmp_path / "West.csv").open("a") as file:
        file.write("P9999,West,50,1.00,Lung,2024-01-01,no,no\n")
    with pytest.raises(Failure, match="waits for approval at West"):
        federation.train(epsilon=1, out=tmp_path / "fourth", patience=0.1)


def test_a_cap_holds_across_studies_and_a_refusal_costs_nobody(hospitals, tmp_path):
    federation = hospitals(epsilon=5)
    federation.train(epsilon=4)
    spent = federation.spent()
    assert spent == pytest.approx([4] * 3, abs=0.01)
    for epsilon in 3.2, 40:  # one is found out by its plan, and one before an operator is asked
        with pytest.raises(Refusal, match=r"West refuse: .* over its cap of 5"):
            federation.train(epsilon=epsilon, out=tmp_path / "second")
    assert (federation.spent(), (tmp_path / "second").exists()) == (spent, False)
    assert len(federation.sites[0].studies()) == 2
    federation.train(epsilon=2, out=tmp_path / "second")
    assert 4.5 < max(federation.spent()) <= 5


@pytest.mark.parametrize(
    ("rules", "options", "said"),
    [
        ({"allow_trust": "local"}, {"trust": "distributed"}, "none weaker than local"),
        ({"allow_trust": "distributed"}, {"trust": "central"}, "none weaker than distributed"),
        ({"colluders": 2}, {"trust": "distributed"}, "--colluders 2"),
        ({"allow_models": ("logreg",)}, {"model": "mlp"}, "not approved 'mlp'"),
        ({"allow_models": ("mlp",)}, {}, "not approved a linear model"),
    ],
)
def test_one_sites_rules_refuse_a_study(hospitals, rules, options, said):
    federation = hospitals()
    federation.set_rules(1, **rules)
    with pytest.raises(Refusal, match=f"^South refuses: .*{said}"):
        federation.train(**options)
    assert (federation.spent(), federation.sites[1].studies()) == ([0, 0, 0], [])


def test_a_site_runs_only_its_own_copy_of_a_model(hospitals, tmp_path):
    for name in "ours", "theirs":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.py").write_text(MODEL)
    federation = hospitals(allow_model=[f"{tmp_path}/ours/model.py:net"])
    theirs = tmp_path / "theirs/model.py"
    assert federation.train(model=f"{theirs}:net").audit is None
    theirs.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{MODEL}")
    with pytest.raises(Refusal, match="not that version"):
        federation.train(model=f"{theirs}:net", out=tmp_path / "second")
    assert not (tmp_path / "ran").exists()


def test_people_with_several_rows_are_not_charged_as_rows(hospitals):
    federation = hospitals(unit=None)
    with pytest.raises(Refusal, match="by the column 'patient' some have several rows"):
        federation.train(unit="record")
    federation.approves = False
    federation.set_rules(
        0, options=federation.sites[0].rules.options | {"person_column": "patient"}
    )
    with pytest.raises(Refusal, match=r"North refuses: .* needs --unit person"):
        federation.train(unit="record")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"data": "heart"}, "--data does not go with --coordinator"),
        ({"classes": None}, "must declare its classes"),
        ({"columns": {"age": {}}}, "kind of the column 'age'"),
        ({"group": "ward"}, "list the categories"),
        ({"epsilon": None, "noise_multiplier": 1}, "needs --epsilon"),
        ({"trust": "distributed", "dropouts": 1}, "waits for a site that is lost"),
        ({"sites": ["Nort"]}, "Did you mean 'North'"),
        ({"runtime": "simulation"}, "goes with --runtime flower"),
    ],
)
def test_a_study_that_cannot_run_across_sites_reaches_none(hospitals, options, said):
    federation = hospitals()
    with pytest.raises(Refusal, match=said):
        federation.train(**options)
    assert not federation.desks


@pytest.mark.parametrize("trust", ["distributed", "central"])
def test_a_crash_after_any_reply_loses_nothing_and_repeats_no_draw(hospitals, trust):
    """Each start gets one reply further, and then loses the coordinator and all the sites."""
    federation, answers, fatal = hospitals(), {}, set()

    def crash(number, sealed, reply):
        message, _ = federation.opened(number, sealed)
        key = number, message.type, getattr(message, "kind", ""), getattr(message, "number", 0)
        channel = federation.coordinator.channel_to(federation.sites[number].card)
        if message.type in ("ask", "closing"):
            assert answers.setdefault(key, channel.open(reply, sealed)) == channel.open(
                reply, sealed
            )
        if key not in fatal and number == len(fatal) % 3:
            fatal.update((k, *key[1:]) for k in range(3))
            fatal.add(len(fatal))  # so that the next crash is at another site
            raise Failure("Crashed.")

    federation.on_reply = crash
    for crashes in count():  # noqa: B007
        federation.restart()
        try:
            run = federation.train(trust=trust, rounds=3, resume=True)
            break
        except Failure as failure:
            assert str(failure) == "Crashed."  # noqa: PT017
    assert crashes == len(run.plan.requests_of(0)) + 3
    assert len(answers) == 3 * (len(run.plan.requests_of(0)) + 1)
    assert run.audit is None
    assert ledgers_are_whole(federation, run.plan)
    assert [len(fldp_audit.show_site(path).budget.runs) for path in federation.paths] == [1, 1, 1]
    checked_report(run.folder)


def test_a_site_whose_ledger_is_gone_does_not_answer_again(hospitals):
    federation = hospitals()
    agreement, _ = federation.until(lambda message: message.type == "agreement")
    federation.until(lambda message: getattr(message, "kind", "") == "training")
    federation.restart()
    shutil.rmtree(federation.sites[0].studies()[0].run)
    assert "its ledger is gone" in federation.say(0, agreement)[0].refusal


def test_an_operator_can_withdraw_in_mid_study(hospitals, cli):
    federation = hospitals()
    ask, _ = federation.until(lambda message: getattr(message, "kind", "") == "training")
    cli("site", "refuse", federation.paths[2], ask.run_id)
    with pytest.raises(Refusal, match="West refuses: The site's operator has refused"):
        fldp_audit.train(out=federation.out, resume=True)


def test_one_sites_short_noise_is_in_the_coordinators_verdict_and_cannot_be_edited_out(
    hospitals, monkeypatch, tmp_path
):
    federation, honest = hospitals(), randomness.SecureRandom.normal

    def deliver(number, sealed, deliver=federation.deliver):
        with monkeypatch.context() as patch:
            if number == 1:
                patch.setattr(randomness.SecureRandom, "normal", lambda *given: honest(*given) / 2)
            return deliver(number, sealed)

    federation.deliver = deliver
    run = federation.train(trust="distributed", rounds=20)
    assert run.audit.verdict == "violation"
    assert {problem.split(":")[0] for problem in run.audit.problems} == {"South"}
    report = checked_report(run.folder)
    report["runs"][0]["testimony"]["sites"][1]["examination"]["problems"] = {}
    (tmp_path / "forged.json").write_text(json.dumps(report))
    assert "'South' did not sign" in fldp_audit.recheck(tmp_path / "forged.json").problems[0]


@pytest.mark.parametrize(
    "fault",
    [
        (Masker, "_mask", lambda self, other, request, size: np.zeros(size, np.uint64)),
        (masking, "_GRID_POINTS_A_DEVIATION", 1 / 64),
        (masking, "ROUNDING_STD", 0.4),
        (Site, "_counts", lambda self, request, honest=Site._counts: 0 * honest(self, request)),
    ],
    ids=["no masks", "a coarse grid", "plain rounding", "other values"],
)
def test_a_fault_in_secure_aggregation_is_a_violation(hospitals, monkeypatch, fault):
    monkeypatch.setattr(*fault)
    assert (
        "rounded and masked" in hospitals().train(trust="distributed", rounds=1).audit.problems[0]
    )


def test_what_a_witness_finds_on_real_rows_stays_at_the_site(hospitals, monkeypatch):
    """Crafted weights can make round-off fail a check for one row alone."""
    federation = hospitals()
    monkeypatch.setattr(SpotChecks, "disagree", lambda _: True)
    run = federation.train()
    assert (run.audit, "operator alone" in text_of(run.folder)) == (None, True)
    (study,) = fldp_audit.show_site(federation.paths[0]).studies
    own = federation.sites[0].studies()[0].run
    assert study.suspicions[0] in text_of(own, confidential=True)
    assert study.suspicions[0] not in text_of(own)


def test_a_fault_in_clipping_shows_on_made_up_records(hospitals, monkeypatch):
    monkeypatch.setattr(vetting._Comparison, "_wrong_parameter", lambda *_: None)
    monkeypatch.setattr(stacked, "clip_factors", lambda squares, _: 1 + 0 * squares)
    assert "Made-up records" in hospitals().train(clip_norm=0.1).audit.problems[0]


def test_under_distributed_trust_the_coordinator_gets_only_masked_words(hospitals):
    federation, words = hospitals(), []

    def overhear(number, sealed, reply):
        channel = federation.coordinator.channel_to(federation.sites[number].card)
        words.append(np.frombuffer(protocol.reply_in(channel.open(reply, sealed))[1], "<u8"))

    federation.on_reply = overhear
    federation.train(trust="distributed")
    shares = [each.astype(float) / 2**62 for each in words if len(each)]
    assert len(shares) > 12
    # An unmasked word is next to 0 or to the modulus. A uniform one is that close once in 5e11.
    assert all(((each > 1e-12) & (each < 1 - 1e-12)).all() for each in shares)


def test_pins_and_folders_are_never_replaced(hospitals, tmp_path, cli):
    federation = hospitals()
    fldp_audit.init_site(
        tmp_path / "other", name="north", data=tmp_path / "North.csv", epsilon=1, delta=1e-6
    )
    fldp_audit.init_coordinator(tmp_path / "second", address="[::1]:9092")
    for party, card in ("hub", "other"), ("South", "other"), ("South", "second"):
        assert "clashes" in cli("site", "pin", tmp_path / party, tmp_path / card, status=2).output
    assert (
        "is no card"
        in cli("site", "pin", tmp_path / "West", tmp_path / "West/keys.json", status=2).output
    )
    assert (
        "never replaced"
        in cli("coordinator", "init", federation.hub, "--address", "a:1", status=2).output
    )
    assert (
        "HOST:PORT"
        in cli("coordinator", "init", tmp_path / "new", "--address", "a", status=2).output
    )
    site = "site", "init", tmp_path / "new", "--name", "New", "--data"
    assert "cap" in cli(*site, tmp_path / "West.csv", status=2).output
    assert "no file" in cli(*site, "none.csv", "--epsilon", 1, "--delta", 1e-6, status=2).output
    assert (tmp_path / "West").stat().st_mode & 0o077 == 0
    assert not (tmp_path / "new").exists()
