import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
from dataclasses import replace
from html import escape
from io import BytesIO
from itertools import islice
from pathlib import Path

import jsonschema
import numpy as np
import pypdf
import pytest
import yaml
from markdown_it import MarkdownIt
from scipy.stats import norm

import fldp_audit
from fldp_audit import Refusal
from fldp_audit.accountants import SampledGaussian, TradeOff
from fldp_audit.auditing import referee
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.findings import AttributeFinding, ReconstructionFinding
from fldp_audit.findings.membership import Rate
from fldp_audit.presentation.blocks import Banner, Table
from fldp_audit.reporting import json_schema
from fldp_audit.reporting.document import document
from fldp_audit.reporting.first_page import first_page
from fldp_audit.reporting.pdf import render_pdf
from fldp_audit.reporting.questions import questions
from fldp_audit.reporting.report import build_report, with_measurements
from fldp_audit.reporting.signing import signing
from fldp_audit.reporting.writing import render, write_editions
from fldp_audit.store.folder import RunFolder
from fldp_audit.store.shared import SharedFolder
from fldp_audit.study import Disclosure

pytestmark = pytest.mark.usefixtures("coarse", "undrawn", "vetted_once")

HOSTILE = [
    "<script>alert(1)</script>",
    "[red]a|b[/] *c* [d](http://e.example) $\\frac$ ![](f)",
    "=1+1 \x1b[31m‮医院",
]
SCHEMA = Path("docs/report.schema.json")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, clinic, write_csv, coarsen):
    folder, (header, rows) = tmp_path_factory.mktemp("secret-place"), clinic
    names = dict(zip(["North", "South", "West"], HOSTILE, strict=True))
    data = write_csv(
        folder / "clinic.csv",
        [*header[:2], "<b>age</b>", *header[3:]],
        [[row[0], names[row[1]], *row[2:]] for row in rows],
    )
    options = {
        "data": data,
        "label": "ill",
        "drop": "patient",
        "client_column": "site",
        "rounds": 4,
    }
    many = {"data": "digits", "clients": 200, "unit": "client", "trust": "central", "rounds": 2}
    purpose = {"purpose": "Triage <i>only</i>"}
    with pytest.MonkeyPatch.context() as patch:
        coarsen(patch)
        patch.setattr(referee, "_SECONDS", 0.5)
        made = {
            "clean": fldp_audit.run(out=folder / "clean", epsilon=3, disclosure=purpose, **options),
            "open": fldp_audit.run(out=folder / "open", no_privacy=True, **options),
            "many": fldp_audit.run(out=folder / "many", epsilon=3, attack="canary", **many),
            "unaudited": fldp_audit.train(out=folder / "unaudited", epsilon=3, **options),
        }
        patch.setattr(SecureRandom, "fill_normal", lambda _, out, scale=1: out.fill(0))
        made["broken"] = fldp_audit.run(
            out=folder / "broken", epsilon=3, attack="canary", **options
        )
    return {name: run.folder for name, run in made.items()}


def text_of(*folders, format, out, **options):
    path = fldp_audit.write_report(*folders, out=out / f"report.{format}", **options)
    if format == "pdf":
        return " ".join(
            " ".join(page.extract_text().split()) for page in pypdf.PdfReader(path).pages
        )
    return re.sub(r"base64,[\w+/=]+", "", path.read_text())


@pytest.mark.parametrize("format", ["html", "md", "pdf", "json"])
def test_every_format_is_safe_to_share_and_warns_at_the_top(runs, tmp_path, format):
    clean, exposed = (
        text_of(runs[name], format=format, out=tmp_path) for name in ("clean", "open")
    )
    assert "NOT PRIVATE" in exposed[:400]
    assert "NOT PRIVATE" not in clean
    assert "Triage" in clean
    for secret in "secret-place", "P0001", "Stroke", "\x1b", "‮", "fingerprint":
        assert secret not in clean
    if format != "json":
        assert re.search(r"no attacker can identify more than \d+ of 100 members\\?\. ", clean)
        for part in (
            "Who is protected",
            "the intervals include the noise",
            "What is not covered",
            "Adjacency",
            "prv-microsoft",
            "To repeat it",
        ):
            assert part in clean


