"""Sharing this process's cores, and its global generators."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any, TypeVar

import numpy as np
import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

_generator_lock = RLock()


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
def torch_seeded(seed: int) -> Iterator[None]:
    """Seeds torch's generator, keeps other callers from reseeding it, and restores it afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _generator_lock, torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


@cache
def _seeded_state() -> tuple[torch.Tensor, torch.Tensor]:
    """A state of torch's generator on the CPU, and the places of the bytes that its seed decides."""
    states = torch.stack([torch.Generator().manual_seed(~seed).get_state() for seed in range(8)])
    return states[0], (states != states[0]).any(dim=0).nonzero()[:, 0]


def reseed_torch_secretly() -> None:
    """On the CPU. Torch keeps only 32 bits of a seed, which could all be tried, so all its state is set."""
    state, places = _seeded_state()
    secret = torch.frombuffer(bytearray(secrets.token_bytes(len(places))), dtype=torch.uint8)
    torch.default_generator.set_state(state.index_copy(0, places, secret))


@contextmanager
def secretly_seeded() -> Iterator[None]:
    """Guarantee: no global generator has a seed that could be guessed. All are restored afterwards."""
    with torch_seeded(secrets.randbits(63)), host_seeded(secrets.randbits(256)):
        reseed_torch_secretly()
        np.random.seed([secrets.randbits(32) for _ in range(8)])  # noqa: NPY002
        yield


@contextmanager
def on_one_core() -> Iterator[None]:
    """For small operations, on which threads only wait for each other. New threads inherit it."""
    cores = torch.get_num_threads()
    if cores == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(cores)


def on_all_cores(
    work: Callable[[Job], Result], jobs: Sequence[Job], *, small: bool = False
) -> Iterator[Result]:
    """`map`, in order, with one job on each of torch's threads.

    That beats splitting each operation over all cores, which only a lone job that is not `small` does.
    """
    cores = torch.get_num_threads()
    if len(jobs) == 1 and not small:
        yield work(jobs[0])
        return
    with on_one_core():
        if min(cores, len(jobs)) <= 1:
            yield from map(work, jobs)
            return
        pool = ThreadPoolExecutor(cores)
        try:
            yield from pool.map(work, jobs)
        finally:
            pool.shutdown(cancel_futures=True)
