"""From a game as played so far to what it shows."""

import math
from dataclasses import dataclass, field

import numpy as np

from fldp_audit.accountants.search import smallest_passing
from fldp_audit.findings import CanaryFinding
from fldp_audit.presentation.rounding import rounded_down
from fldp_audit.verification.batches import Observed
from fldp_audit.verification.claim import Claim
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.secrets_game import Leans, SecretsGame
from fldp_audit.verification.signs import SignGame, Tally

_PASSED = "The leak stayed within what the claim allows."
WEIGHS = "In the game "  # begins a difference of which the first game's is enough
_ENOUGH_WRONG = 100  # guesses, for an estimate worth stating
_SUSPECT, _SURELY = 3.0, 4.0  # standard errors
_NEAR, _FAR_BELOW = 0.7, 0.6  # of the leak that the claim allows


@dataclass(frozen=True)
class Risks:
    false_alarm_rate: float  # of one test that could accuse
    alpha: float  # of one bound that is shown


@dataclass
class Standing:
    """`precision` is the relative gap between the game's estimate and what it can prove."""

    refutation: str | None = None
    differences: list[str] = field(default_factory=list)
    suspicion: str | None = None  # the estimate is past the claim, but that is not yet shown
    is_well_inside: bool = False  # the canaries register, and leak clearly less than is claimed
    is_far_below: bool = False  # the canaries have far less than the strength that is stated
    precision: float = math.inf


def _at_least(epsilon: float, claim: Claim, setting: str = "") -> str:
    """With as many digits as it takes to stand above the claim."""
    digits = 3 if epsilon > 1.01 * claim.epsilon else 7
    return f"is at least {rounded_down(epsilon, digits)}{setting}, not {claim.epsilon:g}"


def _finding(
    name: str, trials: int, claim: Claim, standing: Standing, **bounds: object
) -> CanaryFinding:
    summary = standing.refutation or standing.suspicion or " ".join(standing.differences)
    return CanaryFinding(
        attack=name,
        observer="server",
        summary=summary or _PASSED,
        violation=bool(standing.refutation),
        trials=trials,
        claimed_epsilon=claim.epsilon,
        **bounds,  # type: ignore[arg-type]
    )


@dataclass(frozen=True)
class SecretsJudge:
    game: SecretsGame
    claim: Claim
    risks: Risks
    noise_is_gaussian: bool
    setting: str = ""  # such as " where one client has half the rows"

    def _allowed_shift(self, leans: Leans) -> float:
        is_gaussian = self.noise_is_gaussian and leans.is_shifted_noise
        return self.claim.allowed_shift if is_gaussian else math.inf

    def standing(self) -> Standing:
        claim, alpha = self.claim, self.risks.false_alarm_rate
        if not (leans := self.game.leans()):
            return Standing()
        if (shown := leans.least_epsilon(claim.delta, alpha, max(claim.epsilon, 1e-6))) > 0:
            return Standing(f"Epsilon {_at_least(shown, claim, self.setting)}.")
        allowed, shift, error = self._allowed_shift(leans), leans.shift, leans.standard_error
        if (least := shift - leans.margin(alpha)) > allowed:
            bound = _at_least(claim.gaussian_epsilon(least), claim, self.setting)
            return Standing(f"The noise tests as Gaussian, and then epsilon {bound}.")
        suspicion = None
        if shift - _SUSPECT * error > allowed:
            suspicion = (
                "The leak fits an epsilon of about"
                f" {claim.gaussian_epsilon(shift):.3g}{self.setting}, which is not yet shown."
            )
        # At δ = 0, this is well below the lean that Laplace noise or randomised response allows.
        covered = claim.allowed_shift if claim.delta else min(claim.epsilon / 2, 1)
        is_whole = leans.rounds == claim.rounds and shift > _SURELY * error
        is_inside = self.game.canaries == 1 and shift + _SURELY * error < covered
        is_near = is_whole and shift > _NEAR * allowed
        return Standing(
            suspicion=suspicion,
            is_well_inside=is_whole and is_inside,
            precision=leans.margin(alpha) / shift if is_near else math.inf,
        )

    def finding(self, standing: Standing) -> CanaryFinding | None:
        claim, risks = self.claim, self.risks
        if not (leans := self.game.leans()):
            return None
        allowed = self._allowed_shift(leans)
        is_gaussian, least_shift = allowed < math.inf, leans.shift - leans.margin(risks.alpha)
        shortfall = None
        if not standing.refutation:
            shortfall = leans.detectable_shortfall(
                claim.epsilon, claim.delta, risks.false_alarm_rate, allowed
            )
        return _finding(
            self.game.name,
            leans.values.size,
            claim,
            standing,
            epsilon_lower_bound=leans.least_epsilon(claim.delta, risks.alpha),
            epsilon_mechanism_bound=claim.gaussian_epsilon(least_shift) if is_gaussian else None,
            assumption="independent Gaussian noise is added in each round" if is_gaussian else None,
            detectable_noise_shortfall=shortfall,
            measured_on=f"{len(leans.values):,} runs of {leans.rounds:,} of the {claim.rounds:,} rounds",
        )