@pytest.mark.parametrize("format", ["html", "md", "pdf", "json"])
def test_only_the_confidential_edition_has_measurements_on_real_rows(runs, tmp_path, format):
    public = text_of(runs["clean"], format=format, out=tmp_path)
    full = text_of(runs["clean"], format=format, out=tmp_path, confidential=True)
    parts = ["CONFIDENTIAL", "our best attack found", "without privacy", "property inference"]
    if format == "json":
        parts = ['"confidential"', "by_class", "sites_alone", "history", "test_rows"]
    assert [(part in public, part in full) for part in parts] == [(False, True)] * len(parts)
    assert stat.S_IMODE((tmp_path / f"report.{format}").stat().st_mode) == 0o600
    if format == "pdf":
        pages = pypdf.PdfReader(tmp_path / "report.pdf").pages
        assert all("CONFIDENTIAL" in page.extract_text() for page in pages)
        assert "Signature" in pages[0].extract_text()


def test_each_edition_has_its_place(runs, tmp_path, cli):
    shown = cli("run", "--resume", "--out", runs["clean"]).stdout
    assert re.search(r"may be published: \S+clean/report.html", shown)
    assert re.search(r"owner only: \S+clean/private/report.html", shown)
    written = cli("report", runs["clean"], "--confidential", "--format", "md", "--json").values
    assert Path(written["report"]) == runs["clean"] / "private/report.md"
    for wrong in "report.html", "shared/report.html", "private/study.json":
        cli("report", runs["clean"], "--confidential", "--out", runs["clean"] / wrong, status=2)

    assert not (runs["many"] / "private/report.html").exists()
    assert "CONFIDENTIAL" not in (page := (runs["many"] / "report.html").read_text())
    assert "Without privacy" in page


def test_a_reader_of_shared_alone_gets_the_same_report(runs, tmp_path):
    whole = text_of(runs["clean"], format="json", out=tmp_path)
    shutil.copytree(runs["clean"] / "shared", tmp_path / "run/shared")
    (tmp_path / "run/private/study.json").mkdir(parents=True)  # unreadable even for root
    for folder in tmp_path / "run", tmp_path / "run/shared":
        assert text_of(folder, format="json", out=tmp_path) == whole
        with pytest.raises(Refusal, match="data owner"):
            text_of(folder, format="json", out=tmp_path, confidential=True)


def test_the_published_accuracy_is_noisy_paid_for_and_near_the_truth(runs, tmp_path):
    (run,) = json.loads(text_of(runs["clean"], format="json", out=tmp_path, confidential=True))[
        "runs"
    ]
    exact, published = (
        run["measurements"]["history"][-1]["metrics"]["accuracy"],
        run["quality"]["accuracy"],
    )
    assert published["low"] - 0.05 < exact != published["value"]
    assert exact < published["high"] + 0.05
    assert all(2.9 < each["held_out_epsilon"] <= 3 for each in run["guarantees"][::3])


def test_names_stay_text(runs, tmp_path, cli):
    html, markdown, pdf = (
        text_of(runs["clean"], format=format, out=tmp_path) for format in ("html", "md", "pdf")
    )
    for page in html, MarkdownIt("commonmark").enable("table").render(markdown):
        assert not re.search(r"<(script|b|i|a)\b", page)
        assert all(escape(name) in page for name in HOSTILE[:2])
    assert HOSTILE[0] in pdf
    assert "'=1+1" in (runs["open"] / "private/most-exposed.csv").read_text()
    shown = cli("train", "--resume", "--out", runs["unaudited"]).stdout
    assert "[red]a|b[/]" in shown
    assert "\x1b[31m" not in shown


