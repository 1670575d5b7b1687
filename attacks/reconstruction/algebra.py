"""Exact recovery from a first dense layer, whose gradient is a sum of one outer product for each record.

With fewer records than the layer has units or inputs, its rank counts them and its rows span them. They
are then singled out by the zeros that a ReLU leaves in each one's part (as in SPEAR, Dimitrov et al.
2024), or because each must also lead into the span of the next layer's gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from fldp_audit.attacks.reconstruction.problem import DenseLayer, Problem

_GAP = 30.0  # between two singular values, where the records end and round-off begins
_SEARCHES, _STARTS = 1024, 512
# How near to zero an entry counts as zero, from search to polish, in typical entries.
_WIDTHS = [*torch.logspace(-0.7, -1.5, 15).tolist(), 1e-2, 1e-3, 1e-4, 1e-5]
_ZERO = 2e-3
# How strongly a category is drawn to its likeliest value, in each step of the search.
_PULLS = [0.0] * 2 + torch.linspace(0.02, 0.25, 10).tolist() + [0.0] * 4
_EXACT = 1e-3  # a residual, relative to what it is of
_NEARLY_ALL, _MOST, _INSIDE = 0.995, 0.7, 2e-3


class Span(NamedTuple):
    """Orthonormal columns, and the singular values between them."""

    units: Tensor
    sizes: Tensor
    inputs: Tensor

    @property
    def rank(self) -> int:
        return len(self.sizes)


def span_of(gradient: Tensor, rank: int | None = None, scale: float | None = None) -> Span | None:
    """None if noise or too many records fill all its dimensions. Round-off is relative to `scale`."""
    left, sizes, right = torch.linalg.svd(
        gradient.double().nan_to_num(0, 0, 0), full_matrices=False
    )
    if rank is None:
        floored = sizes.clamp(min=1e-7 * (scale or float(sizes[0])) + 1e-300)
        gaps = floored[:-1] / floored[1:]
        if not len(gaps) or gaps.max() < _GAP:
            return None
        rank = int(gaps.argmax()) + 1
    return Span(left[:, :rank], sizes[:rank], right[:rank].T) if rank < len(sizes) else None


def first_layers(problem: Problem) -> list[DenseLayer]:
    """Empty unless a dense layer with a bias takes the record as it is."""
    probe = problem.domain.sample[:2]
    layers = problem.inputs_of(probe)
    is_first = (
        layers
        and layers[0][0].bias
        and layers[0][1].shape == probe.shape
        and layers[0][1].equal(probe)
    )
    return [layer for layer, _ in layers] if is_first else []


def within(span: Span, records: Tensor) -> Tensor:
    """The nearest mixtures of the real records."""
    anchor, ways = _plane(span)
    return anchor + (records - anchor) @ ways @ ways.T


def _plane(span: Span) -> tuple[Tensor, Tensor]:
    """One mixture, and orthonormal ways from it along which the bias's input stays 1."""
    last = span.inputs[-1]
    anchor = span.inputs[:-1] @ last / last.square().sum().clamp(min=1e-30)
    return anchor.float(), (span.inputs[:-1] @ torch.linalg.svd(last[None]).Vh[1:].T).float()


