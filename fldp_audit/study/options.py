"""The parts of a study. Each option is a command-line flag, a study-file key and a keyword.

An option that is left at None gets its value from a rule; docs/training.md has them.
"""

import unicodedata
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, Literal, get_args, get_origin

TrustName = Literal["local", "distributed", "central"]
UnitName = Literal["record", "person", "client"]
Observer = Literal["server", "client", "public"]
TaskName = Literal["classification", "regression", "survival"]
OptimizerName = Literal["sgd", "adam"]
Mark = Literal["point", "comma"]
Order = Literal["day-first", "month-first"]
OBSERVERS: tuple[Observer, ...] = get_args(Observer)

BUILT_IN_DATA = ("breast-cancer", "digits", "heart", "mnist", "femnist", "acute", "adult")
MAX_CLIENTS = 10_000
MAX_ROUNDS = 100_000

_POSITIVE = 1e-12, 1e12
_FRACTION = 0, 0.999


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_key(name: str) -> str:
    """A column's name as it is compared."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()


def choices_of(option: Field[Any]) -> tuple[str, ...]:
    kinds = option.type, *get_args(option.type)
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def _option(help: str, default: Any = None, *, within: Any = None, metavar: str = "") -> Any:
    return field(default=default, metadata={"help": help, "within": within, "metavar": metavar})


class _Closed:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True}


@dataclass(frozen=True)
class ColumnFacts(_Closed):
    """What is known about a column without looking at the private rows."""

    kind: Literal["number", "category", "yes/no", "date", "text"] | None = None
    range: tuple[Any, Any] | None = None  # numbers or dates; values outside are clipped
    categories: tuple[str, ...] | None = None
    missing: bool = False  # with a range: give the model a flag for a missing value
    missing_values: tuple[str, ...] = ()  # as --missing, for this column alone
    replace: dict[str, str] = field(default_factory=dict)  # a cell's text, and what to read for it
    verbatim: bool | None = None  # of categories: 250 and 250.0 differ, and a dash is a value


@dataclass(frozen=True)
class FileFacts(_Closed):
    """How one file is written, where it differs from the other sites' files."""

    encoding: str | None = None
    no_header: bool | None = None
    header_row: int | None = None
    sheet: str | None = None
    decimal: Mark | None = None
    date_order: Order | None = None
    fill_merged: bool = True  # a merged cell's value stands in every row and column that it covers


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


@dataclass(frozen=True)
class Part(_Closed):
    heading: ClassVar[str]

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls)]

    @classmethod
    def flags(cls) -> list[Field[Any]]:
        """The options that the command line has too. The others are tables in the study file."""
        return [each for each in fields(cls) if each.metadata]


