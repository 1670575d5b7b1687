"""Every privacy figure that a report derives from ledgers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from fldp_audit.accountants import (
    BUDGETS,
    Bound,
    Budget,
    Event,
    get_accountant,
    spend,
    spend_by_round,
)
from fldp_audit.accountants.worst_case import worst_case_epsilon
from fldp_audit.common.errors import Refusal
from fldp_audit.common.serial import added
from fldp_audit.findings import Roc
from fldp_audit.privacy import tuning
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.risks import most_inferred, most_recovered
from fldp_audit.privacy.spending import SWAP, Spending
from fldp_audit.study import OBSERVERS, Observer, UnitName

_CURVE_ACCOUNTANTS = "prv", "rdp", "advanced", "basic"
_POINTS_ON_A_CURVE = 10
_FALSE_POSITIVE_RATES = np.geomspace(1e-6, 1, 49)
_CHANCES = 1e-6, 1e-4, 0.01, 0.1, 0.5


@dataclass(frozen=True)
class EpsilonCurve:
    accountant: str
    budget: Budget
    rounds: list[int]
    epsilon: list[float]


@dataclass(frozen=True)
class Swap:
    """The guarantee where one unit's data is replaced by other data, such as another diagnosis."""

    epsilon: float
    delta: float
    tpr_at_1pct_fpr: float


@dataclass(frozen=True)
class Risk:
    """The most often that any attack on one unit succeeds, where the best guess does with `chance`."""

    chance: float
    singling_out: float
    attribute_inference: float  # for swapping the unit's data; the other two are for zero-out
    reconstruction: float


@dataclass(frozen=True)
class Analysis:
    """Against the strongest observer who is not trusted. μ, the advantage and the ROC curve cover every unit.

    The rest is of the client with the largest ε, which need not have the largest of those.
    """

    worst_client: str
    epsilon: float
    tight: Bound
    independent: Bound
    mu: float
    mu_regret: float
    advantage: float
    tpr_at_1pct_fpr: float
    allowed_roc: Roc
    by_round: list[EpsilonCurve]
    swap: Swap | None = added(None)  # None in reports before format 3
    risks: list[Risk] | None = added(None)  # None in reports before format 4


@dataclass(frozen=True)
class Combined:
    """What an observer of all these runs may learn about a unit that is in every one."""

    runs: list[int]  # from 0
    unit: UnitName | None  # None where the runs protect different units, and no ε holds
    delta: float
    epsilon: dict[Observer, float]


def second_opinion(events: Sequence[Event], delta: float, *, quick: bool) -> Bound:
    """From code that shares no composition with `prv`: Microsoft's if it can answer, else Rényi's."""
    from fldp_audit.accountants.microsoft import MicrosoftAccountant  # slow to import

    with suppress(Refusal):
        accountant = MicrosoftAccountant(0.01, 100_000) if quick else MicrosoftAccountant()
        return accountant.epsilon(events, delta)
    return get_accountant("rdp").epsilon(events, delta)


def _by_round(spent: Spending, delta: float) -> list[EpsilonCurve]:
    if not (done := spent.training.count):
        return []
    rounds = sorted(set(np.geomspace(1, done, _POINTS_ON_A_CURVE).round().astype(int).tolist()))
    curves = []
    for name, budget in product(_CURVE_ACCOUNTANTS, BUDGETS):
        if budget == "whole-run":
            values = [spend([spent.with_rounds(n).events], delta, name).epsilon for n in rounds]
        else:
            every = spend_by_round(spent.by_round(), delta, name, budget)[-done:]
            values = [every[count - 1] for count in rounds]
        curves.append(EpsilonCurve(name, budget, rounds, values))
    return curves


def _swap(ledger: Ledger) -> Swap:
    if ledger.selection:
        epsilon = tuning.selected_epsilon(ledger.selection, ledger.delta, SWAP)
    else:
        spendings = ledger.covering_spendings
        epsilon = max(
            spend([e.events], ledger.mechanism_delta, neighbours=SWAP).epsilon for e in spendings
        )
    tpr = float(most_inferred(ledger, ledger.strongest, 0.01))
    return Swap(epsilon, min(ledger.delta + ledger.swap_excess, 1.0), tpr)


def _risks(ledger: Ledger) -> list[Risk]:
    recovered, inferred = (
        most(ledger, ledger.strongest, np.array(_CHANCES)).tolist()
        for most in (most_recovered, most_inferred)
    )
    return list(map(Risk, _CHANCES, recovered, inferred, recovered))


def analyse(ledger: Ledger) -> Analysis | None:
    """None for a run that is not private."""
    worst, stated = ledger.worst_account, ledger.worst_guarantee().epsilon
    if math.isinf(stated):
        return None
    curves = ledger.curves()
    fit = curves[0].gaussian_fit(ledger.delta) if ledger.selection else ledger.gaussian_fit()
    allowed = ledger.allowed_tpr(ledger.strongest, np.append(_FALSE_POSITIVE_RATES, 0.01))
    assert allowed is not None
    return Analysis(
        worst_client=worst.client,
        epsilon=stated,
        tight=spend([worst.trained.events], ledger.mechanism_delta),
        independent=second_opinion(worst.trained.events, ledger.mechanism_delta, quick=True),
        mu=fit.mu,
        mu_regret=fit.regret,
        advantage=max(curve.advantage for curve in curves) + ledger.set_aside,
        tpr_at_1pct_fpr=float(allowed[-1]),
        allowed_roc=Roc(_FALSE_POSITIVE_RATES.tolist(), allowed[:-1].tolist()),
        by_round=_by_round(worst.trained, ledger.mechanism_delta),
        swap=_swap(ledger),
        risks=_risks(ledger),
    )


def combine(ledgers: Sequence[Ledger], runs: list[int], *, same_units: bool) -> Combined:
    """Guarantee: valid whichever client holds the unit in each run, and whether or not it is held out."""
    chosen = [ledgers[index] for index in runs]
    delta = max(ledger.delta for ledger in chosen)
    if not same_units:
        return Combined(runs, None, delta, dict.fromkeys(OBSERVERS, math.inf))
    left = delta - sum(ledger.set_aside for ledger in chosen)

    @cache
    def together(views: tuple[Ledger, ...]) -> float:
        return worst_case_epsilon(
            [[e.events for e in view.covering_spendings] for view in views], left
        )

    # A run that private selection picked is no composition of events, and cannot be added.
    exposed = {e for ledger in chosen for e in (OBSERVERS if ledger.selection else ledger.trusted)}
    epsilons = {
        each: math.inf
        if each in exposed
        else together(tuple(ledger.seen_by(each) for ledger in chosen))
        for each in OBSERVERS
    }
    return Combined(runs, chosen[0].unit, delta, epsilons)
