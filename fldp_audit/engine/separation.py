"""A proof that a model's forward pass treats a batch as that many separate records.

A batched backend is right only for such a pass. The proof follows each operation on a made-up batch,
and holds for all values, because no value of a record may reach Python and steer it. It is made anew
for each length of batch, whose operations must be those for a batch of two.

Assumes that the model's Python code keeps no count of its calls or generator of its own, and reads no
clock or file.
"""

import random
from collections.abc import Callable, Hashable
from copy import deepcopy
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fldp_audit.engine.record_axis import TAKE_SIZES, Call, Mixing, place_records

# These hand values to Python, or code to the backward pass, without any ATen operation.
_ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "register_hook"}
_TAKE_NO_VALUES = {"new_empty", "new_zeros", "new_ones", "new_full"}
_NO_CALL = -1
_DRAW_AT_RANDOM = {"bernoulli_", "uniform_", "normal_", "rand", "randn", "rand_like", "randn_like"}


def probe_features(records: int, input_shape: tuple[int, ...]) -> Tensor:
    """Made-up records from 0 to 2, which are valid even as token numbers."""
    return 2 * torch.rand(records, *input_shape)


def host_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()  # noqa: NPY002


class _Label(NamedTuple):
    tensor: Tensor  # held, so that no other gets its id or its memory
    axis: int | None  # of the records; None for what was made from a layer's parameters alone
    call: int | None  # of the layer in which alone it may be used


