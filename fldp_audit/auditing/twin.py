"""A twin of the run, cut down to one canary, so that millions of separate runs are affordable.

It keeps the plan's sample rate, noise, clip norm, steps and rounds, and runs the same code. Its
model is one weight. Its canary is an ordinary record whose gradient is far above the clip norm at
every point, with nothing else pulling on that weight: the worst case for privacy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fldp_audit.attacks.canary import Observation, Signal, score_canaries
from fldp_audit.common.arrays import Indices
from fldp_audit.engine import People, Records, Trainer
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.mechanisms import ClientPlan
from fldp_audit.privacy.plan import Plan
from fldp_audit.sites.local_training import Holdings, LocalTraining, Replicas
from fldp_audit.study import Observer

_LOUDNESS = 1000  # the canary's gradient, in clip norms
_ROWS_OF_A_PERSON = 3
_ABSENT, _PRESENT = 0, 1
_COALITION = "coalition"


def _push_up(outputs: Tensor, labels: Tensor) -> Tensor:
    return torch.full_like(outputs, -1)


def twin_trainer(device: str) -> Trainer:
    return Trainer(nn.Linear(1, 1, bias=False, device=device), (1,), 1, output_gradient=_push_up)


def sees_updates(plan: Plan, observer: Observer) -> bool:
    return observer == "server" and plan.trust.server_sees_updates


def sees_rounds(plan: Plan, observer: Observer) -> bool:
    """A claim that counts the other sites' noise holds for every global model, and is tested on all."""
    return observer != "public" or bool(plan.cover)


def other_clients_noise_std(plan: Plan, target: int, sites: int) -> tuple[float, float]:
    """The noise of the honest and of the curious others, in canary shifts.

    It is that of the round with least where the claim counts on it, and else of the round with most.
    The noisiest clients are the ones who collude or drop out.
    """
    client, colluders = plan.clients[target], plan.trust.colluders
    noise = plan.client_weights * plan.update_noise_stds
    # Counted here and not by the trust model, whose own count is among the things under test.
    not_honest = colluders + plan.trust.tolerated_dropouts + sites - 1
    rounds = (
        [each for each in plan.schedule if target in each] if plan.schedule else [plan.invited(0)]
    )
    found = []
    for invited in rounds:
        others = np.sort(noise[[k for k in invited if k != target]])[::-1]
        honest = others[not_honest:]
        found.append((float(np.linalg.norm(honest)), float(np.linalg.norm(others[:colluders]))))
    best = (min if plan.cover else max)(found, default=(0.0, 0.0))
    shift = client.units * plan.mechanism.update_sensitivity(client)
    return best[0] / shift, best[1] / shift


def _noise_of_other_rounds(plan: Plan, target: int, own: list[int]) -> float:
    """What the final model has from the rounds without the target, in canary shifts for each with it."""
    others = set(filter(plan.is_released, range(plan.rounds))) - set(own)
    added = (plan.sum_noise_std(plan.present(each)) / plan.total_weight(each) for each in others)
    client = plan.clients[target]
    shift = client.units * plan.mechanism.update_sensitivity(client)
    return math.hypot(*added) * max(map(plan.total_weight, own)) / shift / math.sqrt(len(own))


def turns_of(plan: Plan, target: int) -> list[int]:
    """The rounds in which that client's update really is in a released sum."""
    return [i for i in range(plan.rounds) if plan.is_released(i) and target in plan.present(i)]


