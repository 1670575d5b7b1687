"""Rules for what the user leaves open. They read only public numbers, never a data set's name."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fldp_audit.common.errors import Refusal
from fldp_audit.schema import Classification, Regression, Schema
from fldp_audit.study import PrivacyOptions, TrainingOptions


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """What a kind of model needs. docs/training.md gives the accuracy that these values reach."""

    full_batch_up_to: int
    min_steps: int
    max_step_length: float  # the learning rate times the clip norm; longer steps are unstable
    max_final_noise_std: float  # of all the noise in a final weight, that the model still bears
    plain_learning_rate: float  # for gradients that are not clipped
    max_adam_rate: float = 0.1
    clip_norm: float = 1.0  # of a record's gradient
    # Averaging often lets the clients' noise cancel before it leads their models apart.
    local_steps: int = 2
    input_norm: float | None = None  # to which centred inputs are scaled
    may_bend: bool = False
    server_momentum: float = 0.0
    average_last: float = 0.0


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
    max_adam_rate=0.01,
)
_NETWORK = TrainingDefaults(
    full_batch_up_to=64,
    min_steps=300,
    max_step_length=1.5,
    max_final_noise_std=0.1,
    plain_learning_rate=0.1,
    max_adam_rate=0.01,
)
_MOST_NARROW_INPUTS = 200
_STEPS_FOR_ENCODED_IMAGES = 400
MAX_DELTA = 1e-5


LINEAR_MODELS = "logreg", "linear"
# With this norm the bias, whose input is 1, takes little of the clip norm and still learns.
_INPUT_NORM = 2.5
_SERVER_MOMENTUM = 0.8
# The deviation that noise may add to a record's score. Many classes lie further apart than two.
_SCORE_NOISE, _SCORE_NOISE_OF_MANY_CLASSES = 0.85, 1.2
# The share of the inputs' variance that one direction may have. Arrays spread theirs over many.
_STEEPEST_OF_COLUMNS, _STEEPEST_OF_ARRAYS = 0.75, 0.15
# The largest error, as the norm of the loss's gradient at a record's outputs, that is not clipped.
_CLIPPED_HARD = 0.37
_UNCLIPPED_IN_REGRESSION, _UNCLIPPED_IN_SURVIVAL = 1.2, 0.7
_UNCLIPPED_OF_TWO_CLASSES, _UNCLIPPED_OF_MANY = 0.9, 0.6  # as shares of the most possible, √2
# Units times ε over the root of the noise shares. Below the first, no risk can be calibrated anyway.
_WEAK_SIGNAL, _STRONG_SIGNAL = 200, 1500


def default_model(schema: Schema) -> str:
    return "logreg" if isinstance(schema.task, Classification) else "linear"


def _unclipped_error(schema: Schema, privacy: PrivacyOptions, *, is_array: bool) -> float:
    """Clipping the errors of a rare class lowers every predicted risk, but not clipping costs noise."""
    task = schema.task
    if not isinstance(task, Classification):
        return _UNCLIPPED_IN_REGRESSION if isinstance(task, Regression) else _UNCLIPPED_IN_SURVIVAL
    if is_array and task.outputs > 2:
        return _CLIPPED_HARD
    shares = len(schema.clients) if privacy.trust == "local" else 1
    signal = (
        sum(e.units for e in schema.clients) * (privacy.epsilon or math.inf) / math.sqrt(shares)
    )
    largest = math.sqrt(2) * (
        _UNCLIPPED_OF_TWO_CLASSES if task.outputs == 2 else _UNCLIPPED_OF_MANY
    )
    return float(np.interp(signal, (_WEAK_SIGNAL, _STRONG_SIGNAL), (_CLIPPED_HARD, largest)))


def _centred_linear(schema: Schema, privacy: PrivacyOptions) -> TrainingDefaults:
    """With inputs of a known norm, the gradients' size and the stable step follow from the loss."""
    outputs, is_array = schema.task.outputs, all(code.encoder for code in schema.columns)
    is_wide = is_array or any(code.encoder for code in schema.columns)
    curvature = {"classification": 0.5 if outputs == 2 else 0.3, "regression": 1.0, "survival": 2.0}
    steepest = (_STEEPEST_OF_ARRAYS if is_array else _STEEPEST_OF_COLUMNS) * _INPUT_NORM**2
    stable_rate = 2 / (curvature[schema.task.type] * max(steepest, 1))
    error = _unclipped_error(schema, privacy, is_array=is_array)
    clip_norm = float(f"{error * math.hypot(_INPUT_NORM, 1):.2g}")
    score_noise = _SCORE_NOISE_OF_MANY_CLASSES if outputs > 2 else _SCORE_NOISE
    plain = _WIDE_LINEAR if is_wide else _LINEAR
    return TrainingDefaults(
        full_batch_up_to=1024 if is_wide else 8192,
        min_steps=_STEPS_FOR_ENCODED_IMAGES if schema.encoder else plain.min_steps,
        max_step_length=stable_rate * clip_norm,
        max_final_noise_std=score_noise / _INPUT_NORM / math.sqrt(min(outputs, 2)),
        plain_learning_rate=float(f"{stable_rate / 2:.2g}"),
        clip_norm=clip_norm,
        local_steps=1,
        input_norm=_INPUT_NORM,
        may_bend=True,
        server_momentum=_SERVER_MOMENTUM,
        average_last=0.25 if is_wide else 0.5,
    )


