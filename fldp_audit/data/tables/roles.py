"""From cells to a data set: which column is the label, the site, the person, or a feature."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import MAX_CLASSES, Categories, Column, Dataset, Inference
from fldp_audit.data.tables.cells import Cells, as_text, is_blank, name_key
from fldp_audit.data.tables.columns import ColumnReader, categories_of, keys_of
from fldp_audit.data.tables.dates import DateTexts
from fldp_audit.data.tables.identifiers import identifier_reason
from fldp_audit.data.tables.numbers import NumberTexts
from fldp_audit.study import ColumnFacts, DataOptions

_LABEL_NAMES = "label", "target", "class"


def label_column(cells: Cells, options: DataOptions) -> str:
    if options.label:
        return cells.find(options.label)
    usual = [name for name in cells.columns if name_key(name) in _LABEL_NAMES]
    if len(usual) != 1:
        names = ", ".join(list(cells.columns)[:60])
        raise Refusal(f"Say which column to predict with --label. The columns are: {names}.")
    return usual[0]


def complete_categories(cells: Cells, name: str, role: str) -> Categories:
    categories = categories_of(cells.columns[name])
    if (missing := categories.codes < 0).any():
        count = f" ({missing.sum():,} rows have none)" if missing.sum() > 1 else ""
        raise cells.refuse(
            int(missing.argmax()), name, f"is no {role}{count}. Fill it in or remove the row."
        )
    return categories


def _recode(cells: Cells, name: str, found: Categories, listed: tuple[str, ...]) -> Categories:
    keys = keys_of(listed)
    if len(set(keys)) < len(keys):
        raise Refusal(f"A value of {name!r} is declared twice.")
    places = {key: place for place, key in enumerate(keys)}
    for code, key in enumerate(found.keys):
        if key not in places:
            row = int((found.codes == code).argmax())
            raise cells.refuse(
                row, name, "is not among the values that were declared for this column."
            )
    recoded = np.array([*(places[key] for key in found.keys), -1], np.int32)
    return Categories(recoded[found.codes], list(listed), keys)


def read_labels(cells: Cells, name: str, classes: tuple[str, ...]) -> Categories:
    labels = complete_categories(cells, name, "label")
    if classes:
        labels = _recode(cells, name, labels, classes)
    if not 2 <= len(labels.keys) <= MAX_CLASSES:
        raise Refusal(
            f"The label {name!r} has {len(labels.keys):,} different values; it needs 2 to"
            f" {MAX_CLASSES:,}."
        )
    return labels


def _usual_spellings(
    cells: Cells, name: str, sites: Categories, people: Categories | None
) -> Categories:
    """A site is named as most of its rows spell it. A person's rows count once: their number is private."""
    spelt = as_text(cells.columns[name])
    if people:
        pairs = pa.table({"site": spelt, "person": people.codes})
        spelt = pairs.group_by(["site", "person"]).aggregate([])["site"]
    counts = pc.value_counts(spelt).to_pylist()
    texts = [each["values"] for each in sorted(counts, key=lambda e: (e["counts"], e["values"]))]
    usual = dict(zip(keys_of(texts), texts, strict=True))
    return replace(sites, names=[usual[key] for key in sites.keys])


def read_sites(
    cells: Cells, column: str | None, declared: tuple[str, ...], people: Categories | None = None
) -> Categories | None:
    if column:
        sites = _usual_spellings(cells, column, complete_categories(cells, column, "site"), people)
    elif cells.file_of_row is not None:
        stems = [PurePath(file).stem for file in cells.files]
        if len(set(keys_of(stems))) < len(stems):
            raise Refusal(f"Two of these files are for the same site: {', '.join(cells.files)}.")
        sites = Categories(cells.file_of_row, stems, keys_of(stems))
    else:
        return None
    if not declared:
        return sites
    listed = dict(zip(keys_of(declared), declared, strict=True))
    for key, name in zip(sites.keys, sites.names, strict=True):
        if key not in listed:
            raise Refusal(f"The data has the site {name!r}, which --sites does not list.")
    return replace(sites, names=[listed[key] for key in sites.keys])


