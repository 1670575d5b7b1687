"""The ways in which preprocessing may ask a site to count one column. Each row falls in one bin."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Discriminator

from fldp_audit.common.arrays import Indices
from fldp_audit.common.serial import tag
from fldp_audit.schema.codes import HASH_BUCKETS

_POWERS = 4.0 ** np.arange(-12, 25)
# At ± powers of 4. The middle bin holds zero and whatever is too small to tell from it.
MAGNITUDE_EDGES = np.concatenate((-_POWERS[::-1], _POWERS))
ZERO_BIN = len(_POWERS) - 1


@dataclass(frozen=True)
class Buckets:
    """A category's hash buckets, which stand in for its names."""

    column: str
    type: Literal["buckets"] = tag("buckets")
    size: ClassVar[int] = HASH_BUCKETS

    def bins(self, buckets: NDArray[np.number]) -> Indices:
        return buckets.astype(np.int64)


@dataclass(frozen=True)
class Magnitudes:
    """A number's sign and order of magnitude. The last bin is for missing values."""

    column: str
    type: Literal["magnitudes"] = tag("magnitudes")
    size: ClassVar[int] = len(MAGNITUDE_EDGES)

    def bins(self, values: NDArray[np.number]) -> Indices:
        bins = np.clip(np.searchsorted(MAGNITUDE_EDGES, values, "right") - 1, 0, self.size - 2)
        return np.where(np.isnan(values), self.size - 1, bins)


@dataclass(frozen=True)
class EvenBins:
    """Equal parts of a range, to which values are clipped. The last bin is for missing values."""

    column: str
    range: tuple[float, float]
    type: Literal["even-bins"] = tag("even-bins")
    size: ClassVar[int] = 13

    def bins(self, values: NDArray[np.number]) -> Indices:
        (low, high), parts = self.range, self.size - 1
        place = np.clip((values.astype(float) - low) / (high - low) * parts, 0, parts - 1)
        return np.asarray(np.nan_to_num(place, nan=parts), np.int64)


Binning = Annotated[Buckets | Magnitudes | EvenBins, Discriminator("type")]