def test_page_one_is_one_page_and_says_what_happened(runs, tmp_path):
    for name, words in {
        "broken": "Do not release",
        "many": "The other 197 sites",
        "unaudited": "Not audited",
    }.items():
        pages = pypdf.PdfReader(
            fldp_audit.write_report(runs[name], out=tmp_path / "report.pdf")
        ).pages
        assert words in " ".join(pages[0].extract_text().split())
        assert "Signature" in pages[0].extract_text()


@pytest.fixture(scope="module")
def reports(runs):
    return {name: build_report([SharedFolder(folder)]) for name, folder in runs.items()}


@pytest.fixture(scope="module")
def attacked(runs, reports):
    """The confidential run, with a reconstruction within chance and an attribute that leaks."""
    run = with_measurements(reports["clean"].runs[0], RunFolder(runs["clean"]).private)
    common = {"observer": "server", "summary": "", "baseline": 0.6, "baseline_limit": 0.65}
    common |= {"trials": 100, "success_interval": (0.55, 0.78)}
    rebuilt = ReconstructionFinding(
        **common | {"attack": "matching", "success": 0.62, "gain_interval": (-0.01, 0.05)},
        **dict.fromkeys(["labels_right", "without_privacy"]),
        **{"allowed": 0.9, "whole": 0, "whole_baseline": 0, "source": "", "is_active": False},
        **{"favours_members": False, "exact": 0, "of_features": False, "unexamined": []},
        columns=["age"],
        examples=[],
    )
    inferred = AttributeFinding(
        **common | {"attack": "loss", "success": 0.7, "gain_interval": (0.04, 0.16)},
        **{"allowed": 0.95, "column": "smoker", "values": 2, "commonest": 0.6},
    )
    others = [e for e in run.audit.findings if e.family not in ("reconstruction", "attribute")]
    return replace(run, audit=replace(run.audit, findings=[*others, rebuilt, inferred]))


def answers(run):
    table = next(each for each in questions(run) if isinstance(each, Table))
    return {risk.split(":")[0]: (bound, test) for risk, bound, test in table.rows}


def words_in(blocks):
    return " ".join(getattr(each, "text", "") or str(each) for each in blocks)


def with_limit(run, share):
    swap = replace(run.analysis.swap, tpr_at_1pct_fpr=share)
    return replace(run, analysis=replace(run.analysis, tpr_at_1pct_fpr=share, swap=swap))


def test_the_bounds_are_those_of_the_gaussian_curve_and_of_twice_its_shift(reports):
    analysis = reports["many"].runs[0].analysis
    for risk in analysis.risks[1:]:
        once, twice = (norm.cdf(norm.ppf(risk.chance) + n * analysis.mu) for n in (1, 2))
        assert risk.singling_out == risk.reconstruction == pytest.approx(once, rel=0.02)
        assert risk.attribute_inference == pytest.approx(twice, rel=0.02)
    assert "['1 in 10,000', '1 in 7" in words_in(questions(reports["many"].runs[0]))


def test_each_question_has_its_own_test_or_none(attacked):
    found = answers(attacked)
    assert [risk for risk, (_, test) in found.items() if test == "Not tested."] == [
        "Singling out",
        "Linkability",
        "Exfiltration",
        "Regurgitation of training data",
        "Model inversion",
    ]
    for risk, result in {
        "Reconstruction": "attacked, against 60% by guessing, which is within chance.",
        "Attribute inference": "70% of members, against 60% of non-members, which is a leak.",
        "Inference": "which of two sites had 20% of ill=yes and which 50%",
    }.items():
        assert result in found[risk][1]
        assert result in words_in(first_page(attacked))
    assert "bound is 90%" in found["Reconstruction"][1]
    untested = answers(replace(attacked, audit=None))
    assert all(test.startswith("Not tested") for _, test in untested.values())


def test_the_public_pages_do_not_tell_whether_real_rows_were_attacked(reports, attacked):
    public, hidden = reports["clean"].runs[0], replace(attacked, measurements=None)
    for pages in first_page, questions:
        assert list(pages(hidden)) == list(pages(public)) != list(pages(attacked))


