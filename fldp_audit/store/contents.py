"""What a run folder's JSON files hold, besides the ledger and the findings."""

import platform
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from fldp_audit.common import serial
from fldp_audit.data.column_code import ColumnCode
from fldp_audit.federation.plan import Plan
from fldp_audit.study import Disclosure, Study

if TYPE_CHECKING:
    from fldp_audit.data.dataset import Dataset

FORMAT = 1

_PACKAGES = "fldp-audit", "torch", "numpy", "scipy", "opacus", "prv-accountant", "scikit-learn"


@dataclass(frozen=True)
class Description:
    """The public facts of a run. Paths are cut to their last part."""

    run_id: str
    started: str
    data: str
    model: str
    label: str
    classes: list[str]
    options: dict[str, Any]  # those that the user set
    disclosure: Disclosure
    versions: dict[str, str]


@dataclass(frozen=True)
class Manifest:
    description: Description
    plan: Plan
    format: int = FORMAT


@dataclass(frozen=True)
class Origin:
    """Private: it has paths, and a hash of data can confirm a guess at that data."""

    study: Study
    data_fingerprint: str
    split_fingerprint: str
    model_fingerprint: str


@dataclass(frozen=True)
class Score:
    """On held-out rows, which the guarantee does not cover."""

    round: int
    accuracy: float
    loss: float


@dataclass
class Checkpoint:
    codes: tuple[ColumnCode, ...]
    history: list[Score]
    kept_rounds: list[int]
    seconds: float


@dataclass(frozen=True)
class Outcome:
    history: list[Score]
    test_rows: int
    codes: tuple[ColumnCode, ...]
    input_shape: tuple[int, ...]
    parameters: int

    @property
    def accuracy(self) -> float:
        return self.history[-1].accuracy


def model_name(study: Study) -> str:
    return PurePath(study.model).name if isinstance(study.model, str) else "a model from Python"


def describe(study: Study, dataset: "Dataset") -> Description:
    data = PurePath(study.data).name if isinstance(study.data, str | PurePath) else "data in memory"
    values = {
        option.name: getattr(study, option.name)
        for option in Study.options()
        if option.name not in ("data", "model", "scheduler")
    }
    options = {name: value for name, value in values.items() if value != getattr(Study(), name)}
    return Description(
        run_id=uuid4().hex,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        data=data,
        model=model_name(study),
        label=dataset.label_name,
        classes=dataset.labels.keys,
        options=serial.plain(options),
        disclosure=study.disclosure,
        versions={"python": platform.python_version()}
        | {name: version(name) for name in _PACKAGES},
    )
