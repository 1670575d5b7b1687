"""Dates in their common spellings, as days from 1970. The time of day is ignored."""

import re
from datetime import date
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Order = Literal["day-first", "month-first"]

_TIME = r"[T ,]+\d{1,2}:\d{2}(:\d{2}([.,]\d+)?)?\s*([AaPp]\.?[Mm]\.?)?\s*(Z|UTC|GMT|[+-]\d{2}:?\d{0,2})?$"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_SHAPE = (
    r"(?i)^([a-z]+,? )?(\d{1,4}|[a-z]{3,9})(st|nd|rd|th)?[-/.,"
    r" ]+(\d{1,2}|[a-z]{3,9})(st|nd|rd|th)?[-/., ]+\d{1,4}\.?$"
)
_EPOCH = date(1970, 1, 1).toordinal()


def days_of(day: date) -> int:
    return day.toordinal() - _EPOCH


def _read(text: str, order: Order) -> float:
    numbers = re.findall(r"\d+", text)
    words = [word[:3] for word in re.findall(r"[a-z]{3,}", text.lower()) if word[:3] in _MONTHS]
    if len(numbers) + len(words) != 3 or len(words) > 1:
        return np.nan
    year_first = len(numbers[0]) == 4
    year = numbers.pop(0 if year_first else -1)
    if words:
        month, day = _MONTHS.index(words[0]) + 1, int(numbers[0])
    elif year_first or (order == "month-first" and "." not in text):  # dots always go day first
        month, day = map(int, numbers)
    else:
        day, month = map(int, numbers)
    century = {2: 1900 if int(year) >= 69 else 2000, 4: 0}.get(len(year))
    try:
        return np.nan if century is None else days_of(date(century + int(year), month, day))
    except ValueError:
        return np.nan


class DateTexts:
    """The distinct texts of a column, read as dates in each order of day and month."""

    def __init__(self, texts: pa.Array) -> None:
        days = pc.replace_substring_regex(texts, _TIME, "")
        self._days = pc.if_else(
            pc.match_substring_regex(days, _SHAPE), days, ""
        ).dictionary_encode()

    def values(self, order: Order) -> NDArray[np.float64]:
        """NaN where the text is no date."""
        distinct = np.array(
            [_read(text, order) for text in self._days.dictionary.to_pylist()], float
        )
        return np.asarray(distinct[np.asarray(self._days.indices)])