def test_the_questions_say_where_no_bound_holds(reports):
    for name, words in {
        "many": "do not hold against the trusted server",
        "broken": "so they are only claimed",
        "open": "no bound on any attack",
    }.items():
        assert words in words_in(questions(reports[name].runs[0]))
        assert words not in words_in(questions(reports["clean"].runs[0]))
    assert {bound for bound, _ in answers(reports["open"].runs[0]).values()} == {"No bound."}


@pytest.mark.parametrize(("share", "tones"), [(0.29, []), (0.31, ["caution"]), (0.995, ["bad"])])
def test_a_weak_guarantee_is_called_weak(reports, share, tones):
    (clean,) = reports["clean"].runs
    run = with_limit(
        replace(clean, audit=replace(clean.audit, verdict="no-violation-found")), share
    )
    several = replace(reports["clean"], runs=[clean, run], verdict="no-violation-found")
    overview = list(islice(document(several), 6))
    for blocks in list(first_page(run)), overview:
        banners = [each for each in blocks if isinstance(each, Banner)]
        assert [each.tone for each in banners if each.title == "Weak guarantee"] == tones
        assert any(each.tone == "good" for each in banners) == (not tones)
        assert "100 of 100" not in words_in(blocks)


@pytest.mark.parametrize(
    ("tpr", "interval", "words"),
    [
        (0.03, (0.0, 0.1), ["within chance"]),
        (0.08, (0.01, 0.2), ["within chance", "does not contradict"]),
        (0.05, (0.03, 0.07), ["more than chance"]),
        (0.2, (0.1, 0.3), ["more than chance", "looked into"]),
    ],
)
def test_a_count_of_members_is_held_against_chance_and_the_limit(attacked, tpr, interval, words):
    best = attacked.best_membership()
    details = replace(best.membership, rates=[Rate(0.01, tpr, interval, 0.06)])
    text = replace(best, membership=details).in_plain_words(6)
    phrases = "within chance", "more than chance", "does not contradict", "looked into"
    assert [each for each in phrases if each in text] == words


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        (
            AttributeFinding,
            {"allowed": 0.68},
            "(likely 55–78%). That does not contradict the limit",
        ),
        (AttributeFinding, {"allowed": 0.5}, "That whole range is above the limit"),
        (ReconstructionFinding, {"allowed": 0.6}, "That does not contradict the limit"),
        (ReconstructionFinding, {"trials": 2}, "too few"),
        (ReconstructionFinding, {"trials": 2, "exact": 2}, "for 2 rows came back exactly"),
        (ReconstructionFinding, {"of_features": True}, "the encoder's features"),
        (ReconstructionFinding, {"unexamined": ["note"]}, "text in note was not examined"),
    ],
)
def test_a_recovery_is_told_with_what_qualifies_it(attacked, family, change, words):
    (usual,) = attacked.on_real_rows(family)
    for finding in usual, replace(usual, **change):
        run = replace(attacked, audit=replace(attacked.audit, findings=[finding]))
        for blocks in questions(run), family.in_terminal([finding]):
            assert (words in words_in(blocks)) == (finding is not usual)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
def test_an_unbroken_cell_stays_within_a_narrow_column():
    cells = ["W" * 19, "=SUM(MM)+(WW)*@MM@%%WW%%&&MM&&##WW##", *["m" * 40] * 5]
    pdf = render_pdf([Table(list("abcdefg"), [cells], 7)], "")
    boxes = subprocess.run(["pdftotext", "-bbox", "-", "-"], input=pdf, capture_output=True).stdout
    spans = np.array(re.findall(rb'xMin="(\S+)" \S+ xMax="(\S+)"', boxes), float)
    assert np.ptp(spans, axis=1).max() < 503 / 6


