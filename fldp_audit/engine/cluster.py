"""Tasks on a Dask cluster. What they share goes once to each worker, and is forgotten afterwards."""

import asyncio
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import cloudpickle  # type: ignore[import-untyped]
import torch
from distributed import Client, KilledWorker, Scheduler, SchedulerPlugin, WorkerPlugin, get_worker

from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.common.user_code import USERS_MODULES
from fldp_audit.engine.workers import Job, Result, Shared, Workers

_CONNECT_SECONDS, _FIRST_WORKER_SECONDS = 10, 60


def _with_users_code(value: Shared) -> Callable[[], Shared]:
    """Dask sends a closure by cloudpickle, which can take along the classes of a user's file."""
    for name in [each for each in sys.modules if each.startswith(USERS_MODULES)]:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return lambda: value


class _Parcel(WorkerPlugin):
    """The scheduler hands a plugin to every worker, also to one that joins later."""

    def __init__(self, value: object) -> None:
        self.content = _with_users_code(value)


class _Delivered:
    """On a worker, it stands for what the parcel of that name holds."""

    def __init__(self, parcel: str) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return _Delivered, (self._parcel,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the scheduler probes a task's parts, and has no parcel
            raise AttributeError(name)
        parcel = get_worker().plugins[self._parcel]
        assert isinstance(parcel, _Parcel)
        return getattr(parcel.content(), name)


class _StandIn:
    """Here, it stands for `value`. That is sent when the first task holds this, and never again."""

    def __init__(self, value: object, client: Client) -> None:
        self._value, self._client = value, client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)

    @cached_property
    def _parcel(self) -> str:
        parcel, name = _Parcel(self._value), f"{self._client.id}-{uuid4().hex}"
        try:
            self._client.register_plugin(parcel, name)
        except OSError:  # a worker died on the way, and the others may not have it yet
            self._client.register_plugin(parcel, name)
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Delivered, (self._parcel,)


class _Forgetting(SchedulerPlugin):
    """Removes a client's parcels when it leaves, even if it was killed."""

    def __init__(self, client: str) -> None:
        self.name = self._client = client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            self._removal = asyncio.ensure_future(self._remove(scheduler))

    async def _remove(self, scheduler: Scheduler) -> None:
        for name in [each for each in scheduler.worker_plugins if each.startswith(self._client)]:
            with suppress(OSError):  # a worker that has died holds nothing
                await scheduler.unregister_worker_plugin(None, name)
        scheduler.remove_plugin(self.name)


def _on_one_core(task: Callable[[], Callable[[], Result]]) -> Result:
    torch.set_num_threads(1)  # the cluster's threads are the parallelism
    return task()()


class Cluster(Workers):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._stand_ins: dict[int, Any] = {}  # by the identity of the value, which each keeps alive
        client.register_plugin(_Forgetting(client.id))

    @property
    def cores(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    @property
    def slots(self) -> int:
        return self.cores

    def shared(self, value: Shared) -> Shared:
        stand_in: Shared = self._stand_ins.setdefault(id(value), _StandIn(value, self._client))
        return stand_in

    def start(self, task: Callable[[], Result]) -> Callable[[], Result]:
        """Dask cancels the task if what is returned is dropped."""
        sendable = _with_users_code(task)
        # Packing delivers its parcels. Within `submit`, that can wait for a lock which `submit` holds.
        with suppress(Exception):  # `submit` then says what is wrong
            cloudpickle.dumps(sendable)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(_on_one_core, sendable, pure=False)
        except (TypeError, ImportError) as problem:
            raise Failure(
                f"The work cannot be sent to the cluster: {problem.__cause__ or problem}"
            ) from problem

        def result() -> Any:
            try:
                return future.result()
            except KilledWorker as problem:
                raise Failure(
                    f"A task kept killing its worker, perhaps for lack of memory: {problem}"
                ) from problem

        return result

    def map(
        self, work: Callable[[Job], Result], jobs: Iterable[Job], *, fills_cores: bool = False
    ) -> Iterator[Result]:
        started = [self.start(partial(work, job)) for job in jobs]
        while started:
            yield started.pop(0)()


@contextmanager
def cluster_at(scheduler: str) -> Iterator[Cluster]:
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as problem:
        raise Refusal(f"Cannot reach a Dask scheduler at {scheduler}: {problem}") from problem
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise Failure(f"The scheduler at {scheduler} has no workers.") from None
        yield Cluster(client)
