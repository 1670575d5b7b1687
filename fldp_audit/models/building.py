"""Models by name, from a user's file, or from a factory function."""

import inspect
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.user_code import load_function
from fldp_audit.engine.generators import host_seeded, torch_seeded
from fldp_audit.models.built_in import BUILT_IN, Factory

MAX_PARAMETERS = 200_000_000


def get_factory(model: str | Factory) -> Factory:
    if callable(model):
        return model
    if model in BUILT_IN:
        return BUILT_IN[model]
    if ".py" in model or ":" in model:
        return load_function(model)
    raise unknown("model", model, [*BUILT_IN, "FILE.py:FACTORY"])


def with_optional_arguments(factory: Callable[..., nn.Module]) -> Factory:
    """For code from elsewhere, whose factory is called without arguments if it can be."""
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        return factory
    return lambda *_: factory()


def build_model(
    factory: Factory, input_shape: tuple[int, ...], n_classes: int, seed: int
) -> nn.Module:
    """The model with initial weights that follow from `seed`. The caller's generators are left alone."""
    with torch_seeded(seed), host_seeded(seed):
        try:
            model = factory(input_shape, n_classes)
        except Refusal:
            raise
        except Exception as failure:
            call = f"factory({input_shape}, {n_classes})"
            raise Refusal(
                f"The model's {call} failed: {type(failure).__name__}: {failure}"
            ) from failure
    if not isinstance(model, nn.Module):
        raise Refusal(
            f"The model's factory must return a torch.nn.Module, not a {type(model).__name__}."
        )
    size = sum(
        p.numel() for p in model.parameters() if not isinstance(p, nn.UninitializedParameter)
    )
    if size > MAX_PARAMETERS:
        raise Refusal(f"The model has {size:,} parameters; the limit is {MAX_PARAMETERS:,}.")
    return model


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as problem:
        raise Refusal(f"The weights do not fit this model: {problem}") from problem


def with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Ready to predict."""
    load_weights(model, weights)
    return model.eval()
