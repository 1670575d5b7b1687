"""What a call of torch does, as far as its name tells, and the tensors among its arguments."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]

_ATTRIBUTES = "dtype device ndim layout is_cpu is_cuda is_meta is_nested is_sparse"
ALIKE_FOR_ALL = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()}
ALIKE_FOR_ALL |= {Tensor.dim, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex}
SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__}  # type: ignore[attr-defined]
READS_NO_VALUES = ALIKE_FOR_ALL | SIZES
# A name that matches by chance costs only time.
_DRAWS = re.compile(
    "rand|normal(_|$)|bernoulli|uniform|dropout|multinomial|poisson|binomial|gamma|dirichlet"
    "|exponential|geometric|cauchy|rrelu|gumbel|fractional|attention|lstm|gru|rnn"
)
# Each record gets its own: the first four may be written to, and a lookup has a cheap gradient.
_NEVER_SHARED = {"zeros", "ones", "empty", "full", "embedding"}
_WRITES = re.compile(
    r"[^_].*_|_[^_].*_|__(setitem|set|i(add|sub|mul|\w*div|mod|pow|and|or|xor|.shift|matmul))__"
)
_REACHES_MEMORY = re.compile("strided|resize|^set_$|^__set__$|storage|hook|^numpy$|^__array|dlpack")


class Kind(NamedTuple):
    name: str
    draws: bool
    writes: bool
    is_never_shared: bool
    reaches_memory: bool


@lru_cache(maxsize=4096)
def kind_of(function: Function) -> Kind:
    name = getattr(function, "__name__", "")
    draws = bool(_DRAWS.search(name))
    return Kind(
        name,
        draws=draws,
        writes=bool(_WRITES.fullmatch(name)),
        is_never_shared=draws or name in _NEVER_SHARED,
        reaches_memory=bool(_REACHES_MEMORY.search(name)),
    )


def tensors_in(values: Iterable[Any], found: list[Tensor]) -> list[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            tensors_in(value, found)
        elif type(value) is slice:
            tensors_in((value.start, value.stop, value.step), found)
    return found


def rebuilt(like: Any, parts: list[Any]) -> Any:
    return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)


def replaced(value: Any, replace: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return rebuilt(value, [replaced(each, replace) for each in value])
    if type(value) is slice:
        return slice(*replaced((value.start, value.stop, value.step), replace))
    if type(value) is dict:
        return {name: replaced(each, replace) for name, each in value.items()}
    return value
