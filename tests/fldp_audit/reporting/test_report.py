import json
import os
import re
import shutil
import subprocess
from html import escape
from pathlib import Path

import jsonschema
import pypdf
import pytest
from markdown_it import MarkdownIt

import fldp_audit
from fldp_audit.accountants import SampledGaussian, spend
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.reporting import json_schema

HOSTILE = [
    "<script>alert(1)</script>",
    "[red]a|b[/] *c* [d](http://e.example) $\\frac$ ![](f)",
    "=1+1 \x1b[31m‮医院",
]
SCHEMA = Path("docs/report.schema.json")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, clinic, write_csv):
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
        "audit_seconds": 1,
    }
    made = {
        "clean": fldp_audit.run(
            out=folder / "clean", epsilon=3, disclosure={"purpose": "Triage <i>only</i>"}, **options
        ),
        "open": fldp_audit.run(out=folder / "open", no_privacy=True, **options),
        "many": fldp_audit.run(
            out=folder / "many",
            data="digits",
            clients=1000,
            unit="client",
            trust="central",
            epsilon=3,
            rounds=2,
            audit_seconds=0.5,
            attack="canary",
        ),
    }
    options.pop("audit_seconds")
    made["unaudited"] = fldp_audit.train(out=folder / "unaudited", epsilon=1, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SecureRandom, "fill_normal", lambda _, out, scale=1: out.fill(0))
        made["broken"] = fldp_audit.run(
            out=folder / "broken", epsilon=3, attack="canary", audit_seconds=0.5, **options
        )
    return {name: run.folder for name, run in made.items()}


def text_of(*folders, format, out):
    path = fldp_audit.write_report(*folders, out=out / f"report.{format}")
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
        assert re.search(
            r"no attacker can identify more than \d+ of 100 members; our best attack found \d+",
            clean,
        )
        for part in (
            "Who is protected",
            "without privacy",
            "What is not covered",
            "Adjacency",
            "prv-microsoft",
            "To repeat it",
        ):
            assert part in clean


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
        "many": "The other 996 sites",
        "unaudited": "Not audited",
    }.items():
        pages = pypdf.PdfReader(
            fldp_audit.write_report(runs[name], out=tmp_path / "report.pdf")
        ).pages
        assert words in " ".join(pages[0].extract_text().split())
        assert "Signature" in pages[0].extract_text()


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
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report | {"verdict": "fine"}, json_schema())


def test_runs_on_the_same_data_add_up(runs, tmp_path):
    folders = runs["clean"], runs["many"], runs["unaudited"]
    report = json.loads(text_of(*folders, format="json", out=tmp_path))
    (combined,) = report["combined"]
    spent = [report["runs"][index]["ledger"]["accounts"][0]["spent"] for index in combined["runs"]]
    events = [
        [SampledGaussian(**each["preprocessing"]), *[SampledGaussian(**each["each_round"])] * 4]
        for each in spent
    ]
    assert combined["runs"] == [0, 2]
    assert 3 < combined["epsilon"]["server"] == pytest.approx(spend(events, 1e-5).epsilon, rel=2e-3)
    assert fldp_audit.recheck(tmp_path / "report.json").passed
    assert "All runs together" in text_of(*folders, format="html", out=tmp_path)


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("guarantees.4.epsilon", lambda value: value * 0.99),
        ("analysis.tpr_at_1pct_fpr", lambda value: value / 2),
        ("analysis.by_round.2.epsilon.1", lambda value: value / 2),
        ("ledger.accounts.0.spent.each_round.noise_multiplier", lambda value: value / 2),
        ("ledger.accounts.1.spent.preprocessing", lambda _: None),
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
        "accountants": ["prv", "prv-microsoft"],
        "problems": [],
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
        shutil.copy(runs[name] / "report.html", tmp_path / f"{name}.html")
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
