"""Which models train on which units, and how they are grouped into stacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fldp_audit.common.arrays import Indices

_STACK_VALUES = 1 << 19  # weights and batch values in one stack, so that it stays in cache
_TINY_MODEL_VALUES = 8  # such models go in longer stacks, or their threads would wait on each other


@dataclass(frozen=True)
class Cohort:
    """Models that train side by side. Model i has the units `units[starts[i] :][: sizes[i]]`."""

    units: Indices
    starts: Indices
    sizes: Indices
    sample_rates: NDArray[np.float64]
    noise_multipliers: NDArray[np.float64]
    steps: Indices
    # None is this cohort itself, which a reference would keep alive until the next collection.
    _stacks: dict[tuple[int, int], list[tuple[Indices, "Cohort | None"]]] = field(
        default_factory=dict, init=False, repr=False
    )
    # Some records and these units' rows of them, which sampling keeps between rounds. No draw is in it.
    gathered: list[Any] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(
        cls,
        units: Sequence[Indices] | Indices,
        *,
        sample_rate: ArrayLike,
        noise_multiplier: ArrayLike,
        steps: ArrayLike,
    ) -> Self:
        """`units` has one array of unit numbers for each model; the rest one value or one each."""
        if isinstance(units, np.ndarray):
            flat, sizes = units.reshape(-1), np.full(len(units), units.shape[1])
        else:
            flat, sizes = np.concatenate(units), np.array([len(own) for own in units])
        return cls(
            flat,
            np.cumsum(sizes) - sizes,
            sizes,
            np.full(len(sizes), sample_rate, dtype=float),
            np.full(len(sizes), noise_multiplier, dtype=float),
            np.full(len(sizes), steps, dtype=np.int64),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, models: Indices) -> "Cohort":
        each: tuple[NDArray[Any], ...] = (
            self.starts,
            self.sizes,
            self.sample_rates,
            self.noise_multipliers,
            self.steps,
        )
        return Cohort(self.units, *(values[models] for values in each))

    @cached_property
    def batch_sizes(self) -> NDArray[np.float64]:
        """As expected. The real ones are private."""
        return self.sizes * self.sample_rates

    @cached_property
    def batch_sizes_in_float32(self) -> NDArray[np.float32]:
        return self.batch_sizes.astype(np.float32)

    @cached_property
    def units_a_step(self) -> float:
        return float(self.batch_sizes.sum())

    @cached_property
    def step_range(self) -> tuple[int, int]:
        return int(self.steps.min()), int(self.steps.max())

    @cached_property
    def always_drawn(self) -> bool:
        return bool((self.sample_rates == 1).all())

    @cached_property
    def mostly_drawn(self) -> bool:
        """Whether it is cheaper to compute every record and mask than to gather those drawn."""
        return bool(self.sizes.max() <= 4 + 2 * self.batch_sizes.max())

    @cached_property
    def padded_units(self) -> Indices:
        """A row for each model, filled up with -1."""
        place = np.arange(self.sizes.max())
        units = self.units.take(self.starts[:, None] + place, mode="clip")
        return np.where(place < self.sizes[:, None], units, -1)

    @cached_property
    def alike(self) -> list[tuple[int, float, Indices]]:
        """Each pair of a size and a rate, with the models that have it."""
        each = np.column_stack((self.sizes, self.sample_rates))
        pairs, which = np.unique(each, axis=0, return_inverse=True)
        return [
            (int(size), rate, np.flatnonzero(which == index))
            for index, (size, rate) in enumerate(pairs.tolist())
        ]

    def stacks(self, parameters: int, input_size: int) -> list[tuple[Indices, "Cohort"]]:
        """Groups of models of like cost, the dearest first, each with its models' numbers."""
        if (parameters, input_size) not in self._stacks:
            order = np.argsort(-(self.batch_sizes + 1) * self.steps, kind="stable")
            values = parameters + (self.batch_sizes + 2) * input_size
            values[values <= _TINY_MODEL_VALUES] = 1
            stacks = self._stacks[parameters, input_size] = []
            while len(order):
                models, order = np.split(
                    order, [max(int(_STACK_VALUES / values[order[:64]].max()), 1)]
                )
                stacks.append((models, self[models]))
            if len(stacks) == 1 and (np.diff(stacks[0][0]) == 1).all():
                stacks[0] = stacks[0][0], None
        return [(models, own or self) for models, own in self._stacks[parameters, input_size]]
