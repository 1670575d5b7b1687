"""How much each trial may spend, if picking the best must stay within one total ε."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fldp_audit.accountants.search import smallest_passing
from fldp_audit.common.errors import Refusal
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan, Tuning

_SLACK_FRACTION, _LEAST_SLACK = 0.02, 1e-12  # of δ, for all the trials
_TOLERANCE = 0.01


@dataclass(frozen=True)
class TrialBudget:
    epsilon: float  # of one trial alone
    tunings: tuple[Tuning, ...]  # for each setting


def _tunings(plans: Sequence[Plan], *, selects: bool) -> tuple[Tuning, ...]:
    count = len(plans)
    slack = max(_SLACK_FRACTION * plans[0].delta / count, _LEAST_SLACK)
    mus, deltas = zip(*(Ledger.forecast(each).as_gaussian(slack) for each in plans), strict=True)
    if sum(deltas) > plans[0].delta / 2:
        raise Refusal(f"For {count} settings, delta must be at least {3 * sum(deltas):.1g}.")
    if selects:
        return (Tuning(count, max(mus), max(deltas), float(count)),) * count
    return tuple(
        Tuning(count, math.hypot(*mus[:own], *mus[own + 1 :]), sum(deltas) - deltas[own])
        for own in range(count)
    )


def share_budget(
    plans_at: Callable[[float], Sequence[Plan]], total: float, *, may_select: bool
) -> TrialBudget:
    """Guarantee: each setting's plan at that ε, with its tuning, states at most `total`.

    Private selection is chosen where it is allowed, and leaves each trial more than composition does.
    """
    plans_at = cache(plans_at)
    count = len(plans_at(total))

    def largest_budget(*, selects: bool, guess: float) -> TrialBudget | None:
        def stated(inverse: float) -> float:
            plans = plans_at(1 / inverse)
            pairs = zip(plans, _tunings(plans, selects=selects), strict=True)
            return max(
                Ledger.forecast(replace(e, tuning=own)).worst_guarantee().epsilon
                for e, own in pairs
            )

        found = smallest_passing(
            stated,
            total,
            guess=1 / guess,
            low=1 / total,
            high=1e3 * count / total,
            tolerance=_TOLERANCE,
        )
        return (
            TrialBudget(1 / found, _tunings(plans_at(1 / found), selects=selects))
            if found
            else None
        )

    options = [largest_budget(selects=False, guess=total / math.sqrt(count))]
    if may_select and count > 1:
        options.append(largest_budget(selects=True, guess=total / 2))
    if not any(options):
        raise Refusal(f"A total ε of {total:g} is too small for {count} settings.")
    return max(filter(None, options), key=lambda each: each.epsilon)
