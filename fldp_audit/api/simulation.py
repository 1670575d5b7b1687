"""A study made ready to simulate: its rows dealt, its schema agreed, its model chosen."""

import hashlib
import logging
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fldp_audit.api.cohorts import refuse_unchargeable
from fldp_audit.api.continuation import Continuation
from fldp_audit.common import user_code
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress
from fldp_audit.data import loading
from fldp_audit.data.agreement import agree_schema
from fldp_audit.data.dataset import IMAGES, Dataset
from fldp_audit.data.earlier_readings import earlier_readings, is_earlier
from fldp_audit.data.embedding import with_encoders
from fldp_audit.data.encoding import declared_codes
from fldp_audit.data.holdings import Holdings
from fldp_audit.data.review import Review, review
from fldp_audit.data.split import split
from fldp_audit.models import BUILT_IN, is_image
from fldp_audit.models.architecture import Architecture
from fldp_audit.models.own_loss import loss_name
from fldp_audit.privacy.defaults import default_model, defaults_for
from fldp_audit.privacy.plan import Earlier, Plan
from fldp_audit.privacy.planning import make_plan
from fldp_audit.privacy.units import UNITS, choose_unit
from fldp_audit.schema import Schema
from fldp_audit.store.contents import MANIFEST, MODEL_FILE, ORIGIN, START_FILE, Manifest, Origin
from fldp_audit.store.folder import RunFolder
from fldp_audit.study import ModelOptions, Study, name_key
from fldp_audit.study.options import CODE

logger = logging.getLogger(__name__)

_ROWS_TRIED = 64


def _is_in_file(code: object) -> bool:
    return isinstance(code, str) and code not in BUILT_IN and ":" in code


def code_fingerprint(options: ModelOptions) -> str:
    files = (user_code.locate(e)[0] for e in (options.model, options.loss) if _is_in_file(e))
    return "".join(hashlib.sha256(each.read_bytes()).hexdigest() for each in files)


def with_absolute_paths(study: Study) -> Study:
    paths, settings = {}, study.settings()
    if isinstance(study.data.data, str | Path) and not study.data.is_built_in:
        paths["data"] = str(Path(study.data.data).expanduser().resolve())
    for name in CODE:
        if _is_in_file(settings[name]):
            paths[name] = "{}:{}".format(*user_code.locate(settings[name]))
    for name in ("encoder", "start_from"):
        if settings[name] and Path(settings[name]).is_dir():
            paths[name] = str(Path(settings[name]).resolve())
    for name in ("cohort", "coordinator"):
        if settings[name]:
            paths[name] = str(Path(settings[name]).expanduser().resolve())
    return Study.of(study, paths)


def storable(settings: dict[str, Any]) -> dict[str, Any]:
    """Data and functions that live in memory are not stored."""
    in_memory = [name for name in ("data", *CODE) if not isinstance(settings.get(name), str)]
    return {name: value for name, value in settings.items() if name not in in_memory}


def load_data(study: Study, *, as_declared: bool = False) -> Dataset:
    """Unless a model is named, images go through scattering."""
    model = study.model.model
    built_in = model is None or (isinstance(model, str) and model in BUILT_IN)
    dataset = loading.load(study.data, built_in_model=built_in, as_declared=as_declared)
    if model is None and not dataset.embedded and is_image(dataset.record_shape):
        return with_encoders(dataset, "scattering")
    return dataset


def deal(
    study: Study, dataset: Dataset, shuffle_key: str | None, *, by_rows: bool = False
) -> Holdings:
    if study.model.device == "cuda" and not torch.cuda.is_available():
        raise Refusal("--device cuda needs a GPU and a CUDA build of PyTorch, and none was found.")
    unit = choose_unit(study.privacy.unit, has_people=dataset.people is not None)
    if study.split.sites_per_person and unit != "person":
        raise Refusal("--sites-per-person goes with --person-column, where the unit is the person.")
    if study.data.sites and dataset.sites is None:
        raise Refusal("--sites names sites, and this data has none. Give --client-column.")
    dealt = split(
        dataset,
        study.split,
        whole_sites=UNITS[unit].is_whole_site,
        named_sites=bool(study.data.client_column),
        by_rows=by_rows,
        shuffle_key=shuffle_key,
    )
    return Holdings(dataset, dealt, unit, study.model.device)


