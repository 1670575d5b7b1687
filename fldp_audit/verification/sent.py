"""Whatever a function returns, as named arrays of numbers."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from fldp_audit.common.arrays import Floats

Values = dict[str, Floats]

_DEEPEST = 8
_FEWEST_WEIGHTS, _MOST_COMPRESSION = 16, 200
NOT_FINITE = 1e30
MODEL, RETURNED = "the model", "the returned value"  # with which the values' names begin


def _as_numbers(items: list[Any]) -> np.ndarray | None:
    """What `tolist` made."""
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    with suppress(TypeError, ValueError):
        return np.array(items, float) if type(first) in (int, float) else None
    return None


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Tensor):
        plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
        yield path, plain.cpu().double().numpy()
    elif isinstance(value, list) and (numbers := _as_numbers(value)) is not None:
        yield path, numbers
    elif (
        isinstance(value, np.ndarray | np.generic | Number)
        and np.asarray(value).dtype.kind in "biuf"
    ):
        yield path, value
    elif isinstance(value, str | bytes | Number | np.generic):
        digest = hashlib.blake2b(repr(value).encode(), digest_size=4).digest()
        yield path, int.from_bytes(digest)
        if isinstance(value, bytes):
            yield f"the bytes of {path}", np.frombuffer(value, np.uint8)
    elif value is None or callable(value) or depth == _DEEPEST:
        return
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _parts(each, f"{path}[{key!r}]", depth + 1)
    elif isinstance(value, Sequence | np.ndarray | Iterator | set | frozenset):
        for place, each in enumerate(value):
            yield from _parts(each, f"{path}[{place}]", depth + 1)
    else:
        names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
        for name in names:
            yield from _parts(getattr(value, name, None), f"{path}.{name}", depth + 1)


def values_of(value: Any, name: str) -> Values:
    """Text counts by its hash, and what is not finite as a huge number."""
    return {
        path: np.nan_to_num(np.array(part, float), False, -NOT_FINITE, NOT_FINITE, -NOT_FINITE)
        for path, part in _parts(value, name, 0)
    }


def _by_name(values: Values, model: nn.Module) -> list[list[str | None]]:
    """Dictionaries of parameters, in any order. Those that are not trained may be left out."""
    found: dict[str, dict[str, str]] = {}
    for name, parameter in model.named_parameters():
        for path, value in values.items():
            if path.endswith(key := f"[{name!r}]") and value.shape == parameter.shape:
                found.setdefault(path.removesuffix(key), {})[name] = path
    return [[paths.get(name) for name, _ in model.named_parameters()] for paths in found.values()]


def _in_order(values: Values, parameters: list[nn.Parameter | None]) -> list[list[str | None]]:
    """Runs of arrays with the shapes of these parameters. Buffers may come between them."""
    shapes = [each.shape for each in parameters if each is not None]
    found: list[list[str | None]] = []
    begun: list[str] = []
    for name, value in values.items():
        if value.shape == shapes[len(begun)]:
            begun.append(name)
        if len(begun) == len(shapes):
            found.append([None if each is None else begun.pop(0) for each in parameters])
    return found


def weights_among(values: Values, model: nn.Module) -> list[list[str | None]]:
    """For each set of the model's weights, the name of one flat array or of each parameter's."""
    if not values:
        return []
    found = _by_name(values, model)
    rest = {name: each for name, each in values.items() if not any(name in e for e in found)}
    trained = [each if each.requires_grad else None for each in model.parameters()]
    found += _in_order(rest, [*model.parameters()]) or _in_order(rest, trained)
    size = sum(each.numel() for each in model.parameters())
    return found + [
        [e] for e in rest if rest[e].size == size and not any(e in names for names in found)
    ]


def could_hold_weights(values: Values, size: int) -> bool:
    """Whether they have room for that many weights in a compressed form."""
    arrays = sum(each.size for each in values.values() if each.ndim)
    return arrays >= max(_FEWEST_WEIGHTS, size / _MOST_COMPRESSION)
