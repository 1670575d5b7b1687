"""Rules for what the user leaves open. They read only public numbers, never a data set's name."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a kind of model needs. docs/training.md gives the accuracy that these values reach."""

    full_batch_up_to: int
    min_steps: int
    max_step_length: float  # the learning rate times the clip norm; longer steps are unstable
    max_final_noise_std: float  # of all the noise in a final weight, that the model still bears
    plain_learning_rate: float  # for gradients that are not clipped


_LINEAR = TrainingDefaults(
    full_batch_up_to=1024,
    min_steps=60,
    max_step_length=2.0,
    max_final_noise_std=0.25,
    plain_learning_rate=0.5,
)
_WIDE_LINEAR = TrainingDefaults(
    full_batch_up_to=1024,
    min_steps=200,
    max_step_length=1.5,
    max_final_noise_std=0.07,
    plain_learning_rate=0.05,
)
_NETWORK = TrainingDefaults(
    full_batch_up_to=64,
    min_steps=300,
    max_step_length=1.5,
    max_final_noise_std=0.1,
    plain_learning_rate=0.1,
)
_MOST_NARROW_INPUTS = 200
_MAX_DELTA = 1e-5


def defaults_for(model: object, record_shape: tuple[int, ...]) -> TrainingDefaults:
    if model != "logreg":
        return _NETWORK
    return _WIDE_LINEAR if math.prod(record_shape) > _MOST_NARROW_INPUTS else _LINEAR


def default_delta(all_units: int, units_in_one_release: int) -> float:
    """1e-5, or the power of ten below 1/n for all units, and below half of that for one release."""
    limit = min(1 / (all_units + 1), 0.5 / units_in_one_release)
    return float(min(_MAX_DELTA, 10.0 ** math.floor(math.log10(limit))))


def largest_rate(stable: float, noise_per_rate: float, defaults: TrainingDefaults) -> float:
    """Signal and noise both grow with a learning rate, so the noise that the model bears sets it."""
    bearable = defaults.max_final_noise_std / noise_per_rate if noise_per_rate else math.inf
    return float(f"{min(stable, bearable):.2g}")
