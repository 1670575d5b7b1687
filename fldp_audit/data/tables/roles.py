"""From cells to a data set: which column is the label, the site, the person, or a feature."""

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Categories, Column, Dataset, Inference, Note, Numbers, Prose
from fldp_audit.data.tables.categories import categories_of
from fldp_audit.data.tables.cells import Cells, Source, is_blank
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.identifiers import identifier_reason, people_with_several_rows
from fldp_audit.data.tables.labels import (
    complete,
    label_column,
    refuse_near_duplicates,
    refuse_own_classes,
)
from fldp_audit.data.tables.targets import read_target
from fldp_audit.data.tables.texts import Texts, keys_of
from fldp_audit.study import ColumnFacts, DataOptions

MOST_GROUP_VALUES = 20
_MOST_PHRASES, _WORDS_OF_PROSE = 50, 5
_SITE_NAMES = ("na",)  # North America, or Naples


def read_people(cells: Cells, name: str) -> Categories:
    """1234 and 1234.0 are always one person, since two would each be charged for a part of her rows."""
    return complete(cells, name, categories_of(Texts(cells.columns[name])), "person")


def _usual_spellings(texts: Texts, sites: Categories, people: Categories | None) -> Categories:
    """A site is named as most of its rows spell it. A person's rows count once: their number is private."""
    index, distinct = texts.index, len(texts.distinct)
    if people:
        index = np.unique(people.codes.astype(np.int64) * distinct + index) % distinct
    counts = zip(np.bincount(index, minlength=distinct), texts.distinct.to_pylist(), strict=True)
    spellings = [text for _, text in sorted(counts)]
    usual = dict(zip(keys_of(spellings), spellings, strict=True))
    return replace(sites, names=[usual[key] for key in sites.keys])


def read_sites(
    cells: Cells, column: str | None, options: DataOptions, people: Categories | None = None
) -> Categories | None:
    if column:
        texts = Texts(
            cells.columns[column], ColumnFacts(replace=options.facts_of_column(column).replace)
        )
        found = categories_of(texts, values=[*_SITE_NAMES, *keys_of(options.sites)])
        sites = _usual_spellings(texts, complete(cells, column, found, "site"), people)
    elif cells.sources[0].site is not None:
        names = [str(source.site) for source in cells.sources]
        if len(set(keys_of(names))) < len(names):
            files = ", ".join(map(str, cells.sources))
            raise Refusal(
                f"Two of these are for the same site: {files}. Leave one out with --ignore-file."
            )
        rows = np.diff([*cells.starts, len(cells)])
        sites = Categories(
            np.repeat(np.arange(len(names), dtype=np.int32), rows), names, keys_of(names)
        )
    else:
        return None
    if not options.sites:
        return sites
    listed = dict(zip(keys_of(options.sites), options.sites, strict=True))
    for key, name in zip(sites.keys, sites.names, strict=True):
        if key not in listed:
            raise Refusal(f"The data has the site {name!r}, which --sites does not list.")
    return replace(sites, names=[listed[key] for key in sites.keys])


def _unnamed_columns(cells: Cells, names: list[str]) -> Iterator[Inference]:
    """A column without a name is there only because some cells are."""
    last = list(cells.columns)[-1] if any(e.facts.no_header for e in cells.sources) else None
    for name in (name for name in names if re.fullmatch(r"column \d+", name) or name == last):
        filled = np.flatnonzero(~is_blank(cells.columns[name]))
        problem = (
            "is one of too few cells in a column without a name. Remove it, or name the column."
        )
        yield Inference(filled, str(cells.refuse(int(filled[0]), name, problem)))


