"""Everything that a user may choose. Each field is a command-line option and a study-file key."""

import math
import tomllib
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal, unknown

Trust = Literal["local", "distributed", "central"]
Unit = Literal["record", "person", "client"]
Observer = Literal["server", "client", "public"]
OBSERVERS: tuple[Observer, ...] = get_args(Observer)

BUILT_IN_DATA = ("breast-cancer", "digits", "heart", "mnist", "femnist", "acute", "adult")
MAX_CLIENTS = 10_000
MAX_ROUNDS = 100_000

# Setting one of a group on the command line replaces whichever the study file has.
_ALTERNATIVES = ("epsilon", "noise_multiplier", "no_privacy"), ("local_epochs", "local_steps")
_POSITIVE = 1e-12, 1e12
_FRACTION = 0, 0.999


class _Closed:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True}


@dataclass(frozen=True)
class ColumnFacts(_Closed):
    """What is known about a column without looking at the private rows."""

    kind: Literal["number", "category", "yes/no", "date"] | None = None
    range: tuple[Any, Any] | None = None  # numbers or dates; values outside are clipped
    categories: tuple[str, ...] | None = None
    missing: bool = False  # with a range: give the model a flag for a missing value


@dataclass(frozen=True)
class Disclosure(_Closed):
    """What a report should say that only the user knows."""

    title: str | None = None
    organisation: str | None = None
    contact: str | None = None
    sector: str | None = None
    region: str | None = None
    purpose: str | None = None
    data_source: str | None = None
    recipients: str | None = None
    justification: str | None = None
    tuning: str | None = None
    earlier_releases: str | None = None
    security: str | None = None


def _option(
    group: str, help: str, default: Any = None, *, within: Any = None, value: str = ""
) -> Any:
    return field(
        default=default, metadata={"group": group, "help": help, "within": within, "value": value}
    )


