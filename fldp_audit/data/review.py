"""How each column was read, and what is doubtful about it. It shows real values: for the owner only."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fldp_audit.data.dataset import Categories, Column, Dataset, Note, Numbers, Prose
from fldp_audit.data.tables.dates import date_of
from fldp_audit.data.tables.identifiers import words_of
from fldp_audit.data.tables.spellings import near_duplicates
from fldp_audit.presentation.plain_text import counted

_EXAMPLES = 4
_LONGEST_EXAMPLE = 24
_PAIRS_SHOWN = 3
_ROWS_SEARCHED = 100_000  # for codes that stand for no value
_VALUES_SEARCHED, _NAMES_SEARCHED = 1000, 100  # from a column's start, for the other doubts
# What forms and statistics programs write for no value, such as 9, -99, 777 and 998.
_CODES = sorted(
    {sign * int(digit * n) for sign in (1, -1) for digit in "789" for n in range(1, 6)}
    | {-1, 0, 98, 998}
)
_SERIAL_DAYS = 36_526, 51_136  # the years 2000 to 2039, as a spreadsheet counts days
_COMPACT_DATES = 19_000_101, 21_000_101  # the years 1900 to 2099, written as YYYYMMDD
_MOST_STEPS_OF_A_SCORE = 20  # different values; in a score or a count, 0 is a real one
_ZERO_SHARE = 0.005  # of rows, from which zeros far below all else are no chance
_PERSONS_NAME = re.compile(
    r"((dr|mr|mrs|ms|prof)\.? .+|[^\W\d]{2,}, [^\W\d]+|([^\W\d]\. ?)+[^\W\d]{2,})", re.I
)
_NAMES_A_PERSON = re.compile(
    r"\b((sur|fore|first|last|full)?name|doctor|physician|surgeon|nurse|clinician)\b"
)
_NAMES_A_CODE = re.compile(r"\b(icd\w*|drg|zip|postcode|postal|code|diag\w*)\b")


@dataclass(frozen=True)
class ColumnReview:
    name: str
    role: str  # feature, label, event, site, person or dropped
    kind: str | None = None
    values: str = ""  # a few of them
    missing_share: float | None = None
    doubts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Review:
    columns: list[ColumnReview]
    notes: list[str]  # on whole files

    @property
    def remarks(self) -> list[str]:
        doubts = [f"{column.name}: {doubt}" for column in self.columns for doubt in column.doubts]
        return [*self.notes, *doubts]


def _examples(column: Column | Prose) -> str:
    if isinstance(column, Prose):
        return next((f"{text[: 2 * _LONGEST_EXAMPLE]}…" for text in column.texts if text), "")
    if isinstance(column, Categories):
        counts = np.bincount(column.codes + 1, minlength=len(column.keys) + 1)[1:]
        common = np.argsort(-counts, kind="stable")[:_EXAMPLES]
        shown = ", ".join(column.names[code][:_LONGEST_EXAMPLE] for code in common)
        return shown + (f" and {len(counts) - _EXAMPLES:,} more" if len(counts) > _EXAMPLES else "")
    values = column.values[~np.isnan(column.values)]
    if not len(values):
        return ""
    if column.kind == "yes/no":
        return f"{values.mean():.0%} yes"
    show = date_of if column.kind == "date" else "{:g}".format
    return f"{', '.join(map(str, map(show, values[:2])))}; from {show(values.min())} to {show(values.max())}"


def _lies_apart(code: float, share: float, others: np.ndarray) -> bool:
    """`share` of the rows have the code. `others` are the distinct measurements, ascending."""
    lowest, highest = others[0], others[-1]
    span = highest - lowest
    if code == 0:
        # A measurement such as blood pressure never comes within a tenth of its span of 0.
        is_measurement = len(others) > _MOST_STEPS_OF_A_SCORE
        return bool(is_measurement and lowest > span / 10 and share > _ZERO_SHARE)
    if code < 0 <= lowest and len(others) > 2:
        return True
    # Half the span leaves room for a long tail, and 2 for an unused step of a short scale.
    return bool(max(lowest - code, code - highest) > max(span / 2, 2))


def _suspected_codes(values: np.ndarray) -> list[int]:
    """Usual codes that repeat, and lie apart from the measurements."""
    distinct, counts = np.unique(values[:: len(values) // _ROWS_SEARCHED + 1], return_counts=True)
    is_code = np.isin(distinct, _CODES)
    is_digit = (distinct >= 0) & (distinct < 10)  # 7 may be a real value beside the code 99
    found = []
    for code, count in zip(distinct[is_code], counts[is_code], strict=True):
        others = distinct[~is_code | (is_digit & (distinct != code))]
        if count > 1 and len(others) > 1 and _lies_apart(code, count / counts.sum(), others):
            found.append(int(code))
    return found


def _doubts_of_numbers(name: str, column: Numbers) -> Iterator[str]:
    values = column.values[~np.isnan(column.values)]
    if column.kind != "number" or not len(values):
        return
    for code in _suspected_codes(values):
        yield (
            f"{code} is in {counted(int((values == code).sum()), 'row')}, apart from the other"
            f" values. If it stands for no value, give --missing {code}, or missing_values for this"
            " column alone in the study file."
        )
    if _COMPACT_DATES[0] <= values.min() <= values.max() <= _COMPACT_DATES[1]:
        yield 'These may be dates. If so, give it kind = "date" in the study file.'
    elif values.min() >= _SERIAL_DAYS[0] and values.max() <= _SERIAL_DAYS[1] and np.ptp(values) > 1:
        yield "These may be a spreadsheet's day numbers. If so, every site must write dates that way."
    elif _NAMES_A_CODE.search(words_of(name)) and len(np.unique(values[:_VALUES_SEARCHED])) > 2:
        yield 'Its name suggests codes, not amounts. If so, give it kind = "category" in the study file.'


def _garbled(texts: list[str]) -> Iterator[str]:
    if unusual := [text for text in texts if not text.isascii()][:_VALUES_SEARCHED]:
        from ftfy.badness import is_bad  # slow to import

        if garbled := next(filter(is_bad, unusual), None):
            yield f"{garbled[:40]!r} looks garbled. Check --encoding, and how the file was saved."


def _doubts_of_categories(name: str, column: Categories, role: str) -> Iterator[str]:
    if role == "person":
        return
    yield from _garbled(column.names)
    for rare, common in islice(near_duplicates(column), _PAIRS_SHOWN):
        yield (
            f"{column.names[rare]!r} and {column.names[common]!r} count as two values. If they are"
            " one, give `replace` for the column in the study file."
        )
    if role == "site" and "na" in column.keys:
        yield "NA is read as the name of a site."
    opening = column.names[:_NAMES_SEARCHED]
    are_names = sum(bool(_PERSONS_NAME.fullmatch(each)) for each in opening) > len(opening) / 2
    if role == "feature" and (are_names or _NAMES_A_PERSON.search(words_of(name))):
        yield "These may be names of people. If so, leave the column out with --drop."


def review_column(
    name: str, role: str, column: Column | Prose | None, notes: tuple[Note, ...]
) -> ColumnReview:
    doubts = [*dict.fromkeys(note.text for note in notes if note.column == name), *_garbled([name])]
    if column is None:
        return ColumnReview(name, role, doubts=tuple(doubts))
    if isinstance(column, Prose):
        missing = column.texts.count("") / len(column.texts)
    elif isinstance(column, Categories):
        missing = float((column.codes < 0).mean())
        doubts += _doubts_of_categories(name, column, role)
    else:
        missing = float(np.isnan(column.values).mean())
        doubts += _doubts_of_numbers(name, column)
    if missing == 1:
        doubts.append("It is missing in every row.")
    return ColumnReview(name, role, column.kind, _examples(column), missing, tuple(doubts))


def review(dataset: Dataset, *, seek_people: bool) -> Review:
    """With `seek_people`, it says if a dropped column shows that people have several rows."""
    notes = dataset.notes
    if seek_people and (repeating := dataset.find_people()):
        remedy = (
            "Each row is protected alone. Protect people with --person-column, or confirm that with"
            " --unit record."
        )
        notes += (Note(f"{repeating[1]} {remedy}", repeating[0]),)
    by_role = {
        "label": dataset.targets or dataset.labels,
        "event": dataset.labels,
        "site": dataset.sites,
        "person": dataset.people,
    }
    columns = [
        review_column(name, role, dataset.columns.get(name) or by_role.get(role), notes)
        for name, role in dataset.roles.items()
    ]
    return Review(columns, [note.text for note in notes if note.column is None])
