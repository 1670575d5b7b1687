"""The column to predict, as classes."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import MAX_CLASSES, Categories, Inference, Note
from fldp_audit.data.tables.categories import ANSWERS, YES_NO_PAIRS, mixes_letters
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.spellings import near_duplicates
from fldp_audit.data.tables.texts import ERRORS
from fldp_audit.study import ColumnFacts, DataOptions, name_key

_LABEL_NAMES = "label", "target", "class"
_OTHER_PAIRS = (
    ("-", "+"),
    ("neg", "pos"),
    ("negative", "positive"),
    ("nein", "ja"),
    ("non", "oui"),
    ("falsch", "wahr"),
    ("faux", "vrai"),
)


def _remedy(role: str = "class", option: str = "--classes") -> str:
    return (
        "If they are one, mend the cells, or give `replace` for the column in the study file. If"
        f" not, declare every {role} with {option}."
    )


def label_column(cells: Cells, options: DataOptions) -> str:
    if options.label:
        return cells.find(options.label)
    usual = [name for name in cells.columns if name_key(name) in _LABEL_NAMES]
    if len(usual) != 1:
        names = ", ".join(list(cells.columns)[:60])
        raise Refusal(f"Say which column to predict with --label. The columns are: {names}.")
    return usual[0]


def complete(
    cells: Cells, name: str, values: Categories, role: str, remedy: str = ""
) -> Categories:
    if (missing := values.codes < 0).any():
        row = int(missing.argmax())
        if name in cells.source_of(row).lacks:
            raise Refusal(f"There is no column {name!r} in {cells.source_of(row)}, for the {role}.")
        count = f" ({missing.sum():,} rows have none)" if missing.sum() > 1 else ""
        raise cells.refuse(row, name, f"is no {role}{count}. Fill it in or remove the row{remedy}.")
    return values


def refuse_near_duplicates(
    cells: Cells, name: str, values: Categories, role: str, option: str
) -> None:
    if pair := next(near_duplicates(values), None):
        rare, common = pair
        problem = f"is nearly the {role} {values.names[common]!r}. {_remedy(role, option)}"
        raise cells.refuse(int((values.codes == rare).argmax()), name, problem)


def refuse_own_classes(cells: Cells, name: str, labels: Categories, sites: Categories) -> None:
    """A site with several classes, none of which any other has, has its own words for them."""
    pairs = np.unique(sites.codes.astype(np.int64) * len(labels.keys) + labels.codes)
    site_of, class_of = np.divmod(pairs, len(labels.keys))
    shared = np.bincount(site_of, np.bincount(class_of)[class_of] > 1)
    apart = np.flatnonzero((shared == 0) & (np.bincount(site_of) > 1))
    # Experiments deal numbered classes apart on purpose.
    if len(sites.keys) > 1 and len(apart) and not all(map(str.isdigit, labels.keys)):
        problem = (
            f"is a class of the site {sites.names[apart[-1]]!r}, which shares none with the others. It"
            f" may have its own words for theirs. {_remedy()}"
        )
        raise cells.refuse(int((sites.codes == apart[-1]).argmax()), name, problem)


def _as_yes_and_no(reader: ColumnReader, name: str, labels: Categories) -> Categories:
    """Where yes and no are spelled in several ways, such as Y and 1."""
    keys, cells = set(labels.keys), reader.cells
    answers = {
        key: value for pair in (*YES_NO_PAIRS, *_OTHER_PAIRS) for value, key in enumerate(pair)
    }
    if len(keys) < 3 or not keys <= answers.keys():
        return labels
    are_whole = [keys >= set(pair) for pair in (*YES_NO_PAIRS, *_OTHER_PAIRS) if keys & set(pair)]
    if mixes_letters(keys) or not (any if keys <= ANSWERS.keys() else all)(are_whole):
        raise _two_vocabularies(cells, name, labels, len(keys) - 1)
    # Without these rows the table would have two classes, and be named after them.
    for pair in combinations(range(len(keys)), 2):
        rows = np.flatnonzero(~np.isin(labels.codes, pair))
        problem = "is one of too few labels in another spelling. Mend it, or declare two --classes."
        reader.inferences.append(Inference(rows, str(cells.refuse(int(rows[0]), name, problem))))
    reader.notes.append(Note(f"{', '.join(labels.names)} are read as no and yes.", name))
    codes = np.array([answers[key] for key in labels.keys], np.int32)[labels.codes]
    return Categories(codes, ["no", "yes"], ["no", "yes"])


def _two_vocabularies(cells: Cells, name: str, labels: Categories, code: int) -> Refusal:
    others = ", ".join([each for each in labels.names if each != labels.names[code]][:8])
    problem = f"may be another spelling of one of {others}. {_remedy()}"
    return cells.refuse(int((labels.codes == code).argmax()), name, problem)


def _refuse_short_forms(cells: Cells, name: str, labels: Categories) -> None:
    """Such as 0 and 1 beside dead and alive, or M and B beside malignant and benign."""
    words = [key for key in labels.keys if key[:1].isalpha()]
    short = [
        key
        for key in words
        if " " not in key and any(w[: len(key)] == key and len(w) > len(key) + 2 for w in words)
    ]
    if set(labels.keys) - set(words) == {"0", "1"} and len(words) == 2:
        short = ["0", "1"]
    if len(short) > 1 and 2 * len(short) >= len(labels.keys) - 1:
        raise _two_vocabularies(cells, name, labels, labels.keys.index(short[0]))


def read_labels(
    reader: ColumnReader, name: str, facts: ColumnFacts, classes: tuple[str, ...]
) -> Categories:
    cells, facts = reader.cells, replace(facts, categories=classes or facts.categories)
    if not facts.categories:
        facts = replace(facts, missing_values=(*facts.missing_values, *ERRORS))
    texts = reader.texts(name, facts)
    found = reader.categories(name, texts, facts)
    if not facts.categories and len(found.keys) <= MAX_CLASSES:
        found = replace(found, spellings=(texts.index, texts.distinct.to_pylist()))
    labels = complete(cells, name, found, "label", ", or declare it as a class with --classes")
    if not facts.categories and len(labels.keys) <= MAX_CLASSES:
        labels = _as_yes_and_no(reader, name, labels)
        _refuse_short_forms(cells, name, labels)
        refuse_near_duplicates(cells, name, labels, "class", "--classes")
    if not 2 <= len(labels.keys) <= MAX_CLASSES:
        raise Refusal(
            f"The label {name!r} has {len(labels.keys):,} different values; it needs 2 to"
            f" {MAX_CLASSES:,}."
        )
    return labels
