"""From a target to the noise or the number of rounds that meets it.

Every answer was itself evaluated against the target, so none rests on interpolation.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain

from scipy import special

from fldp_audit.accountants import limits
from fldp_audit.accountants.budgets import Budget, Rounds, spend
from fldp_audit.accountants.domination import dominating
from fldp_audit.accountants.events import AnyEvent, Gaussian
from fldp_audit.accountants.neighbours import ZERO_OUT, Neighbours
from fldp_audit.accountants.protocol import Accountant
from fldp_audit.accountants.registry import get_accountant
from fldp_audit.accountants.scheme import POISSON, Scheme
from fldp_audit.accountants.search import smallest_passing
from fldp_audit.accountants.shuffling import epochs_begun
from fldp_audit.accountants.tradeoff import TradeOff
from fldp_audit.common.errors import Refusal

_TOLERANCE = 5e-4


def _least_noise(
    cost: Callable[[float], float],
    target: float,
    *,
    mu: float,
    exposure: float,
    low: float,
    high: float = limits.MAX_NOISE,
) -> float:
    """The least σ whose `cost` is within `target`.

    The search starts where the central limit theorem puts `mu`, given Σ rate² over all steps.
    """
    precision = math.log1p(mu**2 / exposure)
    guess, slope = 1 / math.sqrt(max(precision, 1e-30)), -1.2 * max(precision, 1.0)
    found = smallest_passing(
        cost,
        target,
        guess=guess,
        low=low,
        high=high,
        tolerance=_TOLERANCE,
        slope=slope,
    )
    if found is None:
        raise Refusal(f"The target is out of reach even with a noise multiplier of {high:g}.")
    return found


def _check_target(epsilon: float, delta: float) -> None:
    limits.check_range("target epsilon", epsilon, 1e-9, limits.MAX_EPSILON)
    limits.check_delta(delta, or_zero=True)


def _target_mu(epsilon: float, delta: float) -> float:
    """Roughly the μ of a Gaussian mechanism with this guarantee. It only starts a search."""
    z = -0.9 * float(special.ndtri(min(delta or 1e-9, 0.1)))
    return 2 * epsilon / (math.sqrt(z * z + 2 * epsilon) + z)


def _stated(
    rounds: Rounds, delta: float, accountant: Accountant, budget: Budget, neighbours: Neighbours
) -> float:
    """The ε of `spend`, without the work for its lower bound."""
    if budget == "whole-run":
        rounds, neighbours = [dominating(chain.from_iterable(rounds), neighbours)], ZERO_OUT
    return spend(rounds, delta, accountant, budget, neighbours=neighbours).epsilon


def calibrate_noise(
    *,
    sample_rate: float,
    steps_per_round: int,
    rounds: int = 1,
    epsilon: float,
    delta: float,
    accountant: str | Accountant = "prv",
    budget: Budget = "whole-run",
    earlier: Rounds = (),
    scheme: Scheme = POISSON,
    neighbours: Neighbours = ZERO_OUT,
) -> float:
    """The least noise multiplier with which `earlier` and the rounds stay within (ε, δ)."""
    _check_target(epsilon, delta)
    limits.check_count("number of rounds", rounds, 0, limits.MAX_STEPS)
    accountant = get_accountant(accountant)

    def cost(sigma: float) -> float:
        one_round = (scheme.event(sample_rate, sigma, steps_per_round),)
        released = [*earlier, *[one_round] * int(rounds)]
        return _stated(released, delta, accountant, budget, neighbours)

    scheme.event(sample_rate, 1.0, steps_per_round)  # checks the numbers
    if sample_rate * steps_per_round * rounds == 0:
        return 0.0
    exposure = (sample_rate * neighbours.distance) ** 2 * steps_per_round * rounds
    low = scheme.least_noise(sample_rate)
    return _least_noise(cost, epsilon, mu=_target_mu(epsilon, delta), exposure=exposure, low=low)


def calibrate_schedule(
    *,
    sample_rate: float,
    noise_multipliers: Sequence[float],
    epsilon: float,
    delta: float,
    accountant: str | Accountant = "prv",
    scheme: Scheme = POISSON,
    neighbours: Neighbours = ZERO_OUT,
) -> float:
    """The least factor for all `noise_multipliers`, one a step, that stays within (ε, δ)."""
    _check_target(epsilon, delta)
    chosen = get_accountant(accountant)
    scheme.events((sigma, sample_rate, 1) for sigma in noise_multipliers)  # checks the numbers
    if not len(noise_multipliers) or min(noise_multipliers) == 0:
        raise Refusal("A schedule to calibrate needs at least one step, and noise at every step.")
    least, most = min(noise_multipliers), max(noise_multipliers)

    def cost(sigma: float) -> float:
        events = scheme.events(
            (each * (sigma / least), sample_rate, 1) for each in noise_multipliers
        )
        return _stated([events], delta, chosen, "whole-run", neighbours)

    if sample_rate == 0:
        return 0.0
    relative = math.fsum((least / each) ** 2 for each in noise_multipliers)
    found = _least_noise(
        cost,
        epsilon,
        mu=_target_mu(epsilon, delta),
        exposure=(sample_rate * neighbours.distance) ** 2 * relative,
        low=scheme.least_noise(sample_rate) * (1 + 1e-9),
        high=limits.MAX_NOISE * least / most * (1 - 1e-9),
    )
    return found / least


def calibrate_rounds(
    *,
    sample_rate: float,
    noise_multiplier: float,
    steps_per_round: int = 1,
    epsilon: float,
    delta: float,
    accountant: str | Accountant = "prv",
    budget: Budget = "whole-run",
    scheme: Scheme = POISSON,
    neighbours: Neighbours = ZERO_OUT,
) -> int:
    """The most rounds that stay within (ε, δ): 0 if even one does not, and at most 10⁷ steps.

    Each shuffled round begins an epoch.
    """
    _check_target(epsilon, delta)
    limits.check_count("number of steps a round", steps_per_round, 1, limits.MAX_STEPS)
    chosen = get_accountant(accountant)

    def overspends(rounds: int) -> bool:
        together = rounds if budget == "whole-run" else 1
        event = scheme.event(sample_rate, noise_multiplier, steps_per_round * together)
        if scheme.sampling == "shuffle":
            event = Gaussian(
                noise_multiplier, epochs_begun(sample_rate, steps_per_round) * together
            )
        shares = rounds // together
        each = _stated([[event]], delta / shares, chosen, budget, neighbours)
        return shares * each > float(epsilon)

    most, upper = limits.MAX_STEPS // int(steps_per_round), 1
    while upper < most and not overspends(upper):
        upper *= 4
    return bisect_left(range(1, min(upper, most) + 1), True, lo=upper // 4, key=overspends)


def calibrate_to_risk(
    *,
    sample_rate: float,
    steps: int,
    advantage: float | None = None,
    tpr: float | None = None,
    fpr: float | None = None,
    scheme: Scheme = POISSON,
    neighbours: Neighbours = ZERO_OUT,
) -> float:
    """The least noise multiplier at which no membership attack exceeds the given risk.

    Give either `advantage`, the most that TPR may exceed FPR by, or `tpr` at an `fpr`.
    """

    def events(sigma: float) -> list[AnyEvent]:
        return [scheme.event(sample_rate, sigma, steps)]

    if advantage is not None and tpr is None and fpr is None:
        limits.check_range("advantage", advantage, 1e-6, 0.999)
        target, mu = advantage, 2 * special.ndtri((1 + advantage) / 2)

        def cost(sigma: float) -> float:
            return get_accountant("prv").delta(events(sigma), 0.0, neighbours=neighbours)

    elif advantage is None and tpr is not None and fpr is not None:
        limits.check_range("false positive rate", fpr, 1e-9, 0.99)
        limits.check_range(
            "true positive rate, which chance puts at the FPR,", tpr, fpr * 1.001, 0.999
        )
        target, mu = tpr - fpr, special.ndtri(tpr) - special.ndtri(fpr)

        def cost(sigma: float) -> float:
            return float(TradeOff.of(events(sigma), neighbours=neighbours).tpr(fpr)) - fpr

    else:
        raise Refusal("Give the risk either as an advantage, or as a TPR together with an FPR.")
    events(1.0)  # checks the numbers
    if sample_rate * steps == 0:
        return 0.0
    return _least_noise(
        cost,
        target,
        mu=float(mu),
        exposure=sample_rate**2 * steps,
        low=scheme.least_noise(sample_rate),
    )
