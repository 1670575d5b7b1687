"""Forked processes that compute gradients, since threads that run a model's code wait for Python's lock.

A helper gets a step's weights and batch, and gives back their clipped sum. The noise, the sampling and
the witness stay in this process. Where no helper answers, this process does the step itself.
"""

import gc
import json
import math
import mmap
import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from fldp_audit.engine.backend import Backend
from fldp_audit.engine.generators import reseed_secretly
from fldp_audit.engine.notices import Notices
from fldp_audit.engine.one_model import OneModelBackend
from fldp_audit.engine.sampling import Batch, Records

_WORTH_A_FORK = 0.1  # seconds of work, which is about what a fork costs
_GREETING_SECONDS, _IDLE_SECONDS = 3.0, 3.0
_BATCH_VALUES = 1 << 23  # the system commits only the part that is used


def _shared(like: Tensor, *shape: int) -> Tensor:
    memory = mmap.mmap(-1, math.prod(shape) * like.element_size())
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=like.dtype).view(shape)


def _leave_the_parent_alone() -> None:
    gc.freeze()  # so that nothing of the parent's is cleaned up here
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Another thread may have held the lock of a stream, and OpenMP's threads did not come along.
    sys.stdout, sys.stderr = (open(each, "w", 1, closefd=False) for each in (1, 2))  # noqa: SIM115
    torch.set_num_threads(1)


class _Helper:
    """Guarantee: it shares no random draw with any other process, since it makes all its generators."""

    def __init__(self, backend: Callable[[], OneModelBackend], size: int, records: Records) -> None:
        record = records.features.shape[1:]
        rows = max(_BATCH_VALUES // record.numel(), 1)
        self._weights, self._sum = _shared(torch.empty(0, dtype=torch.float32), 2, 1, size)
        self._batch = Batch(
            _shared(records.features, 1, rows, *record),
            _shared(records.labels, 1, rows),
            _shared(self._sum, 1, rows),
        )
        self._line, own_end = multiprocessing.Pipe()
        with own_end:
            multiprocessing.get_context("fork").Process(
                target=self._serve, args=(backend, own_end), daemon=True
            ).start()

    def _serve(self, new_backend: Callable[[], OneModelBackend], line: Connection) -> None:
        with suppress(Exception):  # the parent then meets the same failure, and reports it
            self._line.close()
            _leave_the_parent_alone()
            reseed_secretly()
            # Autograd refuses after a fork if it has threads for a GPU, which is no record's failure.
            torch.ones(1, requires_grad=True).neg().backward()
            backend, told = new_backend(), dict[str, str]()
            backend.listener = Notices(told.__setitem__)
            line.send_bytes(b"")
            while line.poll(_IDLE_SECONDS):
                rows, clip_norm = json.loads(line.recv_bytes())
                batch = Batch(*(each[:, :rows] for each in self._batch))
                backend.add_gradients(self._sum.zero_(), self._weights, batch, clip_norm)
                line.send_bytes(json.dumps(told).encode())
                told.clear()

    def greets(self) -> bool:
        with suppress(EOFError, OSError):
            return self._line.poll(_GREETING_SECONDS) and self._line.recv_bytes() == b""
        return False

    @property
    def has_ended(self) -> bool:
        """Between steps, only its end makes the line readable."""
        return self._line.closed or self._line.poll()

    def fits(self, batch: Batch) -> bool:
        return all(
            own.dtype == each.dtype and own[:, : each.shape[1]].shape == each.shape
            for own, each in zip(self._batch, batch, strict=True)
        )

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> dict[str, str] | None:
        """Its notices, or None if it has ended. Then nothing was added."""
        rows = batch.labels.shape[1]
        self._weights.copy_(weights)
        for own, each in zip(self._batch, batch, strict=True):
            own[:, :rows] = each
        try:
            self._line.send_bytes(json.dumps((rows, clip_norm)).encode())
            told: dict[str, str] = json.loads(self._line.recv_bytes())
        except BaseException as failure:
            self._line.close()  # or its late answer would be taken for that of the next step
            if isinstance(failure, EOFError | OSError):
                return None
            raise
        total += self._sum
        return told


class Helpers:
    """Those of one model and loss. They start when they are worth it, and end when they are idle."""

    def __init__(self) -> None:
        self.idle: list[_Helper] = []
        self._unhelped_seconds, self._is_possible = 0.0, sys.platform == "linux"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Helpers, ()  # they belong to this process

    def _start(self, count: int, new_helper: Callable[[], _Helper]) -> None:
        try:
            started = [new_helper() for _ in range(count)]
        except (OSError, RuntimeError):  # such as a limit on processes or memory
            started = []
        self._is_possible = bool(started) and all(each.greets() for each in started)
        self.idle += started if self._is_possible else []
        self._unhelped_seconds = 0

    @contextmanager
    def at_hand(
        self, count: int, backend: Callable[[], OneModelBackend], size: int, records: Records
    ) -> Iterator[None]:
        """For that many threads, none of which has started."""
        may_fork = threading.current_thread() is threading.main_thread()
        if count < 2 or not may_fork or multiprocessing.current_process().daemon:
            yield
            return
        self.idle[:] = [each for each in self.idle if not each.has_ended]
        if self._is_possible and self._unhelped_seconds > _WORTH_A_FORK and len(self.idle) < count:
            self._start(count - len(self.idle), lambda: _Helper(backend, size, records))
        is_helped, started = len(self.idle) >= count, time.perf_counter()
        yield
        self._unhelped_seconds += 0 if is_helped else time.perf_counter() - started


class Helped(Backend):
    """The same as `own`, by a helper if one is idle."""

    def __init__(self, own: Backend, helpers: Helpers, notices: Notices) -> None:
        self._own, self._helpers, self._notices = own, helpers, notices
        self.model = own.model

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        helper, told = None, None
        if torch.get_num_threads() == 1:  # else this thread has all the cores
            with suppress(IndexError):
                helper = self._helpers.idle.pop()
        if helper and helper.fits(batch):
            told = helper.add_gradients(total, weights, batch, clip_norm)
        if helper:
            self._helpers.idle.append(helper)
        if told is None:
            self._own.add_gradients(total, weights, batch, clip_norm)
        for kind, message in (told or {}).items():
            self._notices.tell(kind, message)

    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        return self._own.outputs(weights, features)
