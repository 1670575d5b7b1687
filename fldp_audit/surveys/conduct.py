"""Asking the question with each mechanism, and auditing each."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fldp_audit.accountants import TradeOff, limits
from fldp_audit.auditing.estimators.independent import Tally
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.common.errors import Refusal
from fldp_audit.data import loading
from fldp_audit.data.dataset import Categories
from fldp_audit.data.tables.cells import Cells
from fldp_audit.data.tables.columns import ColumnReader
from fldp_audit.data.tables.roles import rows_with
from fldp_audit.findings import CONFIDENCE, FALSE_ALARM_RATE, Verdict
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.study import ColumnFacts, DataOptions
from fldp_audit.surveys import mechanisms
from fldp_audit.surveys.mechanisms import Mechanism

MAX_PEOPLE = 10_000_000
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


def audit_mechanism(mechanism: Mechanism, share: float = 1.0) -> tuple[float, Verdict]:
    """A lower bound on ε from separate releases with one answer at each extreme, and a verdict.

    It uses that `share` of the error budget.
    """
    present, absent = (
        mechanism.release(np.full(mechanism.audit_trials, value)) for value in (mechanism.top, 0)
    )
    tally, alarm = Tally.of(Scores.of(present, absent)), share * FALSE_ALARM_RATE
    bound = tally.rates(share * (1 - CONFIDENCE)).epsilon(0)
    if tally.rates(alarm).epsilon(0) > mechanism.epsilon:
        return bound, "violation"
    half_the_noise = Tally.unlucky(
        TradeOff.of_guarantee(2 * mechanism.epsilon, 0).tpr, mechanism.audit_trials
    )
    return bound, (
        "no-violation-found"
        if half_the_noise.rates(alarm).epsilon(0) > mechanism.epsilon
        else "inconclusive"
    )


def _column(data: Any, column: str | None, is_number: bool) -> NDArray[np.floating]:
    options = DataOptions(data=data)
    cells = None if options.is_built_in else loading.read(options)
    if not isinstance(cells, Cells) or not column:
        raise Refusal("A survey of your own data needs a table, and --column.")
    name, is_pair, value = column.partition("=")
    name = cells.find(name)
    read = ColumnReader(cells).read(
        name, ColumnFacts(kind=None if is_pair else "number" if is_number else "yes/no")
    )
    missing = read.codes < 0 if isinstance(read, Categories) else np.isnan(read.values)
    if missing.any():
        raise cells.refuse(int(missing.argmax()), name, "is missing. Fill it in or remove the row.")
    return (
        rows_with(read, name, value).astype(float)
        if is_pair or isinstance(read, Categories)
        else read.values
    )


def _answers(
    people: int | None,
    share: float,
    data: Any,
    column: str | None,
    bounds: tuple[float, float] | None,
) -> NDArray[np.floating]:
    """From 0 to 1."""
    if (people is None) == (data is None):
        raise Refusal("Give either --people, to simulate them, or --data with --column.")
    if people is None:
        low, high = bounds or (0, 1)
        answers = _column(data, column, bool(bounds)).astype(float)
        return np.asarray(np.clip((answers - low) / (high - low), 0, 1))
    limits.check_count("number of people", people, 1, MAX_PEOPLE)
    limits.check_range("share", share, 0, 1)
    return (
        np.linspace(0, 1, people)
        if bounds
        else (np.arange(people) < round(share * people)).astype(float)
    )


def errors_at(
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
    answers = np.rint(top * _answers(people, share, data, column, bounds)).astype(np.int64)
    count = len(answers)
    local = (
        mechanisms.LocalLaplace(epsilon, top) if bounds else mechanisms.RandomisedResponse(epsilon)
    )
    central = mechanisms.CuratorLaplace(epsilon, top)
    named: dict[str, Mechanism] = (
        {"local-laplace": local, "curator-mean": central}
        if bounds
        else {"randomised-response": local, "curator-count": central}
    )
    if not bounds:
        named["constant-curator"] = mechanisms.ConstantCurator(epsilon, people=count)

    rows = []
    for name, mechanism in named.items():
        is_private = not isinstance(mechanism, mechanisms.ConstantCurator)
        estimate = (
            low + (high - low) * mechanism.estimate(answers) if is_private or data is None else None
        )
        margin = (high - low) * mechanism.margin(count) if is_private else None
        rows.append(
            Row(
                name,
                mechanism.trust,
                estimate,
                margin,
                (high - low) * mechanism.rmse(count),
                *audit_mechanism(mechanism, 1 / len(named)),
            )
        )
    if bounds:  # the same release as the mean, since the number of people is public
        mean = rows[-1]
        rows.append(
            replace(
                mean,
                mechanism="curator-sum",
                **{key: count * getattr(mean, key) for key in ("estimate", "margin", "rmse")},
            )
        )

    settings = [(epsilon * factor, count) for factor in (0.1, 0.3, 1, 3)] + [
        (epsilon, max(round(count * factor), 1)) for factor in (0.01, 0.1, 10, 100)
    ]
    note = (
        f"Local noise is {rows[0].rmse / rows[1].rmse:,.0f} times the curator's, and needs no"
        " trust."
    )
    note += (
        f" Both estimates together cost ε = {rounded_up(2 * epsilon, 4)}."
        if data is not None
        else ""
    )
    note += " The constant curator is a bad example: it is private at no ε." if not bounds else ""
    return Survey(
        "mean" if bounds else "share of yes",
        count,
        epsilon,
        rows,
        errors_at(local, central, settings, high - low),
        note,
    )
