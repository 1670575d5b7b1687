"""Two ways to state a run's ε: composed as a whole, or added up round by round."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal, get_args

from fldp_audit.accountants import limits
from fldp_audit.accountants.events import Event
from fldp_audit.accountants.protocol import Accountant, Bound
from fldp_audit.accountants.registry import get_accountant
from fldp_audit.common.errors import unknown

Budget = Literal["whole-run", "per-round"]
BUDGETS: tuple[Budget, ...] = get_args(Budget)
Rounds = Sequence[Sequence[Event]]


def _is_whole_run(budget: Budget) -> bool:
    if budget not in BUDGETS:
        raise unknown("budget", str(budget), BUDGETS)
    return budget == "whole-run"


def _each_round(rounds: Rounds, delta: float, accountant: Accountant) -> list[float]:
    limits.check_delta(delta)
    share = math.nextafter(delta / len(rounds), 0) if len(rounds) > 1 else delta
    keys = [tuple(events) for events in rounds]
    spent = {events: accountant.epsilon(events, share).epsilon for events in set(keys)}
    return [spent[events] for events in keys]


def spend(
    rounds: Rounds,
    delta: float,
    accountant: str | Accountant = "prv",
    budget: Budget = "whole-run",
) -> Bound:
    """An ε for which all `rounds` together are (ε, `delta`)-DP.

    `per-round` accounts for each of T rounds at δ/T and adds the results. It is valid, and wasteful.
    """
    accountant = get_accountant(accountant)
    if _is_whole_run(budget):
        repeats = Counter(event for events in rounds for event in events)
        events = [replace(event, steps=event.steps * n) for event, n in repeats.items()]
        return accountant.epsilon(events, delta)
    return Bound(math.fsum(_each_round(rounds, delta, accountant)), delta, accountant.name)


def spend_by_round(
    rounds: Rounds,
    delta: float,
    accountant: str | Accountant = "prv",
    budget: Budget = "whole-run",
) -> list[float]:
    """An upper bound on ε at `delta` after each of `rounds`."""
    accountant = get_accountant(accountant)
    if _is_whole_run(budget):
        return accountant.epsilon_by_round(rounds, delta)
    return list(accumulate(_each_round(rounds, delta, accountant)))
