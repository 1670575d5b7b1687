"""A commented study file to start from. It names columns and their kinds, and no value."""

import json
import os
import textwrap
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from typing import Any

import numpy as np

from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.data import loading
from fldp_audit.data.agreement import Evidence
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader, categories_of
from fldp_audit.data.tables.identifiers import identifier_reason
from fldp_audit.data.tables.roles import label_column, read_sites
from fldp_audit.study import ColumnFacts, DataOptions, Disclosure, Study
from fldp_audit.study.options import BUILT_IN_DATA, PARTS, choices_of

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


def _option(option: Field[Any], values: dict[str, object]) -> str:
    choices = choices_of(option)
    help = option.metadata["help"] + (f" One of: {', '.join(choices)}." if choices else "")
    comment = textwrap.fill(help, 98, initial_indent="# ", subsequent_indent="# ")
    if option.name in values:
        return f"{comment}\n{option.name} = {_toml(values[option.name])}\n"
    example = next((text for kind, text in _EXAMPLES.items() if kind in str(option.type)), '"..."')
    has_default = option.default not in (None, ()) and option.default is not False
    return f"{comment}\n# {option.name} = {_toml(option.default) if has_default else example}\n"


def _options(values: dict[str, object]) -> str:
    return "\n".join(
        "\n".join(
            [f"# --- {part.heading} ---\n", *(_option(each, values) for each in part.flags())]
        )
        for part in PARTS
    )


def _evidence(cells: Cells, study: Study) -> Evidence:
    owners = None
    if study.privacy.unit == "client":
        column = study.data.client_column
        owners = read_sites(cells, column and cells.find(column), ())
    elif study.data.person_column:
        owners = categories_of(cells.columns[cells.find(study.data.person_column)])
    return Evidence(np.arange(len(cells)) if owners is None else owners.codes.astype(np.int64))


def _columns(cells: Cells, data: DataOptions, evidence: Evidence, values: dict[str, object]) -> str:
    """Also adds to `values` the label, and the identifiers to drop.

    A kind in the file counts as declared, so one that rests on few units is left for the user to decide.
    """
    with suppress(Refusal):
        values["label"] = label_column(cells, data)
    named = [data.label, data.client_column, data.person_column, *data.drop, *data.keep]
    settled = {values.get("label"), *(cells.find(name) for name in named if name)}
    reader, tables, drop = ColumnReader(cells, data.decimal, data.date_order), [], list(data.drop)
    for name in (name for name in cells.columns if name not in settled):
        reader.inferences.clear()
        column = reader.read(name, ColumnFacts())
        if identifier_reason(name, column, cells.columns[name]):
            drop.append(name)
        elif not all(evidence.suffices(each.evidence) for each in reader.inferences):
            tables.append(f'[columns.{_toml(name)}]\n# kind = "..."\n')
        elif hint := _COLUMN_HINTS.get(column.kind):
            tables.append(f"[columns.{_toml(name)}]\nkind = {_toml(column.kind)}\n{hint}\n")
    if drop:
        values["drop"] = drop
    return _COLUMNS_NOTE + "\n" + "\n".join(tables)


def write_study_file(study: Study, path: Path) -> None:
    """Never over an existing file."""
    if path.exists():
        raise Refusal(f"{path} already exists. Choose another --out.")
    values, columns = dict(study.given), ""
    if not values.keys() & {"epsilon", "noise_multiplier", "no_privacy"}:
        values["epsilon"] = 3.0
    if not study.data.is_built_in:
        content = loading.read(study.data)
        relative = Path(os.path.relpath(Path(study.data.data).expanduser(), path.parent)).as_posix()
        values["data"] = f"./{relative}" if relative in BUILT_IN_DATA else relative
        if isinstance(content, Cells):
            columns = _columns(content, study.data, _evidence(content, study), values)
    disclosure = "\n".join(f'# {name} = "..."' for name in vars(Disclosure()))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path,
        "# A study for fldp-audit. A line that starts with # is not in force.\n"
        "# Try it with `fldp-audit check FILE`. Options on the command line win over it.\n\n"
        f"{_options(values)}\n# --- Columns ---\n\n{columns}\n"
        f"# For the report: what only you know.\n[disclosure]\n{disclosure}\n",
    )
