"""From cells to a data set: which column is the label, the site, the person, or a feature."""

from pathlib import PurePath

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import MAX_CLASSES, Categories, Column, Dataset
from fldp_audit.data.tables.cells import Cells, name_key
from fldp_audit.data.tables.columns import ColumnReader, categories_of, keys_of
from fldp_audit.data.tables.identifiers import identifier_reason
from fldp_audit.study import ColumnFacts, Study

_LABEL_NAMES = "label", "target", "class"


def label_column(cells: Cells, study: Study) -> str:
    if study.label:
        return cells.find(study.label)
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
        raise Refusal(f"The study file lists a value of {name!r} twice.")
    places = {key: place for place, key in enumerate(keys)}
    for code, key in enumerate(found.keys):
        if key not in places:
            row = int((found.codes == code).argmax())
            raise cells.refuse(row, name, "is not among the values that the study file lists.")
    recoded = np.array([*(places[key] for key in found.keys), -1], np.int32)
    return Categories(recoded[found.codes], list(listed), keys)


def read_labels(cells: Cells, name: str, classes: tuple[str, ...] | None) -> Categories:
    """The classes are treated as public, so none that was found in the data may rest on one row."""
    labels = complete_categories(cells, name, "label")
    if classes:
        labels = _recode(cells, name, labels, classes)
    if not 2 <= len(labels.keys) <= MAX_CLASSES:
        raise Refusal(
            f"The label {name!r} has {len(labels.keys):,} different values; it needs 2 to"
            f" {MAX_CLASSES:,}."
        )
    lone = np.bincount(labels.codes)[labels.codes] == 1
    if lone.any() and not classes:
        raise cells.refuse(
            int(lone.argmax()),
            name,
            "is the only row of its class, which the model's shape would give away. "
            "Mend it, or list the public classes in the study file: classes = [...].",
        )
    return labels


def _sites(cells: Cells, column: str | None) -> Categories | None:
    if column:
        return complete_categories(cells, column, "site")
    if cells.file_of_row is None:
        return None
    stems = [PurePath(file).stem for file in cells.files]
    if len(set(keys_of(stems))) < len(stems):
        raise Refusal(f"Two of these files are for the same site: {', '.join(cells.files)}.")
    return Categories(cells.file_of_row, stems, keys_of(stems))


def _features(
    cells: Cells, names: list[str], facts: dict[str, ColumnFacts], study: Study
) -> dict[str, Column]:
    reader, columns = ColumnReader(cells, study.decimal, study.date_order), {}
    kept = {cells.find(name) for name in study.keep}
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


def dataset_of(cells: Cells, study: Study, facts: dict[str, ColumnFacts] | None = None) -> Dataset:
    """`facts` are a built-in table's constants; the study's own come on top."""
    known = {cells.find(name): each for name, each in ((facts or {}) | study.columns).items()}
    label = label_column(cells, study)
    site, person = (
        name and cells.find(name) for name in (study.client_column, study.person_column)
    )
    if label in (site, person):
        raise Refusal(
            f"The label {label!r} cannot also name the site or the person, which are public."
        )
    unused = {label, site, person, *map(cells.find, study.drop)}
    names = [name for name in cells.columns if name not in unused]
    if not names:
        raise Refusal("No column is left for the model to learn from.")
    labels = read_labels(cells, label, study.classes)
    columns = _features(cells, names, known, study)

    # Only the unused columns' text is kept, and it is read only if a property asks for it.
    spare = {
        name: each if name in unused else pa.chunked_array([], pa.string())
        for name, each in cells.columns.items()
    }
    rest = Cells(spare, cells.row_numbers, cells.files, cells.file_of_row)

    def rows_where(name: str, value: str) -> NDArray[np.bool_]:
        name = rest.find(name)
        return rows_with(columns.get(name) or categories_of(rest.columns[name]), name, value)

    return Dataset(
        labels=labels,
        columns=columns,
        facts={name: each for name, each in known.items() if name in columns},
        sites=_sites(cells, site),
        people=complete_categories(cells, person, "person") if person else None,
        label_name=label,
        rows_where=rows_where,
        describe_row=rest.describe_row,
    )
