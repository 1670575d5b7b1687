"""Gradient matching (Zhu et al. 2019; Geiping et al. 2020), from many starts at once.

For tables, the starts are then paired up and their median is taken, as in TabLeak (Vero et al. 2023).
"""

import math
from collections.abc import Callable
from copy import deepcopy

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import softplus

from fldp_audit.attacks.reconstruction.algebra import Span, within
from fldp_audit.attacks.reconstruction.problem import Guesses, Problem

_RATE = 1.0  # at first, in deviations of an input
_SOFTEST, _SHARPEST = 0.5, 0.02  # the width of a ReLU's kink, in deviations of what enters it
_DECISIVENESS, _SMOOTHNESS = 5e-3, 0.02
_UNEXPLAINED = 0.5  # a mismatch beyond which the guesses are mostly fitted to noise


class _SoftRelu(nn.Module):
    """A ReLU's slope is a step, which gives no hint of where to move. This one's is a ramp."""

    width = _SOFTEST

    def forward(self, values: Tensor) -> Tensor:
        width = self.width * values.detach().square().mean().sqrt() + 1e-12
        return width * softplus(values / width)


def _softened(model: nn.Module, relu: _SoftRelu) -> nn.Module:
    model = deepcopy(model)
    for parent in list(model.modules()):
        for name in [name for name, layer in parent.named_children() if type(layer) is nn.ReLU]:
            setattr(parent, name, relu)
    return model


def _mismatch(
    problem: Problem, model: nn.Module, labels: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Of one start: one less the cosine of its gradient and the seen one, in which layers count alike."""
    weights, seen = (
        {k: v.contiguous() for k, v in problem.layout.views(e).items()}
        for e in (problem.weights, problem.gradient)
    )
    lengths = {name: float(each.norm()) for name, each in seen.items()}
    floor = 0.05 * max(lengths.values()) + 1e-30
    says = {name: 1 / max(length, floor) ** 2 for name, length in lengths.items()}
    seen_square = sum(says[name] * lengths[name] ** 2 for name in says)

    def mismatch(records: Tensor, free: Tensor) -> Tensor:
        inputs = records.view(-1, *problem.domain.shape)
        outputs, pull_back = torch.func.vjp(
            lambda own: torch.func.functional_call(model, own, inputs.clone()), weights
        )[:2]
        # A number's error can be anything, and a class's can only be scaled.
        seeds = problem.task.output_gradient(outputs, labels) if problem.classes else free[:, None]
        (found,) = pull_back(
            seeds * free[:, None].exp() if problem.classes and problem.is_scaled else seeds
        )
        along = sum(says[name] * (found[name] * seen[name]).sum() for name in says)
        square = sum(says[name] * found[name].square().sum() for name in says)
        return 1 - along * torch.as_tensor(square * seen_square + 1e-30).rsqrt()

    return mismatch


def _roughness(problem: Problem, records: Tensor) -> Tensor:
    images = records.view(len(records), -1, *problem.domain.shape)
    return sum(
        (images.diff(dim=axis).abs().flatten(1).mean(dim=1) for axis in (-1, -2)),
        records.new_zeros(()),
    )


def _pooled(starts: Tensor) -> Tensor:
    """The best start is first."""
    paired = [
        each[linear_sum_assignment(torch.cdist(starts[0], each, p=1).numpy())[1]] for each in starts
    ]
    return torch.stack(paired).median(dim=0).values


def by_matching(problem: Problem, rows: int, span: Span | None, starts: int, steps: int) -> Guesses:
    """With a `span`, the search keeps to the mixtures of the real records."""
    domain, relu, labels = problem.domain, _SoftRelu(), problem.likely_labels(rows)
    mismatch = torch.vmap(_mismatch(problem, _softened(problem.loaded, relu), labels))
    spread = float(domain.sample.std(dim=0).mean()) + 1e-12
    records = torch.lerp(
        domain.sample.mean(dim=0), domain.drawn(starts, rows), 0.3
    ).requires_grad_()
    free = (torch.randn(starts, rows) * (0.0 if problem.classes else 1.0)).requires_grad_()
    optimiser = torch.optim.Adam([records], betas=(0.9, 0.99))
    optimiser.add_param_group({"params": [free], "lr": 0.03})
    for step in range(steps):
        done = step / steps
        relu.width = _SOFTEST * (_SHARPEST / _SOFTEST) ** done
        optimiser.param_groups[0]["lr"] = (
            _RATE * spread * (0.03 + math.cos(done * math.pi / 2) ** 2)
        )
        losses = mismatch(records, free)
        extra = _DECISIVENESS * done * domain.indecision(records).mean(dim=1)
        if len(domain.shape) == 3:
            extra = _SMOOTHNESS * _roughness(problem, records) / spread
        optimiser.zero_grad()
        # What is not the data's own say fades as the match gets closer.
        (losses + extra * (losses.detach() * 20).clamp(max=1)).sum().backward(
            inputs=[records, free]
        )
        for each in (each.grad for each in (records, free) if each.grad is not None):
            each.nan_to_num_(0, 0, 0)
        optimiser.step()
        with torch.no_grad():
            records.clamp_(domain.low, domain.high)
            if span:
                records.copy_(within(span, records))
    with torch.no_grad():
        losses, order = mismatch(domain.snapped(records), free).nan_to_num(2).sort()
        best = records[order[: (starts + 1) // 2 if domain.fields else 1]]
        found = domain.snapped(_pooled(best))
        is_noise = domain.fields and losses[0] > _UNEXPLAINED
        return Guesses(domain.nearest_known(found) if is_noise else found, labels)
