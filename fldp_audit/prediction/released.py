"""A released model with its encoding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.data.dataset import IMAGES, Categories, Dataset
from fldp_audit.data.embedding import with_encoders
from fldp_audit.data.encoding import encode, slots_of
from fldp_audit.engine.copies import copy_of
from fldp_audit.engine.probes import device_of, give_output_rows
from fldp_audit.prediction.new_records import NewRecords, read_new
from fldp_audit.privacy.defaults import LINEAR_MODELS
from fldp_audit.schema import Classification, Codes, Regression, Survival
from fldp_audit.scoring.coefficients import Coefficient, Names, coefficients
from fldp_audit.store.shared import SharedFolder
from fldp_audit.study import Study
from fldp_audit.study.options import INHERITED_OPTIONS, PREDICTION_OPTIONS

_VALUES_AT_ONCE = 1 << 19
_MOST_NAMES = 8  # of one input


def names_of_categories(dataset: Dataset, codes: Codes) -> Names:
    """Which of these rows' values fall in each input of the categories that were not declared."""
    names: dict[str, dict[int, list[str]]] = {}
    for code in codes:
        if isinstance(column := dataset.columns[code.name], Categories) and not code.categories:
            present = np.unique(column.codes)
            for value, slot in zip(
                present, slots_of(code, replace(column, codes=present)), strict=True
            ):
                own = names.setdefault(code.name, {}).setdefault(int(slot), [])
                if len(own) < _MOST_NAMES:
                    own.append("missing" if value < 0 else column.names[value])
    return names


@torch.no_grad()
def _outputs(model: nn.Module, features: Tensor, first: int) -> Tensor:
    """`first` is the number of records before these."""
    try:
        outputs: Tensor = model(features.to(device_of(model), copy=True))
    except Exception as failure:
        if len(features) == 1:
            raise Refusal(f"The model fails on record {first + 1:,}: {failure!r}") from failure
        half = len(features) // 2
        before = _outputs(model, features[:half], first)
        return torch.cat((before, _outputs(model, features[half:], first + half)))
    return outputs.cpu()


class Released:
    """All that it knows is in `shared/`, except for `names`, which only the data's owner has."""

    def __init__(self, shared: SharedFolder, module: nn.Module, encoder: str | None = None) -> None:
        self.schema, self.encoding, self.module = shared.manifest.schema, shared.encoding, module
        about = shared.manifest.description
        self.has_coefficients = about.model in LINEAR_MODELS and bool(self.encoding.columns)
        self._reading = {
            name: about.options[name] for name in about.options.keys() & set(INHERITED_OPTIONS)
        }
        self._encoder = encoder or about.options.get("encoder")
        self.names: Names = {}

    def read(self, data: Any, reading: Mapping[str, Any] | None = None) -> NewRecords:
        given = {name: value for name, value in (reading or {}).items() if value is not None}
        if others := given.keys() - set(PREDICTION_OPTIONS):
            raise Refusal(f"{min(others)} is no option of a prediction.")
        options = Study.of(Study(**self._reading), given).data
        found = read_new(data, self.schema, self.encoding.columns, options)
        dataset = with_encoders(found.dataset, options.encoder or self._encoder)
        codes = {IMAGES: self.encoding.encoder} | {
            code.name: code.encoder for code in self.encoding.columns
        }
        for name, embedded in dataset.embedded.items():
            embedded.refuse_other_than(codes[name])
        return found._replace(dataset=dataset)

    def outputs(self, dataset: Dataset, progress: Progress = quiet) -> Floats:
        for embedded in dataset.embedded.values():
            embedded.progress = progress
        features = torch.from_numpy(encode(dataset, self.encoding))
        model = copy_of(self.module).eval()
        give_output_rows(model, tuple(features.shape[1:]), self.schema.task.outputs)
        at_once = max(_VALUES_AT_ONCE // features[0].numel(), 1)
        starts = range(0, len(features), at_once)
        chunks = (_outputs(model, features[first : first + at_once], first) for first in starts)
        return torch.cat(list(chunks)).double().numpy()

    def predictions(self, outputs: Floats) -> dict[str, np.ndarray]:
        """By the name of each column of `predict`."""
        task, label = self.schema.task, self.encoding.label
        if isinstance(task, Classification):
            chances = dict(zip(task.class_names, special.softmax(outputs, axis=1).T, strict=True))
            predicted = np.array(task.class_names, object)[outputs.argmax(axis=1)]
            return {"prediction": predicted} | {
                f"probability_{name}": each for name, each in chances.items()
            }
        assert label
        if isinstance(task, Survival):
            return {"risk": np.exp(outputs[:, 0].clip(max=80)) / task.unit_of(label)}
        at_zero, unit = Regression.unit_of(label)
        return {"prediction": at_zero + unit * outputs[:, 0]}

    def coefficients(self, data: Any = None) -> list[Coefficient]:
        if not self.has_coefficients:
            raise Refusal("Only a linear model of a table has coefficients.")
        names = (
            self.names
            if data is None
            else names_of_categories(self.read(data).dataset, self.encoding.columns)
        )
        weights, bias = (each.numpy(force=True) for each in self.module.parameters())
        return coefficients(self.schema.task, self.encoding, weights, bias, names)
