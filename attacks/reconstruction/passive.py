"""A curious observer's reconstruction: the algebra as far as it goes, and gradient matching for the rest."""

import math
from dataclasses import replace

import torch

from fldp_audit.attacks.reconstruction import algebra
from fldp_audit.attacks.reconstruction.matching import by_matching
from fldp_audit.attacks.reconstruction.problem import DenseLayer, Guesses, Problem

_MOST_EXACT = 64  # records, beyond which the algebra's searches find none
_MOST_PASSES, _TRIES = 12, 3
_LEFT = 1e-3  # of the gradient, when all its records are taken off


def _span(problem: Problem, layer: DenseLayer, scale: float) -> algebra.Span | None:
    """A rank far below the expected batch is that of the model or of the columns, and counts no records."""
    span = algebra.span_of(problem.gradient_of(layer), scale=scale)
    fewest = problem.rows - 4 * math.sqrt(problem.rows)
    return (
        span if span and span.rank >= fewest and layer.module.out_features > span.rank + 1 else None
    )


def _one_pass(problem: Problem, span: algebra.Span, layers: list[DenseLayer]) -> torch.Tensor:
    if span.rank == 1:
        return algebra.within(span, problem.domain.sample[:1])
    if len(found := algebra.by_next_layer(problem, span, layers)):
        return found
    all_at_once = algebra.by_zeros(problem, span, layers[0], _TRIES)
    return found if all_at_once is None else all_at_once


def reconstruct(problem: Problem, starts: int, steps: int) -> Guesses:
    """`starts` and `steps` are those of gradient matching."""
    found, span, whole = list[Guesses](), None, float(problem.gradient.norm())
    if layers := algebra.first_layers(problem):
        scale = float(problem.gradient_of(layers[0]).norm())
        span = _span(problem, layers[0], scale)
        for _ in range(_MOST_PASSES):
            if not span or span.rank > _MOST_EXACT:
                break
            with torch.no_grad():
                candidates = _one_pass(problem, span, layers)
            if not len(candidates):
                break
            fit = algebra.fit_of(problem, span, layers[0], candidates)
            # Several steps blur each record's part, but not the records themselves.
            kept = fit.is_exact | (len(candidates) == span.rank > 1)
            if not kept.any():
                break
            found.append(exact := Guesses(candidates[kept], fit.labels[kept], int(kept.sum())))
            rest = problem.gradient - fit.sizes[kept] @ problem.own_gradients(*exact[:2])
            problem = replace(
                problem, gradient=rest.nan_to_num(0, 0, 0), rows=span.rank - exact.exact
            )
            span = (
                algebra.span_of(problem.gradient_of(layers[0]), problem.rows)
                if problem.rows
                else None
            )
    rows, failure = problem.rows, None
    if span:
        # Columns that are tied to each other hold the first layer's rank below the count.
        later = (algebra.span_of(problem.gradient_of(each)) for each in layers[1:-1])
        rows = max([span.rank, *(each.rank for each in later if each and not found)])
    if rows and problem.gradient.norm() > _LEFT * whole:
        try:
            found.append(by_matching(problem, rows, span, starts, steps))
        except RuntimeError as error:  # not every layer can be vectorised, or differentiated twice
            failure = error
    if not found:  # or else the gradient is zero
        return Guesses(problem.domain.sample[:1], problem.likely_labels(1), 0, failure)
    records = problem.domain.snapped(torch.cat([each.records for each in found]))
    labels = torch.cat([each.labels for each in found])
    return Guesses(records, labels, sum(each.exact for each in found), failure)
