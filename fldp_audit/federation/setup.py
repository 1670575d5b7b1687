"""A study made ready to run: its data read and dealt, its model built and vetted."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fldp_audit.common import user_code
from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data import estimation, loading
from fldp_audit.data.column_code import ColumnCode
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.encoding import encode, public_codes
from fldp_audit.data.split import split
from fldp_audit.engine import People, Records, Trainer
from fldp_audit.federation import defaults
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.planning import PublicShape, make_plan, unit_of
from fldp_audit.federation.rounds import Clients
from fldp_audit.models import BUILT_IN, build_model, get_factory
from fldp_audit.study import Study

Codes = tuple[ColumnCode, ...]


def _is_model_file(model: object) -> bool:
    return isinstance(model, str) and model not in BUILT_IN and ":" in model


def model_fingerprint(study: Study) -> str:
    if not _is_model_file(study.model):
        return ""
    return hashlib.sha256(user_code.locate(study.model)[0].read_bytes()).hexdigest()


def with_absolute_paths(study: Study) -> Study:
    if isinstance(study.data, str | Path) and not loading.is_built_in(study):
        study = replace(study, data=str(Path(study.data).expanduser().resolve()))
    if _is_model_file(study.model):
        study = replace(study, model="{}:{}".format(*user_code.locate(study.model)))
    return study


class Setup:
    def __init__(self, study: Study, dataset: Dataset | None = None) -> None:
        if study.device == "cuda" and not torch.cuda.is_available():
            raise Refusal(
                "--device cuda needs a GPU and a CUDA build of PyTorch, and none was found."
            )
        self.dataset = loading.load(study) if dataset is None else dataset
        array = self.dataset.array
        self._raw_shape = (len(self.dataset.columns),) if array is None else array.shape[1:]
        self.study = replace(study, model=study.model or defaults.model_name(self._raw_shape))
        self.unit = unit_of(study, self.dataset.people is not None)
        self.split = split(self.dataset, study)
        self.training_rows = np.concatenate(self.split.members)
        if self.unit != "record" and not (
            study.classes or study.no_privacy or loading.is_built_in(study)
        ):
            self._refuse_lone_classes()

    def _refuse_lone_classes(self) -> None:
        """The classes are treated as public, so none may rest on the data of one unit."""
        people, labels = self.dataset.people, self.dataset.labels
        owners = people.codes if people and self.unit == "person" else self.split.client_of
        held = np.unique(owners.astype(np.int64) * len(labels.keys) + labels.codes) % len(
            labels.keys
        )
        if (holders := np.bincount(held)).min() < 2:
            raise Refusal(
                f"Only one {self.unit} has the class {labels.names[holders.argmin()]!r}, which the"
                " model's shape would give away. List the public classes in the study file:"
                " classes = [...]."
            )

    @cached_property
    def _places(self) -> tuple[Indices, Indices, Indices]:
        """A place is one person at one site: each row's place, and each place's client and person."""
        assert self.dataset.people
        everyone = len(self.dataset.people.keys)
        keys = self.split.client_of * everyone + self.dataset.people.codes
        if self.dataset.is_test is not None:  # a test set of its own belongs to nobody
            keys[self.dataset.is_test] = -1 - np.flatnonzero(self.dataset.is_test)
        places, of_row = np.unique(keys, return_inverse=True)
        return of_row, *np.divmod(places, everyone)

    def units_of(self, rows: Indices) -> Indices:
        """What a client that holds `rows` samples from."""
        return np.unique(self._places[0][rows]) if self.unit == "person" else rows

    @cached_property
    def holdings(self) -> list[Indices]:
        return [self.units_of(rows) for rows in self.split.members]

    @cached_property
    def shape(self) -> PublicShape:
        sites = (
            np.bincount(self._places[2][np.concatenate(self.holdings)]).max()
            if self.unit == "person"
            else 1
        )
        return PublicShape(
            names=self.split.names,
            units=[1 if self.unit == "client" else len(own) for own in self.holdings],
            input_shape=self._raw_shape,
            sites_per_person=int(sites),
            unknown_columns=len(estimation.unknown_columns(self.dataset)),
            preprocessing_passes=estimation.passes_needed(self.dataset),
        )

    def plan(self) -> Plan:
        return make_plan(self.study, self.shape, self.unit)

    def _row_weights(self) -> NDArray[np.float64]:
        """Of the training rows, such that each unit's add up to at most 1 over all its sites."""
        rows = self.training_rows
        if self.unit == "record":
            return np.ones(len(rows))
        owner = self._places[0][rows] if self.unit == "person" else self.split.client_of[rows]
        return np.asarray(1 / np.bincount(owner)[owner] / self.shape.sites_per_person)

    def blind_codes(self) -> Codes:
        """Codes that look at no row."""
        kinds = {
            name: getattr(column, "kind", "category")
            for name, column in self.dataset.columns.items()
        }
        public = public_codes(self.dataset)
        return tuple(
            public[name] or ColumnCode(name, kind, shared_slots=16) for name, kind in kinds.items()
        )

    def preprocess(self, plan: Plan) -> Codes:
        """Guarantee: the codes are a post-processing of `plan.preprocessing`."""
        if plan.preprocessing is None:
            return self.blind_codes()
        # Only the sum of the clients' noisy histograms is used, so their noise is drawn as one.
        noise = plan.preprocessing.noise_multiplier * plan.pooled_noise_factor()
        return estimation.estimate_codes(
            self.dataset, self.training_rows, self._row_weights(), noise
        )

    def trainer(self, codes: Codes) -> Trainer:
        shape = (sum(code.width for code in codes),) if codes else self._raw_shape
        classes = len(self.dataset.labels.keys)
        model = build_model(get_factory(self.study.model), shape, classes, self.study.seed)
        return Trainer(model.to(self.study.device), shape, classes, engine=self.study.engine)

    def records(self, codes: Codes) -> Records:
        features = torch.from_numpy(encode(self.dataset, codes)).to(self.study.device)
        labels = torch.from_numpy(self.dataset.labels.codes.astype(np.int64)).to(self.study.device)
        people = (
            People.of(np.arange(len(labels)), self._places[0]) if self.unit == "person" else None
        )
        return Records(features, labels, people)


@dataclass(frozen=True)
class Workbench:
    """A setup with its plan and its encoded records."""

    setup: Setup
    codes: Codes
    clients: Clients

    @classmethod
    def of(cls, setup: Setup, plan: Plan, codes: Codes) -> "Workbench":
        return cls(setup, codes, Clients(plan, setup.trainer(codes), setup.records(codes)))

    def initial_weights(self) -> torch.Tensor:
        trainer = self.clients.trainer
        return trainer.layout.weights_of(trainer.model)

    def held_out(self, at_most: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.from_numpy(self.setup.split.test[:at_most]).to(self.setup.study.device)
        return self.clients.records.take(rows)

    def score(
        self, weights: torch.Tensor, rows: tuple[torch.Tensor, torch.Tensor]
    ) -> tuple[float, float]:
        """The accuracy and the mean loss of one row of weights."""
        features, labels = rows
        logits = self.clients.trainer.predict(weights, features)[0]
        loss = torch.nn.functional.cross_entropy(logits, labels).nan_to_num(torch.inf, torch.inf)
        return int((logits.argmax(dim=1) == labels).sum()) / len(labels), loss.item()
