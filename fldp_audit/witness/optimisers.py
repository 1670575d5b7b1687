"""What the clients' and the server's optimisers must make of the noisy steps, worked out again."""

import math

import numpy as np

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.federation.checkpoints import SavedTraining
from fldp_audit.privacy.plan import Plan
from fldp_audit.witness.terms import Terms

ROUND_OFF = 2.0**-21  # eight times that of one float32 operation
_DECAY, _FLOOR = 0.99, 1e-8  # Adam's


def _adam(mean: Floats, square: Floats, momentum: float, steps: int) -> tuple[Floats, Floats]:
    """The direction, and how much a change in the mean changes it."""
    gain = 1 / (1 - momentum**steps) / (np.sqrt(square / (1 - _DECAY**steps)) + _FLOOR)
    return mean * gain, gain


def client_steps(
    terms: Terms,
    turns: Indices,
    clients: Indices,
    steps: Indices,
    totals: np.ndarray,
    start: np.ndarray,
) -> tuple[Floats, Floats]:
    """What each noisy sum moves its client's weights by under Adam or FedProx, and the doubt about it.

    `turns` numbers each step's round and client from 0, and `start` has the weights that it began from.
    """
    mechanism, momentum = terms.plan.mechanism, terms.momentum
    moved, velocity, square, doubt, velocity_doubt = np.zeros((5, turns.max() + 1, totals.shape[1]))
    moves, doubts = np.zeros((2, *totals.shape))
    for step in range(int(steps.max()) + 1):
        now = np.flatnonzero(steps == step)
        own, batch_sizes = turns[now], (terms.rates * terms.units)[clients[now], None]
        gradient = totals[now] / batch_sizes + mechanism.fedprox * moved[own]
        # The pull comes from a difference of float32 weights.
        off = ROUND_OFF * (
            np.abs(gradient) + mechanism.fedprox * (np.abs(start[now]) + np.abs(moved[own]))
        )
        if step:
            off += mechanism.fedprox * doubt[own]
        if mechanism.optimizer == "adam":
            velocity[own] = momentum * velocity[own] + (1 - momentum) * gradient
            square[own] = _DECAY * square[own] + (1 - _DECAY) * gradient**2
            velocity_doubt[own] = np.maximum(velocity_doubt[own], off)
            direction, gain = _adam(velocity[own], square[own], momentum, step + 1)
            unsure = (step + 2) * velocity_doubt[own] * gain * (1 + np.abs(direction))
            unsure = np.minimum(unsure, 2 / math.sqrt(1 - _DECAY) + 2 * np.abs(direction))
        else:
            direction = velocity[own] = momentum * velocity[own] + gradient
            unsure = velocity_doubt[own] = (
                momentum * velocity_doubt[own] + off + ROUND_OFF * np.abs(direction)
            )
        moves[now] = -mechanism.learning_rate * direction
        doubts[now] = mechanism.learning_rate * unsure
        moved[own] += moves[now]
        doubt[own] += doubts[now] + ROUND_OFF * (np.abs(start[now]) + np.abs(moved[own]))
    return moves, doubts


class ServerSteps:
    """Follows the server's optimiser on every weight. All that it sees has been released."""

    def __init__(self, plan: Plan, saved: SavedTraining | None) -> None:
        assert plan.server
        self._plan, self._optimiser = plan, plan.server
        self._rounds = [index for index in range(plan.rounds) if plan.is_released(index)]
        self._places = {index: place for place, index in enumerate(self._rounds)}
        averaged = max(math.ceil(plan.server.average_last * len(self._rounds)), 1)
        self._first_averaged = len(self._rounds) - averaged
        state = {
            name: each[0].double().numpy() for name, each in (saved.state if saved else {}).items()
        }
        self._velocity, self._square, self._mean = (
            state.get(name, np.zeros(1)) for name in ("velocity", "square", "mean")
        )
        self._largest_velocity, self._mean_doubt = np.abs(self._velocity), np.zeros(1)

    def follows(self, index: int, before: np.ndarray, total: Floats, after: np.ndarray) -> bool:
        """`total` is the release with the server's noise, and `after` the model that was shown next."""
        plan, momentum, place = self._plan, self._optimiser.momentum, self._places.get(index, 0)
        update = total / plan.total_weight(index)
        if self._optimiser.name == "adam":
            self._velocity = momentum * self._velocity + (1 - momentum) * update
            self._square = _DECAY * self._square + (1 - _DECAY) * update**2
            direction, gain = _adam(self._velocity, self._square, momentum, place + 1)
        else:
            direction = self._velocity = momentum * self._velocity + update
            gain = np.ones(1)
        self._largest_velocity = np.maximum(
            self._largest_velocity, np.abs(update) + np.abs(self._velocity)
        )
        expected = before + plan.server_learning_rate * direction
        sizes = gain * self._largest_velocity / (1 - momentum) + np.abs(direction) / (1 - _DECAY)
        doubt = ROUND_OFF * (np.abs(before) + plan.server_learning_rate * sizes) + 1e-30
        if (count := place + 1 - self._first_averaged) > 0:
            self._mean = self._mean + (expected - self._mean) / count
            self._mean_doubt = np.maximum(self._mean_doubt, doubt) + ROUND_OFF * (
                np.abs(expected) + np.abs(self._mean)
            )
        if place == len(self._rounds) - 1:
            expected, doubt = self._mean, self._mean_doubt
        return not (np.abs(after - expected) > doubt).any()
