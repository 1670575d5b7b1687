"""The default accountant."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from fldp_audit.accountants import limits
from fldp_audit.accountants.attained import attained
from fldp_audit.accountants.composition import BasicComposition
from fldp_audit.accountants.domination import Composable
from fldp_audit.accountants.events import Gaussian
from fldp_audit.accountants.losses import ROUNDING, GaussianLoss, PrivacyLoss
from fldp_audit.accountants.neighbours import Neighbours
from fldp_audit.accountants.protocol import Accountant, PairAccountant
from fldp_audit.accountants.prv import compose
from fldp_audit.accountants.prv.grid import Parts
from fldp_audit.accountants.rdp import RenyiAccountant
from fldp_audit.accountants.single_step import step_bracket, step_delta
from fldp_audit.accountants.steps import Step, is_noiseless, loss_of, merge
from fldp_audit.common.errors import Refusal

_FEW_EVENTS = 8  # for more, basic composition is slow and no help
_ATTACK_ERROR = 1e-6  # for the round-off in the masses of an attack's pair


def parts_of(events: Sequence[Step]) -> Parts:
    """The losses of merged events, with all Gaussians as the one Gaussian that they equal."""
    parts = [(loss_of(event), event.steps) for event in events if not isinstance(event, Gaussian)]
    gaussians = [event for event in events if isinstance(event, Gaussian)]
    if gaussians:
        precision = math.fsum(event.steps / event.noise_multiplier**2 for event in gaussians)
        parts.append((GaussianLoss(1.0, (1 - ROUNDING) / math.sqrt(precision)), 1))
    return parts


def _only_step(parts: Parts) -> PrivacyLoss | None:
    match parts:
        case [(loss, 1)]:
            return loss
    return None


@dataclass(frozen=True)
class PrvAccountant(PairAccountant):
    """Composes the privacy loss numerically, and brackets ε to within `accuracy` of itself.

    Guarantee: the upper end is a valid ε for both directions between the neighbours. The
    grid, truncation, wrap-around and floating-point round-off all count against it.
    """

    accuracy: float = 1e-3
    name = "prv"

    def __post_init__(self) -> None:
        limits.check_range("accuracy", self.accuracy, 1e-5, 0.1)

    def bracket(self, events: Sequence[Step], delta: float) -> tuple[float, float]:
        parts = parts_of(events)
        if loss := _only_step(parts):
            return step_bracket(loss, delta)
        lower, upper = compose.epsilon_bracket(parts, delta, self.accuracy)
        if upper > lower * 1.01:  # out of grid points or of precision, where others may do better
            others: list[Accountant] = [RenyiAccountant()]
            if len(events) <= _FEW_EVENTS:
                others.append(BasicComposition())
            for other in others:
                with suppress(Refusal):
                    upper = min(upper, other.epsilon(events, delta).epsilon)
        return lower, upper

    def lower_epsilon(
        self, counts: Counter[Composable], delta: float, neighbours: Neighbours
    ) -> float:
        steps = [step for step in attained(counts, neighbours) if not is_noiseless(step)]
        if not steps:
            return 0.0
        parts = parts_of(steps)
        if loss := _only_step(parts):
            lower = step_bracket(loss, delta)[0]
        else:
            lower = compose.lower_epsilon(parts, delta, self.accuracy)
        return lower * (1 - _ATTACK_ERROR)

    def upper_delta(self, events: Sequence[Step], epsilon: float) -> float:
        parts = parts_of(events)
        if loss := _only_step(parts):
            delta = step_delta(loss, epsilon)
        else:
            delta = compose.upper_delta(parts, epsilon, self.accuracy)
        return max(delta, limits.MIN_DELTA)  # an underflow must not read as pure DP

    def running_epsilon(self, rounds: Sequence[Sequence[Step]], delta: float) -> Iterator[float]:
        whole = merge(event for events in rounds for event in events)
        has_closed_form = delta == 0 or all(isinstance(event, Gaussian) for event in whole)
        if has_closed_form or any(map(is_noiseless, whole)):
            yield from super().running_epsilon(rounds, delta)
            return
        # Equal rounds get the same loss objects, so that they share their transforms.
        parts_of_round = cache(lambda events: parts_of(merge(events)))
        parts = [parts_of_round(tuple(events)) for events in rounds]
        bounds = compose.running_epsilon([p for p in parts if p], delta, self.accuracy)
        bounds[-1] = self.epsilon(whole, delta).epsilon
        remaining, spent = iter(bounds), 0.0
        for released in parts:
            spent = next(remaining) if released else spent
            yield spent
