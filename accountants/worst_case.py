"""Composition where each stage is one of several alternatives, and nobody knows which."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from fldp_audit.accountants.domination import Composable, dominating
from fldp_audit.accountants.losses import FiniteLoss
from fldp_audit.accountants.neighbours import ZERO_OUT, Neighbours
from fldp_audit.accountants.prv import PrvAccountant, compose
from fldp_audit.accountants.tradeoff import TradeOff

Alternatives = Sequence[Sequence[Composable]]

_MOST_PATHS = 100  # up to so many choices of alternatives are each composed exactly
_LINES = 600
_SLACK = 1e-9  # of δ, for the round-off of the masses


def _covering_loss(alternatives: Alternatives) -> tuple[FiniteLoss, float]:
    """A mechanism that reveals at least as much as each, but for the chance returned beside it.

    Its δ joins the dots of the largest δ at each ε (Doroshenko et al. 2022). δ is convex in exp(ε),
    so every chord between upper bounds is an upper bound.
    """
    curves = [TradeOff.of(events) for events in alternatives]
    epsilons = max(1e-6, *(each.epsilons[-1] for each in curves)) * np.linspace(0, 1, _LINES) ** 2
    deltas = [np.interp(np.exp(epsilons), np.exp(each.epsilons), each.deltas) for each in curves]
    ratios, deltas_at, starts = TradeOff(epsilons, np.max(deltas, axis=0)).envelope
    middle = max((1 - deltas_at[-1]) / (1 + ratios[-1]), starts[-1])
    # Along the ROC curve, each line is an outcome with its own likelihood ratio. The rest mirrors it.
    absent = np.maximum(np.diff(np.append(starts, middle)), 1e-300)
    log_q = np.log(absent)
    log_p = log_q + np.log(ratios)
    loss = FiniteLoss(np.append(log_p, log_q), np.append(log_q, log_p), symmetric=True)
    return loss, float(deltas_at[0])


def worst_case_epsilon(
    stages: Sequence[Alternatives], delta: float, *, neighbours: Neighbours = ZERO_OUT
) -> float:
    """An ε that holds at `delta` whichever alternative each stage takes."""
    stages = [[dominating(events, neighbours) for events in stage] for stage in stages]
    if math.prod(map(len, stages)) <= _MOST_PATHS:
        paths = ([event for events in path for event in events] for path in product(*stages))
        return max(PrvAccountant().epsilon(events, delta).epsilon for events in paths)
    losses, failures = zip(*map(_covering_loss, stages), strict=True)
    if (left := delta * (1 - _SLACK) - sum(failures)) <= 0:
        return math.inf
    return compose.epsilon_bracket([(loss, 1) for loss in losses], left, 1e-3)[1]
