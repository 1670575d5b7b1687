"""Every step of every round, noted on some coordinates and examined a stretch of rounds at a time."""

import math
import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.observation import Step
from fldp_audit.witness.draws import Draws
from fldp_audit.witness.noise import FINGERPRINT_VALUES, SampledNoise, Values, WholeNoise
from fldp_audit.witness.optimisers import ROUND_OFF, ServerSteps, client_steps
from fldp_audit.witness.tails import CERTAIN, SLACK, Test, count_is_off
from fldp_audit.witness.terms import Terms

# Each is an aspect of training, and a test of it.
Tests = Iterator[tuple[str, Test]]

_VALUES_IN_ALL = 8e6  # of noise, that are noted over the whole run
_WIDTHS = 64, 2048  # the fewest and the most coordinates that are noted of a step
_VALUES_A_STRETCH, _FEWEST_STRETCHES = 1 << 20, 8
_DRAWS_IN_DETAIL = 1e6  # that are traced to their units
_WHOLE_DRAWS = 8  # of noise, that are examined on every coordinate
_UNLINKED = "The model does not follow from the releases."


class _Note(NamedTuple):
    round: int
    number: int
    clients: Indices
    noise: Values
    total: Values
    rows: Indices | None
    shares: Values | None


class _Link(NamedTuple):
    round: int
    before: Values
    release: Values
    noise: Values  # the server's
    after: Values


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


