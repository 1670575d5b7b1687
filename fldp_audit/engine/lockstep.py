"""Running a model's code on many records at once, while it sees a batch of one.

The code gets stand-ins: tensors with the shape that one record would give, and no values. Behind each
lie the values of all records, along a first axis that the code cannot name. Each call of torch is done
for every record apart: by a rule, or else by `torch.vmap` if that is known to be safe, or else
in a loop.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from fldp_audit.engine.aliases import PossibleAliases, memory_of
from fldp_audit.engine.calls import (
    FORMS,
    PLACES,
    SIZES,
    Function,
    Kind,
    kind_of,
    rebuilt,
    replaced,
    suits_vmap,
    target_of,
    tensors_in,
)
from fldp_audit.engine.generators import has_lost_secrecy
from fldp_audit.engine.layout import in_storage_order
from fldp_audit.engine.obstacles import Diverged, NoRule, Unbatchable
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import Explicit, RecordGradients

# `torch.vmap` says so where it loops by itself, which is what would be done anyway.
warnings.filterwarnings("ignore", "There is a performance drop")

# Takes the `Lockstep`, the function and its arguments. Returns results with the records' axis first.
Rule = Callable[..., Any]
# From the gradient of a call's output to the per-record gradients of the weights that it used.
WeightGradients = Callable[[Tensor], Iterable[tuple[Tensor, RecordGradients]]]

_HELD = "_fldp_audit_records"
_ROUND_OFF = 1e-4
_WRITES_TOO_LATE = (
    "it writes to a tensor that a gradient may need. Use an operation that returns a new tensor"
)
_ESCAPES = (
    "it runs an autograd.Function, a checkpoint, a backward hook or TorchScript. Use torch's own"
    " operations instead"
)


class Ragged(NamedTuple):
    """Each record has those entries of its first axis that are `present`."""

    values: Tensor
    present: Tensor  # (records, entries)


class Fresh(NamedTuple):
    """A view of memory that no other stand-in has."""

    values: Tensor


class Shared(NamedTuple):
    """A rule's result that depends on no record, and is handed over as it is."""

    value: Any


class Use(NamedTuple):
    output: GradientEdge
    gradients: WeightGradients


@dataclass(slots=True)
class _Held:
    values: Tensor
    owner: object
    is_random: bool
    present: Tensor | None = None
    is_fresh: bool = False