def _readings(study: Study, origin: Origin, manifest: Manifest) -> Iterator[Study]:
    """So that the rows are read again as the run read them, whatever a reader would propose today."""
    data, schema = study.data, manifest.schema
    began = date.fromisoformat(manifest.description.started[:10])
    data = as_given = replace(data, latest_date=data.latest_date or began)
    if not data.is_built_in:
        kinds = {
            code.name: replace(data.facts_of_column(code.name), kind=code.kind)  # type: ignore[arg-type]
            for code in schema.columns
        }
        known = set(map(name_key, kinds))
        others = {
            name: facts for name, facts in data.columns.items() if name_key(name) not in known
        }
        data = replace(data, columns=kinds | others)
    for each in earlier_readings(data, schema) if is_earlier(origin.settings) else [data, as_given]:
        yield Study.of(study, {name: getattr(each, name) for name in each.names()})


def _trained_rows(study: Study, origin: Origin, manifest: Manifest) -> Dataset:
    causes = []
    for reading in _readings(study, origin, manifest):
        try:
            if (dataset := load_data(reading)).fingerprint() == origin.data_fingerprint:
                return dataset
            causes.append("The two no longer belong together.")
        except Refusal as refusal:
            causes.append(str(refusal))
    misread = ", or an earlier release misread it" if is_earlier(origin.settings) else ""
    raise Refusal(f"The data has changed or moved since this run was trained{misread}. {causes[0]}")


def _refuse_other_columns(dataset: Dataset, schema: Schema) -> None:
    for code, name in zip(schema.columns, dataset.columns, strict=False):
        if code.name not in dataset.columns or (code.name != name and not schema.is_encoded):
            raise Refusal(
                f"The data has changed since this run was trained: the column {code.name!r} is now"
                f" named {name!r}. Give it its old name."
            )


def stored_study(folder: RunFolder, **moved: Any) -> Study:
    """As the run began, but on the CPU if there is no GPU or that `device` is asked for.

    `data`, `model` and `loss` stand in for what was in memory or has moved.
    """
    origin, manifest = folder.private.read(ORIGIN), folder.shared.manifest
    given = {name: each for name, each in moved.items() if each is not None}
    study, own_loss = Study(**origin.settings | given), manifest.schema.task.own_loss
    lacks_data = study.data.data is None and manifest.description.holds_rows
    if lacks_data or study.model.model is None or (own_loss and not study.model.loss):
        raise Refusal(
            "This run's data, model or loss was passed from Python. Pass it again, as data=,"
            " model= or loss=."
        )
    if code_fingerprint(study.model) != origin.model_fingerprint or (
        study.model.loss and not own_loss
    ):
        raise Refusal("The model's file or the loss has changed since this run was trained.")
    if origin.settings.get("device") == "cuda" and (
        study.model.device == "cpu" or not torch.cuda.is_available()
    ):
        logger.warning("This run began on a GPU, and the CPU is used here instead.")
        return Study.of(study, {"device": "cpu"})
    return study