class Rounds:
    def __init__(
        self, terms: Terms, holdings: Holdings | None, layout: Layout, server: ServerSteps | None
    ) -> None:
        self._server = server
        self._terms, self._size, plan = terms, layout.size, terms.plan
        taking_part = len(plan.invited(0)) / len(plan.clients) * plan.client_sample_rate
        steps = taking_part * terms.steps[terms.watched].sum() + 1
        draws = taking_part * (terms.steps * terms.units * terms.rates)[terms.watched].sum()
        self._width = min(int(np.clip(_VALUES_IN_ALL / steps / plan.rounds, *_WIDTHS)), layout.size)
        fitting = _VALUES_A_STRETCH / (steps * self._width + draws)
        self.stretch = max(min(int(fitting), plan.rounds // _FEWEST_STRETCHES), 2)
        self._detail_every = math.ceil(draws * plan.rounds / _DRAWS_IN_DETAIL)
        self._whole_every = max(plan.rounds // _WHOLE_DRAWS, 1)

        self._order = np.random.default_rng(secrets.randbits(64)).permutation(layout.size)
        self._stretches = 0
        self._turn_coordinates()
        self._notes: list[_Note] = []
        self._links: list[_Link] = []
        self._open: _Link | None = None
        self._whole_draw: Values | None = None
        self._round, self._wants_whole, self._is_too_long = 0, False, False
        self.noise = SampledNoise(len(plan.clients), plan.rounds, layout.spans, layout.size)
        self._whole = WholeNoise(layout.spans, layout.size)
        self._draws = (
            Draws(terms, holdings) if holdings and plan.mechanism.clips_each_record else None
        )
        self.turns, self.examined = np.zeros(len(plan.clients), np.int64), 0

    def _turn_coordinates(self) -> None:
        """A few stay, so that repeated noise shows. The rest come round in turn."""
        fixed, others = np.split(self._order, [min(FINGERPRINT_VALUES, self._size)])
        count = self._width - len(fixed)
        turn = (
            others.take(np.arange(count) + self._stretches * count, mode="wrap")
            if count
            else others
        )
        self._coordinates = np.concatenate((fixed, np.sort(turn)))
        if self._width == self._size:
            self._coordinates = np.arange(self._size)

    def _part(self, values: np.ndarray) -> Values:
        return (
            values.copy() if self._width == self._size else values.take(self._coordinates, axis=-1)
        )

    @property
    def is_due(self) -> bool:
        return len(self._links) >= self.stretch

    def begin(self, index: int) -> None:
        self._round, self._wants_whole = index, index % self._whole_every == 0

    def see(self, step: Step) -> None:
        """Several threads may call it at once."""
        noise, total = _array(step.noise), _array(step.total)
        rows, shares = (None if each is None else _array(each) for each in (step.rows, step.shares))
        if rows is None:  # a whole update was clipped
            allowed = SLACK * self._terms.clip_norm + ROUND_OFF * np.linalg.norm(noise, axis=1)
            if not (np.linalg.norm(total - noise, axis=1) <= allowed).all():
                self._is_too_long = True
        parts = self._part(noise), self._part(total)
        self._notes.append(_Note(self._round, step.number, step.models, *parts, rows, shares))
        if self._wants_whole and (std := self._terms.noise_multipliers[step.models[0]]):
            self._wants_whole = False
            self._whole_draw = noise[0] / np.float32(std * self._terms.clip_norm)

    def released(self, before: Values, release: Values) -> None:
        self._open = _Link(self._round, before, release, np.zeros_like(release), before)
        if self._whole_draw is not None:
            self._whole.add(self._whole_draw)
        self._whole_draw = None

    def server_added(self, noise: Values) -> None:
        self._open = self._open and self._open._replace(noise=noise)

    def close(self, after: Values) -> Tests:
        """`after` is the model that the server showed next."""
        if self._open is None:
            return
        link, self._open = self._open._replace(after=after), None
        self._links.append(_Link(link.round, *map(self._part, link[1:])))
        if not self._terms.sees_server:
            return
        if self._server and not self._server.follows(
            link.round, link.before, link.release.astype(float) + link.noise, after
        ):
            yield "rounds", (_UNLINKED, CERTAIN)
        if link.round % self._whole_every == 0 or link.round == self._terms.plan.rounds - 1:
            if std := self._terms.server_noise * self._terms.clip_norms[link.round]:
                self._whole.add(link.noise / np.float32(std))
            yield from self._models_follow([link])

    def _models_follow(self, links: list[_Link]) -> Tests:
        """Each model must be the one before, moved by the release and the server's noise."""
        if (plan := self._terms.plan).server:
            return  # each round was followed as it closed
        rounds, before, release, noise, after = map(np.array, zip(*links, strict=True))
        weights = [plan.total_weight(index) for index in (rounds if plan.schedule else rounds[:1])]
        gains = plan.server_learning_rate / np.array(weights)[:, None]
        allowed = ROUND_OFF * (np.abs(before) + gains * (np.abs(release) + np.abs(noise))) + 1e-37
        if (np.abs(before + gains * (release + noise) - after) > allowed).any():
            yield "rounds", (_UNLINKED, CERTAIN)

    def _who_trained(
        self, rounds: Indices, places: Indices, clients: Indices, steps: Indices
    ) -> Tests:
        """`places` has the place in `rounds` of each step."""
        terms, plan, everyone = self._terms, self._terms.plan, len(self.turns)
        taken = np.bincount(places * everyone + clients, minlength=len(rounds) * everyone)
        taken = taken.reshape(-1, everyone)
        took_part = taken > 0
        self.turns += took_part.sum(axis=0)
        numbered = np.bincount(places * everyone + clients, steps, taken.size).reshape(taken.shape)
        if (took_part & ((taken != terms.steps) | (2 * numbered != taken * (taken - 1)))).any():
            yield "rounds", ("A client does not take the planned number of steps.", CERTAIN)
        invited = np.full(taken.shape, not plan.schedule)
        if plan.schedule:
            np.put_along_axis(invited, np.array([plan.schedule[each] for each in rounds]), True, 1)
        invited &= terms.is_watched
        if (took_part & ~invited).any():
            yield "rounds", ("A client trains in a round that it does not pay for.", CERTAIN)
        missing = (invited & ~took_part).sum(axis=1).max()
        if plan.trust.type == "distributed" and missing > plan.trust.dropouts:
            yield "rounds", ("A sum is released with too few clients' noise.", CERTAIN)

    def _releases_follow(
        self, places: Indices, clients: Indices, steps: Indices, total: Values
    ) -> Tests:
        """Each release must be the planned sum of the steps that were seen, up to round-off."""
        terms, (_, before, release, *_) = self._terms, map(np.array, zip(*self._links, strict=True))
        sums, sizes, doubts = np.zeros((3, *release.shape), np.float32)
        if terms.is_plain or not len(total):
            total *= terms.coefficients(clients, steps).astype(np.float32)[:, None]
        else:
            turns = np.unique(places * len(terms.units) + clients, return_inverse=True)[1]
            moves, unsure = client_steps(terms, turns, clients, steps, total, before[places])
            total = (moves * terms.units[clients, None]).astype(np.float32)
            np.add.at(doubts, places, unsure * terms.units[clients, None])
        if len(starts := np.flatnonzero(np.diff(places, prepend=-1))):
            sums[places[starts]] = np.add.reduceat(total, starts)
            sizes[places[starts]] = np.add.reduceat(np.abs(total, out=total), starts)
        most_steps = int(terms.steps.max())
        allowed = (most_steps + 1) * int(terms.units.sum()) * ROUND_OFF * np.abs(before)
        allowed += (most_steps + len(terms.units) + 8) * ROUND_OFF * sizes + doubts + 1e-30
        if (np.abs(release - sums) > allowed).any():
            yield "rounds", ("A release is not the sum of its noisy steps.", CERTAIN)

    def _batches(self, clients: Indices, moved: Floats) -> Tests:
        """`moved` is in clip norms."""
        assert self._draws
        drawn = [
            (e.rows, e.shares) for e in self._notes if e.rows is not None and e.shares is not None
        ]
        shares = np.concatenate([own.reshape(-1) for _, own in drawn])
        widths = np.repeat([own.shape[1] for _, own in drawn], [len(own) for _, own in drawn])
        sizes = np.zeros(len(widths))
        if len(shares):
            starts = (np.cumsum(widths) - widths)[widths > 0]
            sizes[widths > 0] = np.add.reduceat(shares, starts, dtype=float)
        if (moved > SLACK * sizes).any():
            yield "clipping", ("A step moves further than its records' clip norms allow.", CERTAIN)
        yield from (("sampling", each) for each in self._draws.add_sizes(sizes.round(), clients))
        if self._stretches % self._detail_every == 0 and len(shares):
            real = np.flatnonzero(shares)
            rows = np.concatenate([own.reshape(-1) for own, _ in drawn])[real]
            batches = np.repeat(np.arange(len(widths)), widths)[real]
            tests = self._draws.add_rows(batches, rows, shares[real], clients)
            yield from (("sampling", each) for each in tests)

    def _steps(self, rounds: Indices) -> Tests:
        terms, notes = self._terms, self._notes
        sizes = [len(each.clients) for each in notes]
        of_round = np.repeat([each.round for each in notes], sizes).astype(np.int64)
        steps = np.repeat([each.number for each in notes], sizes).astype(np.int64)
        nothing = np.zeros((0, self._width), np.float32)
        clients = np.concatenate([rounds[:0], *(each.clients for each in notes)])
        noise = np.concatenate([nothing, *(each.noise for each in notes)])
        total = np.concatenate([nothing, *(each.total for each in notes)])
        places = np.searchsorted(rounds, of_round)
        yield from self._who_trained(rounds, places, clients, steps)
        if self._draws and notes:
            added = total - noise
            moved, noise_norms = (
                np.sqrt(np.einsum("ij,ij->i", each, each)) for each in (added, noise)
            )
            yield from self._batches(
                clients, (moved - 1e-3 * noise_norms) / terms.clip_norms[of_round]
            )
        yield from self._releases_follow(places, clients, steps, total)
        if notes and not terms.server_noise:
            stds = terms.noise_multipliers[clients] * terms.clip_norms[of_round]
            noise /= stds.astype(np.float32)[:, None]
            tests = self.noise.add(noise, self._coordinates, clients, of_round)
            yield from (("noise", each) for each in tests)

    def examine(self) -> Tests:
        """The rounds that were closed since the last call."""
        if not self._links:
            return
        rounds = np.array([link.round for link in self._links])
        if self._terms.watched:
            yield from self._steps(rounds)
        if self._terms.sees_server:
            yield from self._models_follow(self._links)
        if self._terms.sees_server and self._terms.server_noise:
            stds = self._terms.server_noise * self._terms.clip_norms[rounds, None]
            noise = np.array([link.noise for link in self._links]) / stds.astype(np.float32)
            tests = self.noise.add(noise, self._coordinates, np.zeros_like(rounds), rounds)
            yield from (("noise", each) for each in tests)
        if self._is_too_long:
            yield "clipping", ("An update is longer than the clip norm.", CERTAIN)
        self.examined += len(self._links)
        self._notes, self._links, self._stretches = [], [], self._stretches + 1
        self._turn_coordinates()
        if self._stretches.bit_count() == 1:  # after the first, second, fourth and so on
            yield from self.so_far()

    def so_far(self) -> Tests:
        """The tests that gain from many rounds."""
        yield from (("noise", e) for e in (*self.noise.so_far(), *self._whole.so_far()))
        if self._draws:
            yield from (("sampling", each) for each in self._draws.so_far())
        if (rate := self._terms.plan.client_sample_rate) < 1:
            own = self.turns[self._terms.watched]
            turns = np.append(own, own.sum())
            rounds = self.examined * np.append(np.ones_like(own), len(own))
            wrong = "Clients do not take part at the planned rate."
            yield "sampling", (wrong, count_is_off(turns, rounds, rate))
