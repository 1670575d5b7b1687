"""Recurrent layers and cells. A packed sequence stays padded, with its steps marked as present."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Ragged, Shared
from fldp_audit.engine.obstacles import Unbatchable
from fldp_audit.engine.rules.dropout import dropped
from fldp_audit.engine.rules.linear import Gradients, affine, dense_gradients
from fldp_audit.engine.rules.table import Rules, folded, require, require_shared, unfolded
from fldp_audit.engine.scans import Elman, GatedRecurrentUnit, LongShortTermMemory

rules = Rules()

Scan = Callable[..., tuple[Tensor, ...]]

_SCANS: dict[str, Scan] = {
    "lstm": LongShortTermMemory.apply,
    "gru": GatedRecurrentUnit.apply,
    "rnn_tanh": lambda *arguments: Elman.apply(*arguments, False),
    "rnn_relu": lambda *arguments: Elman.apply(*arguments, True),
}


def _one_way(
    step: Lockstep, scan: Scan, inputs: Tensor, first: Sequence[Tensor], weights: Sequence[Any]
) -> tuple[Tensor, ...]:
    """The states at all times. Like the inputs, they are (time, records times sequences, values)."""
    of_inputs, of_state, *biases = weights
    input_bias, state_bias = biases or (None, None)
    records = step.records
    from_inputs = affine(inputs.flatten(0, 1), of_inputs, input_bias)
    shape = *inputs.shape[:2], len(of_inputs)
    bias = inputs.new_zeros(()) if state_bias is None else state_bias.detach()
    is_trained = of_state.requires_grad or (state_bias is not None and state_bias.requires_grad)
    bias = bias.expand(shape).requires_grad_(is_trained)
    states = scan(from_inputs.view(shape), bias, of_state.detach(), *first)
    before = torch.cat((first[0].detach()[None], states[0].detach()[:-1]))

    def by_record(values: Tensor) -> Tensor:
        values = values.detach().reshape(shape[0], records, -1, values.shape[-1])
        return values.transpose(0, 1).flatten(1, 2).contiguous()

    def input_gradients(gradient: Tensor) -> Gradients:
        return dense_gradients(of_inputs, input_bias, by_record(inputs), by_record(gradient))

    def state_gradients(gradient: Tensor) -> Gradients:
        return dense_gradients(of_state, state_bias, by_record(before), by_record(gradient))

    step.watch(from_inputs, input_gradients, of_inputs, input_bias)
    step.watch(bias, state_gradients, of_state, state_bias)
    return states


def _backwards(values: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sequence reversed within its own length."""
    if lengths is None:
        return values.flip(0)
    times = torch.arange(len(values), device=values.device)[:, None]
    return _at(values, torch.where(times < lengths, lengths - 1 - times, times))


def _at(values: Tensor, times: Tensor) -> Tensor:
    places = times * values.shape[1] + torch.arange(values.shape[1], device=values.device)
    return values.flatten(0, 1).index_select(0, places.flatten()).view(*times.shape, -1)


def _layers(
    step: Lockstep,
    name: str,
    values: Tensor,
    lengths: Tensor | None,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
) -> list[Tensor]:
    """The outputs (records, time, sequences, values), and the last states."""
    directions, count = 1 + is_bidirectional, 4 if has_biases else 2
    require_shared(*weights)
    require(len(weights) == layers * directions * count)  # else it has a projection
    require(values.numel() and not torch.is_autocast_enabled(values.device.type))
    step.aliases.keep(values)
    given = [state] if isinstance(state, Tensor) else state
    firsts = [step.values(each).transpose(0, 1).flatten(1, 2) for each in given]
    values, lasts = values.transpose(0, 1).flatten(1, 2), []
    for layer in range(layers):
        if layer and training and dropout:
            values = dropped(step, values, dropout)
        outputs = []
        for is_reversed in (False, True)[:directions]:
            index = layer * directions + is_reversed
            states = _one_way(
                step,
                _SCANS[name],
                _backwards(values, lengths) if is_reversed else values.contiguous(),
                [each[index] for each in firsts],
                weights[index * count :][:count],
            )
            lasts.append(
                [each[-1] if lengths is None else _at(each, lengths - 1) for each in states]
            )
            outputs.append(_backwards(states[0], lengths) if is_reversed else states[0])
        values = torch.cat(outputs, dim=2) if is_bidirectional else outputs[0]
    results = values, *map(torch.stack, zip(*lasts, strict=True))
    return [each.unflatten(1, (step.records, -1)).transpose(0, 1) for each in results]


