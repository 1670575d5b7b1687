"""The game that tests ε and δ alone: does what is sent lean towards a canary's secret direction?

Without the canary, nothing that is sent depends on its secret, so the lean is standard normal for
any function. False positive rates are thus known exactly, however small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from fldp_audit.auditing.power import detectable_shortfall
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification import probe
from fldp_audit.verification.directions import Aims, Directions
from fldp_audit.verification.echoes import Echoes
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.subject import Run, Subject
from fldp_audit.verification.wealth import has_won, largest_refuted, mostly, resamples

_THRESHOLDS = np.r_[0:8:0.25, np.geomspace(8, 36, 16)]
_STAKES = np.array([0.01, 0.05, 0.25, 0.6, 0.95])
_LARGEST_EPSILON = 650.0
_ROUNDS_FOR_A_VARIANCE = 10
_SURELY = 4.0  # standard errors


def _log_gains(shares: Floats, epsilon: float, delta: float) -> Floats:
    """From the share of a run's canaries past each threshold, the last axis, to each bet's gain."""
    with np.errstate(divide="ignore"):
        log_allowed = np.logaddexp(epsilon + special.log_ndtr(-_THRESHOLDS), np.log(delta))
        log_ratio = (np.log(shares) - log_allowed)[..., None]
    return np.asarray(np.logaddexp(np.log1p(-_STAKES), np.log(_STAKES) + log_ratio))


@dataclass(frozen=True)
class Leans:
    """A row for each finished run, and a column for each canary."""

    values: Floats
    rounds: int
    variance: float  # of a run's mean
    spread: float  # of a single round's lean
    saturation: float  # a lean in one round levels off at about this

    def _counts(self, values: Floats, games: Floats) -> Floats:
        """For each game, threshold and number of canaries past it, the number of such runs."""
        past = (values[..., None] > _THRESHOLDS).sum(axis=1)
        size = values.shape[1] + 1
        cells = (past * len(_THRESHOLDS) + np.arange(len(_THRESHOLDS))).ravel()
        counts = [
            np.bincount(cells, np.repeat(each, len(_THRESHOLDS)), size * len(_THRESHOLDS))
            for each in games
        ]
        return np.reshape(counts, (len(games), size, len(_THRESHOLDS)))

    def _refutes(self, counts: Floats, epsilon: float, delta: float, alpha: float) -> np.ndarray:
        gains = _log_gains(np.linspace(0, 1, counts.shape[1])[:, None], epsilon, delta)
        return has_won(np.einsum("gnt,nts->gts", counts, gains).reshape(len(counts), -1), alpha)

    def least_epsilon(self, delta: float, alpha: float, above: float = 0.01) -> float:
        """Guarantee: if each run is (ε, δ)-DP, this ever exceeds ε with chance at most α.

        A canary is past a threshold with chance at most exp(ε) times the normal tail, plus δ. Only
        the mean over a run's canaries is bet on, so they may depend on each other in any way.
        """
        counts = self._counts(self.values, np.ones((1, len(self.values))))
        return largest_refuted(
            lambda e: bool(self._refutes(counts, e, delta, alpha)[0]), above, _LARGEST_EPSILON
        )

    @property
    def shift(self) -> float:
        return float(self.values.mean())

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / len(self.values))

    def margin(self, alpha: float) -> float:
        """With Gaussian noise, `shift` is ever this far too high with chance at most α (Robbins 1970)."""
        runs = len(self.values)
        log_term = math.log(runs + 1) - 2 * math.log(alpha)
        return math.sqrt(self.variance * (runs + 1) * log_term) / runs

    @property
    def is_shifted_noise(self) -> bool:
        """Added noise leaves the lean as wide as it was. A mechanism that picks its output narrows it."""
        narrowing = _SURELY * math.sqrt(2 / (self.values.size * self.rounds))
        return self.spread >= 1 - narrowing - 3 * self.shift**2 / self.rounds / self.saturation**2

    def detectable_shortfall(
        self, epsilon: float, delta: float, alpha: float, allowed_shift: float
    ) -> float | None:
        """Plants less noise in the recorded game, and judges it again."""
        games = resamples(len(self.values))
        shift = min(self.shift - self.standard_error, allowed_shift)

        def is_caught(kept: float) -> bool:
            levelled = (1 + shift**2 / self.rounds / self.saturation**2) / (
                1 + (shift / kept) ** 2 / self.rounds / self.saturation**2
            )
            planted = self.values - self.shift + shift / kept * math.sqrt(levelled)
            by_shift = (
                games @ planted.mean(axis=1) / len(planted) - self.margin(alpha) > allowed_shift
            )
            return mostly(by_shift) or mostly(
                by_shift | self._refutes(self._counts(planted, games), epsilon, delta, alpha)
            )

        return detectable_shortfall(is_caught) if shift > 0 else None


@dataclass(eq=False)
class SecretsGame:
    """A canary is `group` of the `places`, and gets a new secret in each of `rounds` rounds.

    The secret is one of `directions` with a sign or, without those, any direction of the probe.
    """

    name: str
    subject: Subject
    directions: Directions | None
    canaries: int
    group: int
    rounds: int
    places: Indices
    sizes: list[int] | None = None  # the clients' row counts, for a server
    finished: list[Floats] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.calls, self._run, self._random = 0, Run(), np.random.default_rng()
        self._round_means: list[float] = []
        self._squares = 0.0
        self._echoes = Echoes()

    def _secrets(self) -> tuple[Aims, Callable[[Floats], Floats]]:
        if (directions := self.directions) is None:
            return probe.random_aims(self.canaries, self._random)
        chosen = self._random.integers(directions.count, size=self.canaries)
        signs = self._random.choice([-1.0, 1.0], self.canaries)

        def lean(update: Floats) -> Floats:
            """From the secret's rank among all that it might have been, with ties broken by lot."""
            lengths = directions.read(update[None])[0]
            ranked, own = np.sort(np.r_[lengths, -lengths]), signs * lengths[chosen]
            rank = self._random.uniform(
                np.searchsorted(ranked, own), np.searchsorted(ranked, own, "right")
            )
            return np.asarray(special.ndtri(np.clip(rank / len(ranked), 1e-15, 1 - 1e-15)))

        return directions.aims(chosen).times(signs), lean

    def play(self) -> None:
        if (round := self.calls % self.rounds) == 0:
            self._run, self._total = Run(sizes=self.sizes), np.zeros(self.canaries)
            self._members = self._random.choice(
                self.places, (self.canaries, self.group), replace=False
            )
        aims, lean = self._secrets()
        call = self.subject.call(self._run, Deal(self._members, aims))
        leans = lean(self._echoes.fresh(self.subject.oriented(call), round))
        self.subject.note_lean(float(leans.sum()) / math.sqrt(len(leans)))
        self._total += leans
        self._round_means.append(float(leans.mean()))
        self._squares += float(leans @ leans)
        self.calls += 1
        if round + 1 == self.rounds:
            self.finished.append(self._total / math.sqrt(self.rounds))

    def leans(self) -> Leans | None:
        if not self.finished:
            return None
        means = np.array(self._round_means)
        variance = 1.0
        if len(means) >= _ROUNDS_FOR_A_VARIANCE:
            variance = max(means.var(ddof=1), 1 / self.canaries)
        if self.directions:  # a rank can be no better than first
            saturation = -float(special.ndtri(0.25 / self.directions.count))
        else:
            saturation = math.sqrt(probe.SECRET_SIZE / self.canaries)
        spread = self._squares / (self.calls * self.canaries) - means.mean() ** 2
        return Leans(np.array(self.finished), self.rounds, variance, spread, saturation)
