"""The one door out of a site."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Failure
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine.generators import secretly_seeded
from fldp_audit.engine.observation import StepObserver
from fldp_audit.federation.masking import Masker
from fldp_audit.federation.messages import (
    DECOYS,
    CountsRequest,
    EvaluationRequest,
    Release,
    Request,
    TrainingRequest,
)
from fldp_audit.models.architecture import Architecture
from fldp_audit.privacy.mechanisms import NoisyCounts
from fldp_audit.privacy.plan import Plan
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.sites import counting
from fldp_audit.sites.local_training import Listener, LocalTraining, StackedClients
from fldp_audit.sites.norms import asked_rows
from fldp_audit.store.journal import Journal
from fldp_audit.witness.witness import Witness

_LEAST_CLIP_NORM = 1e-13  # far smaller, and its noise would underflow


class RequestRefused(Failure):
    """A request that the plan does not pay for. Whether one is refused depends on no row."""


class Site:
    """Holds the rows of some of the plan's clients, and lets out nothing but a `Release`.

    The simulation gives one site all the clients, which then train in one stack. Each still has its
    own noise and its own entries in the ledger. The `listener` and the batches' observers are the owner's,
    and stay private. With a `masker`, a release is the masked share of a secure sum.
    """

    def __init__(
        self,
        plan: Plan,
        clients: Sequence[int],
        holdings: Holdings,
        architecture: Architecture,
        ledger: Journal,
        masker: Masker | None = None,
    ) -> None:
        self._masker = masker
        self._plan, self._clients, self._ledger = plan, clients, ledger
        self._holdings, self._architecture = holdings, architecture
        self._stacked: tuple[object, StackedClients] | None = None
        self.listener: Listener | None = None
        self.batch_observer_for: Callable[[int], StepObserver | None] = lambda _: None
        self.witness: Witness | None = None

    def answer(self, request: Request) -> Release:
        """Guarantee: the values are a post-processing of the events, given the trust model's other
        noise, and those events are in the ledger on disk before this returns. Each pass and round
        of the plan is answered once, so the site never spends more than the plan. The latest request
        may be repeated, and gets the same release for no second charge.
        """
        name = f"{request.purpose} request {request.number + 1}"
        if not (costs := self._plan.costs(request.purpose, request.number)):
            raise RequestRefused(f"The plan has no {name}.")
        if isinstance(request, TrainingRequest) and not self._allows(request.clip_norm):
            raise RequestRefused(f"The plan does not allow the clip norm of the {name}.")
        events = {client: costs[client] for client in self._clients if client in costs}
        key, digest = (request.purpose, request.number), request.digest()
        if not self._ledger.has_charged(key):
            self._ledger.charge(key, digest, events, self._values(request))
        if (values := self._ledger.answer_to(key, digest)) is None:
            raise RequestRefused(f"The {name} was already answered, and cannot be paid for twice.")
        return Release(values, events)

    def _allows(self, clip_norm: float | None) -> bool:
        """Only adaptive clipping lets a request set the clip norm."""
        if clip_norm is None:
            return True
        return bool(self._plan.clipping) and _LEAST_CLIP_NORM <= clip_norm <= 1 / _LEAST_CLIP_NORM

    def _values(self, request: Request) -> np.ndarray:
        if self.witness:
            self.witness.asked(request)
        values = (
            self._update(request) if isinstance(request, TrainingRequest) else self._counts(request)
        )
        values = self._masker.masked(request, values) if self._masker else values
        if self.witness:
            self.witness.sent(request, values)
        return values

    def _update(self, request: TrainingRequest) -> np.ndarray:
        start = torch.from_numpy(request.weights).to(self._holdings.device)[None]
        observer = self.witness.see if self.witness else None
        total = self._stack(request).weighted_sum(
            start, request.number, self.listener, observer, self.batch_observer_for(request.number)
        )
        release = total[0].cpu().numpy()
        if self.witness:
            self.witness.trained(request, release)
        return release

    def _noise(self, request: CountsRequest, counts: NoisyCounts, bins: int) -> Floats:
        """Each bin's noise multiplier. Only the clients' sum leaves, so their noise is drawn as one.

        A bin that only one client can fill needs only that client's noise.
        """
        shares = self._plan.counts_noise(counts)._replace(server=0.0)
        noise = np.full(bins + DECOYS, shares.in_sum(len(self._clients)))
        if isinstance(request, EvaluationRequest):
            breakdown = Breakdown(self._architecture.schema, request.encoding, self._plan.detail)
            owners = breakdown.noised_by(bins, DECOYS)
            noise = np.where(owners < 0, noise, shares.client * np.isin(owners, self._clients))
        return noise

    def _counts(self, request: CountsRequest) -> Floats:
        if request.purpose == "preprocessing":
            rows, weights = self._own(self._holdings.split.members)
        elif request.purpose == "clipping" and self._plan.clipping:
            rows, weights = self._own(asked_rows(self._holdings, self._plan.clipping.stride))
        else:
            rows, weights = self._own(self._holdings.held_out)
        with secretly_seeded():  # a model's known draws would depend on a row's place
            exact = counting.exact_counts(
                request,
                self._plan,
                self._holdings,
                self._architecture,
                rows,
                weights,
                self.witness.scored if self.witness else None,
            )
        counts = self._plan.counts_for(request.purpose)
        assert counts
        noise = self._noise(request, counts, len(exact))
        release = counts.add_noise(
            np.pad(exact, (0, DECOYS)), noise, request.histograms, rounds=not self._masker
        )
        if self.witness:
            self.witness.counted(request, rows, weights, exact, release)
        return release

    def _own(self, rows_by_client: list[Indices]) -> tuple[Indices, Floats]:
        rows = np.concatenate([rows_by_client[client] for client in self._clients])
        return rows, self._holdings.row_weights(rows, self._plan.sites_per_person)

    def _stack(self, request: TrainingRequest) -> StackedClients:
        encoding, key = request.encoding, (request.encoding, request.clip_norm)
        if self._stacked is None or self._stacked[0] != key:
            trainer = self._architecture.trainer(encoding)
            records = self._holdings.records(encoding)
            own = [self._holdings.trained[client] for client in self._clients]
            training = LocalTraining(self._plan.with_clip_norm(request.clip_norm), trainer, records)
            self._stacked = key, StackedClients(training, own, self._clients)
        return self._stacked[1]
