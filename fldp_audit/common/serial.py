"""Dataclasses to and from JSON. An infinite number is the string "inf"."""

import json
import math
from dataclasses import Field, field, fields, is_dataclass
from datetime import date
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

Kind = TypeVar("Kind")


def tag(name: str) -> Any:
    """The field by which a stored value says which of several types it has."""
    return field(default=name, kw_only=True, repr=False)


def added(default: Any) -> Any:
    """A field that a later format brought. It is stored only where it differs from `default`.

    So what an earlier format stored is written back as it was, and keeps its hashes.
    """
    return field(default=default, kw_only=True, repr=False, metadata={"added": True})


def _stored_fields(value: Any) -> list[Field[Any]]:
    return [
        e for e in fields(value) if "added" not in e.metadata or getattr(value, e.name) != e.default
    ]


def has_additions(value: Any) -> bool:
    return any("added" in each.metadata for each in _stored_fields(value))


def plain(value: Any) -> Any:
    """`value` as dictionaries, lists, strings and finite numbers."""
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return value if math.isfinite(value) else str(value)
    if is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in _stored_fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def dumps(value: Any, *, indent: int | None = None) -> str:
    return json.dumps(plain(value), indent=indent, allow_nan=False)


@cache
def adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # slow to import, and the accounting commands do without

    return TypeAdapter(kind)


def parse(kind: type[Kind], value: Any) -> Kind:
    """The inverse of `plain`. Raises `ValueError` with the first thing that does not fit."""
    from pydantic import ValidationError

    try:
        parsed: Kind = adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as failure:
        raise ValueError(_first_problem(failure)) from failure
    return parsed


def loads(kind: type[Kind], text: str | bytes) -> Kind:
    return parse(kind, json.loads(text))


def _first_problem(failure: "ValidationError") -> str:
    problem = failure.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "unexpected_keyword_argument":
        message = "Unknown key"
    return f"{place}: {message}" if place else message