def _is_centred(
    model: object, schema: Schema, training: TrainingOptions, privacy: PrivacyOptions
) -> bool:
    """Settings that the user tuned by hand keep the scale of inputs that they were tuned for."""
    if schema.is_encoded:
        return bool(schema.scaling and schema.scaling.norm)
    has_known_size = bool(schema.columns or schema.encoder or schema.holds_bytes)
    if training.centre_inputs == "yes" and not has_known_size:
        raise Refusal(
            "--centre-inputs is for tables, images of bytes and encoders, whose size is known."
        )
    if training.centre_inputs:
        return training.centre_inputs == "yes"
    is_tuned = training.learning_rate or privacy.clip_norm or privacy.noise_multiplier is not None
    is_suited = model in LINEAR_MODELS or (
        model == "mlp" and bool(schema.columns or schema.encoder)
    )
    return has_known_size and is_suited and not is_tuned


def defaults_for(
    model: object, schema: Schema, training: TrainingOptions, privacy: PrivacyOptions
) -> TrainingDefaults:
    is_flat = len(schema.input_shape(schema.encoding)) == 1
    if _is_centred(model, schema, training, privacy) and (is_flat or model in LINEAR_MODELS):
        linear = _centred_linear(schema, privacy)
        if model in LINEAR_MODELS:
            return linear
        return replace(
            _NETWORK, clip_norm=linear.clip_norm, input_norm=_INPUT_NORM, average_last=0.5
        )
    if model not in LINEAR_MODELS:
        found = _NETWORK
    else:
        is_wide = math.prod(schema.record_shape) > _MOST_NARROW_INPUTS
        found = _WIDE_LINEAR if is_wide else _LINEAR
    if isinstance(schema.task, Classification):
        return found
    # These losses curve more, and their gradients have no bound.
    stable = min(found.plain_learning_rate, 0.5 / (math.prod(schema.record_shape) + 1))
    return replace(found, plain_learning_rate=float(f"{stable:.2g}"))


def default_delta(all_units: int, units_in_one_release: int) -> float:
    """1e-5, or the power of ten below 1/n for all units, and below half of that for one release."""
    limit = min(1 / (all_units + 1), 0.5 / units_in_one_release)
    return float(min(MAX_DELTA, 10.0 ** math.floor(math.log10(limit))))


def largest_rate(stable: float, noise_per_rate: float, defaults: TrainingDefaults) -> float:
    """Signal and noise both grow with a learning rate, so the noise that the model bears sets it."""
    bearable = defaults.max_final_noise_std / noise_per_rate if noise_per_rate else math.inf
    return float(f"{min(stable, bearable):.2g}")
