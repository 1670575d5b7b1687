"""What a call of torch does, as far as its name tells, and the tensors among its arguments."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Any]

_PLACE, _FORM = "device is_cpu is_cuda is_meta", "dtype ndim layout is_nested is_sparse"
PLACES = {getattr(Tensor, name).__get__ for name in _PLACE.split()}
FORMS = {getattr(Tensor, name).__get__ for name in _FORM.split()}
FORMS |= {Tensor.dim, Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex}
SIZES = {Tensor.shape.__get__, Tensor.size, Tensor.numel, Tensor.__len__}  # type: ignore[attr-defined]
READS_NO_VALUES = PLACES | FORMS | SIZES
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

# For some others, such as `one_hot`, `torch.vmap` lets a bad index reach the next record.
_SAFE_IN_VMAP = """
    __get__ t movedim swapaxes permute transpose view reshape view_as reshape_as
    expand expand_as repeat tile roll flip squeeze unfold tril triu diagonal tril_ triu_ cat stack pad type
    to type_as new_zeros new_ones new_full new_empty copy_ fill_ zero_ masked_fill masked_fill_ where add
    sub mul div pow add_ mul_ clamp eq ne lt le gt ge __eq__ __ne__ __rsub__ __rdiv__ __rtruediv__ sum mean
    any all std var norm linalg_vector_norm normalize topk einsum matmul mm bmm baddbmm linear
    bilinear cosine_similarity glu prelu layer_norm rms_norm group_norm instance_norm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention rand randn rand_like
    randn_like normal_ uniform_ bernoulli_ cross_entropy nll_loss binary_cross_entropy mse_loss l1_loss
    binary_cross_entropy_with_logits smooth_l1_loss huber_loss poisson_nll_loss log_sigmoid logaddexp lgamma
"""
_VIEW_OR_COPY = {"contiguous", "view", "reshape", "flatten", "view_as", "reshape_as"}


class Kind(NamedTuple):
    name: str
    draws: bool
    writes: bool
    is_never_shared: bool
    reaches_memory: bool
    may_copy: bool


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
        may_copy=name in _VIEW_OR_COPY,
    )


def _is_plain_index(index: Any, *, may_hold_places: bool) -> bool:
    """`torch.vmap` misplaces the records' axis if lists of places have a slice between them."""
    parts = index if type(index) is tuple else (index,)
    picks = [
        at for at, each in enumerate(parts) if not isinstance(each, slice | EllipsisType | None)
    ]
    if all(type(parts[at]) is int for at in picks):
        return True
    are_places = all(each.dtype in (torch.int32, torch.int64) for each in tensors_in(parts, []))
    return may_hold_places and are_places and picks[-1] - picks[0] == len(picks) - 1


def suits_vmap(name: str, args: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
    """It depends on no value."""
    kinds = {each.dtype for each in tensors if each.is_floating_point()}
    if len(kinds) > 1 and not all(each.ndim for each in tensors):
        return False  # `torch.vmap` would give a tensor without axes a say in the result's type
    if name in ("__getitem__", "__setitem__"):
        return _is_plain_index(args[1], may_hold_places=name == "__getitem__")
    return name in _SAFE_IN_VMAP.split() and (name != "roll" or bool(args and args[0].ndim))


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


def target_of(kind: Kind, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that the call writes to."""
    if kwargs.get("out") is not None:
        return tensors_in([kwargs["out"]], [])[0]
    # These write to their second argument: a table of embeddings, or running statistics.
    learns = kind.name in ("batch_norm", "instance_norm") and (
        kwargs.get("training") or kwargs.get("use_input_stats")
    )
    if learns or kwargs.get("max_norm") is not None:
        second: Tensor | None = args[1] if len(args) > 1 else kwargs.get("running_mean")
        return second
    if kind.writes or kwargs.get("inplace"):
        return next(iter(tensors_in(kwargs.values(), tensors_in(args, []))), None)
    return None
