"""The user's inputs, described as if our own encoding had made them, so that guesses can be marked."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.data.dataset import Categories, Column, Dataset, Numbers
from fldp_audit.external.inputs import WIDEST_TABLE, Inputs
from fldp_audit.external.tables import Tables, as_codes, is_number
from fldp_audit.schema import ColumnCode, Encoding

_Field = tuple[ColumnCode, Column]

_UNKNOWN = 0.02  # the share of rows that may have a category for which the encoder has no input


def _owners(inputs: Inputs, flat: np.ndarray) -> list[str | None]:
    """For each input, the one column that it follows."""
    places = inputs.by_column or {}
    counts = Counter(place for own in places.values() for place in own.tolist())
    sole = {place: name for name, own in places.items() for place in own if counts[place] == 1}
    owners: list[str | None] = []
    for place in range(flat.shape[1]):
        # A category that no row has lies among its column's others.
        is_unused = bool(owners) and not counts[place] and not flat[:, place].any()
        owners.append(owners[-1] if is_unused else sole.get(place))
    return owners


def _single(name: str, values: Floats, cells: np.ndarray | None) -> _Field:
    """A number is shown as the table has it, if the input rises with it."""
    is_flag = np.isin(values, (0, 1)).all()
    if cells is not None and not is_number(cells) and is_flag:
        names = as_codes(cells[values == 1])[1]
        name = f"{name} is {names[0]}" if len(names) == 1 else name
    elif cells is not None and is_number(cells):
        order = np.argsort(cells)[: np.isfinite(cells).sum()]
        if len(order) == len(cells) and (np.diff(values[order]) >= 0).all():
            kind = "yes/no" if is_flag else "number"
            return ColumnCode(name, kind), Numbers(cells.astype(np.float32))
    if is_flag:
        return ColumnCode(name, "yes/no"), Numbers(values.astype(np.float32), "yes/no")
    name = name if cells is None else f"{name}, as an input"
    return ColumnCode(name, "number"), Numbers(values.astype(np.float32))


def _fields(tables: Tables, inputs: Inputs) -> Iterator[_Field]:
    flat = inputs.values.numpy()
    owners = _owners(inputs, flat)
    for owner, group in groupby(range(len(owners)), owners.__getitem__):
        places = list(group)
        own = flat[:, places]
        is_whole = owner is not None and owners.count(owner) == len(places)
        is_one_hot = np.isin(own, (0, 1)).all() and (own.sum(axis=1) != 1).mean() <= _UNKNOWN
        if owner and is_whole and is_one_hot and len(places) > 1:
            codes, names = as_codes(tables.columns[owner])
            names = [each or "missing" for each in names]
            code = ColumnCode(owner, "category", shared_slots=len(places))
            yield code, Categories(codes.astype(np.int32), names, names)
        elif owner and is_whole and len(places) == 1:
            yield _single(owner, own[:, 0], tables.columns[owner])
        else:
            for place in places:
                name = f"{owner}, input {place + 1}" if owner else f"input {place + 1}"
                yield _single(name, flat[:, place], None)


def described(tables: Tables, inputs: Inputs) -> tuple[Encoding, Dataset]:
    """Images and wide arrays have no fields, and are marked as whole records."""
    columns = len(inputs.used_columns) or inputs.values.shape[1]
    is_table = inputs.values.ndim == 2 and columns <= WIDEST_TABLE
    fields = list(_fields(tables, inputs)) if is_table else []
    unlabelled = Categories(np.zeros(len(tables.labels), np.int32), [], [])
    dataset = Dataset(unlabelled, {code.name: column for code, column in fields})
    return Encoding(tuple(code for code, _ in fields)), dataset
