"""Where an operation puts the records, for the operations that are known to keep them apart.

A tensor *has the records on* an axis if that axis is one equal block for each record, in order, and
each block depends on its own record alone. Every rule here holds for all values. An operation
without a rule is taken to mix the records.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Mixing(Exception):
    """The forward pass may let one record affect another. The message says where."""


@dataclass(frozen=True)
class Call:
    """One call of an ATen operation, with its arguments by name."""

    name: str
    arguments: dict[str, Any]
    output: Tensor  # the first, if there are several
    records: int
    axis_of: Callable[[Tensor], int | None]  # None for a tensor that depends on no record

    @property
    def tensors(self) -> list[Tensor]:
        lists = (
            each if isinstance(each, list | tuple) else [each] for each in self.arguments.values()
        )
        return [each for values in lists for each in values if isinstance(each, Tensor)]

    @property
    def first(self) -> tuple[Tensor, int]:
        """The first tensor and its axis, where no other depends on a record."""
        first, *others = self.tensors
        axis = self.axis_of(first)
        self.require(axis is not None and all(self.axis_of(each) is None for each in others))
        assert axis is not None
        return first, axis

    def require(self, holds: bool) -> None:
        if not holds:
            raise Mixing(f"{self.name} works across the records")


# The output's axis, and for each constant that lies along the records, its own axis for them.
Placement = tuple[int, Sequence[tuple[Tensor, int]]]
Rule = Callable[[Call], Placement]


def _aligned(call: Call, tensors: Sequence[Tensor], dimensions: int) -> Placement:
    """For tensors that are broadcast against each other."""
    axes = {
        (axis + dimensions - each.ndim, each.shape[axis])
        for each in tensors
        if (axis := call.axis_of(each)) is not None
    }
    call.require(len(axes) == 1)
    ((axis, size),) = axes
    constants = [
        (each, axis - dimensions + each.ndim) for each in tensors if call.axis_of(each) is None
    ]
    along = [(each, own) for each, own in constants if own >= 0 and each.shape[own] > 1]
    call.require(all(each.shape[own] == size for each, own in along))
    return axis, along


def _pointwise(call: Call) -> Placement:
    return _aligned(call, call.tensors, call.output.ndim)


def _reshaped(call: Call) -> Placement:
    """In row-major order, the records stay in blocks on the axis with as many values before it."""
    source, axis = call.first
    before, shape = math.prod(source.shape[:axis]), call.output.shape
    for place, size in enumerate(shape):
        if math.prod(shape[:place]) == before and size > 1:
            call.require(size % call.records == 0)
            return place, ()
    raise Mixing(f"{call.name} splits or interleaves the records")


def _permuted(call: Call) -> Placement:
    source, axis = call.first
    order = [each % source.ndim for each in call.arguments.get("dims", range(source.ndim))]
    if "dims" not in call.arguments:
        one, other = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        order[one], order[other] = order[other], order[one]
    return order.index(axis), ()


def _grown(call: Call) -> Placement:
    """Other axes may be padded, repeated or added in front."""
    source, axis = call.first
    place = axis + call.output.ndim - source.ndim
    call.require(call.output.shape[place] == source.shape[axis])
    if pads := call.arguments.get("pad"):
        call.require(not any(pads[2 * (source.ndim - 1 - axis) :][:2]))
    return place, ()


def _dimensions(call: Call, dimensions: int) -> set[int]:
    """The axes that the operation works along. None named means all."""
    named = call.arguments.get("dim", call.arguments.get("dims"))
    named = [named] if isinstance(named, int) else named
    return {each % dimensions for each in named or range(dimensions)}


def _along_other_axes(call: Call) -> Placement:
    source, axis = call.first
    used = _dimensions(call, source.ndim)
    is_whole = call.name == "slice" and call.output.shape == source.shape
    call.require(axis not in used or is_whole)
    removed = sum(each < axis for each in used) if call.output.ndim < source.ndim else 0
    return axis - removed, ()


def _joined(call: Call) -> Placement:
    dimensions = call.tensors[0].ndim
    call.require(all(each.ndim == dimensions for each in call.tensors))
    (axis, constants), (used,) = (
        _aligned(call, call.tensors, dimensions),
        _dimensions(call, call.output.ndim),
    )
    if call.name == "stack":
        return axis + (used <= axis), constants
    call.require(used != axis and all(each.shape[axis] >= call.records for each in call.tensors))
    return axis, constants


def _matrix_product(call: Call) -> Placement:
    *bias, left, right = call.tensors
    rows, columns = left.ndim - 2, left.ndim - 1
    places = call.axis_of(left), call.axis_of(right)
    if places in ((rows, None), (None, columns)):
        axis, constants = rows if places[1] is None else columns, []
    else:  # only the first axis of a batch of products is left
        call.require(left.ndim == 3 and set(places) <= {0, None} and 0 in places)
        axis, constants = 0, [(each, 0) for each in (left, right) if call.axis_of(each) is None]
    for each in bias:
        call.require(call.axis_of(each) is None)
        if (own := axis - left.ndim + each.ndim) >= 0 and each.shape[own] > 1:
            constants.append((each, own))
    return axis, constants


def _on_last_axes(count: Callable[[Call], int]) -> Rule:
    def rule(call: Call) -> Placement:
        source, axis = call.first
        call.require(axis < source.ndim - count(call))
        return axis, ()

    return rule


def _attention(call: Call) -> Placement:
    axis, constants = _aligned(call, call.tensors, call.output.ndim)
    call.require(axis == 0 and call.output.ndim == 4)
    return axis, constants


def _lookup(call: Call) -> Placement:
    table, indices = call.tensors
    axis = call.axis_of(indices)
    call.require(call.axis_of(table) is None and axis is not None)
    assert axis is not None
    return axis, ()


_BY_RULE: dict[Rule, str] = {
    _pointwise: """
        _to_copy alias bernoulli_ clone copy_ detach empty_like fill_ full_like ones_like rand_like
        randn_like zero_ zeros_like native_dropout masked_fill masked_fill_ where floor_divide
        _prelu_kernel celu elu elu_ gelu hardsigmoid hardswish hardswish_ hardtanh hardtanh_
        leaky_relu leaky_relu_ log_sigmoid_forward mish softplus threshold threshold_
    """,
    _reshaped: "view _unsafe_view _reshape_alias squeeze unsqueeze",
    _permuted: "permute transpose t",
    _grown: "expand repeat constant_pad_nd",
    _along_other_axes: """
        select slice split split_with_sizes unbind flip roll index_select glu cumsum cumprod sort
        topk _softmax _safe_softmax _log_softmax sum mean prod amax amin max min argmax argmin any
        all var std var_mean logsumexp linalg_vector_norm
    """,
    _joined: "cat stack",
    _matrix_product: "mm addmm bmm baddbmm",
    _on_last_axes(lambda call: call.output.ndim - 1): "convolution native_group_norm",
    _on_last_axes(lambda call: len(call.arguments["normalized_shape"])): "native_layer_norm",
    _on_last_axes(
        lambda _: 1
    ): "reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d",
    _on_last_axes(lambda _: 2): """
        max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d
        reflection_pad2d replication_pad2d upsample_nearest2d upsample_bilinear2d
    """,
    _on_last_axes(lambda _: 3): """
        max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d
    """,
    _attention: "_scaled_dot_product_flash_attention_for_cpu",
    _lookup: "embedding",
}
_RULES = {name: rule for rule, names in _BY_RULE.items() for name in names.split()}

# Their numbers are sizes, which grow with the batch without changing what a record gets.
TAKE_SIZES = {"view", "_unsafe_view", "_reshape_alias", "expand", "slice", "native_group_norm"}


def place_records(call: Call, operation: Any) -> Placement:
    """Raises `Mixing` unless the call is known to keep the records apart and in their order."""
    rule = _pointwise if torch.Tag.pointwise in operation.tags else _RULES.get(call.name)
    if rule is None:
        raise Mixing(f"{call.name} is not known to keep records apart")
    return rule(call)