def _allow_lacking(
    reader: ColumnReader, names: list[str], facts: dict[str, ColumnFacts], kept: set[str]
) -> None:
    """A column that a site lacks is missing there, unless the model could not tell or it has another name."""
    cells, used = reader.cells, set(names)
    for name in names:
        lacking = [source for source in cells.sources if name in source.lacks]
        if not lacking:
            continue
        having = [(source, rows) for source, rows in cells.parts if name not in source.lacks]
        absence = f"There is no column {name!r} in {lacking[0]}, though {having[0][0]} has it."
        known = facts.get(name)
        if known and known.range and not known.missing:
            raise Refusal(
                f"{absence} Its declared range does not allow for missing values. Give missing = true"
                " beside the range, or leave the column out with --drop."
            )
        if not known and name not in kept:
            remedy = (
                "Leave it out with --drop, or give --keep to have it missing where it is lacking."
            )
            in_its_place = having[0][0].lacks - lacking[0].lacks
            if aliases := sorted(in_its_place & (used - facts.keys() - kept)):
                raise Refusal(
                    f"{absence} It may be named {aliases[0]!r} there. If so, rename it. {remedy}"
                )
            rows = np.concatenate([np.arange(each.start, each.stop) for _, each in having])
            doubt = (
                f"{absence} So few have it that the model's shape would give them away. {remedy}"
            )
            reader.inferences.append(Inference(rows, doubt))
        others = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        reader.notes.append(
            Note(f"It is not in {lacking[0]}{others}, and so is missing there.", name)
        )


def _is_prose(column: Categories) -> bool:
    words = [len(key.split()) for key in column.keys[:200]]
    return (
        len(column.keys) > max(_MOST_PHRASES, len(column.codes) / 20)
        and median(words) >= _WORDS_OF_PROSE
    )


def _group(
    reader: ColumnReader, name: str, facts: ColumnFacts, feature: Column | Prose | None
) -> Categories:
    """Its values are published, so each must be declared or be borne out by enough units."""
    if isinstance(feature, Numbers) and feature.kind == "yes/no":
        return Categories(
            np.nan_to_num(feature.values, nan=-1).astype(np.int32), ["no", "yes"], ["no", "yes"]
        )
    group = reader.categories(name, reader.texts(name, facts), facts)
    if len(group.keys) > MOST_GROUP_VALUES:
        raise Refusal(
            f"--group takes a column of at most {MOST_GROUP_VALUES} values, and {name!r} has"
            f" {len(group.keys):,}. Add a column with a few bands of it."
        )
    if facts.categories:
        return group
    for code in range(len(group.keys)):
        rows = np.flatnonzero(group.codes == code)
        problem = (
            "is a group of too few to be named in the report. List every value that could occur as"
            f' categories under [columns."{name}"] in the study file, or `replace` it with another.'
        )
        reader.inferences.append(
            Inference(rows, str(reader.cells.refuse(int(rows[0]), name, problem)))
        )
    return group


def _features(
    reader: ColumnReader, names: list[str], facts: dict[str, ColumnFacts], kept: set[str]
) -> dict[str, Column | Prose]:
    cells, columns = reader.cells, dict[str, Column | Prose]()
    for name in names:
        known = facts.get(name, ColumnFacts())
        if known.kind == "text":
            columns[name] = reader.prose(name, known)
            continue
        column = reader.read(name, known)
        if isinstance(column, Categories) and not known.kind and _is_prose(column):
            raise Refusal(
                f"The column {name!r} seems to hold free text. Use it with --text, leave it out with"
                ' --drop, or give it kind = "category" in the study file.'
            )
        if isinstance(column, Categories) and known.range:
            raise Refusal(
                f"The study file gives a range for {name!r}, which holds no numbers or dates."
            )
        is_vouched_for = name in kept or known.range or known.categories
        if not is_vouched_for and (reason := identifier_reason(name, column, cells.columns[name])):
            remedy = "Leave it out with --drop, protect each person's rows together with --person-column,"
            if repeating := people_with_several_rows(cells, [name]):
                remedy = (
                    f"{repeating[1]} Protect people with --person-column, leave it out with --drop,"
                )
            raise Refusal(
                f"The column {name!r} looks like an identifier: {reason}. {remedy} or use it with --keep."
            )
        columns[name] = column
    return columns


