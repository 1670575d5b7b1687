"""Every privacy figure that a report derives from ledgers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from fldp_audit.accountants import (
    BUDGETS,
    Bound,
    Budget,
    SampledGaussian,
    get_accountant,
    spend,
    spend_by_round,
)
from fldp_audit.auditing.findings import Roc
from fldp_audit.common.errors import Refusal
from fldp_audit.federation.ledger import Ledger, Spending
from fldp_audit.study import OBSERVERS, Observer, Unit

_CURVE_ACCOUNTANTS = "prv", "rdp", "advanced", "basic"
_POINTS_ON_A_CURVE = 10
_FALSE_POSITIVE_RATES = np.geomspace(1e-6, 1, 49)
_MOST_COMBINATIONS = 200


@dataclass(frozen=True)
class EpsilonCurve:
    accountant: str
    budget: Budget
    rounds: list[int]
    epsilon: list[float]


@dataclass(frozen=True)
class Analysis:
    """Of the worst-off client, against observers who are not trusted. The ROC curve covers all clients."""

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


@dataclass(frozen=True)
class Combined:
    """What an observer of all these runs may learn about a unit that is in every one."""

    runs: list[int]  # from 0
    same_split: bool
    unit: Unit | None  # None where the runs protect different units
    delta: float
    epsilon: dict[Observer, float]


def second_opinion(events: Sequence[SampledGaussian], delta: float, *, quick: bool) -> Bound:
    """From code that shares no composition with `prv`: Microsoft's if it can answer, else Rényi's."""
    from fldp_audit.accountants.microsoft import MicrosoftAccountant  # slow to import

    with suppress(Refusal):
        return (MicrosoftAccountant(0.01, 100_000) if quick else MicrosoftAccountant()).epsilon(
            events, delta
        )
    return get_accountant("rdp").epsilon(events, delta)


def _by_round(spent: Spending, delta: float) -> list[EpsilonCurve]:
    rounds = sorted(
        set(np.geomspace(1, max(spent.rounds, 1), _POINTS_ON_A_CURVE).round().astype(int).tolist())
    )
    curves = []
    for name, budget in product(_CURVE_ACCOUNTANTS if spent.rounds else (), BUDGETS):
        if budget == "whole-run":
            values = [
                spend([replace(spent, rounds=count).events], delta, name).epsilon
                for count in rounds
            ]
        else:
            every = spend_by_round(spent.by_round(), delta, name, budget)[-spent.rounds :]
            values = [every[count - 1] for count in rounds]
        curves.append(EpsilonCurve(name, budget, rounds, values))
    return curves


def analyse(ledger: Ledger) -> Analysis | None:
    """None for a run that is not private."""
    worst = ledger.accounts[ledger.by_exposure()[0]]
    stated = ledger.guarantee(worst, "public").epsilon
    if math.isinf(stated):
        return None
    curves = ledger.curves()
    fit = worst.spent.curve().gaussian_fit()
    allowed = np.max(
        [curve.tpr(np.append(_FALSE_POSITIVE_RATES, 0.01)) for curve in curves], axis=0
    )
    return Analysis(
        worst_client=worst.client,
        epsilon=stated,
        tight=spend([worst.spent.events], ledger.delta),
        independent=second_opinion(worst.spent.events, ledger.delta, quick=True),
        mu=fit.mu,
        mu_regret=fit.regret,
        advantage=max(curve.advantage for curve in curves),
        tpr_at_1pct_fpr=float(allowed[-1]),
        allowed_roc=Roc(_FALSE_POSITIVE_RATES.tolist(), allowed[:-1].tolist()),
        by_round=_by_round(worst.spent, ledger.delta),
    )


def _dominating(options: set[Spending]) -> Spending:
    """At least as revealing as each: the highest rate, the least noise, the most steps."""
    events = [spent.training for spent in options]
    event = SampledGaussian(
        max(each.sample_rate for each in events),
        min(each.noise_multiplier for each in events),
        max(each.steps for each in events),
    )
    return Spending(event, 1, next(iter(options)).preprocessing)


def combine(ledgers: Sequence[Ledger], runs: list[int], same_split: bool) -> Combined:
    """Guarantee: valid whichever client holds the unit in each run, or the same one with `same_split`."""
    chosen = [ledgers[index] for index in runs]
    delta, units = max(ledger.delta for ledger in chosen), {ledger.unit for ledger in chosen}
    if len(units) > 1:
        return Combined(runs, same_split, None, delta, dict.fromkeys(OBSERVERS, math.inf))
    options = [{account.spent for account in ledger.accounts} for ledger in chosen]
    if same_split:
        paths = set(
            zip(*([account.spent for account in ledger.accounts] for ledger in chosen), strict=True)
        )
    elif math.prod(map(len, options)) <= _MOST_COMBINATIONS:
        paths = set(product(*options))
    else:
        paths = set()
    if not 0 < len(paths) <= _MOST_COMBINATIONS:
        paths = {tuple(map(_dominating, options))}
    epsilon = max(spend([spent.events for spent in path], delta).epsilon for path in paths)
    trusted = {observer for ledger in chosen for observer in ledger.trusted}
    return Combined(
        runs,
        same_split,
        units.pop(),
        delta,
        {each: math.inf if each in trusted else epsilon for each in OBSERVERS},
    )
