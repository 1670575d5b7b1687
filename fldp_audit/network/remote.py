"""The sites, as a coordinator reaches them."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.federation.masking import unmasked_sum
from fldp_audit.federation.messages import (
    DECOYS,
    EvaluationRequest,
    HistogramRequest,
    MomentsRequest,
    Release,
    Request,
    TrainingRequest,
)
from fldp_audit.federation.preprocessing import Passes
from fldp_audit.findings.testimony import SiteWord
from fldp_audit.network.coordinator_folder import CoordinatorFolder
from fldp_audit.network.identities import is_signed_by
from fldp_audit.network.proposals import joint_schema
from fldp_audit.network.protocol import (
    MOST_BYTES,
    TOO_LARGE,
    UNKNOWN_SENDER,
    Agreement,
    Ask,
    Closing,
    Message,
    Offer,
    Proposal,
    Reply,
    packed,
    reply_in,
)
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Schema
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.store.contents import Outcome

logger = logging.getLogger(__name__)

# Carries a message to each of some sites, by their numbers, and returns when all have replied.
Post = Callable[[Mapping[int, bytes]], Mapping[int, bytes]]

_BETWEEN_PROPOSALS = 2.0  # seconds
_LONGEST_REASON = 600
_NOTICES = {
    UNKNOWN_SENDER: "has not pinned this coordinator's card, or has other keys than its own card shows",
    TOO_LARGE: f"takes no message over {MOST_BYTES >> 20} MiB",
}


def _size_of_answer(plan: Plan, schema: Schema, request: Request) -> int:
    match request:
        case TrainingRequest():
            return len(request.weights)
        case HistogramRequest():
            return DECOYS + sum(each.size for each in request.binnings)
        case MomentsRequest():
            return DECOYS + Passes(plan, schema).moments(request.encoding).size
        case EvaluationRequest():
            return DECOYS + Breakdown(schema, request.encoding, plan.detail).size
    return DECOYS + 1  # the one count of adaptive clipping


class RemoteSites:
    def __init__(self, coordinator: CoordinatorFolder, proposal: Proposal, post: Post) -> None:
        self._proposal, self._post = proposal, post
        self.cards = coordinator.sites_of(proposal)
        self._channels = list(map(coordinator.channel_to, self.cards))
        self._offers: dict[int, Offer] = {}

    def _site_failure(self, site: int, problem: str) -> Failure:
        return Failure(f"The site {self.cards[site].name} {problem}.")

    def send(
        self, message: Message, array: np.ndarray | None = None, to: Sequence[int] | None = None
    ) -> dict[int, tuple[Reply, bytes]]:
        content, replies = packed(message, array), {}
        sealed = {k: self._channels[k].seal(content) for k in to or range(len(self.cards))}
        for site, answer in sorted(self._post(sealed).items()):
            if (opened := self._channels[site].open(answer, answering=sealed[site])) is None:
                raise self._site_failure(
                    site, _NOTICES.get(answer, "sent a reply that is not its own")
                )
            try:
                replies[site] = reply_in(opened)
            except ValueError as problem:
                raise self._site_failure(site, f"sent a malformed reply ({problem})") from problem
        self._raise_refusals({site: reply for site, (reply, _) in replies.items()})
        return replies

    def _raise_refusals(self, replies: Mapping[int, Reply]) -> None:
        """As one message, which names the sites that gave each reason."""
        refusing: dict[str, list[str]] = {}
        for site, reply in replies.items():
            if reply.refusal is not None:
                reason = reply.refusal[:_LONGEST_REASON]
                refusing.setdefault(reason, []).append(self.cards[site].name)
        if refusing:
            text = " ".join(
                f"{', '.join(names)} {'refuses' if len(names) == 1 else 'refuse'}: {reason}"
                for reason, names in refusing.items()
            )
            for card in self.cards:
                text = text.replace(card.fingerprint, f"{card.fingerprint} ({card.name})")
            raise Refusal(text)

    def schema(self, patience: float) -> Schema:
        """Once each site's operator has approved the study."""
        deadline, announced = time.monotonic() + patience, ""
        while waiting := [k for k in range(len(self.cards)) if k not in self._offers]:
            for site, (reply, _) in self.send(self._proposal, to=waiting).items():
                if reply.offer:
                    self._offers[site] = reply.offer
            if names := ", ".join(self.cards[k].name for k in waiting if k not in self._offers):
                if time.monotonic() > deadline:
                    raise Failure(
                        f"The study still waits for approval at {names}. Repeat this command."
                    )
                if names != announced:
                    logger.warning(
                        "The study %s waits for approval at %s.", self._proposal.run_id[:8], names
                    )
                announced = names
                time.sleep(_BETWEEN_PROPOSALS)
        return joint_schema(self._proposal, self.cards, self._in_order)

    @property
    def _in_order(self) -> tuple[Offer, ...]:
        return tuple(offer for _, offer in sorted(self._offers.items()))

    def agree(self, plan: Plan) -> None:
        """No site has paid anything yet, so one refusal costs the others nothing."""
        self.send(Agreement(run_id=self._proposal.run_id, offers=self._in_order, plan=plan))

    def ask(self, plan: Plan, schema: Schema, request: Request) -> list[Release]:
        """Under distributed trust, the one release is the sum: the coordinator can open no other."""
        costs = plan.costs(request.purpose, request.number)
        is_training = isinstance(request, TrainingRequest)
        weights = (
            None if isinstance(request, HistogramRequest | MomentsRequest) else request.weights
        )
        size = _size_of_answer(plan, schema, request)
        is_masked = not plan.trust.server_sees_updates
        kind: Any = np.float32 if is_training else np.float64
        wire, values = np.dtype(np.uint64 if is_masked else kind).newbyteorder("<"), {}
        replies = self.send(Ask.of(self._proposal.run_id, request), weights, list(costs))
        for site, (_, array) in replies.items():
            if len(array) != size * wire.itemsize:
                raise self._site_failure(site, f"sent {len(array):,} bytes for {size:,} values")
            values[site] = np.frombuffer(array, wire)
            if not (is_training or np.isfinite(values[site]).all()):
                raise self._site_failure(site, "sent counts that are no numbers")
        if is_masked:
            return [Release(unmasked_sum(plan, request, list(values.values())).astype(kind), costs)]
        return [Release(own.astype(kind), {site: costs[site]}) for site, own in values.items()]

    def close(
        self, outcome: Outcome, weights: np.ndarray, digests: dict[str, str]
    ) -> list[SiteWord]:
        """Each site's word on the run whose files have these `digests`."""
        replies = self.send(Closing(run_id=self._proposal.run_id, outcome=outcome), weights)
        words = []
        for site, (reply, _) in replies.items():
            word, card = reply.word, self.cards[site]
            if not (
                word
                and (word.site, word.card, word.signing_key)
                == (card.name, card.fingerprint, card.signing_key)
                and word.digests == digests
                and is_signed_by(word, card.signing_key)
            ):
                raise self._site_failure(site, "did not sign its word on this run")
            words.append(word)
        return words
