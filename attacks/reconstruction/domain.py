"""What a record can be, as far as the public encoding says."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fldp_audit.schema import ColumnCode, Encoding


class Field(NamedTuple):
    """One column, and where its inputs are."""

    code: ColumnCode
    inputs: slice

    @property
    def is_category(self) -> bool:
        return self.code.kind == "category"


class Domain:
    """`sample` has inputs of records like the targets, and none of theirs. All records here are flat."""

    def __init__(self, encoding: Encoding, sample: Tensor) -> None:
        self.shape, self.sample = tuple(sample.shape[1:]), sample.flatten(1)
        ends = np.cumsum([code.width for code in encoding.columns], dtype=int).tolist()
        self.fields = [
            Field(code, slice(end - code.width, end))
            for code, end in zip(encoding.columns, ends, strict=True)
            if not code.encoder
        ]
        scaling, width = encoding.scaling, self.sample.shape[1]
        centre = torch.tensor(scaling.centre if scaling and scaling.centre else [0.0])
        self._centre, self.scale = (
            centre.repeat_interleave(width // len(centre)),
            scaling.scale if scaling else 1.0,
        )
        plain = self.unscaled(self.sample)
        low, high = (
            (plain.amin(0), plain.amax(0)) if encoding.columns else (plain.min(), plain.max())
        )
        low, high = (each.expand(width).clone() for each in (low, high))
        self.is_one_hot = torch.zeros(width, dtype=torch.bool)
        for field in (each for each in self.fields if each.is_category):
            low[field.inputs], high[field.inputs], self.is_one_hot[field.inputs] = 0, 1, True
        self.low, self.high = self.scaled(low), self.scaled(high)

    def unscaled(self, records: Tensor) -> Tensor:
        return records / self.scale + self._centre

    def scaled(self, plain: Tensor) -> Tensor:
        return (plain - self._centre) * self.scale

    def snapped(self, records: Tensor) -> Tensor:
        """With one value of each category."""
        plain = self.unscaled(records)
        for field in (each for each in self.fields if each.is_category):
            own = plain[..., field.inputs]
            own.copy_(torch.eye(field.code.width)[own.argmax(dim=-1)])
        return self.scaled(plain)

    def indecision(self, records: Tensor) -> Tensor:
        """For each record, 0 where every category has one value."""
        plain = self.unscaled(records)
        return (plain * (1 - plain)).abs() @ self.is_one_hot.to(plain.dtype)

    def drawn(self, *counts: int) -> Tensor:
        return self.sample[torch.randint(len(self.sample), counts)]

    def beyond(self, records: Tensor) -> Tensor:
        """How far each is outside the sample's ranges, in the sample's deviations."""
        outside: Tensor = (records - records.clamp(self.low, self.high)).norm(dim=1)
        return outside / (float(self.sample.std(dim=0).norm()) + 1e-30)

    def nearest_known(self, records: Tensor) -> Tensor:
        """Records of the sample in their place, each used as seldom as can be."""
        known = self.sample.repeat(-(-len(records) // len(self.sample)), 1)
        distances = torch.cdist(records, known).nan_to_num(1e30, 1e30)
        return known[linear_sum_assignment(distances.numpy())[1]]
