"""A study: checked options, from keywords and a study file."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from fldp_audit.common import serial
from fldp_audit.common.decoding import decode
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.study.keywords import StudyKeywords, spelled_out
from fldp_audit.study.options import (
    BUILT_IN_DATA,
    PARTS,
    AuditOptions,
    DataOptions,
    Disclosure,
    ModelOptions,
    Part,
    PrivacyOptions,
    RuntimeOptions,
    SplitOptions,
    TrainingOptions,
    choices_of,
    flag,
)

AnyPart = TypeVar("AnyPart", bound=Part)

# Setting one of a group on the command line replaces whichever the study file has.
_ALTERNATIVES = (
    ("epsilon", "noise_multiplier", "no_privacy"),
    ("no_header", "header_row"),
    ("local_epochs", "local_steps"),
)
_KEYS = [*(key for part in PARTS for key in part.names()), "disclosure"]


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _parse(kind: Any, values: Any, place: str = "") -> Any:
    try:
        return serial.parse(kind, values)
    except ValueError as problem:
        raise Refusal(f"Invalid setting {place}{problem}.") from problem


def _checked(part: type[AnyPart], given: dict[str, Any]) -> AnyPart:
    values = {}
    for option in (each for each in fields(part) if each.name in given):
        value = given[option.name]
        if isinstance(value, bool) and choices_of(option) == ("yes", "no"):
            value = "yes" if value else "no"
        if isinstance(value, Path) and option.name != "data":
            value = str(value)
        if isinstance(value, bool) and not isinstance(option.default, bool):
            raise Refusal(f"{option.name} cannot be true or false.")
        values[option.name] = (
            (value,) if option.default == () and isinstance(value, str | float | int) else value
        )
    checked: AnyPart = _parse(part, values)
    for option in (each for each in part.flags() if each.name in given):
        value, within = getattr(checked, option.name), option.metadata["within"]
        if within and not within[0] <= value <= within[1]:
            raise Refusal(
                f"{flag(option.name)} must be from {within[0]:g} to {within[1]:g}, not {value}."
            )
    return checked


class Study:
    """The options of a run, by concern. An option that is None counts as not given.

    >>> study = Study(data="heart", epsilon=3, trust="local")
    >>> study.privacy.trust, study.privacy.budget, list(study.given)
    ('local', 'whole-run', ['data', 'epsilon', 'trust'])
    """

    @spelled_out
    def __init__(self, **options: Unpack[StudyKeywords]) -> None:
        if others := options.keys() - set(_KEYS):
            raise unknown("key", min(others), _KEYS)
        given = {key: value for key, value in options.items() if value is not None}
        for group in _ALTERNATIVES:
            if len(clashing := [name for name in group if _is_set(given.get(name))]) > 1:
                raise Refusal(f"Give only one of {' and '.join(map(flag, clashing))}.")
        self.data = _checked(DataOptions, given)
        self.split = _checked(SplitOptions, given)
        self.model = _checked(ModelOptions, given)
        self.training = _checked(TrainingOptions, given)
        self.privacy = _checked(PrivacyOptions, given)
        self.runtime = _checked(RuntimeOptions, given)
        self.audit = _checked(AuditOptions, given)
        self.disclosure: Disclosure = _parse(Disclosure, given.get("disclosure", {}), "disclosure.")
        # What the user set, even to its default value.
        self.given = {key: value for key, value in self.settings().items() if key in given}

    def __repr__(self) -> str:
        return f"Study({', '.join(f'{key}={value!r}' for key, value in self.given.items())})"

    def settings(self) -> dict[str, Any]:
        """Every option, given or not."""
        parts = (
            self.data,
            self.split,
            self.model,
            self.training,
            self.privacy,
            self.runtime,
            self.audit,
        )
        values = {key: getattr(part, key) for part in parts for key in part.names()}
        return values | {"disclosure": self.disclosure}

    @classmethod
    def of(cls, source: "Study | str | Path | None", options: Mapping[str, Any]) -> Self:
        """Another study, a study file or nothing, with `options` on top.

        Setting one way to choose privacy or local work clears the others.
        """
        if isinstance(source, Study):
            below = source.given
        else:
            below = {} if source is None else _read_toml(Path(source))
        for group in _ALTERNATIVES:
            if any(_is_set(options.get(name)) for name in group):
                below = {key: value for key, value in below.items() if key not in group}
        return cls(**{**below, **options})


def _read_toml(path: Path) -> dict[str, Any]:
    """Paths in it are relative to the file."""
    try:
        values = tomllib.loads(decode(path.read_bytes(), path.name, "Save it as UTF-8."))
    except (OSError, tomllib.TOMLDecodeError) as problem:
        has_backslash = re.search(r"Unescaped|hex value", str(problem))
        hint = ". Write a Windows path with / or in 'single quotes'." if has_backslash else ""
        raise Refusal(f"The study file {path} cannot be read: {problem}{hint}") from problem
    values = {key.replace("-", "_"): value for key, value in values.items()}
    if isinstance(values.get("data"), str) and values["data"] not in BUILT_IN_DATA:
        values["data"] = str(path.parent / Path(values["data"]).expanduser())
    for name in values.keys() & {"model", "loss", "start_from", "cohort", "coordinator", "encoder"}:
        value = values[name]
        if isinstance(value, str) and (
            ":" in value
            or name in ("start_from", "cohort", "coordinator")
            or (name == "encoder" and (path.parent / value).is_dir())
        ):
            values[name] = str(path.parent / value)
    return values
