"""The global generators of torch, Python and NumPy, from which a model may draw."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MARK = 0x5EC2E7  # in the high bits of the seed that torch reports for a secret state

_generator_lock = RLock()
_must_be_secret = False


def host_generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's global generators."""
    return random.getstate(), np.random.get_state()  # noqa: NPY002


def host_positions() -> tuple[Any, ...]:
    """It changes when either is drawn from."""
    python_state, (_, words, *position) = host_generators()
    return python_state, int(words[0]), position


@contextmanager
def host_seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and restores them afterwards."""
    python_state, numpy_state = host_generators()
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def _secrecy(is_due: bool) -> Iterator[None]:
    """Only the holder of the lock sets it."""
    global _must_be_secret
    before, _must_be_secret = _must_be_secret, is_due
    try:
        yield
    finally:
        _must_be_secret = before


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """Seeds torch's generator, keeps other callers from reseeding it, and restores it afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _generator_lock, _secrecy(False), torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


@cache
def _marked_state() -> tuple[Tensor, Tensor]:
    """A state of torch's generator on the CPU, and the places of the bytes that a seed decides."""
    seeds = range(_MARK << 32, (_MARK << 32) + 8)
    states = torch.stack([torch.Generator().manual_seed(seed).get_state() for seed in seeds])
    return states[0], (states != states[0]).any(dim=0).nonzero()[:, 0]


def _fill_torchs_generator() -> None:
    """On the CPU torch uses only 32 bits of a seed, which could all be tried, so its whole state is set."""
    state, places = _marked_state()
    secret = torch.frombuffer(bytearray(secrets.token_bytes(len(places))), dtype=torch.uint8)
    torch.default_generator.set_state(state.index_copy(0, places, secret))


def reseed_secretly() -> None:
    """All the generators on the CPU."""
    _fill_torchs_generator()
    random.seed(secrets.randbits(256))
    np.random.seed([secrets.randbits(32) for _ in range(8)])  # noqa: NPY002


@contextmanager
def secretly_seeded() -> Iterator[None]:
    """Guarantee: no global generator has a seed that could be guessed. All are restored afterwards.

    If a model's draws were known, one record's presence would shift those of all later records.
    """
    with torch_seeded(secrets.randbits(63)), host_seeded(0):
        reseed_secretly()
        with _secrecy(True):
            yield


def has_lost_secrecy() -> bool:
    """Whether a model has seeded torch within `secretly_seeded`."""
    return _must_be_secret and torch.initial_seed() >> 32 != _MARK


@contextmanager
def seeding_undone() -> Iterator[None]:
    """A seed that a model gives torch for one record must not decide the draws of the next."""
    try:
        yield
    finally:
        if has_lost_secrecy():
            _fill_torchs_generator()
