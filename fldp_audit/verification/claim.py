"""What the function is said to do."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fldp_audit.accountants import Bound, Gaussian, Neighbours, PrvAccountant, limits
from fldp_audit.accountants.search import smallest_passing
from fldp_audit.findings import Check
from fldp_audit.presentation.rounding import rounded_down, rounded_up
from fldp_audit.verification.mechanism import Mechanism

Unit = Literal["record", "client"]

_ROUNDED = 1.01  # a claim that is a little below the accountant's bound was rounded
_LARGEST_SHIFT = 100.0


@dataclass(frozen=True)
class Claim:
    """All `rounds` are (ε, δ)-DP for each unit, and follow `mechanism` if that is stated."""

    unit: Unit
    rounds: int
    epsilon: float
    delta: float
    neighbours: Neighbours
    mechanism: Mechanism | None

    def __post_init__(self) -> None:
        limits.check_count("number of rounds", self.rounds, 1, limits.MAX_STEPS)
        limits.check_epsilon(self.epsilon)
        limits.check_delta(self.delta, or_zero=True)

    def describe(self) -> str:
        rounds = "one round" if self.rounds == 1 else f"{self.rounds:,} rounds"
        how = f" The stated mechanism is {self.mechanism.describe()}." if self.mechanism else ""
        return (
            f"ε = {self.epsilon:g} at δ = {self.delta:g} over {rounds}, for {self.neighbours}."
            f" The unit is the {self.unit}.{how}"
        )

    def gaussian_epsilon(self, shift: float) -> float:
        """A lower bound on ε where zeroing out the units moves Gaussian noise by `shift` deviations."""
        if shift < 1 / limits.MAX_NOISE:
            return 0.0
        if self.delta == 0:
            return math.inf
        swaps = 2 if self.neighbours.adjacency == "replace" else 1
        event = Gaussian(1 / (swaps * min(shift, _LARGEST_SHIFT)))
        return PrvAccountant().epsilon([event], self.delta).at_least

    @cached_property
    def allowed_shift(self) -> float:
        """A shift of Gaussian noise that is just too large for the claim."""
        if self.delta == 0:
            return 1 / limits.MAX_NOISE
        # ε must pass the claim, and the search ends on a value that does.
        found = smallest_passing(
            lambda shift: 1 / max(self.gaussian_epsilon(shift), 1e-12),
            1 / (self.epsilon * 1.001 + 1e-6),
            guess=1.0,
            low=1e-5,
            high=_LARGEST_SHIFT,
            tolerance=2e-3,
        )
        return found or math.inf

    def epsilon_of(self, mechanism: Mechanism, rounds: int | None = None) -> Bound:
        if self.delta == 0 and mechanism.scheme.noise != "laplace":
            return Bound(math.inf, 0.0, "none", math.inf)
        return mechanism.epsilon(rounds or self.rounds, self.delta, self.neighbours)

    def least_epsilon_of(self, mechanism: Mechanism, rounds: int | None = None) -> float:
        bound = self.epsilon_of(mechanism, rounds)
        # Laplace steps reach their pure ε, up to the accountant's margin for round-off.
        return bound.at_least if self.delta else bound.epsilon * (1 - 1e-6)


def check_accounting(claim: Claim, mechanism: Mechanism) -> tuple[Check, str | None]:
    """Fails only below a proven lower bound. The text says if the claim is neither proven nor refuted."""
    least, most = claim.least_epsilon_of(mechanism), claim.epsilon_of(mechanism).epsilon
    if least > claim.epsilon * (1 + 1e-4):
        rounds = "one round of it has" if claim.rounds == 1 else f"{claim.rounds} rounds of it have"
        summary = (
            f"The claim does not follow from the stated mechanism: {rounds} an epsilon of"
            f" {rounded_down(least, 4)}, not {claim.epsilon:g}."
        )
        one = claim.epsilon_of(mechanism, 1)
        if claim.rounds > 1 and one.at_least <= claim.epsilon <= 1.5 * one.epsilon:
            summary += " The claim fits one round. Is a new accountant made in each?"
        return Check("accounting", False, summary), None
    if most > claim.epsilon * _ROUNDED:
        gap = (
            f"The stated mechanism has an epsilon between {rounded_down(least)} and"
            f" {rounded_up(most)}, and the true value is not known."
        )
        advice = f"Claim an epsilon of {rounded_up(most)}, which is proven, or use Poisson batches."
        return Check("accounting", True, gap), advice
    summary = "The claim follows from the stated mechanism over all rounds."
    return Check("accounting", True, summary), None
