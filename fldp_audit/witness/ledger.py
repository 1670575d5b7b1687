"""Whether the ledger pays for all the training and counts of the plan, and states no less."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fldp_audit.accountants import SampledGaussian, spend
from fldp_audit.accountants.limits import MAX_NOISE
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Cover
from fldp_audit.witness.terms import Terms

_SLACK = 1 + 1e-9


def _noisier(events: list[SampledGaussian], factor: float) -> list[SampledGaussian]:
    return [
        replace(e, noise_multiplier=min(e.noise_multiplier * factor, MAX_NOISE)) for e in events
    ]


def _counted_noise(terms: Terms) -> Floats:
    """In clip norms, for one unit at one site."""
    plan, scales = terms.plan, np.abs(terms.scales)
    if plan.trust.type == "local":
        return np.asarray(terms.noise_multipliers)
    per_round = len(plan.schedule[0]) if plan.schedule else len(plan.clients)
    quietest = np.sort(scales * terms.noise_multipliers)[: max(terms.honest_clients(per_round), 0)]
    pooled = math.hypot(*quietest, terms.server_noise)
    return np.asarray(pooled / scales / math.sqrt(min(plan.sites_per_person, per_round)))


def _steps_in_all(terms: Terms, turns_seen: Indices) -> Indices:
    """Of a unit of each client, who may also be at the busiest other sites."""
    plan, turns = terms.plan, np.zeros(len(terms.steps), np.int64)
    for index in filter(plan.is_released, range(plan.rounds)):
        turns[list(plan.schedule[index]) if plan.schedule else slice(None)] += 1
    own = np.maximum(turns, turns_seen) * terms.steps
    busiest = np.sort(own)[::-1][: plan.sites_per_person]
    return np.asarray(np.minimum(own, busiest[-1]) + busiest[:-1].sum())


def _claims_too_much(terms: Terms, cover: Cover) -> bool:
    """Whether some sum has less noise that the observer does not know."""
    plan, factors = terms.plan, np.array(cover.training)
    known = 0 if cover.observer == "public" else plan.trust.colluders
    is_adam = plan.mechanism.clips_each_record and plan.mechanism.optimizer == "adam"
    if cover.observer == "server" or is_adam or (factors[terms.steps > 1] > 1).any():
        return True
    if plan.detail and plan.detail.sites_are_apart and cover.counts > 1:
        return True
    unknown = max(len(factors) - known - plan.trust.tolerated_dropouts, 1)
    if (
        cover.counts**2 * terms.honest_clients(len(factors)) > unknown * _SLACK
        or plan.trust.type == "central"
    ):
        return True
    variances = (terms.scales * terms.noise_multipliers) ** 2
    for invited in map(list, set(plan.schedule or [tuple(plan.everyone)])):
        own, count = variances[invited], len(invited) - known - plan.trust.tolerated_dropouts
        # The client's own noise and that of the quietest others, whether or not it is among those.
        quietest = np.sort(own)[: max(count, 1)]
        hiding = quietest.sum() + np.maximum(own - quietest[-1], 0)
        counted = own * (
            terms.honest_clients(len(invited)) if plan.trust.pools_noise else plan.sites_per_person
        )
        if (factors[invited] ** 2 > np.maximum(hiding / counted, 1) * _SLACK).any():
            return True
    return False


def ledger_problems(terms: Terms, ledger: Ledger, turns_seen: Indices) -> Iterator[str]:
    """What the ledger fails to pay for, if training kept to the plan."""
    plan, rates = terms.plan, terms.rates * terms.plan.client_sample_rate
    needed = zip(rates, _counted_noise(terms), _steps_in_all(terms, turns_seen), strict=True)
    trainings = [SampledGaussian(float(q), float(noise), int(n)) for q, noise, n in needed]
    for account, training in zip(ledger.accounts, trainings, strict=True):
        paid = account.trained.training_event
        if (
            paid.steps < training.steps
            or paid.sample_rate * _SLACK < training.sample_rate
            or paid.noise_multiplier > training.noise_multiplier * _SLACK
        ):
            yield "The ledger pays for less training than took place."
            return
    if any(_claims_too_much(terms, cover) for cover in ledger.cover):
        yield "The ledger counts noise of other sites that does not hide a unit."
    counts = [
        [SampledGaussian(1.0, each.noise_multiplier, each.passes)] if each else []
        for each in (plan.preprocessing, plan.evaluation, plan.clipping and plan.clipping.counts)
    ]
    others, earlier = plan.earlier or plan.tuning, []
    if others and others.mu and not ledger.selection:
        earlier.append(SampledGaussian(1.0, 1 / others.mu))
    no_cover = Cover(ledger.strongest, training=(1.0,) * len(trainings), counts=1.0)
    for cover in no_cover, *ledger.cover:
        stated = ledger.worst_guarantee(cover.observer)
        client = [each.name for each in plan.clients].index(stated.client)
        before, held_out, clipping = (_noisier(each, cover.counts) for each in counts)
        trained = [
            *earlier,
            *_noisier([trainings[client]], cover.training[client]),
            *before,
            *clipping,
        ]
        claims = [(trained, stated.epsilon), (earlier + held_out, stated.held_out_epsilon)]
        if plan.unit == "client":
            claims = [(trained + held_out, stated.epsilon)]
        for events, epsilon in claims:
            if events and spend([events], stated.delta).at_least > epsilon:
                yield "The stated epsilon is less than the releases cost."
