"""A dense network as a chain of stages, read off one pass of its code on a blank record."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fldp_audit.engine.calls import READS_NO_VALUES
from fldp_audit.engine.outputs import with_zero_logit

_aten = torch.ops.aten


class Dense(NamedTuple):
    weight: str
    bias: str | None


class Norm(NamedTuple):
    weight: str
    bias: str
    eps: float


class Dropout(NamedTuple):
    chance: float


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    pull_back: Callable[
        [Tensor, Tensor, Tensor], Tensor
    ]  # the gradient, given the input and output


Stage = Dense | Norm | Dropout | Activation

_ACTIVATIONS: dict[str, Activation] = {
    "relu": Activation(torch.relu, lambda g, _, y: _aten.threshold_backward(g, y, 0)),
    "tanh": Activation(torch.tanh, lambda g, _, y: _aten.tanh_backward(g, y)),
    "sigmoid": Activation(torch.sigmoid, lambda g, _, y: _aten.sigmoid_backward(g, y)),
    "silu": Activation(functional.silu, lambda g, x, _: _aten.silu_backward(g, x)),
    "log_softmax": Activation(
        partial(torch.log_softmax, dim=-1), lambda g, _, y: g - y.exp() * g.sum(-1, keepdim=True)
    ),
    "pad": Activation(with_zero_logit, lambda g, *_: g[..., 1:]),
}
_KEEP_THE_ORDER = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float"}


def _require(holds: object) -> None:
    if not holds:
        raise NotImplementedError("The model is no plain chain of dense layers.")


def _activation(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activation:
    if name == "gelu":
        return Activation(
            partial(functional.gelu, **kwargs), lambda g, x, _: _aten.gelu_backward(g, x, **kwargs)
        )
    if name == "leaky_relu":
        slope = kwargs["negative_slope"]
        return Activation(
            partial(functional.leaky_relu, negative_slope=slope),
            lambda g, x, _: _aten.leaky_relu_backward(g, x, slope, False),
        )
    if name == "log_softmax":
        _require(args[0].shape[kwargs["dim"] if "dim" in kwargs else args[1]] == args[0].numel())
    _require(name in _ACTIVATIONS and (name != "pad" or args[1:] == ((1, 0),)))
    return _ACTIVATIONS[name]


class _Reader(TorchFunctionMode):
    """Each call must take the result of the one before, so no value can steer the code."""

    def __init__(self, model: nn.Module, record: Tensor) -> None:
        super().__init__()
        self.stages: list[Stage] = []
        self.last, self.is_chain = record, True
        self._unused = {id(p): name for name, p in model.named_parameters() if p.requires_grad}

    def _name(self, parameter: Tensor | None) -> str:
        """A frozen, computed or tied weight has none."""
        _require(id(parameter) in self._unused)
        return self._unused.pop(id(parameter))

    def _read(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        name, size = getattr(func, "__name__", ""), self.last.numel()
        _require(args and args[0] is self.last and torch.is_grad_enabled())
        if func is functional.linear:
            _, weight, bias = args
            _require(weight.ndim == 2 and weight.shape[1] == size)
            self.stages.append(
                Dense(self._name(weight), None if bias is None else self._name(bias))
            )
        elif func is functional.layer_norm:
            _require(tuple(args[1]) == (size,))
            names = self._name(kwargs["weight"]), self._name(kwargs["bias"])
            self.stages.append(Norm(*names, kwargs["eps"]))
        elif func is functional.dropout:
            self.stages += [Dropout(kwargs["p"])] if kwargs["training"] and kwargs["p"] else []
        elif name not in _KEEP_THE_ORDER:
            self.stages.append(_activation(name, args, kwargs))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in READS_NO_VALUES and self.is_chain:
            try:
                self._read(func, args, kwargs or {})
                _require(result.dtype == torch.float32)
            except (NotImplementedError, LookupError, ValueError):
                self.is_chain = False
            self.last = result
        return result


def chain_of(model: nn.Module, record: Tensor) -> list[Stage]:
    """Raises `NotImplementedError` for any other model. `record` gives only its shape and device."""
    with torch.inference_mode(False), torch.enable_grad():
        blank = torch.zeros(1, *record.shape, device=record.device)
        reader = _Reader(model, blank)
        with reader:
            outputs = model(blank)
    _require(reader.is_chain and outputs is reader.last)
    return reader.stages
