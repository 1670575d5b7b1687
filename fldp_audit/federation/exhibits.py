"""The first rounds in full precision and with the rows that were drawn, to judge reconstructions by."""

from typing import NamedTuple

import numpy as np
import torch

from fldp_audit.common.arrays import Indices
from fldp_audit.engine.observation import Step
from fldp_audit.federation.transcript import MOST_CLIENTS, KeptRound
from fldp_audit.privacy.plan import Plan

_MOST_ROUNDS = 4
_MOST_VALUES = 16 * 2**20
_MOST_DRAWS = 2**18  # in a round


class Exhibit(NamedTuple):
    """`draws` has a column of a client and a row for each row in a batch."""

    kept: KeptRound
    draws: Indices


def exhibited_rounds(plan: Plan, parameters: int) -> list[int]:
    """An untrained model's gradients tell the most."""
    draws = sum(each.units * each.sample_rate * each.steps for each in plan.clients)
    if draws > _MOST_DRAWS:
        return []
    # The models before and after, and the updates.
    vectors = 2 + min(len(plan.clients), MOST_CLIENTS)
    return plan.released_rounds[: min(_MOST_ROUNDS, _MOST_VALUES // (parameters * vectors))]


class BatchLog:
    """Observes the steps of one round. It is as private as the rows."""

    def __init__(self) -> None:
        self._draws: list[Indices] = [np.zeros((2, 0), np.int64)]

    def __call__(self, step: Step) -> None:
        if step.rows is not None and step.shares is not None:
            places, slots = torch.nonzero(step.shares.flatten(1)).T.numpy(force=True)
            rows = step.rows.reshape(len(step.models), -1).numpy(force=True)
            self._draws.append(np.stack((step.models[places], rows[places, slots])))

    @property
    def draws(self) -> Indices:
        return np.unique(np.concatenate(self._draws, axis=1), axis=1)