def rows_with(column: Column, name: str, value: str) -> NDArray[np.bool_]:
    if isinstance(column, Categories):
        (key,) = keys_of([value], verbatim=column.verbatim)
        return np.asarray(column.codes == (column.keys.index(key) if key in column.keys else -2))
    one_cell = Cells(
        {name: pa.chunked_array([[value]])}, np.ones(1, np.int64), (Source("the property"),)
    )
    wanted = ColumnReader(one_cell).read(name, ColumnFacts(kind=column.kind))
    assert not isinstance(wanted, Categories)
    return np.asarray(column.values == wanted.values[0])


def dataset_of(
    cells: Cells, options: DataOptions, facts: dict[str, ColumnFacts] | None = None
) -> Dataset:
    """`facts` are a built-in table's constants; the study's own come on top."""
    known = {cells.find(name): each for name, each in ((facts or {}) | options.columns).items()}
    for name in map(cells.find, options.text):
        known[name] = replace(known.get(name, ColumnFacts()), kind="text")
    label = label_column(cells, options)
    site, person, event = (name and cells.find(name) for name in options.roles[1:])
    if both := [name for name in (label, event) if name is not None and name in (site, person)]:
        raise Refusal(
            f"The label {both[0]!r} cannot also name the site or the person, which are public."
        )
    if label == event:
        raise Refusal(
            "--label is the time and --event says whether it ended in the event: two columns."
        )
    dropped = [
        name for name in map(cells.find, options.drop) if name not in (label, site, person, event)
    ]
    unused, kept = {label, site, person, event, *dropped}, set(map(cells.find, options.keep))
    names = [name for name in cells.columns if name not in unused]
    if not names:
        raise Refusal("No column is left for the model to learn from.")
    reader, label_facts = ColumnReader(cells, options), known.get(label, ColumnFacts())
    labels, targets = read_target(reader, label, options, label_facts)
    people = read_people(cells, person) if person else None
    sites = read_sites(cells, site, options, people)
    if sites and site and not options.sites and site not in kept:
        refuse_near_duplicates(cells, site, sites, "site", "--sites")
    if sites and not (targets or options.classes or label_facts.categories):
        refuse_own_classes(cells, label, labels, sites)
    _allow_lacking(reader, names, known, kept)
    columns = _features(reader, names, known, kept)
    grouping = (name for name in map(cells.find, options.group) if name != site)
    groups = {n: _group(reader, n, known.get(n, ColumnFacts()), columns.get(n)) for n in grouping}

    # Only the text of unused columns and of those under --keep stays, to be read on demand.
    spare = {
        name: each if name in unused or name in kept else pa.chunked_array([], pa.string())
        for name, each in cells.columns.items()
    }
    rest = replace(cells, columns=spare)

    def rows_where(name: str, value: str) -> NDArray[np.bool_]:
        name = rest.find(name)
        column = columns.get(name) or (sites if name == site else None)
        if isinstance(column, Prose):
            raise Refusal(f"The column {name!r} is free text, and has no groups.")
        return rows_with(column or categories_of(Texts(rest.columns[name])), name, value)

    roles = {label: "label", site: "site", person: "person", event: "event"} | dict.fromkeys(
        dropped, "dropped"
    )
    return Dataset(
        labels=labels,
        columns=columns,
        targets=targets,
        event_name=event,
        groups=groups,
        facts={name: each for name, each in known.items() if name in columns or name == label},
        sites=sites,
        people=people,
        label_name=label,
        roles={name: roles.get(name, "feature") for name in cells.columns},
        inferences=(*_unnamed_columns(cells, names), *reader.inferences),
        notes=(*cells.notes, *reader.notes),
        rows_where=rows_where,
        find_people=lambda: people_with_several_rows(rest, [*dropped, *sorted(kept)]),
        describe_row=rest.describe_row,
    )
