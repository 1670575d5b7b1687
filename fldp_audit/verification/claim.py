"""What the function is said to do."""

from dataclasses import dataclass, replace

from fldp_audit.accountants import PrvAccountant, SampledGaussian, limits
from fldp_audit.common.errors import Refusal
from fldp_audit.findings import Check
from fldp_audit.presentation.rounding import rounded_down

MAX_RECORDS = 1_000_000
MAX_STEPS_A_ROUND = 5000
_RARELY_EMPTY = 1e-3


@dataclass(frozen=True)
class Claim:
    """All `rounds` are (ε, δ)-DP for each record; and each is `mechanism`, if that is stated."""

    records: int
    rounds: int
    epsilon: float
    delta: float
    mechanism: SampledGaussian | None

    @classmethod
    def of(
        cls,
        records: int,
        rounds: int,
        epsilon: float,
        delta: float,
        sample_rate: float | None,
        noise_multiplier: float | None,
        steps: int | None,
    ) -> "Claim":
        limits.check_count("number of records", records, 2, MAX_RECORDS)
        limits.check_count("number of rounds", rounds, 1, limits.MAX_STEPS)
        limits.check_epsilon(epsilon)
        limits.check_delta(delta)
        if sample_rate is None and noise_multiplier is None and steps is None:
            return cls(int(records), int(rounds), epsilon, delta, None)
        if sample_rate is None or noise_multiplier is None or steps is None:
            raise Refusal(
                "Give the sample rate, the noise multiplier and the steps a round together, or none"
                " of them."
            )
        limits.check_range("sample rate", sample_rate, limits.MIN_SAMPLE_RATE, 1)
        limits.check_range("noise multiplier", noise_multiplier, 0.05, 1e4)
        limits.check_count("number of steps a round", steps, 1, MAX_STEPS_A_ROUND)
        return cls(
            int(records),
            int(rounds),
            epsilon,
            delta,
            SampledGaussian(sample_rate, noise_multiplier, int(steps)),
        )

    @property
    def steps_may_be_watched(self) -> bool:
        """Seeing which batches were empty would reveal more than the stated mechanism does."""
        return bool(
            self.mechanism and (1 - self.mechanism.sample_rate) ** self.records < _RARELY_EMPTY
        )

    def whole_run(self, mechanism: SampledGaussian) -> SampledGaussian:
        return replace(mechanism, steps=mechanism.steps * self.rounds)


def check_accounting(claim: Claim, mechanism: SampledGaussian) -> Check:
    """Fails only if the claim is below a proven lower bound on the stated mechanism's ε."""
    whole, one = (
        PrvAccountant(1e-4).epsilon([event], claim.delta)
        for event in (claim.whole_run(mechanism), mechanism)
    )
    if whole.at_least <= claim.epsilon:
        return Check(
            "accounting", True, "The claim follows from the stated mechanism over all rounds."
        )
    summary = (
        f"The claim does not follow from the stated mechanism: {claim.rounds} rounds of it have an"
        f" epsilon of {rounded_down(whole.at_least, 4)}, not {claim.epsilon:g}."
    )
    if claim.rounds > 1 and one.at_least <= claim.epsilon <= 1.5 * one.epsilon:
        summary += " The claim fits one round. Is a new accountant made in each?"
    return Check("accounting", False, summary)
