"""Asking the question with each mechanism, and auditing each."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fldp_audit.accountants import TradeOff, limits
from fldp_audit.auditing.estimators.independent import Tally
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.common.errors import Refusal
from fldp_audit.findings import CONFIDENCE, FALSE_ALARM_RATE, Verdict
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.surveys import mechanisms
from fldp_audit.surveys.answers import true_answers
from fldp_audit.surveys.mechanisms import Answers, Mechanism

_LEVELS = 1 << 20  # to which a bounded number is rounded


@dataclass(frozen=True)
class Row:
    mechanism: str
    trust: Literal["local", "central"]
    estimate: float | None
    margin: float | None
    rmse: float
    epsilon_lower_bound: float
    verdict: Verdict


@dataclass(frozen=True)
class Errors:
    epsilon: float
    people: int
    local: float
    central: float


@dataclass(frozen=True)
class Survey:
    statistic: str
    people: int
    epsilon: float
    rows: list[Row]
    errors: list[Errors]
    note: str


def audit_mechanism(mechanism: Mechanism, alpha_fraction: float) -> tuple[float, Verdict]:
    """A lower bound on ε from separate releases with one answer at each extreme, and a verdict.

    It uses that fraction of the error budget.
    """
    present, absent = (
        mechanism.release(np.full(mechanism.audit_trials, value)) for value in (mechanism.top, 0)
    )
    tally = Tally.of(Scores.of(present, absent))
    bound = tally.rates(alpha_fraction * (1 - CONFIDENCE)).epsilon(0)

    def refutes(seen: Tally) -> bool:
        return seen.rates(alpha_fraction * FALSE_ALARM_RATE).epsilon(0) > mechanism.epsilon

    if refutes(tally):
        return bound, "violation"
    half_the_noise = TradeOff.of_guarantee(2 * mechanism.epsilon, 0)
    has_power = refutes(Tally.unlucky(half_the_noise.tpr, mechanism.audit_trials))
    return bound, "no-violation-found" if has_power else "inconclusive"


def _errors_at(
    local: Mechanism, central: Mechanism, settings: list[tuple[float, int]], scale: float
) -> list[Errors]:
    return [
        Errors(
            epsilon,
            people,
            *(scale * replace(each, epsilon=epsilon).rmse(people) for each in (local, central)),
        )
        for epsilon, people in settings
    ]


def _row(
    name: str, mechanism: Mechanism, answers: Answers, low: float, high: float, *, audits: int
) -> Row:
    """`answers` go from 0 to the mechanism's `top`, which stand for `low` and `high`."""
    width, people = high - low, len(answers)
    estimate = low + width * mechanism.estimate(answers)
    bound, verdict = audit_mechanism(mechanism, alpha_fraction=1 / audits)
    return Row(
        mechanism=name,
        trust=mechanism.trust,
        estimate=estimate,
        margin=width * mechanism.margin(people),
        rmse=width * mechanism.rmse(people),
        epsilon_lower_bound=bound,
        verdict=verdict,
    )


def survey(
    *,
    epsilon: float,
    people: int | None = None,
    share: float = 0.3,
    data: Any = None,
    column: str | None = None,
    bounds: tuple[float, float] | None = None,
) -> Survey:
    """Estimate a share of yes, or with `bounds` a mean, with local and with central noise.

    Guarantee: on real data there are two releases, each ε-DP for a change of one row.
    """
    limits.check_range("epsilon", epsilon, 1e-4, 50)
    if bounds and not -1e300 < bounds[0] < bounds[1] < 1e300:
        raise Refusal("The range must go from a smaller to a larger finite number.")
    (low, high), top = bounds or (0.0, 1.0), _LEVELS if bounds else 1
    answers = np.rint(top * true_answers(people, share, data, column, bounds)).astype(np.int64)
    count = len(answers)
    central = mechanisms.CuratorLaplace(epsilon, top)
    local: Mechanism
    named: dict[str, Mechanism]
    if bounds:
        local = mechanisms.LocalLaplace(epsilon, top)
        named = {"local-laplace": local, "curator-mean": central}
    else:
        local = mechanisms.RandomisedResponse(epsilon)
        constant = mechanisms.ConstantCurator(epsilon, people=count)
        named = {
            "randomised-response": local,
            "curator-count": central,
            "constant-curator": constant,
        }
    rows = [_row(name, each, answers, low, high, audits=len(named)) for name, each in named.items()]
    note = (
        f"Local noise is {rows[0].rmse / rows[1].rmse:,.0f} times the curator's, and needs no"
        " trust."
    )
    if data is not None:
        note += f" Both estimates together cost ε = {rounded_up(2 * epsilon, 4)}."
    last = rows[-1]
    if bounds:  # the sum is the same release as the mean, since the number of people is public
        totals = {key: count * getattr(last, key) for key in ("estimate", "margin", "rmse")}
        rows.append(replace(last, mechanism="curator-sum", **totals))
    else:  # the constant curator's estimate would give real answers away
        rows[-1] = replace(last, estimate=last.estimate if data is None else None, margin=None)
        note += " The constant curator is a bad example: it is private at no ε."
    settings = [(epsilon * factor, count) for factor in (0.1, 0.3, 1, 3)]
    settings += [(epsilon, max(round(count * factor), 1)) for factor in (0.01, 0.1, 10, 100)]
    errors = _errors_at(local, central, settings, high - low)
    return Survey("mean" if bounds else "share of yes", count, epsilon, rows, errors, note)