def _solved(matrices: Tensor, sides: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve_ex(matrices, sides)[0]
    return solution.nan_to_num(1, 1, 1)


def _is_zero(values: Tensor) -> Tensor:
    return values.abs() < _ZERO * values.abs().mean(dim=1, keepdim=True)


def _sparser(basis: Tensor, mixtures: Tensor) -> Tensor:
    """Reweighted least squares, which drives the small entries of each mixture of the columns to zero."""
    rank, products = basis.shape[1], (basis[:, :, None] * basis[:, None]).flatten(1)
    for width in _WIDTHS:
        squares = (mixtures @ basis.T).square()
        weights = (squares / squares.mean(dim=1, keepdim=True) + width**2) ** -1.5
        mixtures = normalize(_solved((weights @ products).view(-1, rank, rank), mixtures), dim=1)
    return mixtures


def _first_independent(mixtures: Tensor) -> Tensor:
    chosen, rest = list[int](), mixtures
    while len(chosen) < mixtures.shape[1] and len(new := (rest.norm(dim=1) > 1e-3).nonzero()):
        chosen.append(place := int(new[0]))
        direction = normalize(rest[place], dim=0)
        rest = rest - (rest @ direction)[:, None] * direction
    return mixtures[chosen]


def by_zeros(problem: Problem, span: Span, layer: DenseLayer, tries: int) -> Tensor | None:
    """All the records at once, if their zeros are found."""
    lengths = span.units.norm(dim=1)
    alive = lengths > 1e-5 * lengths.max()
    if alive.sum() < 2 * span.rank:
        return None
    basis, back = torch.linalg.qr(span.units[alive] / lengths[alive, None])
    pool, starts = basis[:0], problem.domain.drawn(_SEARCHES)
    for _ in range(tries):
        labels = problem.task.made_up_labels(torch.randint(1000, (len(starts),)))
        errors = problem.errors_at(layer, within(span, starts), labels).double()
        pool = torch.cat((pool, _sparser(basis, errors[:, alive] / lengths[alive] @ basis)))
        zeros, order = _is_zero(pool @ basis.T).sum(dim=1).sort(descending=True)
        pool = _first_independent(pool[order[: max(int((zeros > span.rank).sum()), 1)]])
        starts = problem.domain.drawn(_SEARCHES)
        if len(pool) == span.rank:
            records = _solved(torch.linalg.solve(back, pool.T), span.sizes[:, None] * span.inputs.T)
            records = (records[:, :-1] / records[:, -1:]).float().nan_to_num(0, 0, 0)
            is_off = layer.module(records)[:, alive] <= 0
            agreement = (_is_zero(pool @ basis.T) == is_off).double().mean()
            # Over several steps the units change, but a wrong mixture would still leave the domain.
            is_inside = problem.domain.beyond(records).max() < _INSIDE
            if agreement > _NEARLY_ALL or (is_inside and agreement > _MOST):
                return records
            starts = torch.lerp(
                starts, records[torch.randint(span.rank, (_SEARCHES,))], torch.rand(_SEARCHES, 1)
            )
    return None


@torch.no_grad()
def by_next_layer(problem: Problem, span: Span, layers: list[DenseLayer]) -> Tensor:
    """Those records that can be found one by one, by Gauss and Newton's method from many starts."""
    domain, first = problem.domain, layers[0].module
    probe, rank = domain.sample[:2], span.rank
    is_next = (
        len(layers) > 1
        and layers[1].bias
        and problem.inputs_of(probe)[1][1].equal(first(probe).relu())
    )
    if (
        not is_next
        or 2 * rank > first.out_features
        or not (onward := span_of(problem.gradient_of(layers[1]), rank))
    ):
        return probe[:0]
    if onward.sizes[-1] < 1e-6 * onward.sizes[0]:  # that layer has too few units to hold them all
        return probe[:0]
    outside, ways = torch.linalg.svd(onward.inputs.T).Vh[rank:].float(), _plane(span)[1]
    slopes, records = first.weight @ ways, within(span, domain.drawn(_STARTS))
    one_hot = ways[domain.is_one_hot]
    stiffness = float((outside[:, :-1] @ slopes).norm() / one_hot.norm().clamp(min=1e-9))
    for pull in _PULLS:
        hidden = first(records).relu()
        jacobians = outside[:, :-1] @ ((hidden > 0)[:, :, None] * slopes)
        residuals = hidden @ outside[:, :-1].T + outside[:, -1]
        undecided = (records - domain.snapped(records))[:, domain.is_one_hot]
        weight = pull * stiffness**2
        curvature = (
            jacobians.mT @ jacobians + weight * one_hot.T @ one_hot + 1e-9 * torch.eye(rank - 1)
        )
        slope = (residuals[:, None] @ jacobians)[:, 0] + weight * undecided @ one_hot
        records = records - _solved(curvature, slope) @ ways.T
    hidden = first(records).relu()
    errors = (hidden @ outside[:, :-1].T + outside[:, -1]).norm(dim=1) / hidden.norm(dim=1)
    found = records[errors < _EXACT / 10]
    is_repeat = (torch.cdist(found, found) < 10 * _EXACT * found.norm(dim=1)).tril(-1).any(dim=1)
    return found[~is_repeat][:rank]


class Fit(NamedTuple):
    """Each record's likeliest label, how much of its gradient is in the update, and if that is exact."""

    labels: Tensor
    sizes: Tensor
    is_exact: Tensor


def fit_of(problem: Problem, span: Span, layer: DenseLayer, records: Tensor) -> Fit:
    options = (
        torch.arange(problem.classes)
        if problem.classes
        else problem.task.made_up_labels(torch.arange(1))
    )
    errors = torch.stack(
        [problem.errors_at(layer, records, each.expand(len(records))) for each in options], 1
    ).double()
    inside = errors @ span.units
    misfit = (errors - inside @ span.units.T).norm(dim=2) / errors.norm(dim=2).clamp(min=1e-30)
    # By Wedderburn's formula, taking off this much of an outer product lowers the rank by one.
    duals = pad(records, (0, 1), value=1.0).double() @ span.inputs / span.sizes
    sizes = 1 / (inside * duals[:, None]).sum(dim=2)
    misfit, best = (misfit + ((sizes < 0) & bool(problem.classes))).min(dim=1)
    return Fit(options[best], sizes[torch.arange(len(best)), best].float(), misfit < 10 * _EXACT)
