"""What the server saves, so that it can go on after a crash."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common import serial
from fldp_audit.federation.server import STATE
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Codes, Encoding


class Checkpoints(Protocol):
    """What is saved must be on disk by the time of the next release, or else of `sync`."""

    def save(self, name: str, step: int, content: bytes) -> None: ...

    def load(self, name: str) -> tuple[int, bytes] | None: ...

    def sync(self) -> None: ...


class SavedTraining(NamedTuple):
    rounds: int  # that are done
    weights: Tensor
    state: dict[str, Tensor]  # of the server's optimiser


def training_bytes(weights: Tensor, state: dict[str, Tensor], plan: Plan) -> bytes:
    parts = [weights]
    if plan.server:
        parts += [state.get(name, torch.zeros_like(weights)) for name in STATE]
    return b"".join(each.numpy().astype("<f4").tobytes() for each in parts)


def saved_progress(saved: Checkpoints, plan: Plan) -> SavedTraining | None:
    if not (found := saved.load("training")):
        return None
    rounds, content = found
    values = torch.from_numpy(np.frombuffer(content, "<f4").copy())
    weights, *state = values.view(1 + len(STATE) if plan.server else 1, -1)
    return SavedTraining(
        rounds, weights, {name: each[None] for name, each in zip(STATE, state, strict=False)}
    )


def saved_clip_norms(saved: Checkpoints) -> list[float]:
    """After each pass of adaptive clipping that is done."""
    found = saved.load("clipping")
    return np.frombuffer(found[1], "<f8").tolist() if found else []


def saved_encoding(saved: Checkpoints) -> tuple[int, Encoding] | None:
    """The passes of preprocessing that are done, and the encoding after them."""
    if not (found := saved.load("preprocessing")):
        return None
    passes, content = found
    if content.startswith(b"["):  # format 2 saved the columns alone
        return passes, Encoding(serial.loads(Codes, content))
    return passes, serial.loads(Encoding, content)
