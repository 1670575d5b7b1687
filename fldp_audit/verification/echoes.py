"""Taking off a release what earlier ones predict: reused noise, momentum, or weights that accumulate."""

from collections import deque

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.verification.directions import unit_noise

_RELATED = 0.2  # far beyond chance for hundreds of weights
_LAST_ROUNDS, _REMEMBERED_ROUNDS = 3, 20


class Echoes:
    def __init__(self) -> None:
        self._latest: deque[Floats] = deque(maxlen=_LAST_ROUNDS)
        self._by_round: dict[int, Floats] = {}  # of the last run

    def fresh(self, update: Floats, round: int) -> Floats:
        """What is new in this round's update, in deviations of its noise."""
        update = unit_noise(update)
        earlier = list(self._latest)[-round:] if round else []
        earlier += [self._by_round[round]] if round in self._by_round else []
        self._latest.append(update)
        if round < _REMEMBERED_ROUNDS:
            self._by_round[round] = update
        if not any(abs(each @ update) > _RELATED * len(update) for each in earlier):
            return update
        basis = np.transpose(earlier)
        return unit_noise(update - basis @ np.linalg.lstsq(basis, update, rcond=1e-9)[0])
