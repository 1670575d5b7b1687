"""The steps of training that a call took, as the model saw them."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.directions import TINY
from fldp_audit.verification.sent import NOT_FINITE

_MOST_TRACED = 20_000_000  # weights, over all steps of a round
_MOST_RESTARTS = 3  # more returns to the first weights are part of each step, which is then unclear
_ROUND_OFF = 1e-6
_AS_SENT = 0.98  # a cosine; rounding and scaling keep it, and more noise does not


def flat_weights(module: nn.Module) -> Tensor:
    parts = [each.detach().flatten() for each in module.parameters()]
    return torch.cat(parts) if parts else torch.zeros(0)


@dataclass
class _Chain:
    """Each set of weights at which one module's gradients were taken, and the records passed in there."""

    module: nn.Module
    weights: list[Tensor] = field(default_factory=list)
    records: list[list[Tensor]] = field(default_factory=list)


@dataclass
class Trace:
    chains: list[_Chain] = field(default_factory=list)
    inputs: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # a pass's numbers and rows
    is_complete: bool = True

    def _continued(self, module: nn.Module, weights: Tensor) -> _Chain | None:
        chain = next((each for each in reversed(self.chains) if each.module is module), None)
        restarts = chain and len(chain.weights) > 1 and weights.equal(chain.weights[0])
        return None if restarts else chain

    def step_at(self, module: nn.Module, weights: Tensor) -> int:
        chain = self._continued(module, weights)
        return len(chain.weights) - weights.equal(chain.weights[-1]) if chain else 0

    def note(self, module: nn.Module, weights: Tensor, numbers: Tensor) -> None:
        if not (chain := self._continued(module, weights)):
            self.chains.append(chain := _Chain(module))
        if not (chain.weights and weights.equal(chain.weights[-1])):
            chain.weights.append(weights)
            chain.records.append([])
        chain.records[-1].append(numbers)

    def _path(self, chain: _Chain, start: Floats, update: Floats) -> Floats:
        """The chain's changes from the start, and at last where it ended."""
        end = flat_weights(chain.module)
        visited = torch.stack([*chain.weights, end]).cpu().double()
        path = visited.nan_to_num(0, NOT_FINITE, -NOT_FINITE).numpy() - start
        if len(self.chains) == 1 and end.equal(chain.weights[0]):  # the steps were taken on a copy
            path[-1] = update
        elif chain is not self._continued(chain.module, end):
            path = path[:-1]
        return np.asarray(path)

    def steps_to(self, update: Floats, start: Floats) -> tuple[Floats, list[Indices]] | None:
        """The steps that lead to what was sent, with their distinct records. Other training is left out."""
        size = sum(len(each.weights) for each in self.chains) * len(start)
        restarts = max(Counter(id(each.module) for each in self.chains).values(), default=0)
        if not (self.is_complete and 0 < size <= _MOST_TRACED and restarts <= _MOST_RESTARTS):
            return None
        found, best = None, _AS_SENT
        for chain in self.chains:
            path = self._path(chain, start, update)
            lengths = np.linalg.norm(path, axis=1) * np.linalg.norm(update)
            cosines = np.abs(path @ update) / (lengths + TINY)
            # Steps that all point one way have the same cosine, and then the nearest point counts.
            distances = np.linalg.norm(path - update, axis=1)
            last = int(np.where(cosines >= cosines.max() - _ROUND_OFF, distances, np.inf).argmin())
            if last and cosines[last] > best:
                batches = [np.unique(torch.cat(each).numpy()) for each in chain.records[:last]]
                found, best = (np.diff(path[: last + 1], axis=0), batches), cosines[last]
        return found

    def rows_seen(self) -> dict[int, Tensor]:
        """Each record as it reached the model, by its number."""
        return {
            int(number): row
            for numbers, rows in self.inputs
            for number, row in zip(numbers, rows, strict=True)
        }
