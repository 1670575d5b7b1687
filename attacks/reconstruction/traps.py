"""An active server's traps: units that sort records into bins, as in Fowl et al. (2022).

Each unit of a ladder fires for the records above its rung, and all pass back the same error. So the
difference of two neighbours' gradients is that of the records between their rungs, and a record that is
alone there can be read off. With several ladders, a record that is read from one is taken off the others.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fldp_audit.attacks.reconstruction.algebra import first_layers
from fldp_audit.attacks.reconstruction.domain import Domain
from fldp_audit.attacks.reconstruction.problem import DenseLayer, Guesses, Problem

UNITS = 1024
_MOST_WEIGHTS = 2**23
FEWEST_UNITS = 8
_LADDERS = 4
_QUIET = 1e-7  # the units' outputs, so that they change neither the model's nor the clipping
_FAR = 1e3  # in deviations, beyond any record
_PLAUSIBLE = 0.5
_EMPTY, _SAME = 2e-5, 1e-2  # of the largest unit's gradient, and of a bin's


def added_layer(domain: Domain, outputs: int) -> nn.Module:
    """What is left of a model when a layer is added beside it and the rest is silenced."""
    inputs = domain.sample.shape[1]
    units = max(min(UNITS, _MOST_WEIGHTS // inputs), FEWEST_UNITS)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, units), nn.ReLU(), nn.Linear(units, outputs)
    )


def trappable(problem: Problem) -> tuple[DenseLayer, DenseLayer] | None:
    """The first two dense layers, if only a ReLU is between them."""
    layers, probe = first_layers(problem), problem.domain.sample[:2]
    if len(layers) < 2 or layers[0].module.out_features < FEWEST_UNITS:
        return None
    is_relu = problem.inputs_of(probe)[1][1].equal(layers[0].module(probe).relu())
    return (layers[0], layers[1]) if is_relu else None


@dataclass(frozen=True)
class Traps:
    layer: DenseLayer
    directions: Tensor  # (ladders, inputs)
    rungs: Tensor  # (ladders, rungs), ascending
    weights: Tensor
    silent_weights: Tensor  # with which no unit fires, for the other clients of a sum

    @classmethod
    def set(cls, problem: Problem, first: DenseLayer, second: DenseLayer) -> Self:
        """For about `problem.rows` records. Too many for the units, and only a band of them is aimed at."""
        sample, units = problem.domain.sample, first.module.out_features
        ladders = _LADDERS if 5 * problem.rows <= units else 1
        count, band = units // ladders, min(units / problem.rows, 1)
        directions = normalize(torch.randn(ladders, sample.shape[1]), dim=1)
        spread, middle = torch.std_mean(sample @ directions.T, dim=0, keepdim=True)
        spread = spread.T.clamp(min=1e-6)
        levels = torch.special.ndtri(0.5 + band * (torch.arange(count) / count - 0.5))
        rungs = middle.T + spread * levels.clamp(min=-_FAR)

        weights = problem.weights.clone()
        named, used, gain = problem.layout.views(weights), ladders * count, _QUIET / spread
        assert first.bias
        named[first.name].zero_()[:used] = (gain * directions).repeat_interleave(count, dim=0)
        named[first.bias].fill_(-1)[:used] = -(gain * rungs).flatten()
        # No class may have the mean coefficient, or its records would pass back no error.
        coefficients = torch.arange(1.0, (width := second.module.out_features) + 1)
        coefficients[-1] += width / 4
        named[second.name].copy_(normalize(coefficients, dim=0)[:, None])
        if second.bias and width == 1:
            named[second.bias].fill_(10)
        silent = weights.clone()
        problem.layout.views(silent)[first.bias].fill_(-1)
        return cls(first, directions, rungs, weights, silent)

    def _places(self, contents: Tensor) -> Tensor:
        """The bin on each ladder of what would be one record."""
        records = (contents[:, :-1] / contents[:, -1:]).nan_to_num(0, 0, 0)
        heights = self.directions.double() @ records.T
        return (torch.searchsorted(self.rungs.double(), heights) - 1).clamp(min=0)

    def _peeled(self, bins: Tensor, floor: float) -> Tensor:
        """Takes off the contents that are the same in two ladders, which shows them to be one record's."""
        found, ladders = [bins[0, :0]], torch.arange(len(bins))[:, None]
        is_stuck = len(bins) == 1
        while not is_stuck:
            is_stuck = True
            for own in bins:
                contents = own[own.norm(dim=1) > floor]
                places = self._places(contents)
                misfits = (bins[ladders, places] - contents).norm(dim=2)
                alone = (misfits < _SAME * contents.norm(dim=1)).sum(dim=0) > 1
                if alone.any() and sum(map(len, found)) < bins.shape[1] * len(bins):
                    for ladder, place in zip(bins, places[:, alone], strict=True):
                        ladder.index_add_(0, place, contents[alone], alpha=-1)
                    found.append(contents[alone])
                    is_stuck = False
        return torch.cat(found)

    def read(self, problem: Problem) -> Guesses:
        """From the gradient at `weights`."""
        above = problem.gradient_of(self.layer)[: self.rungs.numel()].double().nan_to_num(0, 0, 0)
        floor, above = _EMPTY * float(above.norm(dim=1).max()), above.view(*self.rungs.shape, -1)
        bins = above - pad(above[:, 1:], (0, 0, 0, 1))
        sure = self._peeled(bins, floor)
        sizes, order = bins[0].norm(dim=1).sort(descending=True)
        room = math.ceil(problem.rows + 3 * math.sqrt(problem.rows)) - len(sure)
        rest = bins[0, order[: max(min(int((sizes > floor).sum()), room), not len(sure))]]
        contents, domain = torch.cat((sure, rest)).float(), problem.domain
        records = (contents[:, :-1] / contents[:, -1:]).nan_to_num(0, 0, 0)
        kept = domain.beyond(records) < (_PLAUSIBLE if domain.fields else math.inf)
        kept[: max(len(sure), not domain.fields)] = True
        # Rows of a table that it did not trap, it guesses from those that it knows.
        missed = max(problem.rows - int(kept.sum()), 0) * bool(len(rest) and domain.fields)
        guessed = domain.sample[
            torch.randperm(max(missed, len(domain.sample)))[:missed] % len(domain.sample)
        ]
        labels = self._labels(problem, pad(contents[kept, -1], (0, missed)))
        return Guesses(domain.snapped(torch.cat((records[kept], guessed))), labels, len(sure))

    def _labels(self, problem: Problem, errors: Tensor) -> Tensor:
        """A record's error depends on its class alone, until clipping scales it."""
        if not problem.classes:
            return problem.likely_labels(len(errors))
        typical = problem.domain.sample.mean(dim=0).expand(problem.classes, -1)
        own = problem.errors_at(self.layer, typical, torch.arange(problem.classes))[:, 0]
        return (errors[:, None] - own).abs().argmin(dim=1)
