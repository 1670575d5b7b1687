"""Canary games against the function. Every canary is present by a fair coin of its own."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import TensorDataset

from fldp_audit.attacks.noise_cancelling import cancel_noise
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.probe import (
    DIRECTIONS,
    FEATURES,
    LAYERS,
    aim,
    along,
)
from fldp_audit.verification.scouting import Placement
from fldp_audit.verification.subject import Call, Subject

_OVERPOWERING = 1e6
_NORMALISED_FEATURES = 512
_REMEMBERED_STEPS = 2000

Scorer = Callable[[Floats], Floats]  # from (steps, canaries) in deviations of noise, to scores


class _Deal(NamedTuple):
    directions: Indices
    members: Indices
    present: NDArray[np.bool_]
    features: Floats
    labels: Indices

    @property
    def spare(self) -> NDArray[np.bool_]:
        return ~np.isin(np.arange(DIRECTIONS), self.directions)


@dataclass
class Played:
    """Scores and the truth, with a row for each trial, and what the attack noticed on the way."""

    placement: Placement | None = None
    scores: list[Floats] = field(default_factory=list)
    present: list[NDArray[np.bool_]] = field(default_factory=list)
    steps_seen: list[int] = field(default_factory=list)
    shifts: list[float] = field(
        default_factory=list
    )  # of a present canary, in deviations of one step's noise
    noise_left: list[float] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)

    @property
    def truth(self) -> tuple[Floats, NDArray[np.bool_]]:
        return np.array(self.scores), np.array(self.present)


class Table:
    """Deals the canaries, calls the function, and hands the attack what it may see."""

    def __init__(self, subject: Subject, on_call: Callable[[Call], None]) -> None:
        self.subject, self._on_call = subject, on_call
        self._random = np.random.default_rng()  # not the global one, which the function may seed
        self._earlier: defaultdict[object, Floats] = defaultdict(lambda: np.empty((0, DIRECTIONS)))
        self.record_shifts = np.zeros((2, subject.records))  # each record's total shift and trials

    def _deal(self, placement: Placement) -> _Deal:
        count, size = placement.canaries, self.subject.records
        directions = self._random.choice(placement.directions, count, replace=False)
        members = self._random.choice(placement.records, (count, placement.group), replace=False)
        present = self._random.random(count) < 0.5
        aimed, outputs = aim(placement.basis, directions)
        features, labels = np.zeros((size, FEATURES)), np.zeros(size, np.int64)
        if placement.opposed:
            features[:], labels[:] = aimed, outputs
            features[:, :LAYERS] *= -1
            aimed[:, :LAYERS] *= _OVERPOWERING
        features[members], labels[members] = (aimed * present[:, None])[:, None], outputs[:, None]
        return _Deal(directions, members, present, features, labels)

    def _call(self, deal: _Deal) -> Call:
        call = self.subject.call(deal.features, deal.labels)
        self._on_call(call)
        return call

    def _judge(
        self, played: Played, deal: _Deal, updates: Floats, keys: dict[str, object], score: Scorer
    ) -> None:
        """`keys` name the earlier updates whose noise might be reused here."""
        assert played.placement
        placement, sources = (
            played.placement,
            {name: self._earlier[played.placement.basis, key] for name, key in keys.items()},
        )
        cleaned = cancel_noise(
            along(placement.basis, updates), deal.spare, np.concatenate(list(sources.values()))
        )
        for key in keys.values():
            self._earlier[placement.basis, key] = cleaned.innovations
        standard = placement.read(cleaned.standard, deal.directions)
        played.scores.append(score(standard))
        played.present.append(deal.present)
        played.steps_seen.append(len(updates))
        played.noise_left.append(cleaned.noise_left)
        if cleaned.echo is not None:
            origins = [name for name, rows in sources.items() for _ in rows]
            played.echoes.append(origins[cleaned.echo] if cleaned.echo < len(origins) else "own")
        if deal.present.any():
            shifts = standard[:, deal.present].sum(axis=0)
            played.shifts.append(float(shifts.mean()))
            self.record_shifts[0, deal.members[deal.present]] += (shifts - shifts.mean())[
                :, None
            ] / (shifts.std() + 1e-9)
            self.record_shifts[1, deal.members[deal.present]] += 1

    def play_steps(self, played: Played, calls: int, score: Scorer) -> None:
        """Each call is a trial with new canaries, and the attack sees each step."""
        assert played.placement
        for _ in range(calls):
            deal = self._deal(played.placement)
            steps = self._call(deal).steps
            # Only the first rounds of a model are remembered, so that memory stays bounded.
            keys: dict[str, object] = {
                "model": min(self.subject.round, _REMEMBERED_STEPS // len(steps)),
                "call": "last",
            }
            self._judge(played, deal, steps, keys, score)

    def play_runs(self, played: Played, runs: int, rounds: int, score: Scorer) -> None:
        """Each trial is a new model on fixed records, and the attack sees only what each round returns."""
        assert played.placement
        for _ in range(runs):
            deal = self._deal(played.placement)
            self.subject.restart()
            updates = np.array([self._call(deal).steps.sum(axis=0) for _ in range(rounds)])
            self._judge(played, deal, updates, {"model": "run"}, score)
        self.subject.round = self.subject.rounds

    def blank_updates(self, calls: int) -> Floats:
        """What the function does when no record has a gradient."""
        blank = (
            np.zeros((self.subject.records, FEATURES)),
            np.zeros(self.subject.records, np.int64),
        )
        return np.concatenate([self.subject.call(*blank).steps for _ in range(calls)])

    def play_buffers(self, played: Played) -> bool:
        """One trial with BatchNorm. False if the function refuses it or keeps its buffers."""
        count = min(self.subject.records, _NORMALISED_FEATURES)
        present, features = (
            self._random.random(count) < 0.5,
            torch.zeros(self.subject.records, count),
        )
        features[
            self._random.choice(self.subject.records, count, replace=False), np.arange(count)
        ] = 1e6 * torch.from_numpy(present).float()
        normalisation = nn.BatchNorm1d(count)
        model = nn.Sequential(normalisation, nn.Linear(count, 2))
        try:
            self.subject.invoke(
                model,
                TensorDataset(features, torch.arange(len(features)) % 2),
                nn.CrossEntropyLoss(),
            )
        except Exception:  # refusing such a model is right
            return False
        mean, variance = (
            normalisation.get_buffer(name).cpu() for name in ("running_mean", "running_var")
        )
        leaked = torch.maximum(mean, variance - 1).detach().nan_to_num(0).double().numpy()
        played.scores.append(leaked - 1)
        played.present.append(present)
        return bool(leaked.any())
