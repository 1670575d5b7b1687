"""A commented study file to start from. It names columns and their kinds, and no value."""

import json
import os
import textwrap
from contextlib import suppress
from pathlib import Path

from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.data import loading
from fldp_audit.data.built_in import BUILT_IN
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.identifiers import identifier_reason
from fldp_audit.data.tables.roles import label_column
from fldp_audit.study import ColumnFacts, Disclosure, Study

_COLUMN_HINTS = {
    "number": "# range = [0, 100]",
    "date": "# range = [2000-01-01, 2030-12-31]",
    "category": '# categories = ["first", "second"]',
}
_COLUMNS_NOTE = """\
# A range or a list of categories that you know without looking at the rows costs no privacy.
# Any that you leave out is estimated, from a part of the budget. The ones below are placeholders.
"""
_EXAMPLES = {"int": "10", "float": "1.0", "bool": "true", "tuple": '["..."]'}


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists are TOML's too, once DEL is escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _options(values: dict[str, object]) -> str:
    lines, group = [], None
    for option in Study.options():
        if option.metadata["group"] != group:
            group = option.metadata["group"]
            lines.append(f"\n# --- {group} ---")
        choices = Study.choices(option)
        lines.append("")
        lines += textwrap.wrap(
            option.metadata["help"] + (f" One of: {', '.join(choices)}." if choices else ""),
            98,
            initial_indent="# ",
            subsequent_indent="# ",
        )
        if option.name in values:
            lines.append(f"{option.name} = {_toml(values[option.name])}")
        elif option.default not in (None, ()) and option.default is not False:
            lines.append(f"# {option.name} = {_toml(option.default)}")
        else:
            example = next(
                (text for kind, text in _EXAMPLES.items() if kind in str(option.type)), '"..."'
            )
            lines.append(f"# {option.name} = {example}")
    return "\n".join(lines)


def _columns(cells: Cells, study: Study, values: dict[str, object]) -> str:
    """Also adds to `values` the label, and the identifiers to drop."""
    with suppress(Refusal):
        values["label"] = label_column(cells, study)
    named = [study.label, study.client_column, study.person_column, *study.drop, *study.keep]
    settled = {values.get("label"), *(cells.find(name) for name in named if name)}
    reader, tables, drop = (
        ColumnReader(cells, study.decimal, study.date_order),
        [],
        list(study.drop),
    )
    for name in (name for name in cells.columns if name not in settled):
        column = reader.read(name, ColumnFacts())
        kind = getattr(column, "kind", "category")
        if identifier_reason(name, column, cells.columns[name]):
            drop.append(name)
        elif kind in _COLUMN_HINTS:
            tables.append(f"[columns.{_toml(name)}]\nkind = {_toml(kind)}\n{_COLUMN_HINTS[kind]}\n")
    if drop:
        values["drop"] = drop
    return _COLUMNS_NOTE + "\n" + "\n".join(tables)


def write_study_file(study: Study, path: Path) -> None:
    """Never over an existing file."""
    if path.exists():
        raise Refusal(f"{path} already exists. Choose another --out.")
    values = {name: value for name, value in vars(study).items() if value != getattr(Study(), name)}
    if not study.given("epsilon", "noise_multiplier", "no_privacy"):
        values["epsilon"] = 3.0
    columns = ""
    if not loading.is_built_in(study):
        content = loading.read(study)
        relative = Path(os.path.relpath(Path(study.data).expanduser(), path.parent)).as_posix()
        values["data"] = f"./{relative}" if relative in BUILT_IN else relative
        columns = _columns(content, study, values) if isinstance(content, Cells) else ""
    disclosure = "\n".join(f'# {name} = "..."' for name in vars(Disclosure()))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path,
        "# A study for fldp-audit. A line that starts with # is not in force.\n# Try it with"
        " `fldp-audit check FILE`. Options on the command line win over"
        f" it.\n{_options(values)}\n\n# --- Public facts ---\n\n# The values of the label, needed"
        f' only if one of them has a single row.\n# classes = ["...", "..."]\n\n{columns}\n# For'
        f" the report: what only you know.\n[disclosure]\n{disclosure}\n",
    )
