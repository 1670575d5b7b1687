"""What the plan's numbers mean, worked out again without the plan's own methods."""

from collections.abc import Sequence

import numpy as np

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.privacy.plan import Plan


class Terms:
    """Each array has a value for each client. `watched` are those whose training the witness sees."""

    def __init__(self, plan: Plan, watched: Sequence[int], *, sees_server: bool) -> None:
        self.watched, self.sees_server = list(watched), sees_server
        self.is_watched = np.isin(plan.everyone, self.watched)
        self.plan, mechanism = plan, plan.mechanism
        self.clip_norm = mechanism.clip_norm or 0.0  # of the round that is running
        self.clip_norms = np.full(plan.rounds, self.clip_norm)
        self.units, self.rates, self.steps, self.noise_multipliers = (
            np.array([getattr(client, name) for client in plan.clients])
            for name in ("units", "sample_rate", "steps", "noise_multiplier")
        )
        self.momentum = mechanism.momentum if mechanism.clips_each_record else 0.0
        self.is_plain = not (
            mechanism.clips_each_record and (mechanism.fedprox or mechanism.optimizer == "adam")
        )
        # How a step's noisy sum enters the release, which weighs each update by its client's units.
        self.scales = (
            -mechanism.learning_rate / self.rates
            if mechanism.clips_each_record
            else 1.0 * self.units
        )
        # In clip norms.
        self.server_noise = plan.server_noise_multiplier * np.abs(self.scales).max()

    def coefficients(self, clients: Indices, steps: Indices) -> Floats:
        left = self.steps[clients] - steps
        return np.asarray(self.scales[clients] * (1 - self.momentum**left) / (1 - self.momentum))

    def honest_clients(self, taking_part: int) -> int:
        """How many clients' noise the guarantee may count on."""
        trust = self.plan.trust
        if trust.type == "distributed":
            return taking_part - trust.colluders - trust.dropouts
        return 0 if trust.type == "central" else 1
