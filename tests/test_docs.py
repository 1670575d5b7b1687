"""The examples in the README and the docs work as they are written."""

import doctest
import re
import shlex
from importlib import import_module
from pathlib import Path

import click
import pytest

from fldp_audit.cli import main
from fldp_audit.study import flag
from fldp_audit.study.options import PARTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("fldp-audit ")]


def pages_with(*languages):
    chosen = [page for page in PAGES if {language for language, _ in blocks(page)} & {*languages}]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with("sh", "python")
@pytest.mark.usefixtures("coarse", "undrawn")
def test_examples_run(page, cli, tmp_path, monkeypatch, audit_work):
    monkeypatch.chdir(tmp_path)
    audit_work(0.2)
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), {})
        elif language == "toml" and (name := re.match(r"# (\S+\.toml)\n", text)):
            Path(name[1]).write_text(text, encoding="utf-8")
        elif language == "sh":
            assert len(commands(text)) == len(text.splitlines())
            for arguments in commands(text):
                assert cli(*arguments).output


def test_slow_examples_have_valid_options(monkeypatch):
    monkeypatch.chdir(ROOT)
    slow = [text for page in PAGES for language, text in blocks(page) if language == "console"]
    examples = commands("".join(slow))
    assert len(examples) > 10
    for name, *arguments in examples:
        command = main.get_command(click.Context(main), name)
        if isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        command.make_context(name, arguments)  # it raises for a wrong option


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_command_and_option():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    rows = [f"| `{name}" for name in main.list_commands(click.Context(main))]
    rows += [
        f"| `{flag(each.name)}` | {each.metadata['help']}"
        for part in PARTS
        for each in part.flags()
    ]
    assert [row for row in rows if row not in text] == []


@pytest.mark.parametrize(
    "name",
    ["accountants", "api.runs", "study.study", "presentation.plain_text", "presentation.rounding"],
)
def test_examples_in_docstrings(name):
    results = doctest.testmod(import_module(f"fldp_audit.{name}"))
    assert results.attempted > 0
    assert results.failed == 0
