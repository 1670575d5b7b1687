"""What the server may ask of a site, and the only thing that comes back."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fldp_audit.accountants import Event
from fldp_audit.common import serial
from fldp_audit.federation.binning import Binning
from fldp_audit.privacy.plan import Purpose
from fldp_audit.schema import Encoding

Weights = NDArray[np.float32]

# Empty bins at the end of all counts. They cost no privacy, and show the size of the noise.
DECOYS = 8192


@lru_cache(maxsize=4)
def _digest_of(settings: Encoding | tuple[Binning, ...]) -> bytes:
    """An encoding that format 2 could hold has the digest that it had there."""
    text = repr(settings)
    if isinstance(settings, Encoding):
        is_later = any(map(serial.has_additions, (settings, *settings.columns)))
        text = serial.dumps(settings) if is_later else repr(settings.columns)
    return hashlib.sha256(text.encode()).digest()


@dataclass(frozen=True)
class HistogramRequest:
    """One pass of preprocessing: a histogram of the training rows for each binning, end to end."""

    number: int
    binnings: tuple[Binning, ...]
    purpose: ClassVar[Purpose] = "preprocessing"

    @property
    def histograms(self) -> int:
        return len(self.binnings)

    def digest(self) -> bytes:
        return _digest_of(self.binnings)


@dataclass(frozen=True)
class MomentsRequest:
    """The last pass of preprocessing: the sums behind the means of the inputs and of the label."""

    number: int
    encoding: Encoding
    purpose: ClassVar[Purpose] = "preprocessing"
    histograms: ClassVar[int] = 1

    def digest(self) -> bytes:
        return _digest_of(self.encoding)


@dataclass(frozen=True, eq=False)
class _ModelRequest:
    number: int
    encoding: Encoding
    weights: Weights
    clip_norm: float | None = None  # under adaptive clipping; the noise grows with it

    def digest(self) -> bytes:
        digest = hashlib.sha256(_digest_of(self.encoding))
        digest.update(np.ascontiguousarray(self.weights).data)
        digest.update(repr(self.clip_norm).encode() if self.clip_norm else b"")
        return digest.digest()


class ClippingRequest(_ModelRequest):
    """A pass of adaptive clipping: the units within the clip norm at these weights, less the others."""

    purpose: ClassVar[Purpose] = "clipping"
    histograms: ClassVar[int] = 1


class TrainingRequest(_ModelRequest):
    """One round: the update from these weights, times the client's weight in the average."""

    purpose: ClassVar[Purpose] = "training"


class EvaluationRequest(_ModelRequest):
    """The task's tallies for these weights, over the held-out rows."""

    purpose: ClassVar[Purpose] = "evaluation"
    histograms: ClassVar[int] = 1


# A request names no noise, rate or cost. The site takes those from the plan that it agreed to.
CountsRequest = HistogramRequest | MomentsRequest | ClippingRequest | EvaluationRequest
Request = CountsRequest | TrainingRequest


@dataclass(frozen=True, eq=False)
class Release:
    """`values`, summed over the site's clients, with the event that each of them paid for it."""

    values: NDArray[np.floating] | NDArray[np.uint64]  # the latter is masked
    events: Mapping[int, Event]
