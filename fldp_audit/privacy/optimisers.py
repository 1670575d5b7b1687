"""The optimisers' settings, and how much each step counts in the end. All of them are post-processing."""

import math
from dataclasses import dataclass

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.study import OptimizerName

ADAM_MOMENTUM = 0.9


def step_gains(steps: int, momentum: float, pull: float = 0.0) -> Floats:
    """How far each step's gradient has moved the weights after the last, in learning rates.

    `pull` is the share of their way by which each step draws the weights back.
    """
    if not pull:
        return np.asarray((1 - momentum ** np.arange(steps, 0, -1)) / (1 - momentum))
    moved, velocity, gains = 1.0, 1.0, []
    for _ in range(steps):
        gains.append(moved)
        velocity = momentum * velocity - pull * moved
        moved += velocity
    return np.array(gains[::-1])


@dataclass(frozen=True, kw_only=True)
class ServerOptimiser:
    """What the server makes of the averaged updates, beyond adding each to the model."""

    name: OptimizerName = "sgd"
    momentum: float = 0.0
    # The share of the rounds whose models are averaged into the released one.
    average_last: float = 0.0

    def averaged_rounds(self, rounds: int) -> int:
        return max(math.ceil(self.average_last * rounds), 1)

    def round_gains(self, rounds: int) -> Floats:
        """How much each round's update counts in the released model. For Adam this is only a guide."""
        kept = step_gains(rounds, self.momentum) * (1 - self.momentum if self.name == "adam" else 1)
        # The gains in the model after round t are the last t + 1 of these.
        from_here_on = np.append(np.cumsum(kept[::-1])[::-1], np.zeros(rounds))
        count = self.averaged_rounds(rounds)
        return np.asarray((from_here_on[:rounds] - from_here_on[count : count + rounds]) / count)

    def describe(self) -> str:
        method = "Adam" if self.name == "adam" else "SGD"
        text = f"The server steps by {method} with momentum {self.momentum:g}."
        if self.average_last:
            text += f" The released model is the mean of the last {self.average_last:.0%} of the rounds'."
        return text
