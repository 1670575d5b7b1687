"""A test of a trade-off curve that stays valid when canaries share a run.

Suppose that each canary is present by a fair coin and passes through its own copy of a mechanism,
whose outputs are then post-processed together in any way. A bettor's wealth is multiplied by
exp(a) for each right guess of "present" and by exp(-b) for each wrong one. Given the mechanisms'
outputs the coins are independent, so no post-processing beats guessing each from its own output,
and the mean factor for one canary is at most

    1 + (exp(a) - 1) δ(ε) / 2,    where exp(ε) = (1 - exp(-b)) / (exp(a) - 1).

Wealth over that bound is an e-value, and so is its mean over a fixed grid of bets.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fldp_audit.accountants import TradeOff
from fldp_audit.common.arrays import Floats

_THRESHOLDS = np.array([-1, 0, 0.5, 1, 1.5, 2, 3, 4, 6, 10])  # on the log likelihood ratio
_SLOPES = np.exp(np.r_[-4, -3, -2, -1, -0.5, 0:4:0.1, 4, 5, 6, 8])[:, None, None]
_PENALTIES = np.geomspace(2e-3, 8, 16)[:, None]
_FAVOURED_SHARE, _EVEN_STAKE = 0.7, 5.0


@dataclass(frozen=True, eq=False)
class Bets:
    canaries: int
    right: Floats  # at each threshold
    wrong: Floats
    favours_even: bool = False  # the bet that is best against a curve close to the true one

    @classmethod
    def of(cls, scores: NDArray[np.floating], present: NDArray[np.bool_]) -> Self:
        guessed = scores.reshape(-1, 1) > _THRESHOLDS
        right = guessed[present.reshape(-1)].sum(axis=0)
        return cls(scores.size, right, guessed.sum(axis=0) - right)

    def refutes(self, curve: TradeOff, alpha: float) -> bool:
        return self.margin(curve, alpha) < 1

    def margin(self, curve: TradeOff, alpha: float) -> float:
        """Below 1, the curve is refuted. If it holds, that has chance at most `alpha`."""
        # δ is convex in exp(ε), so a chord lies above it. A negative ε follows by symmetry.
        steep, flat = np.maximum(_SLOPES, 1 / _SLOPES), np.minimum(_SLOPES, 1)
        deltas = 1 - flat + flat * np.interp(steep, np.exp(curve.epsilons), curve.deltas)
        gain = -np.expm1(-_PENALTIES) / _SLOPES
        wealth = (
            np.log1p(gain) * self.right
            - _PENALTIES * self.wrong
            - self.canaries * np.log1p(gain * deltas / 2)
        )
        shares = np.full(wealth.shape, 1 / wealth.size)
        if self.favours_even:
            stake = np.abs(np.log(_PENALTIES * math.sqrt(self.canaries) / _EVEN_STAKE)).argmin()
            shares *= 1 - _FAVOURED_SHARE
            shares[np.abs(_SLOPES - 1).argmin(), stake, np.abs(_THRESHOLDS).argmin()] += (
                _FAVOURED_SHARE
            )
        return math.sqrt((-np.log(shares * alpha) / np.maximum(wealth, 1e-9)).min())
