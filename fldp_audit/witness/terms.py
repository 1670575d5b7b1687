"""What the plan's numbers mean, worked out again without the plan's own methods."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fldp_audit.accountants import SampledGaussian, spend
from fldp_audit.accountants.limits import MAX_NOISE
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.plan import Cover, Plan

_SLACK = 1 + 1e-9


def _noisier(events: list[SampledGaussian], factor: float) -> list[SampledGaussian]:
    return [
        replace(e, noise_multiplier=min(e.noise_multiplier * factor, MAX_NOISE)) for e in events
    ]


class Terms:
    """Each array has a value for each client. `watched` are those whose training the witness sees."""

    def __init__(self, plan: Plan, watched: Sequence[int], *, sees_server: bool) -> None:
        self.watched, self.sees_server = list(watched), sees_server
        self.is_watched = np.isin(plan.everyone, self.watched)
        self.plan, mechanism = plan, plan.mechanism
        self.clip_norm = mechanism.clip_norm or 0.0  # of the round that is running
        self.clip_norms = np.full(plan.rounds, self.clip_norm)
        self.units, self.rates, self.steps, self.noise_multipliers = (
            np.array([getattr(client, name) for client in plan.clients])
            for name in ("units", "sample_rate", "steps", "noise_multiplier")
        )
        self.momentum = mechanism.momentum if mechanism.clips_each_record else 0.0
        self.is_plain = not (
            mechanism.clips_each_record and (mechanism.fedprox or mechanism.optimizer == "adam")
        )
        # How a step's noisy sum enters the release, which weighs each update by its client's units.
        self.scales = (
            -mechanism.learning_rate / self.rates
            if mechanism.clips_each_record
            else 1.0 * self.units
        )
        self.server_noise = (
            plan.server_noise_multiplier * np.abs(self.scales).max()
        )  # in clip norms

    def coefficients(self, clients: Indices, steps: Indices) -> Floats:
        left = self.steps[clients] - steps
        return np.asarray(self.scales[clients] * (1 - self.momentum**left) / (1 - self.momentum))

    def honest_clients(self, taking_part: int) -> int:
        """How many clients' noise the guarantee may count on."""
        trust = self.plan.trust
        if trust.type == "distributed":
            return taking_part - trust.colluders - trust.dropouts
        return 0 if trust.type == "central" else 1

    def _counted_noise(self) -> Floats:
        """In clip norms, for one unit at one site."""
        plan, scales = self.plan, np.abs(self.scales)
        if plan.trust.type == "local":
            return np.asarray(self.noise_multipliers)
        cohort = len(plan.schedule[0]) if plan.schedule else len(plan.clients)
        quietest = np.sort(scales * self.noise_multipliers)[: max(self.honest_clients(cohort), 0)]
        pooled = math.hypot(*quietest, self.server_noise)
        return np.asarray(pooled / scales / math.sqrt(min(plan.sites_per_person, cohort)))

    def _steps_in_all(self, turns_seen: Indices) -> Indices:
        """Of a unit of each client, who may also be at the busiest other sites."""
        plan, turns = self.plan, np.zeros(len(self.steps), np.int64)
        for index in filter(plan.is_released, range(plan.rounds)):
            turns[list(plan.schedule[index]) if plan.schedule else slice(None)] += 1
        own = np.maximum(turns, turns_seen) * self.steps
        busiest = np.sort(own)[::-1][: plan.sites_per_person]
        return np.asarray(np.minimum(own, busiest[-1]) + busiest[:-1].sum())

    def _claims_too_much(self, cover: Cover) -> bool:
        """Whether some sum has less noise that the observer does not know."""
        plan, factors = self.plan, np.array(cover.training)
        known = 0 if cover.observer == "public" else plan.trust.colluders
        is_adam = plan.mechanism.clips_each_record and plan.mechanism.optimizer == "adam"
        if cover.observer == "server" or is_adam or (factors[self.steps > 1] > 1).any():
            return True
        if plan.detail and plan.detail.sites_are_apart and cover.counts > 1:
            return True
        unknown = max(len(factors) - known - plan.trust.tolerated_dropouts, 1)
        if (
            cover.counts**2 * self.honest_clients(len(factors)) > unknown * _SLACK
            or plan.trust.type == "central"
        ):
            return True
        variances = (self.scales * self.noise_multipliers) ** 2
        for invited in map(list, set(plan.schedule or [tuple(plan.everyone)])):
            own, count = variances[invited], len(invited) - known - plan.trust.tolerated_dropouts
            # The client's own noise and that of the quietest others, whether or not it is among those.
            quietest = np.sort(own)[: max(count, 1)]
            hiding = quietest.sum() + np.maximum(own - quietest[-1], 0)
            counted = own * (
                self.honest_clients(len(invited))
                if plan.trust.pools_noise
                else plan.sites_per_person
            )
            if (factors[invited] ** 2 > np.maximum(hiding / counted, 1) * _SLACK).any():
                return True
        return False

    def unpaid(self, ledger: Ledger, turns_seen: Indices) -> Iterator[str]:
        """What the ledger fails to pay for, if training kept to the plan."""
        plan, rates = self.plan, self.rates * self.plan.client_sample_rate
        needed = zip(rates, self._counted_noise(), self._steps_in_all(turns_seen), strict=True)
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
        if any(map(self._claims_too_much, ledger.cover)):
            yield "The ledger counts noise of other sites that does not hide a unit."
        counts = [
            [SampledGaussian(1.0, each.noise_multiplier, each.passes)] if each else []
            for each in (
                plan.preprocessing,
                plan.evaluation,
                plan.clipping and plan.clipping.counts,
            )
        ]
        others = plan.earlier or plan.tuning
        earlier = (
            [SampledGaussian(1.0, 1 / others.mu)]
            if others and others.mu and not ledger.selection
            else []
        )
        for cover in Cover(ledger.strongest, (1.0,) * len(trainings), 1.0), *ledger.cover:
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
