"""Functions that name axes, each of which is one further back behind a stand-in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fldp_audit.engine.calls import Function
from fldp_audit.engine.lockstep import Lockstep, Ragged, is_own
from fldp_audit.engine.rules.table import Rules, aligned, axis, require

rules = Rules()


def _numbers(given: tuple[Any, ...]) -> tuple[int, ...]:
    numbers = tuple(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given
    require(all(type(each) is int for each in numbers))
    return numbers


def _axes(dims: Any, dimensions: int) -> int | list[int]:
    if isinstance(dims, list | tuple):
        require(dims)  # none means all
        return [axis(each, dimensions) for each in dims]
    return axis(dims, dimensions)


@rules.of("view reshape")
def _reshape(step: Lockstep, _: Function, source: Tensor, *shape: Any) -> Tensor:
    """Our kernels may lay values out otherwise than torch's, so `view` must be able to copy."""
    return step.values(source).reshape(step.records, *_numbers(shape))


@rules.of("expand")
def _expand(step: Lockstep, _: Function, source: Tensor, *shape: Any) -> Tensor:
    sizes = _numbers(shape)
    require(len(sizes) >= source.ndim)
    return aligned(step.values(source), len(sizes)).expand(step.records, *sizes)


@rules.of("permute")
def _permute(step: Lockstep, _: Function, source: Tensor, *dims: Any) -> Tensor:
    return step.values(source).permute(0, *(axis(each, source.ndim) for each in _numbers(dims)))


@rules.of("transpose")
def _transpose(step: Lockstep, _: Function, source: Tensor, dim0: int, dim1: int) -> Tensor:
    return step.values(source).transpose(axis(dim0, source.ndim), axis(dim1, source.ndim))


@rules.of("flatten")
def _flatten(
    step: Lockstep, _: Function, source: Tensor, start_dim: int = 0, end_dim: int = -1
) -> Tensor:
    return step.values(source).flatten(axis(start_dim, source.ndim), axis(end_dim, source.ndim))


@rules.of("unsqueeze")
def _unsqueeze(step: Lockstep, _: Function, source: Tensor, dim: int) -> Tensor:
    return step.values(source).unsqueeze(axis(dim, source.ndim + 1))


@rules.of(
    """
    sum mean prod amax amin argmax argmin any all std var logsumexp cumsum cumprod softmax
    log_softmax squeeze unflatten select narrow flip
    """
)
def _along(
    step: Lockstep, function: Function, source: Tensor, dim: Any, *args: Any, **kwargs: Any
) -> Any:
    require(not any(isinstance(each, Tensor) for each in (*args, *kwargs.values())))
    require(not args or function.__name__ not in ("flip", "squeeze"))  # which would be more axes
    dims = _axes(dim, source.ndim)
    return function(step.values(source), dims, *args, **kwargs)


@rules.of("max min")
def _extreme(step: Lockstep, function: Function, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return _along(step, function, source, *args, **kwargs)
    # Over all axes, ties share the gradient.
    values = step.values(source).reshape(step.records, -1)
    require(values.numel())
    return values.amax(dim=1) if function.__name__ == "max" else values.amin(dim=1)


@rules.of("sort argsort")
def _sort(step: Lockstep, function: Function, source: Tensor, dim: int = -1, **kwargs: Any) -> Any:
    return function(step.values(source), dim=axis(dim, source.ndim), **kwargs)


@rules.of("gather scatter scatter_")
def _by_places(
    step: Lockstep, function: Function, source: Tensor, dim: int, *tensors: Tensor
) -> Any:
    require(all(isinstance(each, Tensor) and each.ndim == source.ndim for each in tensors))
    place = axis(dim, source.ndim)
    return function(step.values(source), place, *map(step.values, tensors))


@rules.of("unbind")
def _unbind(step: Lockstep, _: Function, source: Tensor, dim: int = 0) -> Any:
    return step.values(source).unbind(axis(dim, source.ndim))


@rules.of("chunk split")
def _split(step: Lockstep, function: Function, source: Tensor, parts: Any, dim: int = 0) -> Any:
    _numbers((parts,))
    return function(step.values(source), parts, axis(dim, source.ndim))


@rules.of("cat concat stack")
def _join(step: Lockstep, function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dimensions = tensors[0].ndim
    require(all(each.ndim == dimensions for each in tensors))
    place = axis(dim, dimensions + (function is torch.stack))
    return function([step.values(each) for each in tensors], place)


@rules.of("index_select")
def _index_select(step: Lockstep, _: Function, source: Tensor, dim: int, index: Tensor) -> Tensor:
    """For sorting a batch, which here has one record."""
    place = axis(dim, source.ndim)
    values, places = step.values(source), step.values(index)
    require(values.shape[place] == 1 and places.shape[1:] == (1,) and not places.any())
    return values.clone()


def _is_basic(index: object) -> bool:
    if type(index) is slice:
        return all(
            each is None or type(each) is int for each in (index.start, index.stop, index.step)
        )
    return index is None or index is Ellipsis or type(index) is int


@rules.of("__getitem__")
def _index(step: Lockstep, _: Function, source: Tensor, index: Any) -> Tensor | Ragged:
    if isinstance(index, Tensor) and is_own(index) and index.dtype == torch.bool and index.ndim:
        values, mask = step.values(source), step.values(index)
        require(mask.shape == values.shape[: mask.ndim])
        return Ragged(values.flatten(1, index.ndim).clone(), mask.flatten(1).clone())
    indices = index if type(index) is tuple else (index,)
    require(all(map(_is_basic, indices)))
    return step.values(source)[(slice(None), *indices)]