@dataclass(frozen=True)
class Twin:
    """Its first `sites` clients are the canary's. Those after stand for everyone else's noise."""

    plan: Plan
    observer: Observer
    sites: int

    @classmethod
    def of(cls, plan: Plan, ledger: Ledger, target: int, observer: Observer) -> Self:
        """It has the rounds in which the canary's sites take part, and no others."""
        clipping = replace(plan.mechanism, clip_norm=plan.mechanism.clip_norm or 1.0)
        if not clipping.clips_each_record:  # whatever a client does, the canary is its whole update
            clipping = replace(clipping, optimizer="sgd", fedprox=0.0)
        if sees_rounds(plan, observer):  # they see every model, and can undo the server's optimiser
            plan = replace(plan, server=None)
        plan, own = replace(plan, mechanism=clipping), turns_of(plan, target)
        client, rounds = plan.clients[target], len(own)
        # Sites that take turns are played one after another, or else only the first of them.
        sites = 1 if plan.schedule or plan.dropout_rate else plan.sites_per_person
        clients = [replace(client, name="target", units=1)] * sites
        if sees_updates(plan, observer) and plan.counts_turns:
            rounds = ledger.accounts[target].trained.training.count
        elif not sees_updates(plan, observer):
            honest, curious = other_clients_noise_std(plan, target, sites)
            if not sees_rounds(plan, observer) and rounds < plan.rounds:
                honest = math.hypot(honest, _noise_of_other_rounds(plan, target, own))
            others = ("honest", honest), (_COALITION, curious)
            clients += [
                ClientPlan(name, 1, client.sample_rate, 1, noise) for name, noise in others if noise
            ]
        cut = replace(plan, clients=tuple(clients), rounds=rounds, schedule=None, dropout_rate=0.0)
        return cls(cut, observer, sites)

    def with_units(self, units: int) -> Self:
        """The same, where each of the canary's sites has that many units."""
        own = [replace(each, units=units) for each in self.plan.clients[: self.sites]]
        return replace(
            self, plan=replace(self.plan, clients=(*own, *self.plan.clients[self.sites :]))
        )

    @property
    def observations(self) -> int:
        if not sees_rounds(self.plan, self.observer):
            return 1
        return self.plan.rounds * (self.sites if sees_updates(self.plan, self.observer) else 1)

    def signal(self) -> Signal:
        """What the observer expects of one observation, in canary shifts."""
        plan, target = self.plan, self.plan.clients[0]
        rate, gains = (
            target.sample_rate * plan.client_sample_rate,
            plan.mechanism.step_gains(target),
        )
        shift = plan.mechanism.update_sensitivity(target)
        if sees_updates(plan, self.observer):
            return Signal.of_draws(rate, gains, 1, float(plan.update_noise_stds[0]) / shift)
        unknown = plan.everyone[:-1] if self._knows_coalition else plan.everyone
        noise = plan.sum_noise_std(unknown) / (shift * target.units)
        if plan.server:
            by_round = plan.server.round_gains(plan.rounds)
            all_gains = np.outer(by_round, gains).ravel().tolist()
            return Signal.of_draws(rate, all_gains, self.sites, noise * math.hypot(*by_round))
        rounds = 1 if sees_rounds(plan, self.observer) else plan.rounds
        return Signal.of_draws(rate, gains, rounds * self.sites, noise * math.sqrt(rounds))

    @property
    def is_linear(self) -> bool:
        """Whether `signal` is what the observer gets. After Adam it only guides the choice of tests."""
        return self.plan.mechanism.is_linear and not (
            self.plan.server and self.plan.server.name == "adam"
        )

    def scoring_signal(self) -> Signal:
        """After Adam, a score is simply how far the weight moved."""
        return self.signal() if self.is_linear else replace(self.signal(), noise=0.0)

    def has_runs_of(self, other: "Twin") -> bool:
        """Whether both observers see the global models of the same twin, so that one run serves both."""
        return (self.plan, self.sites) == (other.plan, other.sites) and all(
            sees_rounds(self.plan, each) and not sees_updates(self.plan, each)
            for each in (self.observer, other.observer)
        )

    @property
    def _knows_coalition(self) -> bool:
        return self.observer == "client" and self.plan.clients[-1].name == _COALITION

    @property
    def work_a_run(self) -> float:
        """In steps of one client. Adding an update up costs about as much as two."""
        clients = self.plan.clients
        return self.plan.rounds * len(clients) * (max(client.steps for client in clients) + 2)

    def view(
        self,
        training: LocalTraining,
        holdings: Holdings,
        start: Tensor,
        watched: Tensor,
        others: Sequence["Twin"] = (),
    ) -> Iterator[Observation]:
        """Only what the observer sees of the `watched` weights, in canary shifts, for each run.

        Beside it is what the observers of the `others` see. Assumes that it `has_runs_of` them.
        """
        plan, size, target = self.plan, len(self.plan.clients), self.plan.clients[0]
        runs, weights = Replicas(training, holdings), start
        shift = plan.mechanism.update_sensitivity(target)
        sent = start.new_zeros(len(start) * size, len(watched))
        know_coalition = [each._knows_coalition for each in (self, *others)]
        listens = any(know_coalition) or sees_updates(plan, self.observer)

        def part(vectors: Tensor) -> Tensor:
            return vectors if len(watched) == start.shape[1] == 1 else vectors[:, watched]

        def listen(_: int, run_of: Indices, clients: Indices, updates: Tensor) -> None:
            places = run_of * size + clients if size > 1 else run_of
            if places[-1] - places[0] == len(places) - 1 and (places[1:] > places[:-1]).all():
                sent[places[0] : places[-1] + 1] = part(updates)  # far quicker than by index
            else:
                at = torch.from_numpy(places).to(start.device)
                sent.squeeze(1).index_add_(0, at, part(updates).squeeze(1))

        for index in range(plan.rounds):
            sent.zero_()
            before, weights = weights, runs.round(weights, index, listen if listens else None)
            if sees_updates(plan, self.observer):
                yield from ([sent[site::size].cpu().numpy() / shift] for site in range(size))
            elif sees_rounds(plan, self.observer):
                total = runs.server.total_behind(part(before), part(weights), index)
                seen = (total - sent[size - 1 :: size] if own else total for own in know_coalition)
                yield [each.cpu().numpy() / (shift * target.units) for each in seen]
        if not sees_rounds(plan, self.observer):
            total = runs.server.total_behind(part(start), part(weights), 0)
            yield [total.cpu().numpy() / (shift * target.units)]

    def _records(self, device: str) -> Records:
        """Unit 0 has no gradient and unit 1 is the canary, so that sizes do not give it away."""
        mechanism = self.plan.mechanism
        assert mechanism.clip_norm
        rows = _ROWS_OF_A_PERSON if self.plan.unit == "person" else 1
        gradient = _LOUDNESS * mechanism.clip_norm
        if not mechanism.clips_each_record:
            gradient /= mechanism.learning_rate
        owners = np.repeat([_ABSENT, _PRESENT], rows)
        features = torch.tensor(gradient * owners[:, None], dtype=torch.float32, device=device)
        people = People.of(np.arange(2 * rows), owners) if self.plan.unit == "person" else None
        return Records(features, torch.zeros(2 * rows, dtype=torch.uint8, device=device), people)

    def play(self, trainer: Trainer, runs_a_side: int) -> NDArray[np.floating]:
        """The attack's scores from separate runs: row 0 without the canary, row 1 with it."""
        scores: NDArray[np.floating] = self.play_with((), trainer, runs_a_side)[0]
        return scores

    def play_with(
        self, others: Sequence["Twin"], trainer: Trainer, runs_a_side: int
    ) -> NDArray[np.floating]:
        """`play` for its own observer and then for each of the `others`, all on the same runs."""
        present = np.arange(2 * runs_a_side) % 2 == _PRESENT
        holdings = np.full((len(present), len(self.plan.clients)), _ABSENT)
        holdings[present, : self.sites] = _PRESENT
        start = trainer.layout.weights_of(trainer.model).new_zeros(len(present), 1)
        training = LocalTraining(self.plan, trainer, self._records(str(start.device)))
        only_weight = start.new_zeros(1).long()
        seen = self.view(training, holdings.reshape(-1, 1), start, only_weight, others)
        scores = score_canaries(seen, [each.scoring_signal() for each in (self, *others)])
        return scores.reshape(len(scores), -1, 2).swapaxes(1, 2)
