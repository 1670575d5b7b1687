"""Hooks that give each record the gradient that the referee dealt it, in any model and under any loss.

A canary's row is replaced by its input on the way into the model. On the way out, the outputs are
replaced by constants through which only the canaries' gradients flow. So every other record is
"nothing", as zero-out has it, and a loss or an accuracy depends on the records and not on the noise.
"""

import math
import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.engine.outputs import as_logits
from fldp_audit.verification.directions import Aims
from fldp_audit.verification.rows import Rows, take
from fldp_audit.verification.trace import Trace, flat_weights
from fldp_audit.verification.transforms import outside_transforms, watched

_RESTING = 0.5  # an output at which no usual loss is flat


@dataclass(frozen=True)
class Deal:
    """Each row of `members` lists the records of one canary. An `extreme` record stands out in all else."""

    members: Indices
    aims: Aims
    background: Aims | None = None  # of all other records
    extreme: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    extremity: float = 1.0
    signs_by_step: Floats | None = None  # a row for each step; in later ones the canaries rest

    def slots(self, records: int) -> Indices:
        """For each record its canary, or the number of canaries."""
        slots = np.full(records, len(self.members))
        slots[self.members] = np.arange(len(self.members))[:, None]
        return slots


class _Dealt(NamedTuple):
    """For each record of a pass."""

    is_canary: Tensor
    inputs: Tensor
    patterns: Tensor
    resting: Tensor  # the outputs that the loss is shown
    downhill: Tensor  # the usual losses all fall along this, so a canary is followed and not undone


class _Pass(threading.local):
    """The one that this thread is in."""

    module: nn.Module | None = None
    dealt: _Dealt
    on_gradient: Callable[[], None] | None


class Rig:
    """For one call. `accepts` says which modules stand for the model, and the outermost is rigged."""

    def __init__(
        self, rows: Rows, deal: Deal, accepts: Callable[[nn.Module], bool], *, is_probe: bool
    ) -> None:
        self._rows, self._accepts, self._is_probe = rows, accepts, is_probe
        nothing = Aims(*(each.new_zeros(1, *each.shape[1:]) for each in deal.aims))
        by_slot = zip(deal.aims, deal.background or nothing, nothing, strict=True)
        self._aims = Aims(*map(torch.cat, by_slot))
        self._canaries, self._signs_by_step = len(deal.members), deal.signs_by_step
        # One more entry stands for rows that are not recognised, such as padding.
        self._slots = torch.from_numpy(np.append(deal.slots(len(rows)), self._canaries + 1))
        self._labels = torch.cat((rows.labels.flatten(), rows.labels.new_zeros(1)))
        self._extreme = torch.zeros(len(rows) + 1)
        self._extreme[deal.extreme] = deal.extremity
        self._pass, self.trace = _Pass(), Trace()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            enter: Callable[..., Any] = self._enter  # torch's types forget that hooks may return
            leave: Callable[..., Any] = self._leave
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            yield

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._pass.module is not None or not self._accepts(module):
            return None
        if (lead := leading_shape(arguments, self._rows.shape)) is None:
            return None
        x, self._pass.module = arguments[0], module
        flat = x.reshape(*lead, math.prod(self._rows.shape))
        found = outside_transforms(partial(self._deal, module), flat, flat_weights(module))
        self._pass.dealt = dealt = _Dealt(*found)
        inputs = dealt.inputs.to(x)
        if not self._is_probe:  # a real model may not take zeros, so the others keep their rows
            is_canary = dealt.is_canary.to(x.device)
            inputs = torch.where(is_canary, inputs.reshape(flat.shape), flat).reshape(x.shape)
        return inputs, *arguments[1:]

    def _deal(self, module: nn.Module, records: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        numbers = self._rows.recognise(records.cpu())
        self.trace.inputs.append((numbers.flatten(), records.reshape(-1, records.shape[-1])))
        if 0 < weights.numel() == weights.shape[-1]:
            patterns = self._patterns_at(module, weights := weights.flatten())
            self._pass.on_gradient = partial(self.trace.note, module, weights, numbers.flatten())
        else:  # the parameters were taken out, or `vmap` gave each record its own
            patterns, self._pass.on_gradient = self._aims.patterns, None
            self.trace.is_complete = False
        slots, labels = take(self._slots, numbers), take(self._labels, numbers)[..., None]
        width = math.prod(self._rows.outputs) if self._is_probe else patterns.shape[-1]
        if width > 1:
            downhill = (labels == torch.arange(width)).float()
        else:
            downhill = torch.where(labels > _RESTING, 1.0, -1.0)
        return (
            slots[..., None] < self._canaries,
            take(self._aims.inputs, slots),
            take(patterns, slots),
            _RESTING - take(self._extreme, numbers)[..., None] * downhill,
            downhill,
        )

    def _leave(self, module: nn.Module, _: tuple[Any, ...], outputs: Any) -> Any:
        if self._pass.module is not module:
            return None
        self._pass.module = None
        try:
            logits = as_logits(outputs)
        except TypeError:  # the pass failed, or returned something else
            return None
        return _with_logits(outputs, self._rigged(logits))

    def _rigged(self, outputs: Tensor) -> Tensor:
        dealt = self._pass.dealt
        patterns = dealt.patterns.to(outputs)
        if outputs.numel() != patterns.numel():
            return outputs
        aimed = (outputs.reshape(patterns.shape) * patterns).sum(dim=-1, keepdim=True)
        rigged = dealt.resting.to(outputs) + (aimed - aimed.detach()) * dealt.downhill.to(outputs)
        if self._pass.on_gradient:  # so an evaluation does not count as a step
            rigged = watched(rigged, self._pass.on_gradient)
        probe_shape = *patterns.shape[:-1], *self._rows.outputs
        return rigged.reshape(probe_shape if self._is_probe else outputs.shape)

    def _patterns_at(self, module: nn.Module, weights: Tensor) -> Tensor:
        if self._signs_by_step is None:
            return self._aims.patterns
        step = self.trace.step_at(module, weights)
        signs = self._signs_by_step[step : step + 1].sum(axis=0)
        return self._aims.times(np.r_[signs, 1, 1]).patterns


def _with_logits(returned: Any, logits: Tensor) -> Any:
    """What a model returned, with these in the place from which `as_logits` takes them."""
    if isinstance(returned, Tensor):
        return logits
    if isinstance(returned, MutableMapping):
        returned["logits"] = logits
    elif hasattr(returned, "_replace"):
        name = "logits" if hasattr(returned, "logits") else returned._fields[0]
        return returned._replace(**{name: logits})
    elif isinstance(returned, tuple | list):
        return type(returned)([logits, *returned[1:]])
    else:
        object.__setattr__(returned, "logits", logits)  # it may be a frozen dataclass
    return returned


def leading_shape(arguments: tuple[Any, ...], record: tuple[int, ...]) -> tuple[int, ...] | None:
    """The batch's shape, if the first argument holds records, flattened or not."""
    if not arguments or not isinstance(arguments[0], Tensor):
        return None
    shape = tuple(arguments[0].shape)
    if shape[-len(record) :] == record:
        return shape[: -len(record)]
    if len(shape) > 1 and math.prod(shape[1:]) == math.prod(record):
        return shape[:1]
    return None
