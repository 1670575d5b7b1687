"""A commented study file to start from. It names columns and their kinds, and no value."""

import json
import os
import textwrap
from dataclasses import Field
from pathlib import Path
from typing import Any

from fldp_audit.api.draft import Draft
from fldp_audit.common import serial
from fldp_audit.common.atomic import write_atomically
from fldp_audit.common.errors import Refusal
from fldp_audit.data import loading
from fldp_audit.data.review import Review
from fldp_audit.data.tables.cells import Cells
from fldp_audit.study import Disclosure, Study
from fldp_audit.study.options import BUILT_IN_DATA, PARTS, choices_of

_COLUMN_HINTS = {
    "number": "# range = [0, 100]",
    "date": "# range = [2000-01-01, 2030-12-31]",
    "category": '# categories = ["first", "second"]',
}
_COLUMNS_NOTE = """\
# A range or a list of categories that you know without looking at the rows costs no privacy, and
# listed categories are named in the model. Any that you leave out is estimated, from a part of the
# budget. The ones below are placeholders.
"""
_EXAMPLES = {"int": "10", "float": "1.0", "bool": "true", "tuple": '["..."]', "date": "2030-12-31"}


def _toml(value: object) -> str:
    """JSON's strings, numbers and lists are TOML's too, once DEL is escaped."""
    return json.dumps(serial.plain(value), ensure_ascii=False).replace("\x7f", "\\u007f")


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


def _columns(kinds: dict[str, str | None]) -> str:
    tables = []
    for name, kind in kinds.items():
        if kind is None:
            tables.append(f'# [columns.{_toml(name)}]\n# kind = "..."\n')
        else:
            hint = _COLUMN_HINTS.get(kind, "")
            tables.append(f"[columns.{_toml(name)}]\nkind = {_toml(kind)}\n{hint}".strip() + "\n")
    return _COLUMNS_NOTE + "\n" + "\n".join(tables)


def _as_seen_from(folder: Path, data: Path) -> str:
    if data.resolve().drive != folder.resolve().drive:  # Windows has no path between two drives
        return data.resolve().as_posix()
    relative = Path(os.path.relpath(data, folder)).as_posix()
    return f"./{relative}" if relative in BUILT_IN_DATA else relative


def write_study_file(study: Study, path: Path) -> Review:
    """Never over an existing file. Returns how the columns were read, which the file does not say."""
    if path.exists():
        raise Refusal(f"{path} already exists. Choose another --out.")
    values, columns, review = dict(study.given), "", Review([], [])
    if not values.keys() & {"epsilon", "noise_multiplier", "no_privacy"}:
        values["epsilon"] = 3.0
    if not study.data.is_built_in:
        content = None if loading.is_image_folder(study.data) else loading.read(study.data)
        values["data"] = _as_seen_from(path.parent, Path(study.data.data).expanduser())
        if isinstance(content, Cells):
            draft = Draft(content, study)
            values |= draft.values()
            columns, review = _columns(draft.kinds()), draft.review()
    disclosure = "\n".join(f'# {name} = "..."' for name in vars(Disclosure()))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(
        path,
        "# A study for fldp-audit. A line that starts with # is not in force.\n"
        "# Try it with `fldp-audit check FILE`. Options on the command line win over it.\n\n"
        f"{_options(values)}\n# --- Columns ---\n\n{columns}\n"
        f"# For the report: what only you know.\n[disclosure]\n{disclosure}\n",
    )
    return review
