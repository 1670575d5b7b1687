"""Where independent tasks run: on this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.engine.threads import on_all_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10


def _on_one_core(work: Callable[[Job], Result], job: Job) -> Result:
    torch.set_num_threads(1)  # the cluster's threads are the parallelism
    return work(job)


@dataclass(frozen=True)
class Workers:
    """A task makes its own noise generator, and has no effect but its result.

    So a task that is retried draws fresh noise, and its result is still used exactly once.
    """

    client: Any = None

    @property
    def cores(self) -> int:
        return (
            max(sum(self.client.nthreads().values()), 1) if self.client else torch.get_num_threads()
        )

    @property
    def machines(self) -> int:
        """How many tasks that each fill this machine could run at once."""
        return max(self.cores // torch.get_num_threads(), 1)

    def map(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], *, fills_cores: bool = False
    ) -> Iterator[Result]:
        """The results in order. `fills_cores` says that one task alone keeps a machine busy."""
        if self.client is None:
            yield from map(work, jobs) if fills_cores else on_all_cores(work, jobs)
            return
        from distributed import KilledWorker

        futures = [self.client.submit(partial(_on_one_core, work, job), pure=False) for job in jobs]
        try:
            while futures:
                yield futures.pop(0).result()
        except KilledWorker as problem:
            raise Failure(
                f"A task kept killing its worker, perhaps for lack of memory: {problem}"
            ) from problem
        finally:
            self.client.cancel(futures)


@contextmanager
def workers_at(scheduler: str | None) -> Iterator[Workers]:
    if scheduler is None:
        yield Workers()
        return
    try:
        from distributed import Client
    except ImportError:
        raise Refusal(
            "--scheduler needs Dask. Install fldp-audit with its 'cluster' extra."
        ) from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as problem:
        raise Refusal(f"Cannot reach a Dask scheduler at {scheduler}: {problem}") from problem
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
        except TimeoutError:
            raise Failure(f"The scheduler at {scheduler} has no workers.") from None
        yield Workers(client)
