"""Numbers for people, rounded against us: a claim up, an audited bound down."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def _rounded(value: float | None, digits: int, direction: str) -> str:
    if value is None:
        return "–"
    if math.isinf(value):
        return "∞"
    rounded = Context(digits, direction).create_decimal(Decimal(repr(float(value))))
    return f"{float(rounded):.{max(digits, 7)}g}"


def rounded_up(value: float | None, digits: int = 3) -> str:
    """
    >>> rounded_up(2.9911), rounded_up(3.0), rounded_up(math.inf)
    ('3', '3', '∞')
    """
    return _rounded(value, digits, ROUND_CEILING)


def rounded_down(value: float | None, digits: int = 3) -> str:
    """
    >>> rounded_down(2.9999)
    '2.99'
    """
    return _rounded(value, digits, ROUND_FLOOR)


def percent(share: float | None, *, up: bool = False) -> str:
    """
    >>> percent(0.12341), percent(0.12341, up=True)
    ('12.3%', '12.4%')
    """
    if share is None:
        return "–"
    return f"{math.ceil(share * 1000 - 1e-9) / 1000 if up else share:.1%}"
