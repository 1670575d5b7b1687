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
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from fldp_audit.engine.backend import Backend
from fldp_audit.engine.generators import reseed_secretly
from fldp_audit.engine.notices import Notices
from fldp_audit.engine.one_model import OneModelBackend
from fldp_audit.engine.sampling import Batch, Records

NewBackend = Callable[[Any], OneModelBackend]  # for a mode of the trainer

_WORTH_A_FORK = 0.1  # seconds that threads have waited, which is about what a fork costs
_LEAST_WAIT = 1 / 8  # as a share of their time
_IDLE_SECONDS, _SPARE_SECONDS, _SLOWDOWN = 3.0, 2.0, 20  # the last two make a step's deadline
_MOST_LOSSES = 3
_BATCH_VALUES = 1 << 23  # the system commits only the part that is used


def _shared(like: Tensor, *shape: int) -> Tensor:
    memory = mmap.mmap(-1, math.prod(shape) * like.element_size())
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=like.dtype).view(shape)


def _end_in(seconds: float) -> None:
    """A fork copies a library's lock even while it is held, and a helper would wait for it for ever."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _leave_the_parent_behind() -> None:
    gc.freeze()  # so that nothing of the parent's is cleaned up here
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for each in signal.SIGTERM, signal.SIGALRM:
        signal.signal(each, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    _end_in(_SPARE_SECONDS)
    # Another thread may have held the lock of a stream, and OpenMP's threads did not come along.
    sys.stdout, sys.stderr = (open(each, "w", 1, closefd=False) for each in (1, 2))  # noqa: SIM115
    torch.set_num_threads(1)
    reseed_secretly()
    # Autograd refuses after a fork if it has threads for a GPU, which is no record's failure.
    with torch.enable_grad():
        torch.ones(1, requires_grad=True).neg().backward()


class _Helper:
    """Guarantee: it shares no random draw with any other process, since it makes all its generators."""

    def __init__(self, new_backend: NewBackend, size: int, records: Records) -> None:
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
                target=self._serve, args=(new_backend, own_end), daemon=True
            ).start()

    def _serve(self, new_backend: NewBackend, line: Connection) -> None:
        with suppress(Exception):  # the parent then meets the same failure, and reports it
            self._line.close()
            _leave_the_parent_behind()
            backend_for, told = cache(new_backend), dict[str, str]()
            notices = Notices(told.__setitem__)
            while True:
                _end_in(_IDLE_SECONDS)
                mode, rows, clip_norm, seconds = json.loads(line.recv_bytes())
                _end_in(seconds)
                backend, batch = backend_for(mode), Batch(*(each[:, :rows] for each in self._batch))
                backend.listener = notices
                backend.add_gradients(self._sum.zero_(), self._weights, batch, clip_norm)
                line.send_bytes(json.dumps(told).encode())
                told.clear()

    @property
    def has_ended(self) -> bool:
        """Between steps, only its end makes the line readable."""
        return self._line.closed or self._line.poll()

    def fits(self, batch: Batch) -> bool:
        return all(
            own.dtype == each.dtype and own[:, : each.shape[1]].shape == each.shape
            for own, each in zip(self._batch, batch, strict=True)
        )

    def clipped_sum(
        self, mode: str, weights: Tensor, batch: Batch, clip_norm: float | None, seconds: float
    ) -> tuple[Tensor, dict[str, str]] | None:
        """The sum, which lasts until the next call, and the notices. None if the helper has ended."""
        rows, norm = batch.labels.shape[1], None if clip_norm is None else float(clip_norm)
        self._weights.copy_(weights)
        for own, each in zip(self._batch, batch, strict=True):
            own[:, :rows] = each
        try:
            self._line.send_bytes(json.dumps((mode, rows, norm, seconds)).encode())
            return self._sum, json.loads(self._line.recv_bytes())
        except BaseException as failure:
            self._line.close()  # or its late answer would be taken for that of the next step
            if isinstance(failure, EOFError | OSError):
                return None
            raise


class Helpers:
    """Those of one model and loss. They start once threads have waited, and end when they are idle."""

    def __init__(self) -> None:
        self.idle: list[_Helper] = []
        self.losses, self.longest_step = 0, 0.0
        self._seconds = self._waited = 0.0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Helpers, ()  # they belong to this process

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Of a step without a helper."""
        started, busy = time.perf_counter(), time.thread_time()
        yield
        took = time.perf_counter() - started
        self._seconds, self.longest_step = self._seconds + took, max(self.longest_step, took)
        self._waited += took - (time.thread_time() - busy)

    @property
    def _are_worth_it(self) -> bool:
        return self._waited > max(_WORTH_A_FORK, _LEAST_WAIT * self._seconds)

    def provide(self, threads: int, new_backend: NewBackend, size: int, records: Records) -> None:
        """Before those threads start."""
        self.idle[:] = [each for each in self.idle if not each.has_ended]
        may_fork = (
            sys.platform == "linux"
            and threading.current_thread() is threading.main_thread()
            and not multiprocessing.current_process().daemon
            and self.losses < _MOST_LOSSES
        )
        if may_fork and self._are_worth_it and max(len(self.idle), 1) < threads:
            self._seconds = self._waited = 0
            time.sleep(0.01)  # threads that were just joined may still hold a library's lock
            try:
                while len(self.idle) < threads:
                    self.idle.append(_Helper(new_backend, size, records))
            except (OSError, RuntimeError):  # such as a limit on processes or memory
                self.losses = _MOST_LOSSES

    @contextmanager
    def borrowed(self) -> Iterator[_Helper | None]:
        try:
            helper = self.idle.pop()
        except IndexError:
            helper = None
        yield None if helper is None or helper.has_ended else helper
        if helper and not helper.has_ended:
            self.idle.append(helper)


class Helped(Backend):
    """The same as `own`, by a helper if one is idle. The witness's replays come this way too."""

    def __init__(self, own: Backend, mode: str, helpers: Helpers, notices: Notices) -> None:
        self._own, self._mode, self._helpers, self._notices = own, mode, helpers, notices
        self.model = own.model

    def _is_added_by_a_helper(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> bool:
        with self._helpers.borrowed() as helper:
            if not (helper and helper.fits(batch)):
                return False
            seconds = _SPARE_SECONDS + _SLOWDOWN * self._helpers.longest_step
            if not (answer := helper.clipped_sum(self._mode, weights, batch, clip_norm, seconds)):
                self._helpers.losses += 1
                return False
            total += answer[0]
        for kind, message in answer[1].items():
            self._notices.tell(kind, message)
        return True

    def add_gradients(
        self, total: Tensor, weights: Tensor, batch: Batch, clip_norm: float | None
    ) -> None:
        if not self._is_added_by_a_helper(total, weights, batch, clip_norm):
            with self._helpers.timing():
                self._own.add_gradients(total, weights, batch, clip_norm)

    def outputs(self, weights: Tensor, features: Tensor) -> Tensor:
        return self._own.outputs(weights, features)
