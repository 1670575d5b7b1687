"""One site's table, as the columns that a study declares for all the sites."""

from dataclasses import replace

import pyarrow as pa

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Note
from fldp_audit.data.tables.cells import Cells
from fldp_audit.study import DataOptions, name_key


def as_declared(cells: Cells, options: DataOptions) -> tuple[Cells, DataOptions]:
    """In the study's order and spelling. All other columns are dropped."""
    if not (options.columns or options.text):
        raise Refusal(
            "The data is a table, so the study file must list each column under [columns]."
        )
    named = (*options.columns, *options.text, *options.group, *filter(None, options.roles))
    dropped, columns, notes = set(map(name_key, options.drop)), {}, []
    wanted = {name_key(name): name for name in reversed(named)}
    for name in (wanted[key] for key in dict.fromkeys(map(name_key, named))):
        if cells.has(name):
            columns[name] = cells.columns[cells.find(name)]
        elif options.facts_of_column(name).missing or name_key(name) in dropped:
            columns[name] = pa.chunked_array([pa.nulls(len(cells), pa.string())])
            notes.append(Note("This site does not have it, so it is missing in every row.", name))
        else:
            raise Refusal(
                f"The study has the column {name!r}, and this site's are:"
                f" {', '.join(list(cells.columns)[:60])}."
                " Rename it here, or have the study allow for its absence with missing = true."
            )
    others = {name: each for name, each in cells.columns.items() if name_key(name) not in wanted}
    whole = replace(cells, columns=columns | others).noting(*notes)
    drop, keep = (tuple(filter(whole.has, each)) for each in (options.drop, options.keep))
    return whole, replace(options, drop=(*drop, *others), keep=keep)
