"""A study from its first request to its last, so that it can go on after a crash at any moment."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common import serial
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Failure
from fldp_audit.federation import preprocessing
from fldp_audit.federation.checkpoints import (
    Checkpoints,
    saved_clip_norms,
    saved_encoding,
    saved_progress,
    training_bytes,
)
from fldp_audit.federation.messages import (
    DECOYS,
    ClippingRequest,
    CountsRequest,
    EvaluationRequest,
    Release,
    Request,
    TrainingRequest,
)
from fldp_audit.federation.server import Server
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Encoding, Schema

logger = logging.getLogger(__name__)

# Carries a request to every site, and their releases back.
Runtime = Callable[[Request], Sequence[Release]]
# Told of counts before and after the server's noise, and of the deviation of all their noise.
Pooled = Callable[[CountsRequest, Floats, Floats, float], None]


class Diverged(Failure):
    """It follows from the releases alone."""


class Round(NamedTuple):
    number: int  # from 0
    before: Tensor
    after: Tensor
    averaged: Tensor  # what `after` would be without the server's optimiser


class Coordinator:
    """Guarantee: all that it returns is a post-processing of the sites' releases.

    It saves each result before it asks again. So after a crash it repeats at most one request, which
    the sites answer as before, and a trusted server's noise is never drawn twice for a sum that left.
    """

    def __init__(self, plan: Plan, schema: Schema, runtime: Runtime, saved: Checkpoints) -> None:
        self._schema, self._runtime, self._saved = schema, runtime, saved
        self.plan, self.server = plan, Server(plan)
        self.on_pooled: Pooled | None = None
        self.clip_norms = saved_clip_norms(saved)

    def _ask(self, request: Request) -> np.ndarray:
        return self.server.total(self._runtime(request))

    def _count(self, counts: NoisyCounts, request: CountsRequest) -> tuple[Floats, float]:
        """The noisy counts of all clients, and the deviation of their noise."""
        pooled = self.plan.counts_noise(counts).in_sum(len(self.plan.clients))
        total, noise_std = self._ask(request), counts.noise_std(pooled, request.histograms)
        noisy = self.server.pool(counts, total, request.histograms)
        if self.on_pooled:
            self.on_pooled(request, total, noisy, noise_std)
        return noisy[:-DECOYS], noise_std

    def _keep(self, name: str, step: int, content: bytes) -> None:
        """A result with the server's noise must outlive a crash, since the next request shows it."""
        self._saved.save(name, step, content)
        if "server" in self.plan.trust.trusted:
            self._saved.sync()

    def preprocess(self) -> Encoding:
        """Every pass is made, even with nothing left to learn, so that the cost is known beforehand."""
        passes = preprocessing.Passes(self.plan, self._schema)
        done, encoding = saved_encoding(self._saved) or (0, self._schema.encoding)
        if counts := self.plan.preprocessing:
            for number in range(done, counts.passes):
                logger.info("Preprocessing pass %d of %d.", number + 1, counts.passes)
                request = passes.request(encoding, number)
                encoding = passes.refined(encoding, request, *self._count(counts, request))
                self._keep("preprocessing", number + 1, serial.dumps(encoding).encode())
        return passes.finished(encoding)

    def progress(self, initial: Tensor) -> tuple[int, Tensor]:
        """How many rounds are done, and the weights after them."""
        if not (saved := saved_progress(self._saved, self.plan)):
            return 0, initial
        self.server.state = saved.state
        return saved.rounds, saved.weights

    def _stop_if_diverged(self, weights: Tensor, done: int) -> None:
        if not np.isfinite(weights.numpy()).all():
            self._saved.sync()
            raise Diverged(
                f"Training diverged in round {done}. Start again with a smaller --learning-rate."
            )

    def _adapted_clip_norm(self, index: int, encoding: Encoding, weights: Tensor) -> float | None:
        """Makes the passes that are due before that round."""
        plan, norms = self.plan, self.clip_norms
        if not (clipping := plan.clipping):
            return None
        while len(norms) < plan.clipping_before(index).stop:
            number = len(norms)
            norm = norms[-1] if norms else (plan.mechanism.clip_norm or 0.0)
            noisy, _ = self._count(
                clipping.counts, ClippingRequest(number, encoding, weights.numpy(), norm)
            )
            norms.append(clipping.next_norm(norm, number, float(noisy[0])))
            self._keep("clipping", len(norms), np.array(norms, "<f8").tobytes())
        if self.server.plan.mechanism.clip_norm != norms[-1]:
            self.server.plan = plan.with_clip_norm(norms[-1])
        return norms[-1]

    def train(self, encoding: Encoding, initial: Tensor) -> Iterator[Round]:
        """The rounds that are left. The server works on the CPU."""
        done, weights = self.progress(initial)
        self._stop_if_diverged(weights, done)
        for index in range(done, self.plan.rounds):
            before = averaged = weights
            clip_norm = self._adapted_clip_norm(index, encoding, weights)
            if self.plan.is_released(index):
                total = self._ask(TrainingRequest(index, encoding, weights.numpy(), clip_norm))
                weights = self.server.step(weights[None], torch.from_numpy(total)[None], index)[0]
                averaged = self.server.averaged[0]
            else:
                logger.info("Round %d lost too many clients, and is not released.", index + 1)
            self._keep("training", index + 1, training_bytes(weights, self.server.state, self.plan))
            self._stop_if_diverged(weights, index + 1)
            yield Round(index, before, weights, averaged)

    def evaluate(self, encoding: Encoding, weights: Tensor) -> Floats | None:
        """The noisy tallies of the held-out rows, if the plan pays for them. All is on disk after this."""
        counts, tallies = self.plan.evaluation, None
        if saved := self._saved.load("evaluation"):
            tallies = np.frombuffer(saved[1], "<f8")
        elif counts:
            tallies, _ = self._count(counts, EvaluationRequest(0, encoding, weights.numpy()))
            self._saved.save("evaluation", 1, tallies.astype("<f8").tobytes())
        self._saved.sync()
        return tallies
