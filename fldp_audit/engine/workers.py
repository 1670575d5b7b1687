"""Where independent tasks run: on this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TypeVar

import torch

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.threads import on_all_cores

Job = TypeVar("Job")
Result = TypeVar("Result")
Shared = TypeVar("Shared")


class Workers:
    """This machine. A task makes its own noise generator, and has no effect but its result.

    So a task that a cluster retries draws fresh noise, and its result is still used exactly once.
    """

    @property
    def cores(self) -> int:
        return torch.get_num_threads()

    @property
    def machines(self) -> int:
        """How many times this machine's work they do in the same time."""
        return max(self.cores // torch.get_num_threads(), 1)

    @property
    def slots(self) -> int:
        """How many tasks run at once, if each `fills_cores`."""
        return 1

    def shared(self, value: Shared) -> Shared:
        """What tasks should hold in place of a large value. They may only read its attributes."""
        return value

    def start(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """What to call for the result of a task that fills the cores. It raises what the task raises."""
        return task

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], *, fills_cores: bool = False
    ) -> Iterator[Result]:
        """The results in order. `fills_cores` says that one task alone keeps a machine busy."""
        return map(work, jobs) if fills_cores else on_all_cores(work, list(jobs))


def require_dask() -> None:
    if not find_spec("distributed"):
        raise Refusal("--scheduler needs Dask. Install fldp-audit with its 'cluster' extra.")


@contextmanager
def workers_at(scheduler: str | None) -> Iterator[Workers]:
    if scheduler is None:
        yield Workers()
        return
    require_dask()
    from fldp_audit.engine.cluster import cluster_at

    with cluster_at(scheduler) as cluster:
        yield cluster
