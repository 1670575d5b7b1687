"""Hooks that give each record the gradient that the referee dealt it, in any model and under any loss.

A canary's row is replaced by its input on the way into the model. On the way out, the outputs are
replaced by constants through which only the canaries' gradients flow. So every other record is
"nothing", as zero-out has it, and a loss or an accuracy depends on the records and not on the noise.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
)

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.directions import Aims
from fldp_audit.verification.rows import Rows, take
from fldp_audit.verification.trace import Trace, flat_weights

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


class _Inside(threading.local):
    module: nn.Module | None = None
    numbers: Tensor
    slots: Tensor


class Rig:
    """For one call. `accepts` says which modules stand for the model, and the outermost is rigged."""

    def __init__(
        self, rows: Rows, deal: Deal, accepts: Callable[[nn.Module], bool], *, is_probe: bool
    ) -> None:
        self._rows, self._accepts, self._is_probe = rows, accepts, is_probe
        nothing = Aims(*(each.new_zeros(1, *each.shape[1:]) for each in deal.aims))
        self._aims = Aims(
            *map(torch.cat, zip(deal.aims, deal.background or nothing, nothing, strict=True))
        )
        self._canaries, self._signs_by_step = len(deal.members), deal.signs_by_step
        # One more entry stands for rows that are not recognised, such as padding.
        self._slots = torch.from_numpy(np.append(deal.slots(len(rows)), self._canaries + 1))
        self._labels = torch.cat((rows.labels.flatten(), rows.labels.new_zeros(1)))
        self._extreme = torch.zeros(len(rows) + 1)
        self._extreme[deal.extreme] = deal.extremity
        self._inside, self.trace = _Inside(), Trace()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            enter: Callable[..., Any] = self._enter  # torch's types forget that hooks may return
            leave: Callable[..., Any] = self._leave
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            yield

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._inside.module is not None or not self._accepts(module):
            return None
        if (lead := leading_shape(arguments, self._rows.shape)) is None:
            return None
        x, inside = arguments[0], self._inside
        flat = x.reshape(*lead, math.prod(self._rows.shape))
        inside.module, inside.numbers = module, self._rows.recognise(flat.detach().cpu())
        arrived = debug_unwrap(flat).reshape(-1, flat.shape[-1])
        self.trace.inputs.append((debug_unwrap(inside.numbers).reshape(-1), arrived))
        inside.slots = take(self._slots, inside.numbers)
        inputs = take(self._aims.inputs, inside.slots).to(x.device)
        if not self._is_probe:  # a real model may not take zeros, so the others keep their rows
            is_canary = (inside.slots < self._canaries).to(x.device)[..., None]
            inputs = torch.where(is_canary, inputs.reshape(flat.shape).to(x.dtype), flat).reshape(
                x.shape
            )
        return inputs.to(x.dtype), *arguments[1:]

    def _leave(self, module: nn.Module, _: tuple[Any, ...], outputs: Any) -> Tensor | None:
        inside = self._inside
        if inside.module is not module:
            return None
        inside.module = None
        if not isinstance(outputs, Tensor):
            return None
        weights = self._weights_of(module)
        lead, patterns = (
            inside.numbers.shape,
            take(self._patterns_at(module, weights), inside.slots),
        )
        if outputs.numel() != patterns.numel():
            return None
        aimed = (outputs.reshape(patterns.shape) * patterns.to(outputs)).sum(dim=-1, keepdim=True)
        shape = (*lead, *self._rows.outputs) if self._is_probe else outputs.shape
        width = math.prod(self._rows.outputs) if self._is_probe else patterns.shape[-1]
        labels = take(self._labels, inside.numbers)[..., None]
        # The usual losses all fall along this, so the canary is followed and not undone.
        downhill = (
            (labels == torch.arange(width)) * 1.0 if width > 1 else (labels > _RESTING) * 2.0 - 1
        )
        resting = _RESTING - take(self._extreme, inside.numbers)[..., None] * downhill
        rigged = resting.to(outputs) + (aimed - aimed.detach()) * downhill.to(outputs)
        if weights is not None:
            self._watch(module, weights, rigged, inside.numbers)
        return rigged.reshape(shape)

    def _weights_of(self, module: nn.Module) -> Tensor | None:
        try:
            return flat_weights(module).view(sum(each.numel() for each in module.parameters()))
        except (RuntimeError, TypeError):  # weights that stand for a whole batch cannot be read
            self.trace.is_complete = False
            return None

    def _patterns_at(self, module: nn.Module, weights: Tensor | None) -> Tensor:
        if self._signs_by_step is None or weights is None:
            return self._aims.patterns
        step = self.trace.step_at(module, weights)
        signs = self._signs_by_step[step : step + 1].sum(axis=0)
        return self._aims.times(np.r_[signs, 1, 1]).patterns

    def _watch(self, module: nn.Module, weights: Tensor, outputs: Tensor, numbers: Tensor) -> None:
        """Notes this pass once a gradient flows back through it, so an evaluation does not count."""
        while not outputs.requires_grad and debug_unwrap(outputs, recurse=False) is not outputs:
            outputs = debug_unwrap(outputs, recurse=False)
        if outputs.requires_grad:
            seen = debug_unwrap(numbers).reshape(-1)
            outputs.register_hook(lambda _: self.trace.note(module, weights, seen))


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
