"""Saved updates, as the server saw them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.external.model import TheirModel
from fldp_audit.external.weights import named_as
from fldp_audit.federation.transcript import evenly
from fldp_audit.presentation.plain_text import listed
from fldp_audit.store.saved_updates import RECEIVED, ROWS, SENT, SavedUpdate, list_updates

Sent = Literal["weights", "difference", "gradient"]

_MOST_UPDATES = 64
_MOST_DIGITS = 18  # of a place in rows.txt
_LEAST_SIDE = 8  # of a layer whose singular values tell the noise
_IN_LINE = 0.8  # a cosine
_FIRST_ROUNDS = 2  # are always taken, since reconstruction does best on them
_MOST_VALUES = 1 << 27  # of the changes that are held in memory


class Update(NamedTuple):
    client: str
    round: str
    before: Tensor
    change: Tensor  # a gradient counts as a step against it
    rows: Indices | None  # the members that it was made from, if they were saved


def _chosen(saved: list[SavedUpdate], most: int) -> list[SavedUpdate]:
    """Whole rounds where they fit: the first ones, and others evenly to the last."""
    rounds = list(dict.fromkeys(each.round for each in saved))
    count = max(most * len(rounds) // len(saved), 1)
    first, later = rounds[: min(_FIRST_ROUNDS, count)], rounds[_FIRST_ROUNDS:]
    kept = {*first, *(later[at] for at in evenly(count - len(first), len(later)))}
    return [each for each in saved if each.round in kept][:most]


def _rows(path: Path, members: int) -> Indices | None:
    if not path.exists():
        return None
    words = path.read_text(errors="replace").split()
    if not words or not all(
        e.isdecimal() and len(e) <= _MOST_DIGITS and int(e) < members for e in words
    ):
        raise Refusal(
            f"{path} must list places among the members, from 0 to {members - 1}, with spaces or"
            " line breaks between them."
        )
    return np.unique([int(each) for each in words])


def _run_of(saved: SavedUpdate) -> str | None:
    with safe_open(saved.folder / RECEIVED, "pt") as file:
        return (file.metadata() or {}).get("run")


def _product(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return sum(float((each.double() * second[name]).sum()) for name, each in first.items())


@dataclass(frozen=True)
class Recording:
    """The updates that are attacked, under the names of the model's parameters."""

    saved: list[SavedUpdate]
    total: int
    before: list[dict[str, Tensor]]
    changes: list[dict[str, Tensor]]
    trained: set[str]  # the parameters that differ anywhere from the final ones
    others: list[str]  # tensors that were sent and are no parameters
    doubts: list[str]
    seems_misread: bool

    def updates(self, model: TheirModel, members: int) -> Iterator[Update]:
        for saved, *tensors in zip(self.saved, self.before, self.changes, strict=True):
            before, change = map(model.flatten, tensors)
            rows = _rows(saved.folder / ROWS, members)
            yield Update(saved.client, saved.round, before, change, rows)


def read_recording(folder: Path, model: nn.Module, sent_as: Sent) -> Recording:
    """A parameter that was not exchanged keeps its final value."""
    everything, state = list_updates(folder), model.state_dict(keep_vars=True)
    final = {name: each.detach() for name, each in model.named_parameters()}
    size = sum(each.numel() for each in final.values())
    saved = _chosen(everything, int(np.clip(_MOST_VALUES // size, 1, _MOST_UPDATES)))
    befores, changes, trained, others, unlike = [], [], set(), set(), 0
    for each in saved:
        received, sent = (named_as(state, each.folder / name) for name in (RECEIVED, SENT))
        if not (own := {name: sent[name].float() for name in final if name in sent}):
            raise Refusal(
                f"{each.folder / SENT} has none of the model's parameters ({listed(list(final))}),"
                f" but {listed(list(sent)) or 'nothing'}."
            )
        if lacking := [name for name in own if name not in received]:
            raise Refusal(f"{each.folder / RECEIVED} lacks {listed(lacking)}, which were sent.")
        before = {name: received.get(name, value).float() for name, value in final.items()}
        start = {name: before[name] for name in own}
        if sent_as != "weights":
            lengths = _product(own, own) * _product(start, start)
            unlike += _product(own, start) > _IN_LINE * lengths**0.5
        else:
            # Weights stay in line with those received, however much noise is added.
            unlike += max(_product(own, start), _product(own, own)) < _product(start, start) / 4
            own = {name: value - before[name] for name, value in own.items()}
        sign = -1 if sent_as == "gradient" else 1
        change = {k: sign * own[k] if k in own else torch.zeros_like(v) for k, v in final.items()}
        trained |= {k for k in final if change[k].any() or not before[k].equal(final[k])}
        others |= sent.keys() - final.keys()
        befores.append(before)
        changes.append(change)
    if not any(value.any() for change in changes for value in change.values()):
        raise Refusal(
            f"No update in {folder} changes a parameter. If both files were saved from one"
            " state_dict(), clone it before training."
        )
    doubts = []
    if seems_misread := unlike > len(saved) / 2:
        doubts.append(
            "What the clients sent is much nearer to zero than the weights that they received. If"
            " it is no weights, give --sent difference or --sent gradient."
            if sent_as == "weights"
            else "What the clients sent is much like the weights that they received. If it is"
            " weights, give --sent weights."
        )
    if len(runs := set(map(_run_of, saved)) - {None}) > 1:
        doubts.append(
            f"The updates are from {len(runs)} runs of Flower, which one claim may not cover. Record"
            " each run in a folder of its own."
        )
    return Recording(
        saved, len(everything), befores, changes, trained, sorted(others), doubts, seems_misread
    )


def noise_in(change: Tensor, model: TheirModel) -> float:
    """A rough deviation of the noise in one coordinate, from the squarest layer's median singular value.

    The rows fill few directions, and Marchenko and Pastur's law gives the rest.
    """
    layers = [each.flatten(1) for each in model.layout.views(change).values() if each.ndim > 1]
    layer = max(layers, key=lambda each: min(each.shape), default=None)
    if layer is None or min(layer.shape) < _LEAST_SIDE:
        return 0.0
    short, long = sorted(layer.shape)
    return float(torch.linalg.svdvals(layer).median()) / math.sqrt(long - short / 3)
