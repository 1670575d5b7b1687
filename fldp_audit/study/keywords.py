"""The options as keyword arguments, typed as a caller may write them, for editors to show."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields
from datetime import date
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, get_args

from fldp_audit.study.options import (
    PARTS,
    ColumnFacts,
    Disclosure,
    FileFacts,
    Mark,
    Observer,
    OptimizerName,
    Order,
    TaskName,
    TrustName,
    UnitName,
)

Function = TypeVar("Function", bound=Callable[..., Any])


class AuditKeywords(TypedDict, total=False):
    attack: str | Sequence[str]
    sensitive: str | Sequence[str]
    active: bool
    observer: Observer | Sequence[Observer]
    property: str | None
    property_low: float
    property_high: float
    thorough: bool
    audit_seconds: float | None
    baselines: bool
    scheduler: str | None


class SiteKeywords(TypedDict, total=False):
    """What a site says of its own data and machine. The rest of a study is the coordinator's."""

    person_column: str | None
    unit: Literal["record"] | None
    keep: str | Sequence[str]
    missing: str | float | Sequence[str | float]
    encoding: str | None
    no_header: bool
    header_row: int | None
    ignore_file: str | Sequence[str]
    sheet: str | None
    decimal: Mark | None
    date_order: Order | None
    latest_date: date | str | None
    device: Literal["cpu", "cuda"]
    audit_seconds: float | None


class PredictionKeywords(TypedDict, total=False):
    missing: str | float | Sequence[str | float]
    decimal: Mark | None
    date_order: Order | None
    latest_date: date | str | None
    no_header: bool
    encoding: str | None
    header_row: int | None
    sheet: str | None
    ignore_file: str | Sequence[str]
    encoder: str | Path | None


class TrainingKeywords(TypedDict, total=False):
    data: Any
    label: str | None
    task: TaskName | None
    event: str | None
    client_column: str | None
    person_column: str | None
    drop: str | Sequence[str]
    keep: str | Sequence[str]
    text: str | Sequence[str]
    encoder: str | Path | None
    image_size: int | None
    image_colour: Literal["grey", "colour"] | None
    group: str | Sequence[str]
    missing: str | float | Sequence[str | float]
    encoding: str | None
    no_header: bool
    header_row: int | None
    ignore_file: str | Sequence[str]
    sheet: str | None
    decimal: Mark | None
    date_order: Order | None
    latest_date: date | str | None
    classes: Sequence[str | int] | None
    sites: Sequence[str | int] | None
    public_data: bool
    columns: Mapping[str, ColumnFacts | Mapping[str, Any]]
    files: Mapping[str, FileFacts | Mapping[str, Any]]

    clients: int | None
    partition: Literal["iid", "dirichlet", "natural"] | None
    dirichlet_alpha: float
    sites_per_person: int | None
    max_records: int | None
    test_share: float
    reserve: int
    seed: int

    model: str | Callable[..., Any] | None
    loss: str | Callable[..., Any] | None
    start_from: str | Path | None
    device: Literal["cpu", "cuda"]
    engine: Literal["fast", "opacus"]

    rounds: int | None
    clients_per_round: int | None
    local_epochs: float | None
    local_steps: int | None
    batch_size: int | None
    learning_rate: float | None
    momentum: float
    optimizer: OptimizerName
    fedprox: float
    server_learning_rate: float | None
    server_momentum: float | None
    server_optimizer: OptimizerName
    average_last: float | None
    centre_inputs: Literal["yes", "no"] | bool | None
    knots: int | None

    epsilon: float | None
    noise_multiplier: float | None
    no_privacy: bool
    stop_at_epsilon: float | None
    delta: float | None
    large_delta: bool
    clip_norm: float | None
    clip_quantile: float | None
    cohort: str | Path | None
    accountant: str
    budget: Literal["whole-run", "per-round"]
    trust: TrustName
    unit: UnitName | None
    colluders: int
    dropouts: int
    dropout_rate: float

    runtime: Literal["simulation", "flower"] | None
    coordinator: str | Path | None
    patience: float

    disclosure: Disclosure | Mapping[str, str]


class StudyKeywords(TrainingKeywords, AuditKeywords, total=False):
    pass


def spelled_out(function: Function) -> Function:
    """Lets `help` and notebooks list the keywords behind `**options: Unpack[...]`, as editors do."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    defaults = {each.name: each.default for part in PARTS for each in fields(part)}
    keywords = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if defaults.get(name, MISSING) is MISSING else defaults[name],
            annotation=kind,
        )
        for name, kind in get_args(options.annotation)[0].__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
    return function
