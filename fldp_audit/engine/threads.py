"""Sharing this process's cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")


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
