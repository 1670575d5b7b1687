"""The true answers of a survey: simulated ones, or a column of a table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fldp_audit.accountants import limits
from fldp_audit.common.errors import Refusal
from fldp_audit.data import loading
from fldp_audit.data.dataset import Categories
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.roles import rows_with
from fldp_audit.study import ColumnFacts, DataOptions

MAX_PEOPLE = 10_000_000


def _column(data: Any, column: str | None, is_number: bool) -> NDArray[np.floating]:
    options = DataOptions(data=data)
    cells = None if options.is_built_in else loading.read(options)
    if not isinstance(cells, Cells) or not column:
        raise Refusal("A survey of your own data needs a table, and --column.")
    name, is_pair, value = column.partition("=")
    name = cells.find(name)
    facts = ColumnFacts() if is_pair else ColumnFacts(kind="number" if is_number else "yes/no")
    read = ColumnReader(cells).read(name, facts)
    missing = read.codes < 0 if isinstance(read, Categories) else np.isnan(read.values)
    if missing.any():
        raise cells.refuse(int(missing.argmax()), name, "is missing. Fill it in or remove the row.")
    if is_pair or isinstance(read, Categories):
        return rows_with(read, name, value).astype(float)
    return read.values


def true_answers(
    people: int | None,
    share: float,
    data: Any,
    column: str | None,
    bounds: tuple[float, float] | None,
) -> NDArray[np.floating]:
    """From 0 to 1."""
    if (people is None) == (data is None):
        raise Refusal("Give either --people, to simulate them, or --data with --column.")
    if people is None:
        low, high = bounds or (0, 1)
        answers = _column(data, column, bool(bounds)).astype(float)
        return np.asarray(np.clip((answers - low) / (high - low), 0, 1))
    limits.check_count("number of people", people, 1, MAX_PEOPLE)
    limits.check_range("share", share, 0, 1)
    if bounds:
        return np.linspace(0, 1, people)
    return (np.arange(people) < round(share * people)).astype(float)