@dataclass(frozen=True)
class Simulation:
    """The data's owner has this. Sites get the holdings, and the server only the schema."""

    study: Study
    holdings: Holdings
    architecture: Architecture
    earlier: Earlier | None = None

    @property
    def schema(self) -> Schema:
        return self.architecture.schema

    @classmethod
    def of(
        cls,
        study: Study,
        holdings: Holdings,
        schema: Schema,
        start: Mapping[str, Tensor] | None,
        earlier: Earlier | None = None,
    ) -> Self:
        encoder = study.data.encoder or (schema.encoder and schema.encoder.name)
        study = Study.of(
            study, {"model": study.model.model or default_model(schema), "encoder": encoder}
        )
        codes = {IMAGES: schema.encoder} | {code.name: code.encoder for code in schema.columns}
        for name in codes.keys() | holdings.dataset.embedded.keys():
            if embedded := holdings.dataset.embedded.get(name):
                embedded.refuse_other_than(codes.get(name))
            elif codes[name]:
                raise Refusal("The model takes the features of an encoder. Give it with --encoder.")
        return cls(
            study, holdings, Architecture(study.model, schema, study.split.seed, start), earlier
        )

    @classmethod
    def prepare(cls, study: Study, dataset: Dataset | None = None) -> Self:
        before = Continuation(study.model.start_from) if study.model.start_from else None
        study = before.study(study) if before else study
        dataset = load_data(study) if dataset is None or before else dataset
        protects = study.privacy.makes_claim and not study.data.is_public
        is_shuffled = protects and dataset.is_ordered_by_label
        holdings = deal(study, dataset, secrets.token_hex(16) if is_shuffled else None)
        if study.privacy.cohort is not None:
            refuse_unchargeable(study, holdings)
        schema = agree_schema(holdings, study.data, study.split, protects=protects)
        schema = replace(schema, task=replace(schema.task, own_loss=loss_name(study.model.loss)))
        logger.info("Read %d rows for %d clients.", len(holdings.dataset), holdings.clients)
        if not before:
            return cls.of(study, holdings, schema, None)
        schema = before.schema(schema, dataset)
        return cls.of(
            study,
            holdings,
            schema,
            before.shared.read_tensors(MODEL_FILE),
            before.cost(study, schema),
        )

    @classmethod
    def reopen(cls, folder: RunFolder, **moved: Any) -> Self:
        origin, manifest = folder.private.read(ORIGIN), folder.shared.manifest
        study, schema = stored_study(folder, **moved), manifest.schema
        dataset = _trained_rows(study, origin, manifest)
        holdings = deal(
            study, dataset, origin.shuffle_key, by_rows=manifest.description.first_format == 1
        )
        _refuse_other_columns(dataset, schema)
        if holdings.split.fingerprint() != origin.split_fingerprint:
            raise Refusal(
                "The seed gives another split than when this run was trained. Use the versions in"
                " run.json."
            )
        if not schema.record_shape:  # format 1 stored it only once a run had finished
            schema = replace(
                schema, record_shape=dataset.record_shape, columns=declared_codes(dataset)
            )
            folder.shared.write(MANIFEST, replace(manifest, schema=schema))
        start = folder.shared.read_tensors(START_FILE) if manifest.plan.earlier else None
        return cls.of(study, holdings, schema, start)

    def encode_once(self, folder: RunFolder, progress: Progress) -> None:
        """Encoders then show their progress, and keep their features with the run."""
        for number, each in enumerate(self.holdings.dataset.embedded.values()):
            each.cache = folder.private.path / f"features-{number}.safetensors"
            each.progress = progress

    def review(self) -> Review:
        """For the owner's eyes. People are sought unless the study says what it protects."""
        seek_people = self.holdings.unit == "record" and not self.study.privacy.unit
        return review(self.holdings.dataset, seek_people=seek_people)

    def origin(self) -> Origin:
        return Origin(
            storable(with_absolute_paths(self.study).settings()),
            self.holdings.dataset.fingerprint(),
            self.holdings.split.fingerprint(),
            code_fingerprint(self.study.model),
            shuffle_key=self.holdings.split.shuffle_key,
        )

    def plan(self, **changes: Any) -> Plan:
        study = Study.of(self.study, changes)
        defaults = defaults_for(study.model.model, self.schema, study.training, study.privacy)
        return make_plan(
            study.training, study.privacy, self.schema, defaults, study.split.seed, self.earlier
        )

    def plan_without_privacy(self, private: Plan) -> Plan:
        """For comparison. A learning rate that was chosen for clipped gradients does not suit it."""
        rounds = (
            private.rounds if self.study.privacy.stop_at_epsilon else self.study.training.rounds
        )
        return self.plan(
            no_privacy=True,
            clip_quantile=None,
            stop_at_epsilon=None,
            rounds=rounds,
            dropout_rate=0.0,
            learning_rate=None,
            server_learning_rate=None,
            knots=private.centring.knots if private.centring else None,
        )

    def vet_model(self) -> None:
        """Refuses a model that cannot be protected, or that cannot take these records at all."""
        trainer = self.architecture.trainer(encoding := self.schema.encoding)
        if encoding.columns or encoding.encoder or trainer.backend.stacks:
            return
        features = self.holdings.records(encoding).features
        spread = features[:: max(len(features) // _ROWS_TRIED, 1)]
        if trainer.predict(self.architecture.initial_weights(encoding)[None], spread).isnan().all():
            raise Refusal("The model fails on every record that was tried.")
