"""Texts as categories. Letter case and stray spaces never tell two apart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Categories, Inference
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.texts import (
    DASHES,
    ERRORS,
    MISSING,
    Texts,
    keys_of,
    spelling_keys,
    without_zero_decimals,
)
from fldp_audit.study import ColumnFacts

# Either value of an obvious pair tells what the other is. An F alone does not: it may mean female.
OBVIOUS_PAIRS = ("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")
YES_NO_PAIRS = *OBVIOUS_PAIRS, ("f", "t")
ANSWERS = {key: float(value) for pair in YES_NO_PAIRS for value, key in enumerate(pair)}

# Each pattern marks a column in which the cells of the other keep their spelling.
_VERBATIM = {
    r"^(\++|\d\+|\+/?-|±|\(\+\))$": "^(" + "|".join(DASHES) + ")$",  # - is the opposite of +
    r"^0\d+(\.\d+)?$|^\d+\.\d*[1-9]\d*$": r"^\d+\.00?$",  # 250.0 is a code like 038.9 or 401.9
}


def mixes_letters(keys: set[str]) -> bool:
    """Y and N at one site may go with T and F at another, but T, F and N are three things."""
    return bool(keys & {"y", "n"} and keys & {"t", "f"} and not keys >= {"y", "n", "t", "f"})


def categories_of(
    texts: Texts, *, verbatim: bool = False, values: Sequence[str] = ()
) -> Categories:
    """Sorted by key, so that the codes do not depend on the order of the rows.

    With `verbatim`, 1 and 1.0 differ and a dash is a value. The keys in `values` are never missing.
    """
    keys = spelling_keys(texts.distinct)
    keys = keys if verbatim else without_zero_decimals(keys)
    missing = MISSING - {*ERRORS, *values, *(DASHES if verbatim else ())}
    keys = pc.if_else(pc.is_in(keys, pa.array(missing | {""})), None, keys)
    distinct = keys.drop_null().unique()
    # Shorter first among whole numbers, so that 2 comes before 10.
    width = pc.if_else(pc.utf8_is_digit(distinct), pc.utf8_length(distinct), 2**30)
    order = pc.sort_indices(
        pa.table([width, distinct], ["w", "k"]), [("w", "ascending"), ("k", "ascending")]
    )
    distinct = distinct.take(order)
    codes = np.asarray(pc.index_in(keys, distinct).fill_null(-1))[texts.index]
    names = texts.distinct.take(pc.index_in(distinct, keys)).to_pylist()
    return Categories(codes, names, distinct.to_pylist(), verbatim)


def as_listed(name: str, texts: Texts, facts: ColumnFacts) -> tuple[Categories, Indices]:
    """In the order of the declared categories, and the rows with another value, which are missing."""
    listed = facts.categories or ()
    verbatim = len(set(keys_of(listed))) < len(listed) if facts.verbatim is None else facts.verbatim
    keys = keys_of(listed, verbatim=verbatim)
    if len(set(keys)) < len(keys):
        raise Refusal(f"A value of {name!r} is declared twice.")
    found = categories_of(texts, verbatim=verbatim, values=keys)
    places = {key: place for place, key in enumerate(keys)}
    if set(keys) <= ANSWERS.keys() and sorted(ANSWERS[key] for key in keys) == [0, 1]:
        by_answer = {ANSWERS[key]: place for key, place in places.items()}
        places = {key: by_answer[answer] for key, answer in ANSWERS.items()}
    is_unknown = np.array([*(key not in places and key not in DASHES for key in found.keys), False])
    recoded = np.array([*(places.get(key, -1) for key in found.keys), -1], np.int32)
    column = replace(found, codes=recoded[found.codes], names=list(listed), keys=keys)
    return column, np.flatnonzero(is_unknown[found.codes])


def read_categories(
    cells: Cells, name: str, texts: Texts, facts: ColumnFacts
) -> tuple[Categories, list[Inference]]:
    """The column, and the evidence if its cells were taken to keep their spelling."""
    if facts.categories:
        column, unknown = as_listed(name, texts, facts)
        if len(unknown):
            problem = (
                "is not among the values that were declared for this column. Mend it, declare it,"
                " or give it with --missing."
            )
            raise cells.refuse(int(unknown[0]), name, problem)
        return column, []
    if facts.verbatim is not None:
        return categories_of(texts, verbatim=facts.verbatim), []
    for patterns in _VERBATIM.items():
        flagged = [texts.matching(each) for each in patterns]
        if all(each.any() for each in flagged):
            marks, affected = (np.flatnonzero(each[texts.index]) for each in flagged)
            problem = (
                "may mean just what it spells, and too few cells settle that. Say whether it does"
                f' with verbatim = true or false under [columns."{name}"] in the study file.'
            )
            doubt = str(cells.refuse(int(affected[0]), name, problem))
            inferences = [Inference(marks, doubt), Inference(affected, doubt)]
            return categories_of(texts, verbatim=True), inferences
    return categories_of(texts), []
