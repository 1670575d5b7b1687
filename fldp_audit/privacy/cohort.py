"""A budget for a group of people that lasts across runs: a filter in Gaussian DP.

Guarantee: all that the admitted runs release is (`epsilon`, `delta`)-DP together, even if each run was
chosen in the light of the earlier ones. docs/budgets.md has the proof.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from fldp_audit.accountants import Gaussian, calibrate, spend
from fldp_audit.accountants.limits import MAX_NOISE, MIN_NOISE, check_range
from fldp_audit.accountants.neighbours import ZERO_OUT
from fldp_audit.common.errors import Refusal
from fldp_audit.presentation.rounding import rounded_down, rounded_up
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.spending import SWAP
from fldp_audit.privacy.units import UNITS
from fldp_audit.study.options import TrustName, UnitName

COHORT_FORMAT = 1

_FIRST_RUNS = 4  # about so many share the first quarter of the cohort's slack
_LEAST_SLACK = 1e-12  # the least to which a curve can be fitted


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One run, which is `mu`-GDP up to `slack` for each person."""

    run_id: str
    folder: str
    day: str
    what: str
    unit: UnitName
    trust: TrustName
    mu: float
    slack: float
    is_finished: bool = False


@lru_cache(maxsize=1024)
def _epsilon(mu: float, delta: float) -> float:
    if mu > 1 / MIN_NOISE:
        return math.inf
    return spend([[Gaussian(min(1 / mu, MAX_NOISE))]], delta).epsilon if mu else 0.0


def _mu(epsilon: float, delta: float) -> float:
    """Of the Gaussian mechanism that has this guarantee."""
    return 1 / calibrate(sample_rate=1.0, epsilon=epsilon, steps=1, delta=delta)


@dataclass(frozen=True, kw_only=True)
class Cohort:
    format: int = COHORT_FORMAT
    epsilon: float  # the cap
    delta: float
    entries: tuple[Entry, ...] = ()

    def __post_init__(self) -> None:
        check_range("cap on epsilon", self.epsilon, 1e-3, 1e3)
        check_range("cohort's delta", self.delta, 1e-9, 0.01)
        for each in self.entries:
            check_range("mu of a run", each.mu, 0, 1 / MIN_NOISE)
            check_range("slack of a run", each.slack, 0, 1)

    @property
    def slack(self) -> float:
        """The part of δ for all the runs' slacks. It is fixed beforehand, as the proof needs."""
        return min(max(self.delta / 1000, 1e-9), self.delta / 4)

    def epsilon_of(self, *mus: float) -> float:
        return _epsilon(math.hypot(*mus), self.delta - self.slack)

    @property
    def _mus(self) -> list[float]:
        return [each.mu for each in self.entries]

    @property
    def spent(self) -> float:
        """What the runs so far come to. Only the cap holds where they were chosen adaptively."""
        return self.epsilon_of(*self._mus)

    @property
    def left(self) -> float:
        """About the largest ε, at the cohort's δ, that one more run on whole batches may have."""
        cap = _mu(self.epsilon, self.delta - self.slack)
        mu_left = math.sqrt(max(cap**2 - math.hypot(*self._mus) ** 2, 0))
        return _epsilon(mu_left, self.delta * 1.01)  # a little low, so that such a run does fit

    def about_after(self, epsilon: float, delta: float) -> float:
        """What would be spent after one more run of that ε on whole batches. Small batches cost more."""
        return self.epsilon_of(*self._mus, _mu(epsilon, delta))

    def cost(self, plan: Plan, site: int | None = None) -> tuple[float, float]:
        """The μ and the slack of the whole plan, if it is the next run. Other trials have their own entries.

        Where the unit is the site, changing one person's data swaps that unit. The cohort of
        one `site` pays for that client alone.
        """
        ledger, earlier = Ledger.forecast(plan), plan.earlier
        if not ledger.is_private or ledger.selection:
            raise Refusal(
                "This run has no guarantee against the sites, so no cohort can pay for it."
            )
        own = slice(None) if site is None else slice(site, site + 1)
        ledger = replace(ledger, accounts=ledger.accounts[own], cover=())
        if (units := sum(each.units for each in plan.clients[own])) * self.delta >= 1:
            raise Refusal(
                f"The cohort's δ of {self.delta:g} is at least 1/{units}, so it would allow"
                " publishing one person outright."
            )
        if not earlier or any(each.run_id == earlier.run_id for each in self.entries):
            ledger = ledger.without_other_runs()
        place = len(self.entries) + _FIRST_RUNS
        share = 0.5 * _FIRST_RUNS / (place * (place + 1))  # these add up to half
        slack = max(share * self.slack, _LEAST_SLACK)
        fit = ledger.gaussian_fit(SWAP if UNITS[plan.unit].is_whole_site else ZERO_OUT, slack)
        return fit.mu, slack + ledger.set_aside

    def with_entry(self, entry: Entry, asking: str = "This run") -> Self:
        """Refuses what would pass the cap."""
        if (total := self.epsilon_of(*self._mus, entry.mu)) > self.epsilon:
            raise Refusal(
                f"{asking} would take the cohort to ε = {rounded_up(total)}, over its cap of"
                f" {self.epsilon:g}."
                f" It has spent {rounded_up(self.spent)}, which leaves room for one run of about ε ="
                f" {rounded_down(self.left)} with --delta {self.delta:g}."
            )
        if math.fsum(each.slack for each in (*self.entries, entry)) > self.slack:
            raise Refusal(
                f"{asking} would pass the cohort's δ of {self.delta:g}, of which each run takes a little."
            )
        return replace(self, entries=(*self.entries, entry))