@dataclass(frozen=True, kw_only=True)
class DataOptions(Part):
    """How to read the data. In Python, `data` may be a data frame, arrays or a PyTorch data set."""

    heading = "Data"

    data: Any = _option(f"A path, or one of {', '.join(BUILT_IN_DATA)}.", metavar="NAME|PATH")
    label: str | None = _option("The column to predict.", metavar="COLUMN")
    task: TaskName | None = _option("What the label is. Classes by default.")
    event: str | None = _option(
        "Survival: 1 where the event was seen, 0 if censored.", metavar="COLUMN"
    )
    client_column: str | None = _option("The column that names each row's site.", metavar="COLUMN")
    person_column: str | None = _option("The column that says whose row it is.", metavar="COLUMN")
    drop: tuple[str, ...] = _option("Keep a column from the model.", (), metavar="COLUMN")
    keep: tuple[str, ...] = _option(
        "Use a column as it is read, although it is in doubt.", (), metavar="COLUMN"
    )
    text: tuple[str, ...] = _option("A column of free text.", (), metavar="COLUMN")
    encoder: str | None = _option(
        "For images or text: scattering, hashing, or a pretrained model.", metavar="NAME|PATH"
    )
    image_size: int | None = _option("The side to which image files are resized.", within=(8, 1024))
    image_colour: Literal["grey", "colour"] | None = _option(
        "How to read image files. By default, as they are."
    )
    group: tuple[str, ...] = _option("Break the results down by this column.", (), metavar="COLUMN")
    missing: tuple[str, ...] = _option(
        "A code that stands for no value, such as -9.", (), metavar="VALUE"
    )
    encoding: str | None = _option("The code page of text that is not UTF-8.", metavar="NAME")
    no_header: bool = _option("The first row is data. Columns are then 1, 2 and so on.", False)
    header_row: int | None = _option("The row that names the columns.", within=(1, 100))
    ignore_file: tuple[str, ...] = _option(
        "A file in the data's folder that is no site.", (), metavar="NAME"
    )
    sheet: str | None = _option("The sheet of a workbook that has several.", metavar="NAME")
    decimal: Mark | None = _option("The decimal mark, where 1,234 is ambiguous.")
    date_order: Order | None = _option("How to read 01/02/2024.")
    latest_date: date | None = _option(
        "The last day that a two-digit year may give. Today by default.", metavar="YYYY-MM-DD"
    )
    classes: tuple[str, ...] = _option(
        "Declare a value of the label as public.", (), metavar="VALUE"
    )
    sites: tuple[str, ...] = _option("Declare a site's name as public.", (), metavar="NAME")
    public_data: bool = _option("The rows are no secret, so one report may hold everything.", False)
    columns: dict[str, ColumnFacts] = field(default_factory=dict)
    files: dict[str, FileFacts] = field(default_factory=dict)

    @property
    def roles(self) -> tuple[str | None, ...]:
        return self.label, self.client_column, self.person_column, self.event

    @cached_property
    def _columns_by_key(self) -> dict[str, ColumnFacts]:
        return {name_key(name): facts for name, facts in self.columns.items()}

    @property
    def declared_names(self) -> Collection[str]:
        """The keys of the columns that the study describes."""
        return self._columns_by_key.keys()

    def facts_of_column(self, name: str) -> ColumnFacts:
        return self._columns_by_key.get(name_key(name), ColumnFacts())

    def facts_of_file(self, name: str | None) -> FileFacts:
        """Its own facts, and for the rest those that are given for all files."""
        own = self.files.get(name or "", FileFacts())
        common = {key: getattr(self, key) for key, value in vars(own).items() if value is None}
        return replace(own, **common)

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.data, str) and self.data in BUILT_IN_DATA

    @property
    def is_public(self) -> bool:
        return self.public_data or self.is_built_in


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Part):
    """Which rows each client holds, and which of them are held out."""

    heading = "Split"

    clients: int | None = _option("The number of clients.", within=(1, MAX_CLIENTS))
    partition: Literal["iid", "dirichlet", "natural"] | None = _option(
        "How rows are dealt to clients. Natural where the data has sites."
    )
    dirichlet_alpha: float = _option(
        "Smaller makes clients' labels differ more.", 0.5, within=(1e-3, 1e6)
    )
    sites_per_person: int | None = _option(
        "The most sites at which one person's rows are used.", within=(1, MAX_CLIENTS)
    )
    max_records: int | None = _option(
        "Train on at most this many rows, or with --person-column people.", within=(1, 10**10)
    )
    test_share: float = _option("The share of rows held out.", 0.2, within=(0.001, 0.9))
    reserve: int = _option(
        "Where the data has its own test set: the most rows to set aside as non-members.",
        2000,
        within=(0, 10**9),
    )
    seed: int = _option(
        "Sets the split and the initial weights, never the noise.", 0, within=(0, 2**63 - 1)
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Part):
    """In Python, `model` may be a function `factory(input_shape, n_outputs)`, and `loss` one too."""

    heading = "Model"

    model: Any = _option("logreg, linear, mlp, cnn, small-cnn or FILE.py:FACTORY.", metavar="MODEL")
    loss: Any = _option("Your own loss of each record.", metavar="FILE.py:FUNCTION")
    start_from: Any = _option(
        "Go on from an earlier run's model, and count its budget too.", metavar="DIR"
    )
    device: Literal["cpu", "cuda"] = _option("Where to train.", "cpu")
    engine: Literal["fast", "opacus"] = _option("Opacus is the slower reference.", "fast")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Part):
    heading = "Training"

    rounds: int | None = _option("The number of rounds.", within=(1, MAX_ROUNDS))
    clients_per_round: int | None = _option(
        "Sample this many clients a round.", within=(1, MAX_CLIENTS)
    )
    local_epochs: float | None = _option("Passes over a client's data a round.", within=(1e-6, 1e6))
    local_steps: int | None = _option("Steps a round, in place of epochs.", within=(1, 10**7))
    batch_size: int | None = _option("The expected size of a Poisson batch.", within=(1, 10**10))
    learning_rate: float | None = _option("The clients' learning rate.", within=_POSITIVE)
    momentum: float = _option("The clients' momentum.", 0.0, within=_FRACTION)
    optimizer: OptimizerName = _option("The clients' optimiser.", "sgd")
    fedprox: float = _option(
        "How strongly a client is pulled to the global model.", 0.0, within=(0, 1e6)
    )
    server_learning_rate: float | None = _option("Scales the averaged update.", within=_POSITIVE)
    server_momentum: float | None = _option("The server's momentum.", within=_FRACTION)
    server_optimizer: OptimizerName = _option("The server's optimiser.", "sgd")
    average_last: float | None = _option(
        "Release the mean model of this last share of the rounds.", within=(0, 1)
    )
    centre_inputs: Literal["yes", "no"] | None = _option(
        "Centre and scale the inputs by noisy means."
    )
    knots: int | None = _option(
        "The points at which a linear model may bend in each number.", within=(0, 20)
    )