@lru_cache(maxsize=1024)
def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Code that gets past the `Lockstep` fails on it, or returns a tensor that has no values either."""
    with torch.inference_mode(False):
        return torch.empty(shape[1:], dtype=dtype, device="meta")


def _first_and_alone(result: Any, alone: Any) -> list[tuple[Tensor, Tensor]]:
    firsts = (each[0] for each in tensors_in([result], []))
    return list(zip(firsts, tensors_in([alone], []), strict=True))


def is_own(value: object) -> bool:
    """Whether it is a stand-in, and not the same for all records."""
    return hasattr(value, _HELD)


class Lockstep(TorchFunctionMode):
    """One pass over some records.

    Guarantee: each record's values are computed from that record, the weights and random draws of its
    own. A value reaches Python only if it is the same for all the records, so the code does for each
    what it would do for it alone. Otherwise `Diverged` is raised.

    Assumes that each rule keeps the records' axis apart, which tests compare with the loop.
    """

    def __init__(
        self,
        records: int,
        rules: Mapping[Function, Rule],
        random: SecureRandom,
        before_write: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        """`before_write` is told of each tensor that all records share, before it is written to."""
        super().__init__()
        self.records, self._random, self._rules = records, random, rules
        self._before_write = before_write
        self.uses: list[Use] = []
        self.activations = 0
        self.obstacle: BaseException | None = None  # stands even if the model's code caught it
        self.has_told_python = self.has_written = False
        self.may_pad, self.has_padded = True, False  # see `rules.recurrent`
        self.types: Any = ()
        self.aliases = PossibleAliases()
        self._token, self._tracks_gradients = object(), torch.is_grad_enabled()
        self._reads_random = self._gives_random = self._wrote_random = False

    def stand_in(
        self, values: Tensor, present: Tensor | None = None, is_fresh: bool = False
    ) -> Tensor:
        if (shape := values.shape)[0] != self.records:
            raise Unbatchable("a rule lost the records' axis. Please report this")
        if values.stride(0) == 0:  # a write to one record would reach the others
            values = values.clone(memory_format=torch.contiguous_format)
        stand_in = _blank(shape, values.dtype).detach().requires_grad_(values.requires_grad)
        setattr(stand_in, _HELD, _Held(values, self._token, self._gives_random, present, is_fresh))
        return stand_in

    def draws(self) -> SecureRandom:
        """A rule calls it whenever its result is random."""
        self._gives_random = True
        return self._random

    def ragged(self, tensor: Tensor) -> Ragged | None:
        held = getattr(tensor, _HELD, None)
        return None if held is None or held.present is None else Ragged(held.values, held.present)

    def values(self, tensor: Tensor) -> Tensor:
        """(records, *tensor.shape). A weight gets a copy for each record, and so a gradient for each."""
        held: _Held | None = getattr(tensor, _HELD, None)
        if held is None:
            if tensor.is_meta:
                raise Unbatchable(_ESCAPES)
            copies = tensor.detach().expand(self.records, *tensor.shape)
            if self.records == 1:  # whose stride does not show that it is shared
                copies = copies.clone()
            if tensor.requires_grad and torch.is_grad_enabled():
                self.watch(
                    copies.requires_grad_(),
                    lambda gradient: [(tensor, Explicit(in_storage_order(gradient, leading=1)))],
                )
            return copies
        if held.owner is not self._token:
            raise Unbatchable("it keeps a tensor from one batch for the next. Remove that")
        if self.aliases.is_stale(held.values):
            raise Unbatchable(
                "it writes to a tensor that may be a view of another, and then reads the other. Use an"
                " operation that returns a new tensor"
            )
        if held.present is not None:
            count = self.agreed(held.present.sum(dim=1).tolist())
            held.values = held.values[held.present].unflatten(0, (self.records, count))
            held.present = None
            tensor.data = _blank(held.values.shape, tensor.dtype)
        held.is_fresh = False
        return held.values

    def watch(self, output: Tensor, gradients: WeightGradients, *weights: Tensor | None) -> None:
        """`output` must be no view, since a later write to it would then hide its gradient."""
        self.activations += output.numel()
        is_trained = not weights or any(each is not None and each.requires_grad for each in weights)
        if is_trained and output.requires_grad:
            self.uses.append(Use(get_gradient_edge(output), gradients))

    def agreed(self, ways: Sequence[Any], *, is_told: bool = True) -> Any:
        """The value that all records have. Unless `is_told`, the model's code will not learn it."""
        self.has_told_python |= is_told
        if self._reads_random or self._wrote_random:
            # Doing the pass again for each group would draw again, until the group agrees.
            raise Unbatchable("it branches on a random number. Use torch.where instead")
        if len((divergence := Diverged(ways)).groups) > 1:
            raise divergence
        return ways[0]

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FORMS or (func in SIZES and self.ragged(args[0]) is None):
            return func(*args, **kwargs)
        if func in PLACES:
            return func(getattr(args[0], _HELD).values if is_own(args[0]) else args[0])
        try:
            self.types = types
            return self._call(func, kind_of(func), args, kwargs)
        except (Exception, Diverged) as obstacle:
            # An error may be due to one record, so the others must not take its `except` branch.
            if self.records > 1 or isinstance(obstacle, Unbatchable):
                self.obstacle = self.obstacle or obstacle
            self.has_told_python = True
            raise

    def _call(self, func: Function, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(kwargs.values(), tensors_in(args, []))
        target = target_of(kind, args, kwargs)
        held: list[_Held] = [each for tensor in tensors if (each := getattr(tensor, _HELD, None))]
        is_switch = kind.name == "_set_grad_enabled"
        # Only an autograd.Function turns gradients off without a call that passes through here.
        is_in_function = (held or is_switch) and torch.is_grad_enabled() != self._tracks_gradients
        if is_in_function or sum(each.is_meta for each in tensors) > len(held):
            raise Unbatchable(_ESCAPES)
        if is_switch:
            self._tracks_gradients = args[0]
        if not (held or kind.is_never_shared):
            if target is not None:
                self.has_written = True
                self._before_write(target)
                if target.requires_grad and self.uses:
                    raise Unbatchable(_WRITES_TOO_LATE)
            return func(*args, **kwargs)
        if kind.draws and (kwargs.get("generator") or has_lost_secrecy()):
            raise Unbatchable("it seeds a generator. Draw from torch's own, without a seed")
        self._reads_random = self._gives_random = any(each.is_random for each in held)
        if func in SIZES:
            if func is not Tensor.size or len(args) == 1 or args[1] % args[0].ndim == 0:
                self.values(args[0])
            return func(*args, **kwargs)
        if target is None:
            result = self._for_each(func, kind, args, kwargs, None)
            if kind.may_copy and is_own(args[0]) and is_own(result):
                self.aliases.link(*(getattr(each, _HELD).values for each in (args[0], result)))
            return result
        if kwargs.get("out") is not None:
            raise Unbatchable(f"it calls {kind.name} with out=. Use the returned tensor instead")
        if not is_own(target):
            raise Unbatchable(
                f"{kind.name} writes to a tensor that all records share. Use an operation that"
                " returns a new tensor, or make the target with x.new_zeros"
            )
        written: _Held = getattr(target, _HELD)
        if self.aliases.may_be_needed(written.values):
            raise Unbatchable(_WRITES_TOO_LATE)
        if is_fresh := written.is_fresh:  # autograd is slow to undo a write to a view
            written.values = written.values.clone()
        result = self._for_each(func, kind, args, kwargs, target)
        self.aliases.note_write(written.values)
        if self._gives_random and not written.is_random:
            # Other views of the target's memory do not know that it has become random.
            written.is_random, self._wrote_random = True, self._wrote_random or not is_fresh
        return result

    def _for_each(
        self, func: Function, kind: Kind, args: Any, kwargs: dict[str, Any], target: Tensor | None
    ) -> Any:
        if rule := self._rules.get(func):
            try:
                return self._handed_over(rule(self, func, *args, **kwargs), target)
            except (NoRule, TypeError):  # the latter for a form of the call that the rule lacks
                pass
        if kind.reaches_memory:
            raise Unbatchable(f"{kind.name} reaches past torch's operations. Use those instead")
        self._gives_random |= kind.draws
        return self._without_rule(func, (args, kwargs), target)

    def _handed_over(self, result: Any, target: Tensor | None) -> Any:
        if isinstance(result, Tensor):
            return self.stand_in(result) if target is None else target
        if isinstance(result, Fresh):
            return self.stand_in(result.values, is_fresh=True)
        if isinstance(result, Ragged):
            return self.stand_in(*result)
        if isinstance(result, Shared):
            return result.value
        if isinstance(result, list | tuple):
            return rebuilt(result, [self._handed_over(each, None) for each in result])
        return result

    def _without_rule(self, func: Function, arguments: Any, target: Tensor | None) -> Any:
        tensors = tensors_in(arguments[1].values(), tensors_in(arguments[0], []))
        own = {
            id(each): self.values(each) for each in tensors if is_own(each) or each.requires_grad
        }

        def call(one: Sequence[Tensor], shared: Callable[[Tensor], Tensor]) -> Any:
            mine = dict(zip(own, one, strict=True))
            args, kwargs = replaced(
                arguments, lambda each: mine[id(each)] if id(each) in mine else shared(each)
            )
            result = func(*args, **kwargs)
            if target is None:
                return result
            if mine[id(target)].shape != shape:
                raise Unbatchable("it changes a tensor's shape in place. Use the returned tensor")
            return mine[id(target)]

        shape = None if target is None else target.shape
        kind = kind_of(func)
        if suits_vmap(kind.name, arguments[0], tensors):
            with suppress(NoRule):
                return self._handed_over(self._mapped(call, own, kind, target), target)
        return self._handed_over(self._looped(call, own, target), target)

    def _mapped(
        self, call: Function, own: dict[int, Tensor], kind: Kind, target: Tensor | None
    ) -> Any:
        """A lone record comes this way too, so that no record's result depends on its company."""
        # This refuses bad arguments, with some of which `torch.vmap` would mix the records.
        alone = call([values[0].clone() for values in own.values()], torch.clone)
        shared = torch.clone if self.records == 1 else lambda same: same
        each = torch.vmap(lambda _, *one: call(one, shared), randomness="different")
        try:
            result = each(torch.empty(self.records), *own.values())
        except (RuntimeError, ValueError, TypeError) as failure:
            raise NoRule from failure
        pairs = _first_and_alone(result, alone) if target is None else []
        if any(first.shape != expected.shape for first, expected in pairs):
            raise NoRule
        # A guard against faults of `torch.vmap`. It changes the groups, and never the path.
        is_alike = (a.allclose(b.to(a.dtype), _ROUND_OFF, _ROUND_OFF, True) for a, b in pairs)
        if self.records > 1 and not kind.draws and not all(is_alike):
            raise Diverged([2 * record < self.records for record in range(self.records)])
        return result

    def _looped(self, call: Function, own: dict[int, Tensor], target: Tensor | None) -> Any:
        """Each record works on copies, so that it can neither read nor write beyond its own values."""
        apart = [values.unbind() for values in own.values()]
        given = [[each[record].clone() for each in apart] for record in range(self.records)]
        results = [call(one, torch.clone) for one in given]
        if target is not None:
            return own[id(target)].copy_(torch.stack(results))
        outlines = [replaced(each, lambda tensor: (tensor.shape, tensor.dtype)) for each in results]
        tensors = [tensors_in([each], []) for each in results]
        if not tensors[0] or len(Diverged(outlines).groups) > 1:
            self.agreed(outlines)
        if not tensors[0]:
            return Shared(results[0])
        stacked = list(map(torch.stack, zip(*tensors, strict=True)))
        for values, copy in zip(own.values(), given[0], strict=True):
            for first, result in zip(tensors[0], stacked, strict=True):
                if memory_of(first) == memory_of(copy):
                    self.aliases.link(values, result)
        remaining = iter(stacked)
        return replaced(results[0], lambda _: next(remaining))
