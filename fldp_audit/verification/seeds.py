"""The seeds of a function's random generators, and what a server could guess of them."""

import os
import random
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fldp_audit.engine.generators import host_generators, torch_seeded

_SMALL_SEED = 2**27  # it takes in a date such as 20240101
_UNSET_SEED = torch.Generator().initial_seed()  # the same in every process
_GUESS = 2**31 - 1
_HOUR = 3600
_SEEDING = {
    np.random: ("seed", "default_rng", "RandomState", "SeedSequence", "PCG64", "MT19937", "Philox"),
    random: ("seed", "Random"),
}


def reseed() -> None:
    torch.default_generator.manual_seed(secrets.randbits(63))
    random.seed()
    np.random.seed()  # noqa: NPY002


@contextmanager
def unseeded() -> Iterator[None]:
    """The global generators as in a new process, whatever the caller seeded. They are put back."""
    python_state, numpy_state = host_generators()
    with torch_seeded(secrets.randbits(63)):
        reseed()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def is_guessable(seed: Any) -> bool:
    """A small number, a few of them, the process's number or the time."""
    if isinstance(seed, list | tuple) and seed:
        return all(map(is_guessable, seed))
    if not isinstance(seed, Integral):
        return False
    number, now = int(seed), time.time()
    is_time = any(abs(number / ticks - now) < _HOUR for ticks in (1, 1e3, 1e6, 1e9))
    return abs(number) < _SMALL_SEED or number in (_UNSET_SEED, os.getpid()) or is_time


def _held_generators(function: Any) -> list[np.random.BitGenerator]:
    """NumPy's generators with a guessable seed in the function's globals, closure or attributes."""
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    for place in "__globals__", "__dict__":
        held += getattr(function, place, {}).values()
    generators = [each.bit_generator for each in held if type(each) is np.random.Generator]
    return [each for each in generators if is_guessable(getattr(each.seed_seq, "entropy", None))]


class Guessing(TorchFunctionMode):
    """As if the server knew the time and guessed each guessable seed: all of those become the same.

    Other seeds stay as they are, and are noted in `secret_seeds`.
    """

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function, self._now, self._undo = function, time.time_ns(), ExitStack()
        self.secret_seeds: set[float] = set()

    def _guess(self, seed: Any) -> Any:
        if is_guessable(seed):
            return _GUESS
        if isinstance(seed, Integral) and seed != _GUESS:
            self.secret_seeds.add(float(seed))
        return seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = (kwargs or {}).get("generator") or torch.default_generator
        if self._guess(seed := generator.initial_seed()) != seed:
            self._undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(_GUESS)
        return func(*args, **(kwargs or {}))

    def _with_guesses(self, seeding: Any) -> Any:
        if not isinstance(seeding, type):
            return lambda seed=None, *rest: seeding(self._guess(seed), *rest)

        def start(generator: Any, seed: Any = None, *rest: Any, **options: Any) -> None:
            vars(seeding)["__init__"](generator, self._guess(seed), *rest, **options)

        return type(seeding.__name__, (seeding,), {"__init__": start})

    @contextmanager
    def one_call(self) -> Iterator[None]:
        reseed()
        with self._undo as undo:
            undo.callback(reseed)
            for bits in _held_generators(self._function):
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(_GUESS).state
            for module, names in _SEEDING.items():
                replacements = {name: self._with_guesses(getattr(module, name)) for name in names}
                undo.enter_context(patch.multiple(module, **replacements))
            with (
                patch.multiple(time, time=lambda: self._now / 1e9, time_ns=lambda: self._now),
                self,
            ):
                yield