def test_the_fullest_page_one_keeps_what_is_signed_with_the_signature(runs, reports, attacked):
    given = Disclosure(purpose="Triage, " * 100 + "at last", recipients="Our wards. " * 100)
    about = replace(attacked.description, disclosure=given)
    run = with_limit(replace(attacked, description=about), 0.5)
    pdf = render(replace(reports["clean"], edition="confidential", runs=[run]), "pdf")
    first, *rest = (" ".join(e.extract_text().split()) for e in pypdf.PdfReader(BytesIO(pdf)).pages)
    sha256 = hashlib.sha256((runs["clean"] / "shared/model.safetensors").read_bytes()).hexdigest()
    order = "Weak guarantee", "Triage", "Our wards", about.run_id, sha256, "By signing", "Signature"
    assert re.search(".*".join(each.replace(" ", "") for each in order), first.replace(" ", ""))
    assert ("at last" in first, "at last" in " ".join(rest)) == (False, True)
    assert "The regulator's questions" in rest[0]


def test_several_runs_are_signed_with_each_model_even_without_a_witness(reports):
    shared = Path("tests/fldp_audit/stored/format-1/shared")
    old, new = build_report([SharedFolder(shared)]).runs[0], reports["clean"].runs[0]
    facts = dict(list(signing(replace(reports["clean"], runs=[new, old])))[1].pairs)
    sha256 = hashlib.sha256((shared / "model.safetensors").read_bytes()).hexdigest()
    assert (old.testimony, facts["SHA-256 of model 2"]) == (None, sha256)
    assert (facts["Run 1"], facts["Recipients"]) == (new.description.run_id, "Not stated.")
    assert facts["Purpose"].startswith("Not the same")


def test_a_registry_record_has_the_guarantee_and_what_the_curator_stated(runs, reports, cli):
    path = Path(cli("report", runs["clean"], "--format", "registry", "--json").values["report"])
    record, (run,) = yaml.safe_load(path.read_bytes()), reports["clean"].runs
    basic, loss = record["deployment"]["basic"], record["deployment"]["privacy_loss"]
    assert (path.name, record["status"], record["tier"]) == ("report.yaml", "Draft", 2)
    assert basic["data_curators"] == ["Not stated"]
    assert basic["intended_use"] == "Triage &lt;i&gt;only&lt;/i&gt;"
    assert basic["publication_date"] == reports["clean"].written
    assert run.analysis.epsilon <= loss["privacy_parameters"]["epsilon"] <= 3
    assert "\x1b" not in loss["privacy_parameters_description"]

    for sector, listed in ("healthcare", "Healthcare"), ("Farming", None):
        given = Disclosure(sector=sector, justification="yes\nno: 1")
        other = replace(run, description=replace(run.description, disclosure=given))
        record = yaml.safe_load(render(replace(reports["clean"], runs=[other]), "registry"))
        assert record["deployment"]["basic"].get("data_product_sector") == listed
        assert record["deployment"]["implementation"]["justification"] == "yes\nno: 1"
        assert record["tier"] == 3


def test_users_text_stays_text_in_a_registry_record(reports):
    (run,), note = reports["clean"].runs, "\n # a\n- b\n".join(HOSTILE[:2])
    given = Disclosure(organisation=note, purpose=note, recipients=note)
    other = replace(run, description=replace(run.description, disclosure=given))
    found = yaml.safe_load(render(replace(reports["clean"], runs=[other]), "registry"))[
        "deployment"
    ]
    basic, shown = found["basic"], MarkdownIt("commonmark").render
    for text in basic["intended_use"], *basic["data_curators"], found["deployment_model"]["actors"]:
        assert set(re.findall(r"<(\w+)", shown(text))) == {"p"}
        assert all(escape(each) in shown(text) for each in HOSTILE[:2])


def test_only_one_public_and_unrefuted_guarantee_is_registered(runs, reports, tmp_path):
    with pytest.raises(Refusal, match="Leave out --confidential"):
        fldp_audit.write_report(runs["clean"], out=tmp_path / "x.yaml", confidential=True)
    for report, words in [
        (reports["open"], "no privacy guarantee"),
        (reports["broken"], "found a violation"),
        (replace(reports["clean"], runs=reports["clean"].runs * 2), "one run, not 2"),
    ]:
        with pytest.raises(Refusal, match=words):
            render(report, "registry")