class _NoEscape(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES:
            raise Mixing(f"{name} takes a tensor out of torch's sight")
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    """Follows the records and the parameters, and notes all else that the outputs depend on."""

    def __init__(self, model: nn.Module, features: Tensor) -> None:
        super().__init__()
        self.notes: list[Hashable] = []
        self._records, self._calls = len(features), 0
        self._labels: dict[int, _Label] = {}
        self._memory: set[int] = set()
        self._layer: nn.Module | None = None
        self._trainable = {id(each): each for each in model.parameters() if each.requires_grad}
        self._memory.update(each.untyped_storage().data_ptr() for each in self._trainable.values())
        self._label(features, 0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against the compiler would import it, which takes a second

    def _label(self, tensor: Tensor, axis: int | None) -> None:
        self._labels[id(tensor)] = _Label(tensor, axis, self._calls if self._layer else None)
        self._memory.add(tensor.untyped_storage().data_ptr())

    def axis_of(self, tensor: Tensor) -> int | None:
        if id(tensor) in self._trainable:
            if not (self._layer and any(tensor is own for own in self._layer.parameters(False))):
                raise Mixing("a parameter is used outside its layer")
            return None
        if (label := self._labels.get(id(tensor))) is None:
            if tensor.numel() and tensor.untyped_storage().data_ptr() in self._memory:
                raise Mixing("a tensor shares its memory with records or parameters")
            return None
        if label.call is not None and not (self._layer and label.call == self._calls):
            raise Mixing("a value leaves a layer other than as its output")
        return label.axis

    def _one_block(self, constant: Tensor, axis: int) -> Tensor:
        """A record's place in the batch depends on the others, so all places must get the same."""
        blocks = constant.detach().unflatten(axis, (self._records, -1)).movedim(axis, 0)
        if not (blocks == blocks[:1]).all():
            raise Mixing("a record's place in the batch affects its result")
        return torch.as_tensor(blocks[0])

    def _note(self, constant: Tensor) -> None:
        if id(constant) not in self._trainable:
            values = constant.detach().contiguous().reshape(-1).view(torch.uint8)
            self.notes.append((constant.shape, hash(values.numpy().tobytes())))

    def enter(self, layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._layer or keywords or len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            raise Mixing(f"{type(layer).__name__} does not take exactly one tensor")
        self.require_records(inputs[0], f"the input of {type(layer).__name__}")
        self._layer, self._calls = layer, self._calls + 1

    def leave(self, layer: nn.Module, _: object, output: Any) -> None:
        self.require_records(output, f"the output of {type(layer).__name__}")
        self._layer = None
        self._label(output, 0)

    def require_records(self, tensor: Any, what: str) -> None:
        """One row for each. Equal rows that depend on no record, such as positions, will do."""
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (self._records,):
            raise Mixing(f"{what} does not have a row for each record")
        if self.axis_of(tensor) is None and id(tensor) not in self._labels:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self._note(self._one_block(tensor, 0))
            self._label(tensor, 0)
        if self.axis_of(tensor) != 0:
            raise Mixing(f"{what} does not have the records on its first axis")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            self._follow(func, args, kwargs or {}, result)
        return result

    def _follow(self, operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        schema, name = operation._schema.arguments, operation.overloadpacket.__name__
        arguments = {each.name: each.default_value for each in schema}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        results = result if isinstance(result, list | tuple) else [result]
        outputs = [each for each in results if isinstance(each, Tensor)]
        call = Call(
            name, arguments, outputs[0] if outputs else Tensor(), self._records, self.axis_of
        )
        axes = [self.axis_of(each) for each in call.tensors]
        if name in _TAKE_NO_VALUES:
            return
        if all(axis is None for axis in axes):
            self._follow_constants(
                call, outputs, torch.Tag.nondeterministic_seeded in operation.tags
            )
            return
        axis, along = place_records(call, operation)
        blocks = {id(constant): self._one_block(constant, own) for constant, own in along}
        for constant in (each for each in call.tensors if self.axis_of(each) is None):
            self._note(blocks.get(id(constant), constant))
        shape = list(call.output.shape)
        call.require(bool(outputs) and shape[axis] % self._records == 0)
        shape[axis] //= self._records
        self.notes.append((str(operation), tuple(shape), _settings(call)))
        for output in outputs:
            if output.shape[axis : axis + 1] == call.output.shape[axis : axis + 1]:
                self._label(output, axis)
            else:  # such as the statistics that a normalisation keeps for its backward pass
                self._memory.add(output.untyped_storage().data_ptr())
                self._labels[id(output)] = _Label(output, None, _NO_CALL)

    def _follow_constants(self, call: Call, outputs: list[Tensor], is_random: bool) -> None:
        if is_random and call.output.shape[:1] != (self._records,):
            raise Mixing("it draws a random number for the whole batch, and may branch on it")
        if any(id(each) in self._trainable or id(each) in self._labels for each in call.tensors):
            call.require(bool(outputs))  # else a parameter's value would reach Python
            for output in outputs:
                self._label(output, None)
        elif is_random:
            call.require(call.name in _DRAW_AT_RANDOM and len(call.tensors) <= 1)
            self.notes.append((call.name, call.output.shape[1:], _settings(call)))
            self._label(call.output, 0)  # each record gets draws of its own


def _settings(call: Call) -> str:
    """The arguments that are neither tensors nor sizes. `len(x)` as a factor would show here."""
    if call.name in TAKE_SIZES:
        return repr([call.arguments.get(name) for name in ("start", "step", "eps", "group")])
    lists = {k: v if isinstance(v, list | tuple) else [v] for k, v in call.arguments.items()}
    lists.pop("size", None)
    return repr(
        [each for values in lists.values() for each in values if not isinstance(each, Tensor)]
    )


def _refuse_own_backward(outputs: Tensor) -> None:
    """The backward pass of a known operation keeps records apart too. One written in Python may not."""
    seen, waiting = set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if isinstance(node, BackwardCFunction):
                raise Mixing(f"{node.name()} is a backward pass of the model's own")
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


class Separation:
    """Guarantee: where `obstacle` is None, in a training pass on any batch of that length

    - each record's output is the same function of that record alone as in any other such batch, and
    - each trainable parameter is used only inside its own layer, which gets and gives a row a record.
    """

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        self._model, self._input_shape = model, input_shape
        self._notes: dict[int, list[Hashable] | str] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Separation, (self._model, self._input_shape)

    def _trace(self, records: int) -> list[Hashable]:
        model = deepcopy(self._model).cpu().train()
        features = probe_features(records, self._input_shape)
        tracer, (python_state, numpy_state) = _Tracer(model, features), host_generators()
        for layer in model.modules():
            if any(each.requires_grad for each in layer.parameters(recurse=False)):
                if "forward" in vars(layer):
                    raise Mixing(f"{type(layer).__name__} was given another forward pass")
                layer.register_forward_pre_hook(tracer.enter, with_kwargs=True)
                layer.register_forward_hook(tracer.leave, prepend=True)
        with torch.enable_grad(), _NoEscape(), tracer:
            outputs = model(features)
            tracer.require_records(outputs, "the model's output")
        _refuse_own_backward(outputs)
        if python_state != random.getstate() or numpy_state[2] != host_generators()[1][2]:
            raise Mixing("it draws random numbers in Python, and may branch on them")
        return tracer.notes

    def _notes_for(self, records: int) -> list[Hashable] | str:
        if records not in self._notes:
            try:
                self._notes[records] = self._trace(records)
            except Exception as obstacle:  # whatever the cause, nothing is proven
                self._notes[records] = str(obstacle)
        return self._notes[records]

    def obstacle(self, records: int) -> str | None:
        """Why a batch of that length must be taken one record at a time, if it must."""
        if records == 1:
            return None
        with self._lock:
            usual, own = self._notes_for(2), self._notes_for(records)
        if isinstance(own, str):
            return own
        return None if own == usual else "what a record gets depends on the length of its batch"
