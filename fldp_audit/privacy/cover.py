"""The other sites' noise, which hides a unit from whoever sees only sums.

docs/privacy.md has the proof. It assumes that the sites which do not collude add their noise.
"""

import math
from collections.abc import Sequence

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.privacy.plan import Cover, Plan
from fldp_audit.study import Observer

_THOUSANDTHS = 1000  # each factor is rounded down to these


def _rounded(factor: float) -> float:
    return max(math.floor(factor * _THOUSANDTHS * (1 - 1e-12)) / _THOUSANDTHS, 1.0)


def _in_one_sum(stds: Floats, colluders: int) -> Floats:
    """The noise that hides each client, over its own, where the noisiest others collude."""
    honest, order = max(len(stds) - colluders, 1), np.argsort(stds)
    quietest = np.cumsum(np.append(0, stds[order] ** 2))
    variances = quietest[honest - 1] + stds**2
    variances[order[:honest]] = quietest[honest]
    return np.asarray(np.sqrt(variances) / stds)


def _local(plan: Plan, observer: Observer, colluders: int) -> Cover:
    """Of another client's steps, only the last adds noise that nothing has acted on."""
    mechanism, factors = plan.mechanism, np.full(len(plan.clients), math.inf)
    stds = np.array(
        [e.units * mechanism.update_sensitivity(e) * e.noise_multiplier for e in plan.clients]
    )
    sums: Sequence[Sequence[int]] = plan.schedule or [plan.everyone]
    for invited in map(list, sums):
        factors[invited] = np.minimum(factors[invited], _in_one_sum(stds[invited], colluders))
    factors[[each.steps > 1 for each in plan.clients] | np.isinf(factors)] = 1
    if plan.sites_per_person > 1:
        factors[:] = factors.min() / math.sqrt(plan.sites_per_person)
    counts = math.sqrt(max(len(plan.clients) - colluders, 1))
    return Cover(observer, tuple(map(_rounded, factors)), _rounded(counts))


def _distributed(plan: Plan) -> Cover:
    """The public does not know the colluders' shares."""

    def factor(clients: int) -> float:
        present = clients - plan.trust.tolerated_dropouts
        return _rounded(math.sqrt(present / (present - plan.trust.colluders)))

    training = (factor(plan.clients_per_round),) * len(plan.clients)
    return Cover("public", training, factor(len(plan.clients)))


def cover_of(plan: Plan) -> tuple[Cover, ...]:
    """Guarantee: what each listed observer sees is a post-processing of the plan's events with that
    many times the noise. It is empty where no round gains anything.
    """
    if not (plan.mechanism.is_linear and all(each.noise_multiplier for each in plan.clients)):
        return ()
    if plan.trust.pools_noise:
        return (_distributed(plan),)
    found = _local(plan, "client", plan.trust.colluders), _local(plan, "public", 0)
    return found if max(found[-1].training) > 1 else ()
