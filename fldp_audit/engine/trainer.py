"""The DP-SGD step, for a cohort of models."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fldp_audit.common.arrays import Indices
from fldp_audit.engine.adam import adam_direction
from fldp_audit.engine.backend import Backend, OutputGradient, clipped_sum, cross_entropy_gradient
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.cohort import Cohort
from fldp_audit.engine.generators import secretly_seeded
from fldp_audit.engine.helpers import Helped, Helpers
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.notices import Notices
from fldp_audit.engine.observation import Step, StepObserver, without_dropout
from fldp_audit.engine.one_model import OneModelBackend, RecordByRecord
from fldp_audit.engine.precision import use_full_precision
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.sampling import Batch, Draw, Records, gathered_batches, masked_batches
from fldp_audit.engine.threads import on_all_cores
from fldp_audit.engine.vetting import Engine, MadeUpLabels, vet

AnyBackend = TypeVar("AnyBackend", bound=Backend)
_Mode = Literal["training", "without dropout", "predicting"]

_MASKED_ROWS = 4  # people with more rows than this would make a masked batch mostly padding
_SMALL_WORK = 1 << 22  # multiplications
_NOISE_AHEAD = 1 << 15
_ROWS_EVALUATED_AT_ONCE = 1 << 17  # in input values


@dataclass(frozen=True)
class Recipe:
    """The optimiser's settings. Its state starts from rest in every call of `train`."""

    learning_rate: float
    momentum: float = 0.0
    clip_norm: float | None = None  # None trains without clipping or noise
    is_adam: bool = False
    fedprox: float = 0.0  # adds this times the way from the start to each gradient


def keep_freed_memory() -> None:
    """Once it has freed a block this large, glibc keeps smaller ones for reuse.

    Until then it returns each step's activations to the system, and pays for them in page faults.
    """
    np.empty(31 << 20, np.uint8)


def select(rows: Tensor, which: Indices) -> Tensor:
    """Torch gathers single values five times as fast from a vector as from a column."""
    chosen = rows.squeeze(1).index_select(0, torch.from_numpy(which).to(rows.device))
    return chosen.view(len(which), -1)