@rules.of(" ".join(_SCANS))
def _recurrent(
    step: Lockstep, function: Function, source: Tensor, *settings: Any
) -> tuple[Any, ...]:
    name = function.__name__
    if isinstance(settings[2], bool):
        values, is_batch_first = step.values(source), settings[-1]
        values = values.transpose(1, 2) if is_batch_first else values
        outputs, *lasts = _layers(step, name, values, None, *settings[:-1])
        return outputs.transpose(1, 2) if is_batch_first else outputs, *lasts
    packed = step.ragged(source)
    require(packed and _is_one_sequence(settings[0], packed))
    assert packed is not None
    values = packed.values.where(packed.present[:, :, None], 0)[:, :, None]
    outputs, *lasts = _layers(step, name, values, packed.present.sum(dim=1), *settings[1:])
    return Ragged(outputs[:, :, 0], packed.present), *lasts


@rules.of(" ".join(f"{name}_cell" for name in _SCANS))
def _cell(step: Lockstep, function: Function, source: Tensor, state: Any, *weights: Any) -> Any:
    require_shared(*weights)
    require(not torch.is_autocast_enabled(weights[0].device.type))
    step.aliases.keep(step.values(source))
    given = [state] if isinstance(state, Tensor) else state
    scan, first = _SCANS[function.__name__.removesuffix("_cell")], [folded(step, e) for e in given]
    states = _one_way(step, scan, folded(step, source)[None], first, weights)
    results = tuple(unfolded(step, each[0]) for each in states)
    return results[0] if isinstance(state, Tensor) else results


def _is_one_sequence(batch_sizes: Tensor, packed: Ragged) -> bool:
    """Whether `_pack` made them."""
    return getattr(batch_sizes, "is_padded", False) and len(batch_sizes) == packed.present.shape[1]


@rules.of("_pack_padded_sequence")
def _pack(
    step: Lockstep, _: Function, source: Tensor, lengths: Tensor, batch_first: bool
) -> tuple[Ragged, Shared]:
    require(source.ndim >= 2 and source.shape[0 if batch_first else 1] == 1)
    values = step.values(source).select(1 if batch_first else 2, 0)
    own = step.values(lengths).to(values.device)
    require(own.shape[1:] == (1,))
    if not step.agreed(((own > 0) & (own <= values.shape[1]))[:, 0].tolist(), is_told=False):
        raise RuntimeError("The length of a packed sequence must be from 1 to its padded length.")
    batch_sizes = torch.ones(values.shape[1], dtype=torch.int64)
    setattr(batch_sizes, "is_padded", True)  # noqa: B010
    present = torch.arange(values.shape[1], device=values.device) < own
    return Ragged(values.clone(), present), Shared(batch_sizes)


@rules.of("_pad_packed_sequence")
def _unpack(
    step: Lockstep,
    _: Function,
    source: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: int,
) -> tuple[Tensor, Tensor]:
    """A record alone would get no padding, so vetting must have seen that the model ignores it."""
    packed = step.ragged(source)
    require(packed and _is_one_sequence(batch_sizes, packed))
    assert packed is not None
    values, present = packed
    step.has_padded |= not present.all()
    if not (step.may_pad or step.agreed(present.all(dim=1).tolist(), is_told=False)):
        raise Unbatchable(
            "no made-up record showed whether it reads the padding after pad_packed_sequence. Pad"
            " your sequences with zeros"
        )
    padded = values.new_full((step.records, total_length, *values.shape[2:]), padding_value)
    where = present.view(*present.shape, *(1,) * (values.ndim - 2))
    padded[:, : values.shape[1]] = values.where(where, padding_value)
    return padded.unsqueeze(1 if batch_first else 2), present.sum(dim=1, keepdim=True).cpu()
