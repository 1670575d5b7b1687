"""The two classical composition theorems, each at its best split of δ."""

import math
from collections.abc import Sequence

import numpy as np

from fldp_audit.accountants.losses import ROUNDING
from fldp_audit.accountants.protocol import PairAccountant
from fldp_audit.accountants.single_step import step_epsilon
from fldp_audit.accountants.steps import Step, loss_of
from fldp_audit.common.arrays import Floats

_ROUND_UP = 1 + 1e3 * ROUNDING


class _Steps:
    """Single-step guarantees of a list of events, for any way to share δ among them."""

    def __init__(self, events: Sequence[Step]) -> None:
        self.losses = [loss_of(event) for event in events]
        self.counts = np.array([event.steps for event in events], dtype=float)

    def epsilons(self, shares: Floats) -> Floats:
        """ε of one step of each event, whose steps use up its share of δ together."""
        deltas = shares / self.counts / _ROUND_UP
        return np.array([step_epsilon(*pair) for pair in zip(self.losses, deltas, strict=True)])

    def best_shares(self, delta: float) -> Floats:
        """Shares of `delta` at which moving a little from one event to another gains nothing."""
        shares = delta * self.counts / self.counts.sum()
        for _ in range(3 if len(shares) > 1 else 0):
            gain = self.counts * (self.epsilons(shares * 0.9) - self.epsilons(shares))
            if gain.sum() > 0:
                gain = np.maximum(gain, gain.sum() * 1e-9)
                shares = delta * gain / gain.sum()
        return np.asarray(shares)


class BasicComposition(PairAccountant):
    """The ε of the steps add up, and so do their δ."""

    name = "basic"

    def bracket(self, events: Sequence[Step], delta: float) -> tuple[float, float]:
        steps = _Steps(events)
        return 0.0, float(steps.counts @ steps.epsilons(steps.best_shares(delta))) * _ROUND_UP


class AdvancedComposition(PairAccountant):
    """Steps that are (εᵢ, δᵢ)-DP compose to (ε, δ' + Σ δᵢ)-DP for any δ' > 0, with

        ε = min(Σ εᵢ,  Σ εᵢ tanh(εᵢ / 2) + sqrt(2 log(1 / δ') Σ εᵢ²))

    (Dwork, Rothblum and Vadhan 2010, with the drift term of Kairouz, Oh and Viswanath 2015).
    """

    name = "advanced"

    def bracket(self, events: Sequence[Step], delta: float) -> tuple[float, float]:
        from scipy.optimize import minimize_scalar  # slow to import, and only needed here

        steps = _Steps(events)
        shares = steps.best_shares(delta)

        def total(log_odds: float) -> float:
            for_steps, for_theorem = 1 / (1 + math.exp(-log_odds)), 1 / (1 + math.exp(log_odds))
            each = steps.epsilons(shares * for_steps)
            spread = math.sqrt(-2 * math.log(delta * for_theorem) * (steps.counts @ each**2))
            return float(steps.counts @ (each * np.tanh(each / 2))) + spread

        best = minimize_scalar(total, bounds=(-16, 16), method="bounded", options={"xatol": 0.05})
        return 0.0, min(float(best.fun), float(steps.counts @ steps.epsilons(shares))) * _ROUND_UP
