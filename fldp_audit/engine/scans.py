"""The loops over time of recurrent layers, forwards and backwards, in few operations a step.

Each takes what the inputs and the state's bias add to the gates, both (time, sequences, gates), the
state's weights and the first states. It returns the states at all times. The gradients of the first two
are those of the gates, from which each record's gradient of every weight follows.
"""

from typing import Any

import torch
from torch import Tensor


def _with_first(first: Tensor, steps: int) -> Tensor:
    states = first.new_empty(steps + 1, *first.shape)
    states[0] = first
    return states


def _carried(gradient: Tensor) -> Tensor:
    """With room before the first step, for the gradient of the first state."""
    return torch.cat((torch.zeros_like(gradient[:1]), gradient))


def _slope_of_sigmoid(gradient: Tensor, output: Tensor, out: Tensor) -> None:
    torch.ops.aten.sigmoid_backward.grad_input(gradient, output, grad_input=out)


def _slope_of_tanh(gradient: Tensor, output: Tensor, out: Tensor) -> None:
    torch.ops.aten.tanh_backward.grad_input(gradient, output, grad_input=out)


class LongShortTermMemory(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, from_inputs: Tensor, bias: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates, matrix = from_inputs + bias, weight.T
        hiddens, cells = (_with_first(each, len(gates)) for each in (hidden, cell))
        squashed = torch.empty_like(cells[1:])
        keep, forget, _, show = (part.unbind() for part in gates.chunk(4, dim=2))
        fresh = torch.empty_like(squashed)
        h, c, before_tanh = hiddens.unbind(), cells.unbind(), gates.chunk(4, dim=2)[2].unbind()
        for t, (gate, new, tanh) in enumerate(zip(gates, fresh, squashed, strict=True)):
            gate.addmm_(h[t], matrix)
            new.copy_(before_tanh[t]).tanh_()
            gate.sigmoid_()
            torch.mul(forget[t], c[t], out=c[t + 1]).addcmul_(keep[t], new)
            torch.mul(show[t], torch.tanh(c[t + 1], out=tanh), out=h[t + 1])
        ctx.kept = gates, fresh, cells, squashed, weight.detach()
        ctx.set_materialize_grads(False)
        return hiddens[1:].clone(), cells[1:].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        gates, fresh, cells, squashed, weight = ctx.kept
        of_hiddens, of_cells = gradients
        keep, forget, _, show = gates.chunk(4, dim=2)
        slopes, through_cell = torch.empty_like(gates), torch.empty_like(squashed)
        parts = slopes.chunk(4, dim=2)
        _slope_of_sigmoid(fresh, keep, parts[0])
        _slope_of_sigmoid(cells[:-1], forget, parts[1])
        _slope_of_tanh(keep, fresh, parts[2])
        _slope_of_sigmoid(squashed, show, parts[3])
        _slope_of_tanh(show, squashed, through_cell)
        h = _carried(torch.zeros_like(squashed) if of_hiddens is None else of_hiddens).unbind()
        cell = torch.zeros_like(h[0])
        three, last = slopes.unflatten(2, (4, -1))[:, :, :3].unbind(), parts[3].unbind()
        each, through, forgets, cell_thrice = (
            slopes.unbind(),
            through_cell.unbind(),
            forget.unbind(),
            cell[:, None],
        )
        for t in reversed(range(len(gates))):
            if of_cells is not None:
                cell += of_cells[t]
            cell.addcmul_(h[t + 1], through[t])
            three[t].mul_(cell_thrice)
            last[t].mul_(h[t + 1])
            h[t].addmm_(each[t], weight)
            cell *= forgets[t]
        return slopes, slopes, None, h[0], cell


class GatedRecurrentUnit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, from_inputs: Tensor, bias: Tensor, weight: Tensor, hidden: Tensor
    ) -> tuple[Tensor]:
        size, matrix = hidden.shape[1], weight.T
        gates = bias.clone(memory_format=torch.contiguous_format)
        gates[:, :, : 2 * size] += from_inputs[:, :, : 2 * size]
        fresh = from_inputs[:, :, 2 * size :].clone(memory_format=torch.contiguous_format)
        hiddens = _with_first(hidden, len(gates))
        reset, update, from_state = (part.unbind() for part in gates.chunk(3, dim=2))
        h, both = hiddens.unbind(), gates[:, :, : 2 * size].unbind()
        for t, (gate, new) in enumerate(zip(gates, fresh, strict=True)):
            gate.addmm_(h[t], matrix)
            both[t].sigmoid_()
            new.addcmul_(reset[t], from_state[t]).tanh_()
            torch.addcmul(new, update[t], h[t] - new, out=h[t + 1])
        ctx.kept = gates, fresh, hiddens, weight.detach()
        return (hiddens[1:].clone(),)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        gates, fresh, hiddens, weight = ctx.kept
        reset, update, from_state = gates.chunk(3, dim=2)
        slopes, through_fresh = torch.empty_like(gates), torch.empty_like(fresh)
        parts = slopes.chunk(3, dim=2)
        _slope_of_tanh(1 - update, fresh, through_fresh)
        _slope_of_sigmoid(through_fresh * from_state, reset, parts[0])
        _slope_of_sigmoid(hiddens[:-1] - fresh, update, parts[1])
        torch.mul(through_fresh, reset, out=parts[2])
        carried = _carried(gradients[0])
        h, h_thrice = carried.unbind(), carried[:, :, None].unbind()
        each, three, updates = (
            slopes.unbind(),
            slopes.unflatten(2, (3, -1)).unbind(),
            update.unbind(),
        )
        for t in reversed(range(len(gates))):
            three[t].mul_(h_thrice[t + 1])
            h[t].addcmul_(h[t + 1], updates[t]).addmm_(each[t], weight)
        of_inputs = torch.cat((*parts[:2], through_fresh.mul_(carried[1:])), dim=2)
        return of_inputs, slopes, None, h[0]


class Elman(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, from_inputs: Tensor, bias: Tensor, weight: Tensor, hidden: Tensor, is_relu: bool
    ) -> tuple[Tensor]:
        hiddens, matrix = from_inputs + bias, weight.T
        activate = torch.relu_ if is_relu else torch.tanh_
        for following in hiddens:
            hidden = activate(following.addmm_(hidden, matrix))
        ctx.kept = (
            (hiddens > 0).to(hiddens.dtype) if is_relu else 1 - hiddens.square(),
            weight.detach(),
        )
        return (hiddens,)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        slopes, weight = ctx.kept
        h = _carried(gradients[0]).unbind()
        for t in reversed(range(len(slopes))):
            h[t].addmm_(slopes[t].mul_(h[t + 1]), weight)
        return slopes, slopes, None, h[0], None