@dataclass(frozen=True, kw_only=True)
class Study(_Closed):
    """A field that is left at None gets its value from a rule; docs/training.md has them.

    In Python, `data` may also be a data frame, a pair of arrays or a PyTorch data set, and `model`
    a function `factory(input_shape, n_classes)`.
    """

    data: Any = _option("Data", f"A path, or one of {', '.join(BUILT_IN_DATA)}.", value="NAME|PATH")
    label: str | None = _option("Data", "The column to predict.", value="COLUMN")
    client_column: str | None = _option(
        "Data", "The column that names each row's site.", value="COLUMN"
    )
    person_column: str | None = _option(
        "Data", "The column that says whose row it is.", value="COLUMN"
    )
    drop: tuple[str, ...] = _option("Data", "Keep a column from the model.", (), value="COLUMN")
    keep: tuple[str, ...] = _option(
        "Data", "Use a column although it looks like an identifier.", (), value="COLUMN"
    )
    sheet: str | None = _option("Data", "The sheet of a workbook that has several.", value="NAME")
    decimal: Literal["point", "comma"] | None = _option(
        "Data", "The decimal mark, where 1,234 is ambiguous."
    )
    date_order: Literal["day-first", "month-first"] | None = _option(
        "Data", "How to read 01/02/2024."
    )
    max_records: int | None = _option(
        "Data",
        "Train on at most this many rows, or with --person-column people.",
        within=(1, 10**10),
    )
    test_share: float = _option("Data", "The share of rows held out.", 0.2, within=(0.001, 0.9))
    reserve: int = _option(
        "Data",
        "Where the data has its own test set: the most rows to set aside as non-members.",
        2000,
        within=(0, 10**9),
    )

    clients: int | None = _option("Federation", "The number of clients.", within=(1, MAX_CLIENTS))
    partition: Literal["iid", "dirichlet", "natural"] | None = _option(
        "Federation", "How rows are dealt to clients. Natural where the data has sites."
    )
    dirichlet_alpha: float = _option(
        "Federation", "Smaller makes clients' labels differ more.", 0.5, within=(1e-3, 1e6)
    )
    rounds: int | None = _option("Federation", "The number of rounds.", within=(1, MAX_ROUNDS))
    clients_per_round: int | None = _option(
        "Federation", "Sample this many clients a round.", within=(1, MAX_CLIENTS)
    )
    server_learning_rate: float | None = _option(
        "Federation", "Scales the averaged update.", within=_POSITIVE
    )

    model: Any = _option(
        "Training", "logreg, mlp, cnn, small-cnn or FILE.py:FACTORY.", value="MODEL"
    )
    local_epochs: float | None = _option(
        "Training", "Passes over a client's data a round.", within=(1e-6, 1e6)
    )
    local_steps: int | None = _option(
        "Training", "Steps a round, in place of epochs.", within=(1, 10**7)
    )
    batch_size: int | None = _option(
        "Training", "The expected size of a Poisson batch.", within=(1, 10**10)
    )
    learning_rate: float | None = _option(
        "Training", "The clients' learning rate.", within=_POSITIVE
    )
    momentum: float = _option("Training", "The clients' momentum.", 0.0, within=_FRACTION)
    seed: int = _option(
        "Training",
        "Sets the split and the initial weights, never the noise.",
        0,
        within=(0, 2**63 - 1),
    )
    device: Literal["cpu", "cuda"] = _option("Training", "Where to train.", "cpu")
    engine: Literal["fast", "opacus"] = _option(
        "Training", "Opacus is the slower reference.", "fast"
    )

    epsilon: float | None = _option(
        "Privacy", "The budget; the noise is calibrated to it.", within=(1e-6, 1e6)
    )
    noise_multiplier: float | None = _option(
        "Privacy", "Fixed noise, in clip norms.", within=(0, 1e6)
    )
    no_privacy: bool = _option("Privacy", "Train without clipping or noise.", False)
    stop_at_epsilon: float | None = _option(
        "Privacy", "With fixed noise: stop before this is exceeded.", within=(1e-6, 1e6)
    )
    delta: float | None = _option(
        "Privacy", "1e-5 by default, or less for large data.", within=(1e-20, 0.999)
    )
    clip_norm: float | None = _option(
        "Privacy", "The most that one unit can contribute to a step.", within=(1e-9, 1e9)
    )
    accountant: str = _option(
        "Privacy", "basic, advanced, rdp, prv, prv-microsoft or a plug-in.", "prv", value="NAME"
    )
    budget: Literal["whole-run", "per-round"] = _option(
        "Privacy", "Compose all rounds, or split evenly.", "whole-run"
    )
    trust: Trust = _option("Privacy", "Who adds the noise.", "local")
    unit: Unit | None = _option(
        "Privacy", "What is protected: a record, or with --person-column a person."
    )
    colluders: int = _option(
        "Privacy", "How many curious clients pool what they see.", 1, within=(1, MAX_CLIENTS)
    )
    dropouts: int = _option(
        "Privacy",
        "Distributed: how many clients may drop out of a round.",
        0,
        within=(0, MAX_CLIENTS),
    )
    dropout_rate: float = _option(
        "Privacy", "Distributed: each client's chance to drop out.", 0.0, within=_FRACTION
    )

    attack: tuple[str, ...] = _option(
        "Audit", "A family (canary, membership, property) or one attack.", (), value="NAME"
    )
    observer: tuple[Observer, ...] = _option(
        "Audit", "Whose view to attack from. All by default.", ()
    )
    property: str | None = _option(
        "Audit", "The group whose share is inferred.", value="COLUMN=VALUE"
    )
    property_low: float = _option(
        "Audit", "The group's share in a client with few of it.", 0.2, within=(0, 1)
    )
    property_high: float = _option("Audit", "Its share in a client with many.", 0.5, within=(0, 1))
    thorough: bool = _option("Audit", "Spend up to ten minutes on a tighter audit.", False)
    audit_seconds: float | None = _option(
        "Audit", "About how long the audit may take.", within=(0.1, 1e6)
    )
    baselines: bool = _option(
        "Audit", "Train the comparison models even where that is slow.", False
    )
    scheduler: str | None = _option(
        "Audit", "Spread the work over this Dask cluster.", value="ADDRESS"
    )

    classes: tuple[str, ...] | None = None
    columns: dict[str, ColumnFacts] = field(default_factory=dict)
    disclosure: Disclosure = Disclosure()

    @classmethod
    def options(cls) -> list[Field[Any]]:
        return [each for each in fields(cls) if each.metadata]

    @staticmethod
    def choices(option: Field[Any]) -> tuple[str, ...]:
        kinds = option.type, *get_args(option.type)
        return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())

    @classmethod
    def names_in(cls, group: str) -> list[str]:
        return [each.name for each in cls.options() if each.metadata["group"] == group]

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """A study from keys and values, with types and ranges checked."""
        names = {each.name: each for each in fields(cls)}
        values = {key.replace("-", "_"): value for key, value in values.items()}
        for key, value in values.items():
            if key not in names:
                raise unknown("key", key, names)
            if names[key].default == () and isinstance(value, str):
                values[key] = (value,)
            if isinstance(value, bool) and not isinstance(names[key].default, bool):
                raise Refusal(f"{key} cannot be true or false.")
        try:
            study = serial.parse(cls, values)
        except ValueError as problem:
            raise Refusal(f"Invalid setting {problem}.") from problem
        for option in cls.options():
            value, (low, high) = getattr(study, option.name), option.metadata["within"] or (0, 0)
            if high and value is not None and (math.isnan(value) or not low <= value <= high):
                raise Refusal(f"{flag(option.name)} must be from {low:g} to {high:g}, not {value}.")
        for group in _ALTERNATIVES:
            if len(given := study.given(*group)) > 1:
                raise Refusal(f"Give only one of {' and '.join(map(flag, given))}.")
        return study

    @classmethod
    def read(cls, path: str | Path | None, **overrides: Any) -> Self:
        """The study in a TOML file, in which paths are relative to the file. `overrides` win."""
        return cls._overridden({} if path is None else _read_toml(Path(path)), overrides)

    def changed(self, **overrides: Any) -> Self:
        """A checked copy. Setting one way to choose privacy or local work clears the others."""
        return self._overridden(vars(self), overrides)

    @classmethod
    def _overridden(cls, values: dict[str, Any], overrides: dict[str, Any]) -> Self:
        for group in _ALTERNATIVES:
            if any(_is_set(overrides.get(name)) for name in group):
                values = {key: value for key, value in values.items() if key not in group}
        return cls.of(values | overrides)

    def given(self, *names: str) -> list[str]:
        return [name for name in names if _is_set(getattr(self, name))]


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as problem:
        raise Refusal(f"The study file {path} cannot be read: {problem}") from problem
    values = {key.replace("-", "_"): value for key, value in values.items()}
    if isinstance(values.get("data"), str) and values["data"] not in BUILT_IN_DATA:
        values["data"] = str(path.parent / Path(values["data"]).expanduser())
    if isinstance(values.get("model"), str) and ":" in values["model"]:
        values["model"] = str(path.parent / values["model"])
    return values
