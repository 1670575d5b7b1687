"""Functions of each value alone, casts, and values that Python asks for."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Ragged, Shared, is_own
from fldp_audit.engine.rules.table import Rules, aligned, require

rules = Rules()

_POINTWISE = """
    add sub mul div true_divide pow neg abs exp expm1 log log1p sqrt rsqrt square reciprocal sin cos erf
    clamp clip clamp_min clamp_max maximum minimum addcmul lerp masked_fill nan_to_num sign floor ceil
    round isnan isinf isfinite eq ne lt le gt ge logical_and logical_or logical_not relu relu6 leaky_relu
    elu selu celu gelu silu mish softplus hardtanh hardswish hardsigmoid sigmoid tanh clone detach
    zeros_like ones_like full_like bitwise_not
"""
# These ask whether a mask hides nothing. "No" is always right, and keeps all records in one group.
_MAY_SKIP_THE_MASK = {
    f"transformers.masking_utils._ignore_{kind}_mask_sdpa" for kind in ("bidirectional", "causal")
}
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor eq ne lt le gt ge neg invert"


@rules.of(" ".join(f"{name} {name}_" for name in _POINTWISE.split()))
@rules.of(" ".join(f"__{name}__ __r{name}__ __i{name}__" for name in _OPERATORS.split()))
def _pointwise(step: Lockstep, function: Function, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    dimensions = max(each.ndim for each in tensors)
    # Torch gives a tensor without axes no say in the result's type.
    require(all(each.ndim or not is_own(each) or len(tensors) == 1 for each in tensors))

    def behind(value: Any) -> Any:
        if isinstance(value, Tensor) and (is_own(value) or value.requires_grad):
            return aligned(step.values(value), dimensions)
        return value

    require("memory_format" not in kwargs)
    result = function(*map(behind, args), **{name: behind(each) for name, each in kwargs.items()})
    require(isinstance(result, Tensor) and result.ndim == dimensions + 1)
    return result


@rules.of("where")
def _where(step: Lockstep, function: Function, first: Any, second: Any, third: Any) -> Any:
    return _pointwise(step, function, first, second, third)


@rules.of("to type_as float double half long int bool cpu contiguous")
def _cast(step: Lockstep, function: Function, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    require(is_own(source) and "memory_format" not in kwargs)
    require(not any(map(is_own, kwargs.values())))
    args = tuple(step.values(each) if is_own(each) else each for each in args)
    if (ragged := step.ragged(source)) and function is not Tensor.contiguous:
        values = function(ragged.values, *args, **kwargs)
        return Ragged(values, ragged.present.to(values.device))
    values = step.values(source)
    result = function(values, *args, **kwargs)
    return Shared(source) if result is values else result


@rules.of("zeros ones empty")
def _filled(step: Lockstep, function: Function, *sizes: Any, **kwargs: Any) -> Any:
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes
    require(sizes and all(type(each) is int or _is_shared_number(each) for each in sizes))
    # Memory that was not cleared may hold another record's values.
    make = torch.zeros if function is torch.empty else function
    return make((step.records, *map(int, sizes)), **kwargs)


@rules.of("empty_like")
def _empty_like(step: Lockstep, _: Function, source: Tensor, **kwargs: Any) -> Tensor:
    kwargs.pop("memory_format", None)
    return torch.zeros_like(step.values(source), memory_format=torch.contiguous_format, **kwargs)


def _is_shared_number(value: object) -> bool:
    return isinstance(value, Tensor) and not is_own(value)


def _is_asked_by(names: set[str]) -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("fldp_audit.engine.", "torch.")
    ):
        frame = frame.f_back
    return (
        frame is not None and f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" in names
    )


@rules.of("item tolist __bool__ __int__ __float__ __index__")
def _into_python(step: Lockstep, function: Function, source: Tensor) -> Shared:
    if function is Tensor.__bool__ and _is_asked_by(_MAY_SKIP_THE_MASK):
        return Shared(False)
    values = step.values(source).detach()
    step.agreed((values != 0 if function is Tensor.__bool__ else values).tolist())
    return Shared(function(values[0]))


@rules.of("one_hot")
def _one_hot(step: Lockstep, function: Function, source: Tensor, num_classes: int) -> Any:
    require(type(num_classes) is int and num_classes > 0)
    return function(step.values(source), num_classes)


rules[Tensor.requires_grad.__get__] = (  # type: ignore[attr-defined]
    lambda step, _, source: Shared(step.values(source).requires_grad)
)
