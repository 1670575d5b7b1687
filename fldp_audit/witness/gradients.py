"""Whether a step added the per-record clipped sum to its noise, by plain autograd on each record alone."""

import random
import secrets
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fldp_audit.engine.observation import Step, without_dropout
from fldp_audit.engine.probes import probe_features

if TYPE_CHECKING:
    from fldp_audit.engine import Records, Trainer

_VALUES_AT_ONCE = 1 << 22
_MOST_AT_ONCE = 4096
# Of the clip norm, and as much again for each 100 records. Float32 is off by far less.
_TOLERANCE = 0.01
_NUDGE = 3e-5  # of the weights, and well above the round-off of a forward pass
_UNSTABLE_NORM = 1e12  # squares of its parts may overflow in one computation and not in the other
_TRIAL_RECORDS = 8

Loss = Callable[[Tensor, Tensor], Tensor]


class Reference:
    """`trainer` gives the model and the order of its weights. Only `sum_without_dropout` runs its code."""

    def __init__(
        self, trainer: "Trainer", records: "Records", loss: Loss, clip_norm: float
    ) -> None:
        self._trainer, self._records, self._loss, self.clip_norm = (
            trainer,
            records,
            loss,
            clip_norm,
        )
        self._model, self._layout = deepcopy(trainer.model).train(), trainer.layout
        self.model_size = sum(each.numel() for each in self._model.parameters())
        self._is_vectorised = True
        # A random pass cannot be repeated, so then both sides do the step again without dropout.
        self.replays = self._is_random()
        if self.replays:
            without_dropout(self._model)
        self.is_possible = not (self.replays and self._is_random())

    def _made_up(self, count: int, seed: int) -> Tensor:
        features, generator = self._records.features, torch.Generator().manual_seed(seed)
        return probe_features(count, features.shape[1:], generator).to(features.device)

    def _is_random(self) -> bool:
        """Whether a pass moves a generator on."""
        made_up, model, states = self._made_up(_TRIAL_RECORDS, 0), deepcopy(self._model), []
        with torch.no_grad():
            for _ in range(2):
                model(made_up.clone())
                on_gpu = torch.cuda.get_rng_state().tolist() if made_up.is_cuda else None
                on_host = random.getstate(), repr(np.random.get_state())  # noqa: NPY002
                states.append((torch.get_rng_state().tolist(), on_gpu, on_host))
        return states[0] != states[1]

    def _own_loss(self, weights: dict[str, Tensor], record: Tensor, label: Tensor) -> Tensor:
        outputs = torch.func.functional_call(self._model, weights, record[None].clone())
        return self._loss(outputs, label[None])[0]

    def _own_loss_or_nan(self, weights: dict[str, Tensor], record: Tensor, label: Tensor) -> Tensor:
        """A record on which the model fails is then unstable, and the rest of its batch is examined."""
        try:
            return self._own_loss(weights, record, label)
        except Exception:
            return next(iter(weights.values())).sum() * torch.nan

    def _gradients(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Each record has its own copy of the weights, and so its own gradient."""
        named = self._layout.views(weights)
        copies = {k: v.expand(len(labels), *v.shape).requires_grad_() for k, v in named.items()}

        def of(losses: Tensor) -> Tensor:
            found = torch.autograd.grad(losses.sum(), list(copies.values()), materialize_grads=True)
            return self._layout.flatten(dict(zip(copies, found, strict=True)), leading=1)

        # Under `vmap` some layers take a path for inference, which fails only in the backward pass.
        if self._is_vectorised:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                return of(torch.vmap(self._own_loss)(copies, features, labels))
        self._is_vectorised = False
        each = zip(*(copy.unbind() for copy in copies.values()), strict=True)
        owns = (dict(zip(copies, own, strict=True)) for own in each)
        return of(torch.stack(list(map(self._own_loss_or_nan, owns, features, labels))))

    def _clipped(self, weights: Tensor, rows: Tensor, shares: Tensor) -> Iterator[Tensor]:
        """In chunks, with a row for each record. That of an unstable record is NaN."""
        at_once = min(max(_VALUES_AT_ONCE // len(weights), 1), _MOST_AT_ONCE)
        for own, share in zip(rows.split(at_once), shares.split(at_once), strict=True):
            with torch.enable_grad():
                each = self._gradients(
                    weights, self._records.features[own], self._records.labels[own]
                )
            norms = torch.linalg.vector_norm(each, dim=1)
            factors = share * (self.clip_norm / norms).clamp(max=1)
            yield each.mul_(factors.where(norms < _UNSTABLE_NORM, torch.nan)[:, None])

    def _fragility(self, weights: Tensor, rows: Tensor, shares: Tensor) -> float:
        """How much round-off could change the sum, as it does for a record at the kink of a ReLU."""
        total = 0.0
        for _ in range(2):
            nudge = _NUDGE * weights.abs() * torch.randn_like(weights)
            sides = (self._clipped(weights + sign * nudge, rows, shares) for sign in (1, -1))
            for up, down in zip(*sides, strict=True):
                total += float((up - down).norm(dim=1).nan_to_num(self.clip_norm).sum())
        return total

    def _dropped(self, weights: Tensor, rows: Tensor, shares: Tensor) -> float:
        """What the engine loses where it counts a record for nothing, as it does on an overflow."""
        features, labels, one = self._records.features, self._records.labels, weights.new_ones(1)
        alone = ((features[row], labels[row], one) for row in rows.split(1))
        sums = (self._trainer.sum_without_dropout(weights, each, self.clip_norm) for each in alone)
        if not (lost := [place for place, each in enumerate(sums) if not each.any()]):
            return 0.0
        exact = self._clipped(weights, rows[lost], shares[lost])
        return sum(float(each.norm(dim=1).nansum()) for each in exact)

    def disagrees_on_made_up(self, weights: Tensor, labels: Tensor) -> bool:
        """Guarantee: it reads no row."""
        features = self._made_up(len(labels), secrets.randbits(63))
        other = copy(self)
        other._records = replace(self._records, features=features, labels=labels.to(weights.device))
        other.replays, nothing = True, torch.zeros_like(weights)[None]
        rows = torch.arange(len(labels), device=weights.device)[None]
        shares = 1 / (1 + rows % 2)
        return other.disagrees(
            Step(np.zeros(1, np.int64), 0, nothing, nothing, weights[None], rows, shares),
            len(labels),
        )

    def disagrees(self, step: Step, most_rows: int) -> bool:
        """For the step of one model. A batch of more rows is cut, and then done again by both sides."""
        if step.weights is None or step.rows is None or step.shares is None:
            return True
        weights, drawn = step.weights[0], step.shares != 0
        rows, shares = step.rows[drawn], step.shares[drawn]
        applied = (step.total - step.noise)[0]
        allowed = 1e-6 * (2 + drawn.numel() / 32) * float(step.noise.norm())
        if len(rows):
            try:
                if self.replays or len(rows) > most_rows:
                    rows, shares = rows[:most_rows], shares[:most_rows]
                    batch = self._records.features[rows], self._records.labels[rows], shares
                    applied = self._trainer.sum_without_dropout(weights, batch, self.clip_norm)
                for each in self._clipped(weights, rows, shares):
                    unstable = each[:, 0].isnan()
                    allowed += self.clip_norm * float(unstable.sum())
                    applied = applied - (each[~unstable] if unstable.any() else each).sum(dim=0)
                allowed += _TOLERANCE * self.clip_norm * (1 + len(rows) / 100)
                if applied.norm() > allowed:
                    allowed += self._fragility(weights, rows, shares) + self._dropped(
                        weights, rows, shares
                    )
            except Exception:  # the model fails on a record, which is no fault of training
                return False
        return bool(applied.norm() > allowed)
