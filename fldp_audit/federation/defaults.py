"""Rules for what the user leaves open. They read only public numbers, never a data set's name."""

import math
from dataclasses import dataclass, replace

from fldp_audit.federation.plan import Plan


@dataclass(frozen=True)
class Habits:
    """What a kind of model needs. Steps and noise are lengths in weight space."""

    full_batch_up_to: int
    fewest_steps: int
    longest_step: float  # the learning rate times the clip norm, beyond which training is unstable
    noise_borne: (
        float  # the deviation of all noise in a final weight that the model still tolerates
    )
    plain_learning_rate: float


_LINEAR = Habits(1024, 60, 2.0, 0.25, 0.5)
_WIDE_LINEAR = Habits(1024, 200, 1.5, 0.07, 0.05)
_NETWORK = Habits(64, 300, 1.5, 0.1, 0.1)
_WIDE = 200  # input values
_BATCHES_AN_EPOCH = 36
_EPOCHS = 30
_ROUNDS = 30, 2000

# Averaging often lets the clients' noise cancel before it can lead their models apart.
LOCAL_STEPS = 2
UPDATE_BATCH_SIZE, UPDATE_ROUNDS = 32, 50  # where the unit is the client, whose size is private
CLIP_NORM = 1.0
UPDATE_CLIP_NORM = 0.1  # so small that most updates are clipped, and the server sets the step


def model_name(input_shape: tuple[int, ...]) -> str:
    return "small-cnn" if len(input_shape) == 3 and min(input_shape[1:]) >= 20 else "logreg"


def habits_of(model: object, input_shape: tuple[int, ...]) -> Habits:
    if model != "logreg":
        return _NETWORK
    return _WIDE_LINEAR if math.prod(input_shape) > _WIDE else _LINEAR


def batch_size(habits: Habits, typical_units: int) -> int:
    return max(habits.full_batch_up_to, math.ceil(typical_units / _BATCHES_AN_EPOCH))


def rounds(habits: Habits, sample_rate: float, steps_a_round: int) -> int:
    steps = max(habits.fewest_steps, _EPOCHS / sample_rate)
    return min(max(_ROUNDS[0], math.ceil(steps / steps_a_round)), _ROUNDS[1])


def delta(units: int) -> float:
    """1e-5, or the power of ten that stays below half of 1/n."""
    return float(min(1e-5, 10.0 ** math.floor(math.log10(0.5 / units))))


def final_noise(plan: Plan) -> float:
    """The standard deviation of all the noise that ends up in each weight of the final model."""
    variances = [(client.units * plan.update_noise(client)) ** 2 for client in plan.clients]
    server = plan.server_noise() ** 2

    def in_round(index: int) -> float:
        return (server + sum(variances[k] for k in plan.invited(index))) / plan.total_weight(
            index
        ) ** 2

    total = sum(map(in_round, range(plan.rounds))) if plan.schedule else plan.rounds * in_round(0)
    return plan.server_learning_rate * math.sqrt(total)


def private_step(plan: Plan, habits: Habits) -> float:
    """The largest learning rate, of the clients or for whole updates the server, that the noise allows.

    Signal and noise both grow with it, so it is set by the noise that the model can bear.
    """
    assert plan.clip_norm
    if plan.unit == "client":
        noise, stable = (
            final_noise(replace(plan, server_learning_rate=1.0)),
            habits.longest_step / 5,  # clipped updates agree far more than clipped gradients do
        )
    else:
        noise, stable = (
            final_noise(replace(plan, learning_rate=1.0)),
            habits.longest_step * (1 - plan.momentum),
        )
    rate = min(stable / plan.clip_norm, habits.noise_borne / noise if noise else math.inf)
    return float(f"{rate:.2g}")
