"""Dates in their common spellings, as days from 1970. The time of day is ignored."""

import re
from datetime import date, timedelta
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fldp_audit.study import Order

_TIME = r"[T ,:]+\d{1,2}:\d{2}(:\d{2}([.,]\d+)?)?\s*([AaPp]\.?[Mm]\.?)?\s*(Z|UTC|GMT|[+-]\d{2}:?\d{0,2})?$"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_SHAPES = "|".join(
    [
        r"([a-z]+,? )?(\d{1,4}|[a-z]{3,9})(st|nd|rd|th)?[-/., ]+"
        r"(\d{1,2}|[a-z]{3,9})(st|nd|rd|th)?[-/., ]+\d{1,4}\.?",
        r"\d{1,2}[a-z]{3}\d{2,4}",  # SAS and Stata
        r"\d{4}[年년] ?\d{1,2}[月월] ?\d{1,2}[日일]",
    ]
)
_EPOCH = date(1970, 1, 1)


def days_of(day: date) -> int:
    return (day - _EPOCH).days


def date_of(days: float) -> date:
    return _EPOCH + timedelta(int(days))


def _read(text: str, order: Order, latest: date) -> float:
    numbers = re.findall(r"\d+", text)
    words = [word[:3] for word in re.findall(r"[a-z]{3,}", text.lower()) if word[:3] in _MONTHS]
    if len(numbers) + len(words) != 3 or len(words) > 1:
        return np.nan
    year_first = len(numbers[0]) == 4
    digits = numbers.pop(0 if year_first else -1)
    if words:
        month, day = _MONTHS.index(words[0]) + 1, int(numbers[0])
    elif year_first or order == "month-first":
        month, day = map(int, numbers)
    else:
        day, month = map(int, numbers)
    year = int(digits)
    if len(digits) == 2:
        year += latest.year // 100 * 100
        if (year, month, day) > (latest.year, latest.month, latest.day):
            year -= 100
    try:
        return days_of(date(year, month, day)) if len(digits) in (2, 4) else np.nan
    except ValueError:
        return np.nan


class DateTexts:
    """The distinct texts of a column, read as dates in each order of day and month.

    A year of two digits is the last one that puts its date on or before `latest`.
    """

    def __init__(self, texts: pa.Array, latest: date, *, compact: bool = False) -> None:
        days = pc.replace_substring_regex(texts, _TIME, "")
        if compact:  # 20240131 is a date only if the column is declared to hold dates
            days = pc.replace_substring_regex(days, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
        fits = pc.match_substring_regex(days, f"(?i)^({_SHAPES})$")
        encoded = pc.if_else(fits, days, "").dictionary_encode()
        distinct, index = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
        self.readings: dict[Order, NDArray[np.float64]] = {  # NaN where the text is no date
            order: np.array([_read(text, order, latest) for text in distinct], float)[index]
            for order in get_args(Order)
        }
        self.is_date = ~np.isnan(np.fmax(*self.readings.values()))
        self.is_dotted = np.asarray(pc.match_substring(days, "."))
        self.has_short_year = self.is_date & ~np.asarray(pc.match_substring_regex(days, r"\d{4}"))