@dataclass(frozen=True)
class SignJudge:
    """Unless the mechanism `is_stated`, it was read off the function, with the noise that the claim needs."""

    game: SignGame
    claim: Claim
    risks: Risks
    is_stated: bool
    noise_is_gaussian: bool  # else an optimiser may have blurred the signs, so nothing is estimated

    @property
    def _rounds(self) -> int:
        """Nothing is assumed of rounds that were neither stated nor seen."""
        return self.claim.rounds if self.is_stated else min(self.game.calls, self.claim.rounds)

    def _tallies(self) -> tuple[Tally | None, Tally | None]:
        """Of the attack that is told the batches, and of the one that is not."""
        return self.game.seen.tally(), self.game.blind.tally() if self.is_stated else None

    def _blind_strength(self, factor: float) -> float:
        """The most strength at which the mechanism's curve gives no more than `factor` times the shift."""
        target = factor * self.game.blind_shift(1.0)
        noise = smallest_passing(
            lambda each: self.game.blind_shift(1 / each),
            target,
            guess=1 / factor,
            low=0.01,
            high=100,
            tolerance=2e-3,
        )
        return 1 / noise if noise else 0.0

    def _shown(
        self, seen: Tally | None, blind: Tally | None, observed: Observed | None, alpha: float
    ) -> Mechanism | None:
        """A mechanism that reveals no more than the function does. Batches that were seen come first."""
        if seen and observed:
            strength = seen.least_strength(alpha)
            return observed.mechanism.stronger(strength) if strength else None
        factor = blind.least_strength(alpha) if blind else 0
        strength = self._blind_strength(factor) if factor else 0
        return self.game.mechanism.stronger(strength) if strength else None

    def _differences(
        self, seen: Tally | None, blind: Tally | None, observed: Observed | None
    ) -> list[str]:
        differences, alpha = (
            list(observed.differences) if observed else [],
            self.risks.false_alarm_rate,
        )
        if observed and observed.higher_rate:
            share = self.game.mechanism.sample_rate / observed.mechanism.sample_rate
            if (seen and seen.refutes(share, alpha)) or (blind and blind.refutes(1, alpha)):
                differences.append(observed.higher_rate)
        if seen and seen.refutes(1, alpha):
            least = seen.least_strength(alpha)
            about = ""
            if self.noise_is_gaussian and seen.wrong >= _ENOUGH_WRONG:
                about = f" It looks like {1 - 1 / seen.strength():.0%}."
            differences.append(
                f"{WEIGHS}{self.game.name!r}, a {self.claim.unit} weighs at least"
                f" {rounded_down(least)} times as much against the noise as stated, as if the"
                f" noise were at least {math.floor(100 - 100 / least)}% short.{about}"
            )
        elif not differences and blind and blind.refutes(1, alpha):
            differences.append(
                f"{WEIGHS}{self.game.name!r}, more leaks than the stated mechanism allows."
            )
        return differences

    def standing(self, observed: Observed | None) -> Standing:
        claim, alpha = self.claim, self.risks.false_alarm_rate
        seen, blind = self._tallies()
        if not (tallies := [each for each in (seen, blind) if each]):
            return Standing()
        differences = self._differences(seen, blind, observed)
        standing = Standing(differences=differences if self.is_stated else [])
        shown = self._shown(seen, blind, observed, alpha) if differences else None
        if shown and (epsilon := claim.least_epsilon_of(shown, self._rounds)) > claim.epsilon:
            standing.refutation = (
                f"Epsilon {_at_least(epsilon, claim)}: the function"
                f" reveals as much as {shown.describe()}."
            )
            return standing
        best = max(tallies, key=lambda each: min(each.strength(), 1))
        if differences and seen and observed:
            estimate = claim.least_epsilon_of(
                observed.mechanism.stronger(max(seen.strength(), 1e-3))
            )
            if estimate > claim.epsilon:
                standing.suspicion = (
                    f"The leak fits an epsilon of about {estimate:.3g}, which is not yet shown."
                )
        elif not differences and best.strength(-_SUSPECT) > 1:
            standing.suspicion = (
                f"The noise seems about {1 - 1 / best.strength():.0%} short, which is not yet"
                " shown."
            )
        if self._rounds == claim.rounds:
            standing.precision = min(
                (each.strength() - each.least_strength(alpha)) / max(min(each.strength(), 1), 0.5)
                for each in tallies
                if each.strength() >= best.strength() / 2
            )
            standing.is_far_below = self.is_stated and best.strength(_SURELY) < _FAR_BELOW
            registers = best.strength(-_SURELY) > 0
            standing.is_well_inside = (
                not self.is_stated and registers and best.strength(_SURELY) < 1
            )
        return standing

    def _power(self, seen: Tally | None, blind: Tally | None) -> float | None:
        if self._rounds < self.claim.rounds:
            return None
        alpha, shift = self.risks.false_alarm_rate, self.game.blind_shift

        def blind_gain(kept: float) -> float:
            """A canary that was not drawn gains nothing from less noise."""
            is_sampled = self.game.mechanism.sample_rate < 1
            return min(shift(1 / kept) / shift(1.0), 1 / kept) if is_sampled else 1 / kept

        found = seen.detectable_shortfall(alpha, lambda kept: 1 / kept) if seen else None
        if blind and (found is None or found > 0.3):
            other = blind.detectable_shortfall(alpha, blind_gain)
            found = min((each for each in (found, other) if each), default=None)
        return found

    def finding(self, standing: Standing, observed: Observed | None) -> CanaryFinding | None:
        seen, blind = self._tallies()
        if not (tally := seen or blind):
            return None
        shown = self._shown(seen, blind, observed, self.risks.alpha)
        bound = self.claim.least_epsilon_of(shown, self._rounds) if shown else 0.0
        has_passed = not (standing.refutation or standing.differences)
        return _finding(
            self.game.name,
            int(np.sum(tally.sizes)),
            self.claim,
            standing,
            epsilon_mechanism_bound=bound,
            assumption=f"the steps are independent, and like {(shown or self.game.mechanism).describe()}",
            detectable_noise_shortfall=self._power(seen, blind) if has_passed else None,
            measured_on=f"{self.game.calls:,} rounds",
        )
