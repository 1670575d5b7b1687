"""What the best of a secret number of trials reveals."""

from functools import lru_cache

from fldp_audit.accountants import Gaussian, Neighbours, TradeOff
from fldp_audit.accountants.neighbours import ZERO_OUT
from fldp_audit.accountants.selection import Selection
from fldp_audit.privacy.plan import Tuning


@lru_cache(maxsize=16)
def _one_trial(tuning: Tuning, neighbours: Neighbours) -> tuple[Selection, TradeOff]:
    assert tuning.mean_trials
    curve = TradeOff.of([Gaussian(1 / tuning.mu)], neighbours=neighbours)
    deltas = (curve.deltas + tuning.delta).clip(max=1)
    return Selection(tuning.mean_trials), TradeOff(curve.epsilons, deltas)


def selected_curve(tuning: Tuning, neighbours: Neighbours = ZERO_OUT) -> TradeOff:
    """Guarantee: it covers the best trial alone, if trials are alike, independent and secret in number."""
    selection, trial = _one_trial(tuning, neighbours)
    return selection.curve(trial)


def selected_epsilon(tuning: Tuning, delta: float, neighbours: Neighbours = ZERO_OUT) -> float:
    selection, trial = _one_trial(tuning, neighbours)
    return selection.epsilon(trial, delta)
