"""Whether a server that has the code can compute the noise, found by computing it again."""

import os
import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import combinations
from numbers import Integral
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from fldp_audit.common.arrays import Floats
from fldp_audit.common.user_code import Reloader
from fldp_audit.engine.separation import host_generators
from fldp_audit.engine.threads import torch_seeded
from fldp_audit.findings import Check
from fldp_audit.verification.noise import are_alike
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.subject import Function, Run, Subject

_SMALL_SEED = 2**24
_UNSET_SEED = torch.Generator().initial_seed()  # the same in every process
_GUESS = 2**31 - 1
_HOUR = 3600
_DATA_SETS = 10
_REPLAYS = 4  # a random 32-bit seed is small this many times in a row once in 2^32
FIXED_NOISE = "Every new model gets the same noise, as with a fixed seed."
_COMPUTED = "The server can compute the noise and take it off, so no epsilon holds."


def _reseed() -> None:
    torch.default_generator.manual_seed(secrets.randbits(63))
    random.seed()
    np.random.seed()  # noqa: NPY002


@contextmanager
def unseeded() -> Iterator[None]:
    """The global generators as in a new process, whatever the caller seeded. They are put back."""
    python_state, numpy_state = host_generators()
    with torch_seeded(secrets.randbits(63)):
        _reseed()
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


class _GuessingTorch(TorchFunctionMode):
    """Before each operation, gives `_GUESS` to any generator that has a guessable seed."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = (kwargs or {}).get("generator") or torch.default_generator
        if (seed := generator.initial_seed()) != _GUESS and is_guessable(seed):
            self._undo.callback(generator.set_state, generator.get_state())
            generator.manual_seed(_GUESS)
        return func(*args, **(kwargs or {}))


@contextmanager
def _guessing(function: Function) -> Iterator[None]:
    """As if the server guessed each guessable seed: all become the same. Other seeds stay as they are."""

    def guessed(seeding: Callable[..., Any]) -> Callable[..., Any]:
        return lambda seed=None, *rest: seeding(_GUESS if is_guessable(seed) else seed, *rest)

    _reseed()
    with ExitStack() as undo:
        undo.callback(_reseed)
        for bits in _held_generators(function):
            undo.callback(setattr, bits, "state", bits.state)
            bits.state = type(bits)(_GUESS).state
        for module, name in (np.random, "seed"), (np.random, "default_rng"), (random, "seed"):
            undo.enter_context(patch.object(module, name, guessed(getattr(module, name))))
        with _GuessingTorch(undo):
            yield


def _repeats(send: Callable[[], Floats]) -> Floats | None:
    """What is sent, if it is the same every time."""
    first = send()
    return first if all(are_alike(first, send()) for _ in range(_REPLAYS - 1)) else None


def _all_differ(updates: list[Floats]) -> bool:
    return not any(are_alike(*pair) for pair in combinations(updates, 2))


class Replay:
    """A mechanism with few outputs repeats itself by chance, so each test also wants many that differ.

    `reload` gives the function as a new process would have it.
    """

    def __init__(self, subject: Subject, reload: Reloader | None) -> None:
        self._subject, self._reload = subject, reload
        self._random = np.random.default_rng()
        blank = _repeats(self._send)
        self._varies = blank is None
        # The probe starts from zeros, so whatever it is left with is noise.
        self.noise_is_fixed = blank is not None and bool(blank.any()) and subject.is_probe

    def _send(self, deal: Deal | None = None) -> Floats:
        return self._subject.call(Run(), deal or self._subject.blank()).updates

    def _guessing(self) -> Floats:
        with _guessing(self._subject.function):
            return self._send()

    def _reloaded(self) -> Floats:
        assert self._reload
        _reseed()
        with self._reload.afresh() as function, patch.object(self._subject, "function", function):
            return self._send()

    def _crowd(self) -> Deal:
        """Most units have a gradient, so that a median moves too."""
        units, family = self._subject.units, self._subject.families[0]
        count = min(units, family.count, 64)
        aims = family.aims(self._random.choice(family.count, count, replace=False))
        members = np.arange(units // count * count).reshape(count, -1)
        return Deal(members, aims.times(self._random.choice([-1.0, 1.0], count)))

    def _is_a_function_of_the_data(self) -> bool:
        updates = []
        for _ in range(_DATA_SETS):
            updates.append(self._send(crowd := self._crowd()))
            if not are_alike(updates[-1], self._send(crowd)):
                return False
        return _all_differ(updates)

    def _is_computed_by(self, send: Callable[[], Floats]) -> bool:
        again = _repeats(send)
        is_noise = again is not None and bool(again.any())
        return is_noise and _all_differ([self._send() for _ in range(_DATA_SETS)])

    def _problem(self) -> str | None:
        if self._varies and self._is_computed_by(self._guessing):
            return (
                "The noise comes from a seed that can be guessed, such as the round or the time."
                f" {_COMPUTED}"
            )
        if self._varies and self._reload and self._is_computed_by(self._reloaded):
            return f"The noise is the same each time that the file is run, as with a fixed seed. {_COMPUTED}"
        if self._varies or not self._is_a_function_of_the_data():
            return None
        if self.noise_is_fixed:
            return f"{FIXED_NOISE} {_COMPUTED}"
        how = (
            "No noise is added"
            if self._subject.is_probe
            else "The noise is missing, or has a fixed seed"
        )
        return f"{how}: the same data gives the same update, so no epsilon holds."

    def check(self) -> Check | None:
        """Fails only if what is sent was computed again. None if only the batches vary."""
        if problem := self._problem():
            return Check("secret-noise", False, problem)
        tried = "guessing its seeds" + " or running its file again" * bool(self._reload)
        return (
            Check("secret-noise", True, f"The noise could not be computed by {tried}.")
            if self._varies
            else None
        )
