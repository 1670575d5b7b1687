"""SPSS, Stata, SAS and ARFF files, with their value labels and missing codes."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import arff
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Note, check_table
from fldp_audit.data.tables.cells import Cells, Source, as_text, cell_text
from fldp_audit.data.tables.delimited import text_of
from fldp_audit.data.tables.frames import of_arrow
from fldp_audit.data.tables.numbers import NumberTexts
from fldp_audit.data.tables.texts import is_among
from fldp_audit.study import DataOptions, name_key

_NO_ANSWER = re.compile(
    r"missing|unknown|not known|refused|no answer|n/?a|don.?t know|do not know"
    r"|not (applicable|available|answered|asked|done|measured|recorded)",
    re.IGNORECASE,
)


def _with_labels(
    cells: Cells, name: str, by_code: Mapping[Any, str], options: DataOptions
) -> Cells:
    """Labels take the place of codes, unless they only mark a few codes among measurements.

    Guarantee: that follows from the labels and the options, and from no cell.
    """
    facts, stored = options.facts_of_column(name), cells.columns[name]
    codes, labels = pa.array([cell_text(code) for code in by_code]), pa.array(by_code.values())
    missing = (*options.missing, *facts.missing_values)
    is_missing = is_among(codes, missing) | is_among(labels, missing)
    is_answer = ~is_missing & [not _NO_ANSWER.fullmatch(each.strip()) for each in by_code.values()]
    is_role = name_key(name) in (name_key(each) for each in options.roles if each)
    is_target = name_key(name) in (name_key(each or "") for each in (options.label, options.event))
    if is_role and is_target and options.task in ("regression", "survival"):
        is_role, facts = False, replace(facts, kind="number")
    are_codes = (
        is_role or pa.types.is_string(stored.type) or facts.categories or facts.kind == "category"
    )
    are_amounts = NumberTexts(labels).is_number[is_answer].all() and is_answer.any()
    is_labelled = are_amounts or (is_answer.sum() > 1 and facts.kind != "number")

    texts = as_text(stored, cells.sources[0].facts.decimal)
    if not is_role:
        is_missing = ~is_answer
    shown = pc.if_else(is_missing, "", labels if are_codes or is_labelled else codes)
    column = pc.coalesce(shown.take(pc.index_in(as_text(stored), codes)), texts)
    cells = replace(cells, columns=cells.columns | {name: column})
    if gone := labels.filter(is_missing).to_pylist():
        cells = cells.noting(Note(f"Codes labelled {', '.join(gone)} are read as missing.", name))
    if is_answer.sum() == 1 and not (are_codes or is_labelled):
        code, label = (each.filter(is_answer)[0] for each in (codes, labels))
        cells = cells.noting(
            Note(f"{code} is read as a number, though it is labelled {label}.", name)
        )
    return cells


def read_statistical(
    kind: str, content: bytes, source: Source, options: DataOptions, catalog: bytes | None = None
) -> Cells:
    """`kind` ends the name of one of pyreadstat's readers. SAS keeps its labels in a `catalog`."""
    settings: dict[str, Any] = {"output_format": "dict"}

    def read(**more: Any) -> Any:
        return getattr(pyreadstat, f"read_{kind}")(io.BytesIO(content), **settings, **more)

    try:
        about = read(metadataonly=True)[1]
        check_table(about.number_rows or 0, about.number_columns)
        # Old Stata files and SAS transports do not name their encoding.
        if kind != "por" and not about.file_encoding:
            settings["encoding"] = source.facts.encoding or "utf-8"
        values, about = read()
        sets = about.value_labels
        if catalog:
            sets = pyreadstat.read_sas7bcat(io.BytesIO(catalog), **settings)[1].value_labels
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as problem:
        if isinstance(problem, Refusal):
            raise
        remedy = (
            " Name its code page with --encoding." if re.search("encod|decod", str(problem)) else ""
        )
        raise Refusal(f"{source} cannot be read: {problem}.{remedy}") from problem
    cells = of_arrow(pa.table(values), source)
    for name, set_name in about.variable_to_label.items():
        if by_code := sets.get(set_name):
            cells = _with_labels(cells, cells.find(name), by_code, options)
    return cells


def read_arff(content: bytes, source: Source, options: DataOptions) -> Cells:
    # The library lacks the date type, and cuts off the decimals of what is called an integer.
    attribute = r"""(?im)^(\s*@attribute\s+(?:'[^']*'|"[^"]*"|\S+)\s+)"""
    text = re.sub(rf"{attribute}date\b.*$", r"\1string", text_of(content, source))
    text = re.sub(rf"{attribute}integer\b", r"\1numeric", text)
    try:
        relation = arff.loads(text)
    except (arff.ArffException, ValueError) as problem:
        raise Refusal(f"{source} cannot be read: {problem}") from problem
    if not relation["data"]:
        raise Refusal(f"There are no rows of data in {source}.")
    columns = [
        pa.array(cells, pa.string()).dictionary_encode()
        if isinstance(kind, list)
        else pa.array(cells)
        for (_, kind), cells in zip(
            relation["attributes"], zip(*relation["data"], strict=True), strict=True
        )
    ]
    return of_arrow(pa.table(columns, [name for name, _ in relation["attributes"]]), source)