def _noise(random: SecureRandom, out: Tensor, deviations: Tensor, steps: int) -> Iterator[Tensor]:
    """`out`, filled anew for each step with Gaussian noise of each row's deviation."""
    if not deviations.amax():
        yield from (out.zero_() for _ in range(steps))
    elif out.is_cpu and len(out) == 1 and out.numel() > _NOISE_AHEAD:
        for _ in range(steps):
            random.fill_normal(out.numpy().reshape(-1), deviations.item())
            yield out
    else:
        at_once = max(_NOISE_AHEAD // out.numel(), 1)
        for done in range(0, steps, at_once):
            ahead = torch.from_numpy(random.normal((min(at_once, steps - done), *out.shape)))
            yield from (torch.mul(draw, deviations, out=out) for draw in ahead.to(out.device))


class Trainer:
    """Trains copies of one model, given as flat weight vectors. The model itself is left alone."""

    def __init__(
        self,
        model: nn.Module,
        input_shape: tuple[int, ...],
        outputs: int,
        *,
        engine: Engine = "fast",
        output_gradient: OutputGradient = cross_entropy_gradient,
        made_up_labels: MadeUpLabels | None = None,
    ) -> None:
        self.made_up_labels: MadeUpLabels = made_up_labels or partial(
            torch.remainder, other=outputs
        )
        self.model, self.backend = vet(
            model, input_shape, outputs, output_gradient, self.made_up_labels, engine
        )
        self.input_shape, self.outputs, self.layout = input_shape, outputs, Layout(self.model)
        keep_freed_memory()
        self.output_gradient = output_gradient
        self._idle: defaultdict[_Mode, list[Backend]] = defaultdict(list)
        self._wrap: Callable[[Backend], Backend] | None = None
        self._notices, self._helpers = Notices(), Helpers()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_idle": defaultdict(list)}  # backends belong to this process

    def with_loss(self, output_gradient: OutputGradient) -> Self:
        """The same model on the same backend, under another loss."""
        other = copy(self)
        other.output_gradient, other._idle = output_gradient, defaultdict(list)
        other._helpers = Helpers()
        return other

    def with_backend(self, wrap: Callable[[Backend], Backend]) -> Self:
        """The same model, with each backend inside what `wrap` makes of it."""
        other = self.with_loss(self.output_gradient)
        other._wrap = wrap
        return other

    def _new_backend(self, kind: type[AnyBackend], mode: _Mode) -> AnyBackend:
        backend = kind(self.model, self.output_gradient)
        if mode == "without dropout":
            without_dropout(backend.model)
        else:
            backend.model.train(mode == "training")
        if isinstance(backend, OneModelBackend):
            backend.listener, backend.width = self._notices, self.outputs
        return backend

    @contextmanager
    def _borrowed(self, mode: _Mode) -> Iterator[Backend]:
        """A backend is used again, unless a failure has left it in an unknown state."""
        try:
            backend = self._idle[mode].pop()
        except IndexError:
            backend = self._new_backend(self.backend, mode)
            if mode != "predicting" and self.backend is Batched:
                backend = Helped(backend, mode, self._helpers, self._notices)
            backend = self._wrap(backend) if self._wrap else backend
        use_full_precision()
        yield backend
        self._idle[mode].append(backend)

    def _batches(self, records: Records, cohort: Cohort, random: SecureRandom) -> Iterator[Draw]:
        steps = cohort.step_range[1]
        if self.backend.stacks and cohort.mostly_drawn and records.most_rows <= _MASKED_ROWS:
            return masked_batches(records, cohort, steps, random)
        return gathered_batches(records, cohort, steps, random)

    def _train_stack(
        self,
        start: Tensor,
        records: Records,
        cohort: Cohort,
        recipe: Recipe,
        models: Indices,
        observer: StepObserver | None,
    ) -> Tensor:
        """The updates. That of a single step is not a difference, which large weights would round."""

        def column(values: NDArray[np.floating]) -> Tensor:
            return torch.from_numpy(np.asarray(values, np.float32)[:, None]).to(start.device)

        random, (fewest_steps, most_steps) = SecureRandom(), cohort.step_range
        is_one_step = most_steps == 1
        weights = start.expand(len(cohort), -1).contiguous()
        if not is_one_step and weights.data_ptr() == start.data_ptr():
            weights = weights.clone()
        velocity = torch.zeros_like(weights) if recipe.momentum or recipe.is_adam else None
        square = torch.zeros_like(weights) if recipe.is_adam else None
        batch_sizes = column(cohort.batch_sizes_in_float32)
        step_sizes = column(-recipe.learning_rate / cohort.batch_sizes_in_float32)
        deviations = column(cohort.noise_multipliers * (recipe.clip_norm or 0))
        noise = _noise(random, torch.empty_like(weights), deviations, most_steps)
        with self._borrowed("training") as backend, torch.inference_mode(backend.stacks):
            for step, (total, (batch, rows)) in enumerate(
                zip(noise, self._batches(records, cohort, random), strict=True)
            ):
                bare = total.clone() if observer else total
                if batch.labels.numel():  # an empty batch is still a step, with noise
                    backend.add_gradients(total, weights, batch, recipe.clip_norm)
                seen = Step(models, step, bare, total, weights, rows, batch.shares)
                if step >= fewest_steps:
                    step_sizes[torch.from_numpy(cohort.steps <= step)] = 0
                    seen = seen.of_models(np.flatnonzero(cohort.steps > step)) if observer else seen
                if observer:
                    observer(seen)
                direction = total  # in sums over a batch
                if recipe.fedprox and step:
                    direction = total.addcmul(weights - start, batch_sizes, value=recipe.fedprox)
                if square is not None and velocity is not None:
                    mean = direction / batch_sizes
                    direction = (
                        adam_direction(mean, velocity, square, recipe.momentum, step + 1)
                        * batch_sizes
                    )
                elif velocity is not None:
                    direction = torch.add(direction, velocity, alpha=recipe.momentum, out=velocity)
                if is_one_step:
                    update = direction.mul_(step_sizes)
                else:
                    weights.addcmul_(direction, step_sizes)
        return update if is_one_step else weights.sub_(start)

    def updates(
        self,
        start: Tensor,
        records: Records,
        cohort: Cohort,
        recipe: Recipe,
        observer: StepObserver | None = None,
    ) -> Iterator[tuple[Indices, Tensor]]:
        """Train from `start`, one vector or one for each model. Yields model numbers and updates.

        Guarantee: with a clip norm, model i's update is a post-processing of
        `SampledGaussian(sample_rates[i], noise_multipliers[i], steps[i])` on its units, for
        neighbours in which one unit is blanked. Assumes that `sizes` and `start` are public.
        """

        def work(stack: tuple[Indices, Cohort]) -> tuple[Indices, Tensor]:
            models, own = stack
            own_start = start if start.ndim == 1 or own is cohort else select(start, models)
            return models, self._train_stack(own_start, records, own, recipe, models, observer)

        # A model that cannot be stacked counts as too large for any stack.
        parameters = self.layout.size if self.backend.stacks else sys.maxsize
        stacks = cohort.stacks(parameters, math.prod(self.input_shape))
        if self.backend.stacks and start.is_cpu:  # where its dropout is the secure generator's
            small = self.layout.size * cohort.units_a_step < _SMALL_WORK
            yield from on_all_cores(work, stacks, small=small)
            return
        with secretly_seeded():
            if self.backend is Batched and start.is_cpu:  # within it, so that helpers know of it
                threads = min(len(stacks), torch.get_num_threads())
                new_backend = partial(self._new_backend, Batched)
                self._helpers.provide(threads, new_backend, self.layout.size, records)
            # Records that go alone take turns, so then all the cores work on each.
            yield from (map if self.backend is RecordByRecord else on_all_cores)(work, stacks)

    def sum_without_dropout(
        self, weights: Tensor, batch: tuple[Tensor, ...], clip_norm: float | None
    ) -> Tensor:
        """What a step adds to its noise, for one model and in a form that can be repeated."""
        one = Batch(*(each[None] for each in batch))
        with self._borrowed("without dropout") as backend, torch.inference_mode(backend.stacks):
            return clipped_sum(backend, weights[None], one, clip_norm)[0]

    def gradient_norms(self, weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        """Without dropout. Guarantee: each depends on its own record alone, and is NaN if that fails."""
        kind = self.backend if issubclass(self.backend, OneModelBackend) else Batched
        return self._new_backend(kind, "without dropout").gradient_norms(weights, features, labels)

    def predict(self, weights: Tensor, features: Tensor) -> Tensor:
        """The outputs (models, records, outputs) of each row of `weights` on the same records.

        Guarantee: no record affects another's outputs. They are NaN where the model fails.
        """
        if not len(features):
            return weights.new_empty((len(weights), 0, self.outputs))

        @torch.no_grad()
        def work(chunks: tuple[Tensor, ...]) -> Tensor:
            with self._borrowed("predicting") as backend:
                each = [backend.outputs(weights, chunk) for chunk in chunks]
            return torch.cat([outputs.expand(-1, -1, self.outputs) for outputs in each], dim=1)

        chunks = features.split(max(_ROWS_EVALUATED_AT_ONCE // math.prod(self.input_shape), 1))
        # A few chunks cannot be shared out evenly, so then all the cores work on each.
        cores = torch.get_num_threads()
        share = len(chunks) if len(chunks) < 2 * cores else math.ceil(len(chunks) / cores)
        jobs = [chunks[at : at + share] for at in range(0, len(chunks), share)]
        is_small = self.backend.stacks and weights.numel() * len(features) < _SMALL_WORK
        return torch.cat(list(on_all_cores(work, jobs, small=is_small)), dim=1)
