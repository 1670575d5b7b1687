"""Named arrays as a data set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fldp_audit.common.errors import Refusal
from fldp_audit.data.arrays import canonical, features_of
from fldp_audit.data.dataset import Dataset, Note, check_size
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.frames import of_arrow
from fldp_audit.data.tables.roles import dataset_of, read_people, read_sites
from fldp_audit.data.tables.targets import read_target
from fldp_audit.study import DataOptions

_WIDEST_TABLE = 256  # a wider matrix is more likely pixels or embeddings, which share one scale


def dataset_of_arrays(
    arrays: Mapping[str, Any],
    options: DataOptions,
    *,
    built_in_model: bool = True,
    as_is: bool = False,
) -> Dataset:
    """A narrow matrix for a built-in model is a table. Anything else reaches the model unscaled."""
    found = canonical(arrays)
    x, y, is_test = found["x"], found["y"], None
    x = x[:, None] if x.ndim == 1 else x
    if "x_test" in found:
        if found["x_test"].shape[1:] != x.shape[1:]:
            raise Refusal(f"x has shape {x.shape} and x_test {found['x_test'].shape}.")
        is_test = np.arange(len(x) + len(found["x_test"])) >= len(x)
        x, y = np.concatenate([x, found["x_test"]]), np.concatenate([y, found["y_test"]])
    if not x.size:
        raise Refusal("The features are empty.")
    check_size(len(x), x[0].size)
    # Test rows belong to no site or person; they are given the first, which nothing reads.
    roles = {
        name: np.append(found[name], found[name][[0] * (len(x) - len(found[name]))])
        for name in ("client", "person")
        if name in found
    }
    table = {"label": y} | roles
    if "event" in found and is_test is not None and options.task == "survival":
        raise Refusal("The rows of x_test have no event. For survival, put all rows in x.")
    if "event" in found and is_test is None:
        table["event"], options = found["event"], replace(options, event="event")
    if x.ndim == 2 and x.shape[1] <= _WIDEST_TABLE and built_in_model and not as_is:
        cells = of_arrow(
            pa.table({f"x{place}": x[:, place] for place in range(x.shape[1])} | table)
        )
        named: dict[str, Any] = {f"{name}_column": name for name in roles}
        return replace(dataset_of(cells, replace(options, label="label", **named)), is_test=is_test)

    for name in "client_column", "person_column", "drop", "text", "group":
        if getattr(options, name):
            raise Refusal(f"{name} names a column, but this data is not a table.")
    cells = Cells(
        {name: pa.chunked_array([each]) for name, each in table.items()}, np.arange(len(x)) + 1
    )
    if x.ndim == 3 and built_in_model:
        x = x[:, None]
    reader, facts = ColumnReader(cells, options), options.facts_of_column("label")
    labels, targets = read_target(reader, "label", options, facts, of_images=x.ndim > 2)
    return Dataset(
        labels=labels,
        targets=targets,
        event_name=options.event,
        facts={"label": facts},
        notes=tuple(Note(note.text) for note in reader.notes),
        array=features_of(x),
        sites=read_sites(cells, "client" if "client" in roles else None, options),
        people=read_people(cells, "person") if "person" in roles else None,
        is_test=is_test,
        inferences=tuple(reader.inferences),
    )