@dataclass(frozen=True, kw_only=True)
class PrivacyOptions(Part):
    heading = "Privacy"

    epsilon: float | None = _option(
        "The budget; the noise is calibrated to it.", within=(1e-6, 1e6)
    )
    noise_multiplier: float | None = _option("Fixed noise, in clip norms.", within=(0, 1e6))
    no_privacy: bool = _option("Train without clipping or noise.", False)
    stop_at_epsilon: float | None = _option(
        "With fixed noise: stop before this is exceeded.", within=(1e-6, 1e6)
    )
    delta: float | None = _option("1e-5 by default, or less for large data.", within=(1e-20, 0.999))
    large_delta: bool = _option(
        "On public data: accept a delta of 1/n or more, as some papers use.", False
    )
    clip_norm: float | None = _option(
        "The most that one unit can contribute to a step.", within=(1e-9, 1e9)
    )
    clip_quantile: float | None = _option(
        "Adapt the clip norm, so that this share of the units is not clipped.", within=(0.01, 0.99)
    )
    cohort: str | None = _option("Charge the run to this lasting budget.", metavar="FILE")
    accountant: str = _option(
        "basic, advanced, rdp, prv, prv-microsoft or a plug-in.", "prv", metavar="NAME"
    )
    budget: Literal["whole-run", "per-round"] = _option(
        "Compose all rounds, or split evenly.", "whole-run"
    )
    trust: TrustName = _option("Who adds the noise.", "local")
    unit: UnitName | None = _option(
        "What is protected: a record, or with --person-column a person."
    )
    colluders: int = _option(
        "How many curious clients pool what they see.", 1, within=(1, MAX_CLIENTS)
    )
    dropouts: int = _option(
        "Distributed: how many clients may drop out of a round.", 0, within=(0, MAX_CLIENTS)
    )
    dropout_rate: float = _option(
        "Distributed: each client's chance to drop out.", 0.0, within=_FRACTION
    )

    @property
    def makes_claim(self) -> bool:
        return bool(self.epsilon or self.noise_multiplier)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Part):
    heading = "Runtime"

    runtime: Literal["simulation", "flower"] | None = _option(
        "Simulate the sites in this process, as by default, or run each on a Flower node."
    )
    coordinator: str | None = _option(
        "Run the study across the sites that this coordinator has pinned.", metavar="DIR"
    )
    patience: float = _option(
        "How many seconds to wait for a site that does not answer.", 3600.0, within=(0.1, 1e8)
    )

    @property
    def is_real(self) -> bool:
        return self.runtime == "flower" or self.coordinator is not None


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Part):
    heading = "Audit"

    attack: tuple[str, ...] = _option(
        "A family (canary, membership, reconstruction, attribute, property) or one attack.",
        (),
        metavar="NAME",
    )
    sensitive: tuple[str, ...] = _option(
        "A column to infer from all the others.", (), metavar="COLUMN"
    )
    active: bool = _option("Also let the server craft the model, to trap single rows.", False)
    observer: tuple[Observer, ...] = _option("Whose view to attack from. All by default.", ())
    property: str | None = _option("The group whose share is inferred.", metavar="COLUMN=VALUE")
    property_low: float = _option(
        "The group's share in a client with few of it.", 0.2, within=(0, 1)
    )
    property_high: float = _option("Its share in a client with many.", 0.5, within=(0, 1))
    thorough: bool = _option("Spend up to ten minutes on a tighter audit.", False)
    audit_seconds: float | None = _option(
        "The audit's work, and a cap on its time.", within=(0.1, 1e6)
    )
    baselines: bool = _option("Train the comparison models even where that is slow.", False)
    scheduler: str | None = _option("Spread the work over this Dask cluster.", metavar="ADDRESS")


CODE = "model", "loss"  # the options that may name a function in a file
# How a run's cells were written, which the files that it predicts are taken to share.
INHERITED_OPTIONS = "missing", "decimal", "date_order", "latest_date", "no_header"
PREDICTION_OPTIONS = *INHERITED_OPTIONS, "encoding", "header_row", "sheet", "ignore_file", "encoder"
TRAINING_PARTS = (
    DataOptions,
    SplitOptions,
    ModelOptions,
    TrainingOptions,
    PrivacyOptions,
    RuntimeOptions,
)
PARTS = *TRAINING_PARTS, AuditOptions
