"""All that the games on a model from elsewhere are played with. Only they know who is a member."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special

from fldp_audit.accountants.tradeoff import TradeOff
from fldp_audit.attacks import ServerView
from fldp_audit.attacks.views import SeenRound
from fldp_audit.auditing.recovery.gain import Gain
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.progress import Progress
from fldp_audit.external.inputs import Inputs
from fldp_audit.external.labels import Labels
from fldp_audit.external.model import TheirModel
from fldp_audit.external.overlap import Overlap
from fldp_audit.external.tables import Tables
from fldp_audit.external.updates import Update, noise_in
from fldp_audit.findings import AnyFinding


class Claim(NamedTuple):
    epsilon: float
    delta: float

    def allowed(self, chance: ArrayLike) -> Floats:
        """The most that any attack on one record can reach, where it has that chance without the record."""
        return TradeOff.of_guarantee(*self).tpr(chance)


class Played(NamedTuple):
    """`p_value` is for "members are no more exposed than non-members", and approximate."""

    finding: AnyFinding
    p_value: float
    passes_claim: bool = False
    is_proof: bool = False  # it would be a leak even if the tables differed


def p_value_of(gain: Gain) -> float:
    """One-sided, by the normal approximation behind its interval."""
    difference = gain["success"] - gain["baseline"]
    reach = max(difference - gain["gain_interval"][0], gain["gain_interval"][1] - difference)
    return float(special.ndtr(-difference / reach * special.ndtri(0.975)))


@dataclass(frozen=True)
class Case:
    tables: Tables
    inputs: Inputs
    labels: Labels
    overlap: Overlap
    model: TheirModel
    updates: list[Update]
    client_of: Indices  # all 0 where the tables do not say
    client_names: list[str]  # empty then
    claim: Claim | None
    clip_norm: float | None
    random: np.random.Generator
    progress: Progress

    @property
    def claimed_epsilon(self) -> float | None:
        return self.claim.epsilon if self.claim else None

    def sender_of(self, update: Update) -> int:
        return self.client_names.index(update.client) if self.client_names else 0

    def some_of(self, rows: Indices, a_side: int) -> Indices:
        """At most that many members and non-members, in an order that does not give them away."""
        rows = self.random.permutation(rows)
        sides = (rows[self.tables.is_member[rows] == side][:a_side] for side in (True, False))
        return rows[np.isin(rows, np.concatenate(list(sides)))]

    def are_watched(self, rows: Indices) -> np.ndarray:
        """Whether each row's client has an update."""
        return np.isin(self.client_of[rows], [self.sender_of(each) for each in self.updates])

    @cached_property
    def server_view(self) -> ServerView:
        """Updates that start from one model make a round. Without clients' names, a round is their mean."""
        rounds: list[list[Update]] = []
        for update in self.updates:
            last = rounds[-1] if rounds else []
            is_new = all(each.client != update.client for each in last)
            if last and is_new and last[0].before.equal(update.before):
                last.append(update)
            else:
                rounds.append([update])
        seen = []
        for own in rounds:
            changes = torch.stack([each.change for each in own])
            senders = np.array(list(map(self.sender_of, own))) if self.client_names else None
            changes = changes.mean(dim=0, keepdim=True) if senders is None else changes
            seen.append(
                SeenRound(own[0].before, changes, senders, noise_in(changes[0], self.model))
            )
        return ServerView(self.model.final, seen)
