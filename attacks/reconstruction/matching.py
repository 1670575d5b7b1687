"""Gradient matching (Zhu et al. 2019; Geiping et al. 2020), from many starts at once.

For tables, the starts are then paired up and their median is taken, as in TabLeak (Vero et al. 2023).
"""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import softplus

from fldp_audit.attacks.reconstruction.algebra import Span, within
from fldp_audit.attacks.reconstruction.problem import Guesses, Problem
from fldp_audit.engine.adam import adam_direction

_RATE, _LAST_RATE = 1.0, 0.03  # in deviations of an input
_RATE_OF_ERRORS, _MOMENTUM = 0.03, 0.9
_START_SPREAD = 0.3  # how far a start is from the mean record towards a known one
_FAINTEST_LAYER = 0.05  # of the longest layer's gradient; a fainter one is not scaled up in full
_CLOSE = 0.05  # a mismatch below which the priors fade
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


def _by_start(values: Tensor) -> Tensor:
    return values[..., None].sum(dim=list(range(1, values.ndim + 1)))


def _mismatch(
    problem: Problem, model: nn.Module, labels: Tensor, starts: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """For each start, one less the cosine of its gradient and the seen one. Layers count alike."""
    seen = problem.layout.views(problem.gradient)
    # Each start has weights of its own, and so a gradient of its own.
    weights = {
        name: each.detach().contiguous().expand(starts, *each.shape).requires_grad_()
        for name, each in problem.layout.views(problem.weights).items()
    }
    outputs_of = torch.vmap(partial(torch.func.functional_call, model))
    labels = labels.expand(starts, -1)
    lengths = {name: float(each.norm()) for name, each in seen.items()}
    floor = _FAINTEST_LAYER * max(lengths.values()) + 1e-30
    says = {name: 1 / max(length, floor) ** 2 for name, length in lengths.items()}
    seen_square = sum(says[name] * lengths[name] ** 2 for name in says)

    @torch.enable_grad()
    def mismatch(records: Tensor, free: Tensor) -> Tensor:
        outputs = outputs_of(weights, records.view(starts, -1, *problem.domain.shape).clone())
        # A number's error can be anything, and a class's can only be scaled.
        seeds = free[..., None]
        if problem.classes:
            errors = problem.task.output_gradient(outputs, labels)
            seeds = errors * seeds.exp() if problem.is_scaled else errors
        gradients = torch.autograd.grad(
            outputs, list(weights.values()), seeds, create_graph=True, materialize_grads=True
        )
        found = dict(zip(weights, gradients, strict=True))
        along = sum(says[name] * _by_start(found[name] * seen[name]) for name in says)
        square = sum(says[name] * _by_start(found[name].square()) for name in says)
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
    best, *others = starts
    paired = [e[linear_sum_assignment(torch.cdist(best, e, p=1).numpy())[1]] for e in others]
    return torch.stack([best, *paired]).median(dim=0).values


def by_matching(problem: Problem, rows: int, span: Span | None, starts: int, steps: int) -> Guesses:
    """With a `span`, the search keeps to the mixtures of the real records."""
    domain, relu, labels = problem.domain, _SoftRelu(), problem.likely_labels(rows)
    mismatch = _mismatch(problem, _softened(problem.loaded, relu), labels, starts)
    spread = float(domain.sample.std(dim=0).mean()) + 1e-12
    records = torch.lerp(
        domain.sample.mean(dim=0), domain.drawn(starts, rows), _START_SPREAD
    ).requires_grad_()
    free = (torch.randn(starts, rows) * (0.0 if problem.classes else 1.0)).requires_grad_()
    # `torch.optim` and `torch.func.vjp` would each cost a second, to import torch's compiler.
    moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in (records, free)]
    for step in range(steps):
        done = step / steps
        relu.width = _SOFTEST * (_SHARPEST / _SOFTEST) ** done
        rates = spread * (_LAST_RATE + _RATE * math.cos(done * math.pi / 2) ** 2), _RATE_OF_ERRORS
        losses = mismatch(records, free)
        if len(domain.shape) == 3:
            prior = _SMOOTHNESS * _roughness(problem, records) / spread
        else:
            prior = _DECISIVENESS * done * domain.indecision(records).mean(dim=1)
        total = (losses + prior * (losses.detach() / _CLOSE).clamp(max=1)).sum()
        slopes = torch.autograd.grad(total, (records, free), materialize_grads=True)
        with torch.no_grad():
            for each, slope, own, rate in zip((records, free), slopes, moments, rates, strict=True):
                direction = adam_direction(slope.nan_to_num(0, 0, 0), *own, _MOMENTUM, step + 1)
                each.sub_(direction, alpha=rate)
            records.clamp_(domain.low, domain.high)
            if span:
                records.copy_(within(span, records))
    with torch.no_grad():
        losses, order = mismatch(domain.snapped(records), free).nan_to_num(2).sort()
        best = records[order[: (starts + 1) // 2 if domain.fields else 1]]
        found = domain.snapped(_pooled(best))
        is_noise = domain.fields and losses[0] > _UNEXPLAINED
        return Guesses(domain.nearest_known(found) if is_noise else found, labels)