def test_the_json_fits_the_published_schema(runs, tmp_path):
    assert json.loads(SCHEMA.read_text()) == json_schema(), (
        "Write json_schema() to docs/report.schema.json."
    )
    report = json.loads(text_of(*runs.values(), format="json", out=tmp_path))
    jsonschema.validate(report, json_schema())
    assert (report["verdict"], report["runs"][1]["guarantees"][0]["epsilon"]) == (
        "violation",
        "inf",
    )
    wrong = report | {"verdict": "fine", "runs": []}
    assert not jsonschema.Draft202012Validator(json_schema()).is_valid(wrong)
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(wrong | {"verdict": "violation"})


def test_runs_overlap_unless_they_are_said_not_to(tmp_path, clinic, clinic_options, write_csv):
    longer = write_csv(tmp_path / "longer.csv", clinic[0], clinic[1] + clinic[1][:500])
    folders = [
        fldp_audit.train(out=tmp_path / str(n), epsilon=3, rounds=2, **clinic_options | data).folder
        for n, data in enumerate([{}, {"seed": 1}, {"data": longer}])
    ]
    (combined,) = json.loads(text_of(*folders, format="json", out=tmp_path))["combined"]
    assert (combined["runs"], combined["epsilon"]["server"]) == (
        [0, 1, 2],
        pytest.approx(5.66, abs=0.01),
    )
    assert fldp_audit.recheck(tmp_path / "report.json").passed
    report = json.loads((tmp_path / "report.json").read_text())
    (tmp_path / "report.json").write_text(json.dumps(report | {"combined": []}))
    assert not fldp_audit.recheck(tmp_path / "report.json").passed
    assert "cannot check that" in text_of(*folders, format="md", out=tmp_path, disjoint=True)


def test_clients_that_were_formed_in_other_ways_get_no_joint_figure(tmp_path):
    options = {"data": "digits", "unit": "client", "epsilon": 1, "rounds": 1}
    two, again, twenty = (
        fldp_audit.train(out=tmp_path / str(n), clients=clients, **options).folder
        for n, clients in enumerate([2, 2, 20])
    )
    assert "ε = 1.47" in text_of(two, again, format="md", out=tmp_path)
    assert "No joint figure" in text_of(two, twenty, format="md", out=tmp_path)


