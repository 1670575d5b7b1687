"""Whatever a function returns, as named arrays of numbers."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from fldp_audit.common.arrays import Floats

Values = dict[str, Floats]

_DEEPEST = 8
_LARGEST = 1e30


def _parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Tensor):
        yield path, value.detach().to_dense().cpu().double().numpy()
    elif (
        isinstance(value, np.ndarray | np.generic | Number)
        and np.asarray(value).dtype.kind in "biuf"
    ):
        yield path, value
    elif isinstance(value, str | bytes | Number | np.generic):
        digest = hashlib.blake2b(repr(value).encode(), digest_size=4).digest()
        yield path, int.from_bytes(digest)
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
        path: np.nan_to_num(np.array(part, float), False, -_LARGEST, _LARGEST, -_LARGEST)
        for path, part in _parts(value, name, 0)
    }


def weights_among(values: Values, model: nn.Module) -> list[list[str]]:
    """The names of each whole set of the model's weights, flat or in the order of its parameters."""
    if not values:
        return []
    shapes = [tuple(each.shape) for each in model.parameters()]
    size = sum(each.numel() for each in model.parameters())
    found: list[list[str]] = []
    begun: list[str] = []
    parameters = dict(model.named_parameters())
    # A state dictionary has buffers and tied weights between the parameters.
    others = tuple(f"[{name!r}]" for name in model.state_dict() if name not in parameters)
    for name, value in values.items():
        if value.shape == shapes[len(begun)] and not name.endswith(others):
            begun.append(name)
        elif value.size == size:
            found.append([name])
        if len(begun) == len(shapes):
            found.append(begun)
            begun = []
    return found
