"""A server's aggregation, `function(updates, sizes)`, as the subject of an audit."""

import numpy as np
import torch

from fldp_audit.accountants import limits
from fldp_audit.common.errors import Refusal
from fldp_audit.verification import probe
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.sent import RETURNED, values_of
from fldp_audit.verification.subject import Call, Function, Run, Subject

MAX_CLIENTS = 10_000
_USUAL_SIZE = 100


class Aggregator(Subject):
    """A client's update is its canary's gradient. The row counts are public."""

    def __init__(self, function: Function, rounds: int, clients: int) -> None:
        super().__init__(function, rounds)
        limits.check_count("number of clients", clients, 1, MAX_CLIENTS)
        self.units = int(clients)
        self.families = [probe.SPREAD, probe.SINGLE_WEIGHTS]
        self.names = [("the update", probe.SIZE)]
        self.description = f"made-up updates of {probe.SIZE:,} weights from {clients:,} clients"

    def uneven_sizes(self) -> dict[str, list[int]]:
        """Row counts that set the first client apart."""
        others = [_USUAL_SIZE] * (self.units - 1)
        return {
            "has half the rows": [max(sum(others), 2 * _USUAL_SIZE), *others],
            "has one row": [1, *others],
        }

    def _call(self, run: Run, deal: Deal) -> Call:
        background = (
            probe.gradients(deal.background) if deal.background else torch.zeros(1, probe.SIZE)
        )
        table = torch.cat((probe.gradients(deal.aims), background))
        updates = list(table[torch.from_numpy(deal.slots(self.units))])
        sizes = list(run.sizes or [_USUAL_SIZE] * self.units)
        values = values_of(self.invoke(run, updates, sizes), RETURNED)
        released = {name: each.ravel() for name, each in values.items() if each.size == probe.SIZE}
        self.weight_names = set(released)
        if not released:
            raise Refusal(
                f"The aggregator was given updates of {probe.SIZE:,} values, and must return a tensor"
                " of that size."
            )
        return Call(np.array([*released.values()]), values)