@pytest.mark.parametrize(
    ("options", "other", "joint"),
    [
        ({"unit": "client", "client_column": "site"}, {"seed": 1}, True),
        ({"unit": "client", "client_column": "site"}, {"sites": 20}, False),
        ({"unit": "client", "clients": 2}, {}, False),
        ({"person_column": "patient"}, {"seed": 1}, True),
        ({"person_column": "patient"}, {"person_column": "home"}, False),
    ],
)
def test_private_runs_get_a_joint_figure_only_for_the_same_units(tmp_path, options, other, joint):
    def run(name, sites=2, **settings):
        row = np.arange(400)
        table = {"x": row % 7, "y": row % 3 == 0, "site": row // 8 % sites}
        table |= {"patient": row // 2, "home": row // 8}
        fixed = {"label": "y", "drop": ["patient", "home"], "epsilon": 1, "rounds": 1}
        return fldp_audit.train(data=table, out=tmp_path / name, **fixed | settings).folder

    folders = run("a", **options), run("b", **options | other)
    assert ("No joint figure" not in text_of(*folders, format="md", out=tmp_path)) == joint
    write_editions(folders, tmp_path)  # as a sweep does
    with pytest.raises(Refusal, match="may be published"):
        fldp_audit.write_report(*folders, confidential=True, out=tmp_path / "report.html")


def test_every_figure_is_the_worst_sites(tmp_path):
    options = {"batch_size": 16, "rounds": 10, "local_steps": 1, "partition": "dirichlet"}
    options |= {"centre_inputs": "no"}  # so that training is all that is charged
    run = fldp_audit.train(out=tmp_path / "run", data="digits", clients=4, epsilon=3, **options)
    events = (
        SampledGaussian(e.sample_rate, e.noise_multiplier, e.steps) for e in run.guarantees[::3]
    )
    curves = [TradeOff.of([event]) for event in events]
    mus = [curve.gaussian_fit().mu for curve in curves]
    analysis = json.loads(text_of(run.folder, format="json", out=tmp_path))["runs"][0]["analysis"]
    assert analysis["mu"] == max(mus) > 1.01 * min(mus)
    assert analysis["advantage"] == max(e.advantage for e in curves) + run.plan.witness_delta


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("guarantees.4.epsilon", lambda value: value * 0.99),
        ("analysis.tpr_at_1pct_fpr", lambda value: value / 2),
        ("analysis.risks.1.attribute_inference", lambda value: value / 2),
        ("analysis.risks", lambda _: None),
        ("model_sha256", lambda value: value[::-1]),
        ("analysis.by_round.2.epsilon.1", lambda value: value / 2),
        ("ledger.accounts.0.trained.charges.1.event.noise_multiplier", lambda value: value / 2),
        ("ledger.accounts.1.trained.charges", lambda charges: charges[1:]),
        ("ledger.accounts.1.trained.charges", lambda charges: charges[:1]),
        ("ledger.accounts.1.held_out.charges", lambda _: []),
        ("quality.accuracy.low", lambda value: value + 0.02),
        ("plan.rounds", lambda value: value + 1),
        ("audit.findings.0.claimed_epsilon", lambda value: value / 2),
        ("audit.checks.0.passed", lambda _: False),
    ],
)
def test_recheck_fails_on_a_number_that_does_not_follow(runs, tmp_path, cli, path, change):
    report = json.loads(text_of(runs["clean"], format="json", out=tmp_path))
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    holder = report["runs"][0]
    for key in parents:
        holder = holder[key]
    holder[last] = change(holder[last])
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert cli("recheck", tmp_path / "report.json", "--json", status=1).values["problems"]


def test_recheck_uses_two_accountants_and_refuses_other_files(runs, tmp_path, cli):
    path = cli("report", runs["clean"], "--format", "json", "--json").values["report"]
    assert cli("recheck", path, "--json").values == {
        "passed": True,
        "accountants": ["prv", "prv-microsoft", "rdp"],
        "problems": [],
        "notes": [],
    }
    assert "not a JSON report" in cli("recheck", runs["clean"] / "report.html", status=2).stderr
    assert (
        "no report"
        in cli(
            "report", runs["clean"], "--out", runs["clean"] / "shared/ledger.json", status=2
        ).stderr
    )


_MEASURE = """<iframe src="{name}.html" style="width:{width}px" onload="
const page = contentDocument, broken = [...page.images].filter(image => !image.naturalWidth).length;
const overflow = page.documentElement.scrollWidth > {width};
document.body.append(`[overflow ${{overflow}}, broken ${{broken}}, scripts ${{page.scripts.length}}]`)
"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_at_desktop_and_phone_width(runs, tmp_path):
    names = "clean", "broken", "open", "many"
    for name in names:
        edition = "private/report.html" if name == "clean" else "report.html"
        shutil.copy(runs[name] / edition, tmp_path / f"{name}.html")
        assert not re.search(r'(src|href)="(?!data:)', (tmp_path / f"{name}.html").read_text())
    frames = (_MEASURE.format(name=name, width=width) for name in names for width in (375, 1280))
    (tmp_path / "frames.html").write_text(f"<body>{''.join(frames)}</body>")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
        " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page = subprocess.run(
        [*command, (tmp_path / "frames.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    assert page.count("[overflow false, broken 0, scripts 0]") == 8

    printing = f"--print-to-pdf={tmp_path / 'printed.pdf'}", (tmp_path / "clean.html").as_uri()
    command.remove("--dump-dom")
    subprocess.run([*command, *printing], capture_output=True, timeout=120, check=True)
    pages = pypdf.PdfReader(tmp_path / "printed.pdf").pages
    assert len(pages) > 2
    assert all("CONFIDENTIAL" in "".join(each.extract_text().split()) for each in pages)