def _header_is_a_row(cells: Cells, columns: dict[str, Column]) -> list[Inference]:
    """Column names are published, so a first row of data must not be taken for them."""
    names = list(columns)
    is_value = NumberTexts(pa.array(names)).fits["point"]
    is_value = is_value | ~np.isnan(DateTexts(pa.array(names)).values("day-first"))
    for place, (key, column) in enumerate(zip(keys_of(names), columns.values(), strict=True)):
        is_value[place] |= isinstance(column, Categories) and key in column.keys
    counts_up = names == [name for name in map(str, range(len(cells.columns))) if name in columns]
    if not cells.files or counts_up or is_value.sum() < max(len(names) / 2, 2):
        return []
    doubt = (
        f"The column names of {cells.files[0]} look like a row of data, and they would be"
        " published. Put column names above the data."
    )
    return [Inference(np.zeros(len(cells), bool), doubt)]


def _unnamed_columns(cells: Cells, names: list[str]) -> Iterator[Inference]:
    """A column without a name is there only because some cells are."""
    for name in filter(re.compile(r"column \d+").fullmatch, names):
        filled = ~is_blank(cells.columns[name])
        problem = (
            "is one of too few cells in a column without a name. Remove it, or name the column."
        )
        yield Inference(filled, str(cells.refuse(int(filled.argmax()), name, problem)))


def _features(
    reader: ColumnReader, names: list[str], facts: dict[str, ColumnFacts], keep: tuple[str, ...]
) -> dict[str, Column]:
    cells, columns = reader.cells, {}
    kept = {cells.find(name) for name in keep}
    for name in names:
        known = facts.get(name, ColumnFacts())
        column = reader.read(name, known)
        if isinstance(column, Categories) and known.range:
            raise Refusal(
                f"The study file gives a range for {name!r}, which holds no numbers or dates."
            )
        if isinstance(column, Categories) and known.categories:
            column = _recode(cells, name, column, known.categories)
        elif (
            name not in kept
            and not known.range
            and (reason := identifier_reason(name, column, cells.columns[name]))
        ):
            raise Refusal(
                f"The column {name!r} looks like an identifier: {reason}. Leave it out with --drop,"
                " protect each person's rows together with --person-column, or use it with --keep."
            )
        columns[name] = column
    return columns


def rows_with(column: Column, name: str, value: str) -> NDArray[np.bool_]:
    if isinstance(column, Categories):
        (key,) = keys_of([value])
        return np.asarray(column.codes == (column.keys.index(key) if key in column.keys else -2))
    one_cell = Cells({name: pa.chunked_array([[value]])}, np.ones(1, np.int64), ("the property",))
    wanted = ColumnReader(one_cell).read(name, ColumnFacts(kind=column.kind))
    assert not isinstance(wanted, Categories)
    return np.asarray(column.values == wanted.values[0])


def dataset_of(
    cells: Cells, options: DataOptions, facts: dict[str, ColumnFacts] | None = None
) -> Dataset:
    """`facts` are a built-in table's constants; the study's own come on top."""
    known = {cells.find(name): each for name, each in ((facts or {}) | options.columns).items()}
    label = label_column(cells, options)
    site, person = (
        name and cells.find(name) for name in (options.client_column, options.person_column)
    )
    if label in (site, person):
        raise Refusal(
            f"The label {label!r} cannot also name the site or the person, which are public."
        )
    unused = {label, site, person, *map(cells.find, options.drop)}
    names = [name for name in cells.columns if name not in unused]
    if not names:
        raise Refusal("No column is left for the model to learn from.")
    labels = read_labels(cells, label, options.classes)
    reader = ColumnReader(cells, options.decimal, options.date_order)
    columns = _features(reader, names, known, options.keep)

    # Only the unused columns' text is kept, and it is read only if a property asks for it.
    spare = {
        name: each if name in unused else pa.chunked_array([], pa.string())
        for name, each in cells.columns.items()
    }
    rest = Cells(spare, cells.row_numbers, cells.files, cells.file_of_row)

    def rows_where(name: str, value: str) -> NDArray[np.bool_]:
        name = rest.find(name)
        return rows_with(columns.get(name) or categories_of(rest.columns[name]), name, value)

    people = complete_categories(cells, person, "person") if person else None
    header = *_header_is_a_row(cells, columns | {label: labels}), *_unnamed_columns(cells, names)
    return Dataset(
        labels=labels,
        columns=columns,
        facts={name: each for name, each in known.items() if name in columns},
        sites=read_sites(cells, site, options.sites, people),
        people=people,
        label_name=label,
        inferences=(*header, *reader.inferences),
        rows_where=rows_where,
        describe_row=rest.describe_row,
    )
