"""A study from its first request to its last, so that it can go on after a crash at any moment."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common import serial
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Failure
from fldp_audit.federation import preprocessing
from fldp_audit.federation.messages import (
    DECOYS,
    EvaluationRequest,
    HistogramRequest,
    Release,
    Request,
    TrainingRequest,
)
from fldp_audit.federation.server import Server
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Codes, Schema

logger = logging.getLogger(__name__)

# Carries a request to every site, and their releases back.
Runtime = Callable[[Request], Sequence[Release]]
# Told of counts before and after the server's noise, and of the deviation of all their noise.
Pooled = Callable[[HistogramRequest | EvaluationRequest, Floats, Floats, float], None]


class Checkpoints(Protocol):
    """What is saved must be on disk by the time of the next release, or else of `sync`."""

    def save(self, name: str, step: int, content: bytes) -> None: ...

    def load(self, name: str) -> tuple[int, bytes] | None: ...

    def sync(self) -> None: ...


class Round(NamedTuple):
    number: int  # from 0
    before: Tensor
    after: Tensor


class Coordinator:
    """Guarantee: all that it returns is a post-processing of the sites' releases.

    It saves each result before it asks again. So after a crash it repeats at most one request, which
    the sites answer as before, and a trusted server's noise is never drawn twice for a sum that left.
    """

    def __init__(self, plan: Plan, schema: Schema, runtime: Runtime, saved: Checkpoints) -> None:
        self._plan, self._schema, self._runtime, self._saved = plan, schema, runtime, saved
        self.server = Server(plan)
        self.on_pooled: Pooled | None = None

    def _ask(self, request: Request) -> np.ndarray:
        return self.server.total(self._runtime(request))

    def _count(
        self, counts: NoisyCounts, request: HistogramRequest | EvaluationRequest
    ) -> tuple[Floats, float]:
        """The noisy counts of all clients, and the deviation of their noise."""
        pooled = self._plan.counts_noise(counts).in_sum(len(self._plan.clients))
        total, noise_std = self._ask(request), counts.noise_std(pooled, request.histograms)
        noisy = self.server.pool(counts, total, request.histograms)
        if self.on_pooled:
            self.on_pooled(request, total, noisy, noise_std)
        return noisy[:-DECOYS], noise_std

    def _keep(self, name: str, step: int, content: bytes) -> None:
        """A result with the server's noise must outlive a crash, since the next request shows it."""
        self._saved.save(name, step, content)
        if "server" in self._plan.trust.trusted:
            self._saved.sync()

    def preprocess(self) -> Codes:
        """Every pass is made, even with nothing left to learn, so that the cost is known beforehand."""
        plan, counts = self._plan, self._plan.preprocessing
        done, codes = 0, self._schema.columns
        if saved := self._saved.load("preprocessing"):
            done, codes = saved[0], serial.loads(Codes, saved[1])
        if counts is None:
            return codes
        units = sum(client.units for client in plan.clients) / plan.sites_per_person
        for number in range(done, counts.passes):
            binnings = preprocessing.binnings_for(codes, number)
            logger.info("Preprocessing pass %d counts %d columns.", number + 1, len(binnings))
            noisy, noise_std = self._count(counts, HistogramRequest(number, binnings))
            codes = preprocessing.refined(codes, binnings, noisy, noise_std, units)
            self._keep("preprocessing", number + 1, serial.dumps(codes).encode())
        return codes

    def progress(self, initial: Tensor) -> tuple[int, Tensor]:
        """How many rounds are done, and the weights after them."""
        if not (saved := self._saved.load("training")):
            return 0, initial
        return saved[0], torch.from_numpy(np.frombuffer(saved[1], "<f4").copy())

    def _stop_if_diverged(self, weights: Tensor, done: int) -> None:
        if not np.isfinite(weights.numpy()).all():
            self._saved.sync()
            raise Failure(
                f"Training diverged in round {done}. Start again with a smaller --learning-rate."
            )

    def train(self, codes: Codes, initial: Tensor) -> Iterator[Round]:
        """The rounds that are left. The server works on the CPU."""
        done, weights = self.progress(initial)
        self._stop_if_diverged(weights, done)
        for index in range(done, self._plan.rounds):
            before = weights
            if self._plan.is_released(index):
                total = self._ask(TrainingRequest(index, codes, weights.numpy()))
                weights = self.server.step(weights[None], torch.from_numpy(total)[None], index)[0]
            else:
                logger.info("Round %d lost too many clients, and is not released.", index + 1)
            self._keep("training", index + 1, weights.numpy().astype("<f4").tobytes())
            self._stop_if_diverged(weights, index + 1)
            yield Round(index, before, weights)

    def evaluate(self, codes: Codes, weights: Tensor) -> Floats | None:
        """The noisy tallies of the held-out rows, if the plan pays for them. All is on disk after this."""
        counts, tallies = self._plan.evaluation, None
        if saved := self._saved.load("evaluation"):
            tallies = np.frombuffer(saved[1], "<f8")
        elif counts:
            tallies, _ = self._count(counts, EvaluationRequest(0, codes, weights.numpy()))
            self._saved.save("evaluation", 1, tallies.astype("<f8").tobytes())
        self._saved.sync()
        return tallies
