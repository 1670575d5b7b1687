"""The records that the function is given, and how each is recognised when it reaches the model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fldp_audit.accountants import limits
from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset, Numbers
from fldp_audit.data.encoding import declared_codes, encode
from fldp_audit.schema import Encoding

MAX_RECORDS = 1_000_000
FEATURES = 32

_BITS = 20  # enough for MAX_RECORDS; the other features check them
_RARE_ONE_IN = 20
_LISTED_UP_TO = 100_000
_ROUND_OFF = 1e-5


class _Records(TensorDataset):
    """Hands out rows that were cut beforehand, which halves the time of a plain `DataLoader`."""

    def __init__(self, rows: "Rows") -> None:
        super().__init__(rows.features, rows.labels)
        self._listed = rows.listed

    def __getitem__(self, index: Any) -> Any:
        if self._listed and type(index) is int:
            return self._listed[index]
        return super().__getitem__(index)


@dataclass(frozen=True, eq=False)
class Rows:
    """Distinct records. `outputs` is the shape of what the model gives for one."""

    features: Tensor
    labels: Tensor
    outputs: tuple[int, ...]
    is_numeric_label: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.features.shape[1:])

    @cached_property
    def listed(self) -> list[tuple[Tensor, Tensor]]:
        few = len(self) <= _LISTED_UP_TO
        return list(zip(self.features, self.labels, strict=True)) if few else []

    def dataset(self) -> TensorDataset:
        return _Records(self)

    def loss(self) -> nn.Module:
        if self.is_numeric_label:
            return nn.MSELoss()
        return nn.BCEWithLogitsLoss() if self.labels.is_floating_point() else nn.CrossEntropyLoss()

    def with_outputs(self, outputs: tuple[int, ...]) -> "Rows":
        """For one output the labels are numbers of that shape, as torch's losses want them."""
        labels = self.labels.flatten()
        if math.prod(outputs) == 1:
            labels = labels.float().reshape(-1, *outputs)
        return type(self)(self.features, labels, outputs, self.is_numeric_label)

    def with_extremes(self, records: Indices, extremity: float) -> "Rows":
        """These records get another label, and features far beyond the others' if those are numbers."""
        features, labels = self.features.clone(), self.labels.clone()
        if self.is_numeric_label:
            labels[records] = extremity * (1 + labels.abs().max())
        else:
            labels[records] = (labels[records] == 0).to(labels.dtype)
        may_be_tokens = features.equal(features.round()) and not isinstance(self, MadeUpRows)
        if not may_be_tokens:
            features[records] *= extremity
        return type(self)(features, labels, self.outputs, self.is_numeric_label)

    @cached_property
    def _index(self) -> tuple[Tensor, Tensor, Tensor]:
        projection = _projection(math.prod(self.shape))
        keys, order = (self.features.flatten(1).double() @ projection).sort()
        return projection, (keys[1:] + keys[:-1]) / 2, order

    def recognise(self, x: Tensor) -> Tensor:
        """The number of each flat record, or the number of records for any other."""
        projection, borders, order = self._index
        numbers = take(order, torch.bucketize(x.double() @ projection, borders))
        known = take(self.features.flatten(1), numbers)
        is_known = ((x - known).abs() <= _ROUND_OFF * known.abs()).all(dim=-1)
        return torch.where(is_known, numbers, len(self))


def take(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, several times as fast."""
    taken = table.index_select(0, indices.flatten())
    return taken.reshape((*indices.shape, *table.shape[1:]))


def _projection(size: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(size))


class MadeUpRows(Rows):
    """The signs of a record's features spell its number, so scaling or clamping does not hide it."""

    def recognise(self, x: Tensor) -> Tensor:
        signs = x > 0
        numbers = (signs[..., :_BITS] * 2 ** torch.arange(_BITS)).sum(dim=-1)
        is_spelt = (signs[..., _BITS:] != signs[..., : FEATURES - _BITS]).all(dim=-1)
        return torch.where(is_spelt, numbers.clamp(max=len(self)), len(self))


def _rare_labels(records: int) -> Tensor:
    """One class is rare, which shows a sampler that balances them."""
    return (torch.arange(records) % _RARE_ONE_IN == 1).long()


def made_up(records: int, shape: tuple[int, ...] | None = None) -> Rows:
    limits.check_count("number of records", records, 2, MAX_RECORDS)
    if shape:
        features = np.random.default_rng().standard_normal((records, *shape), dtype=np.float32)
        return Rows(torch.from_numpy(features), _rare_labels(records), (2,))
    bits = (torch.arange(records)[:, None] >> torch.arange(_BITS)) % 2 * 2.0 - 1
    return MadeUpRows(
        torch.hstack((bits, -bits[:, : FEATURES - _BITS])), _rare_labels(records), (2,)
    )


def _features(data: Dataset) -> np.ndarray:
    """Columns of numbers stay as they are, since the user's model was made for them."""
    numbers = [each.values for each in data.columns.values() if isinstance(each, Numbers)]
    if data.array is not None:
        return np.asarray(data.array, np.float32) / np.float32(255 if data.holds_bytes else 1)
    if len(numbers) == len(data.columns):
        return np.nan_to_num(np.column_stack(numbers))
    return encode(data, Encoding(declared_codes(data)))


def of_data(data: Dataset, records: int | None) -> Rows:
    """`records` of the rows, or all. Rows that repeat are told apart in their last digits."""
    records = len(data) if records is None else records
    limits.check_count("number of records", records, 2, MAX_RECORDS)
    chosen = np.resize(np.arange(len(data)), records)
    features = _features(data)[chosen]
    keys = features.reshape(records, -1) @ _projection(features[0].size).numpy()
    repeated = np.setdiff1d(np.arange(records), np.unique(keys, return_index=True)[1])
    if len(repeated) > records / 2 and records <= len(data):
        raise Refusal("Most rows of the data are copies of others, so they cannot be told apart.")
    jitter = np.random.default_rng().uniform(1e-3, 1e-2, features[repeated].shape)
    features[repeated] += jitter * (1 + 1e-3 * np.abs(features[repeated]))
    if data.targets is not None:
        targets = torch.from_numpy(np.nan_to_num(data.targets.values[chosen]))
        return Rows(torch.from_numpy(features), targets[:, None], (1,), is_numeric_label=True)
    labels = torch.from_numpy(data.labels.codes[chosen].astype(np.int64))
    return Rows(torch.from_numpy(features), labels, (len(data.labels.names),))
