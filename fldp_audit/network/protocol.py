"""What a coordinator and a site say to each other: JSON of known types, and at most one array of numbers.

A study goes through a `Proposal`, an `Agreement`, an `Ask` for each request of its plan, and a `Closing`.
Each may be sent again, and then gets the same reply.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Discriminator, Field

from fldp_audit.common import serial
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import tag
from fldp_audit.federation.binning import Binning
from fldp_audit.federation.messages import (
    ClippingRequest,
    EvaluationRequest,
    HistogramRequest,
    MomentsRequest,
    Request,
    TrainingRequest,
)
from fldp_audit.findings.testimony import SiteWord
from fldp_audit.network.identities import Key
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Encoding, Schema
from fldp_audit.store.contents import Outcome

PROTOCOL = 1
MOST_BYTES = 128 * 2**20
MOST_TEXT_BYTES = 16 * 2**20
MOST_SITES = 100
_BYTES_A_MASKED_VALUE = 8
# What a site says, in the clear, to a message that it does not open.
UNKNOWN_SENDER, TOO_LARGE = b"unknown sender", b"too large"

RunId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


@dataclass(frozen=True, kw_only=True)
class Proposal:
    run_id: RunId
    roster: tuple[str, ...]  # the fingerprints of the sites' cards, in the plan's order
    settings: dict[str, Any]
    code: dict[str, str]  # by option, the hash of each file that the settings name
    protocol: int = PROTOCOL
    type: Literal["proposal"] = tag("proposal")


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A site's signed consent. The schema has that site as its only client."""

    proposal: str  # its digest
    schema: Schema
    mask_key: Key  # for this study alone
    signature: str = ""
    type: Literal["offer"] = tag("offer")


@dataclass(frozen=True, kw_only=True)
class Agreement:
    run_id: RunId
    offers: tuple[Offer, ...]
    plan: Plan
    type: Literal["agreement"] = tag("agreement")


_REQUESTS: dict[str, type[Request]] = {
    "histograms": HistogramRequest,
    "moments": MomentsRequest,
    "clipping": ClippingRequest,
    "training": TrainingRequest,
    "evaluation": EvaluationRequest,
}


@dataclass(frozen=True, kw_only=True)
class Ask:
    """A request without its weights, which travel as the array."""

    run_id: RunId
    kind: str
    number: int
    binnings: tuple[Binning, ...] = ()
    encoding: Encoding | None = None
    clip_norm: float | None = None
    type: Literal["ask"] = tag("ask")

    @classmethod
    def of(cls, run_id: str, request: Request) -> Self:
        (kind,) = (name for name, each in _REQUESTS.items() if type(request) is each)
        parts = {name: value for name, value in vars(request).items() if name != "weights"}
        return cls(run_id=run_id, kind=kind, **parts)

    def request(self, array: bytes) -> Request:
        """Raises `ValueError` if it is none."""
        if self.kind not in _REQUESTS or (self.encoding is None) != (self.kind == "histograms"):
            raise ValueError("It is of no known kind")
        parts: dict[str, Any] = vars(self) | {"weights": weights_in(array)}
        kind = _REQUESTS[self.kind]
        return kind(**{each.name: parts[each.name] for each in fields(kind)})


@dataclass(frozen=True, kw_only=True)
class Closing:
    """The array is the released model."""

    run_id: RunId
    outcome: Outcome
    type: Literal["closing"] = tag("closing")


@dataclass(frozen=True, kw_only=True)
class Reply:
    """`refusal` and `is_waiting` follow from the messages, the site's rules and its operator's choices."""

    refusal: str | None = None
    is_waiting: bool = False  # for the operator
    offer: Offer | None = None
    word: SiteWord | None = None


Message = Proposal | Agreement | Ask | Closing
_AnyMessage: Any = Annotated[Message, Discriminator("type")]


def refuse_too_large(parameters: int) -> None:
    most = (MOST_BYTES - MOST_TEXT_BYTES) // _BYTES_A_MASKED_VALUE
    if parameters > most:
        raise Refusal(
            f"The model has {parameters:,} trained parameters; on Flower the limit is {most:,}."
        )


def weights_in(array: bytes) -> np.ndarray:
    return np.frombuffer(array, "<f4").astype(np.float32)


def packed(message: Message | Reply, array: np.ndarray | None = None) -> bytes:
    raw = b"" if array is None else array.astype(array.dtype.newbyteorder("<")).tobytes()
    return serial.dumps(message).encode() + b"\n" + raw


def _unpacked(kind: Any, content: bytes) -> tuple[Any, bytes]:
    text, _, array = content.partition(b"\n")
    if len(text) > MOST_TEXT_BYTES:
        raise ValueError(f"Its text is over the limit of {MOST_TEXT_BYTES >> 20} MiB")
    try:
        return serial.loads(kind, text), array
    except RecursionError:
        raise ValueError("It is nested too deeply") from None


def message_in(content: bytes) -> tuple[Message, bytes]:
    """Raises `ValueError` with what does not fit."""
    return _unpacked(_AnyMessage, content)


def reply_in(content: bytes) -> tuple[Reply, bytes]:
    return _unpacked(Reply, content)
