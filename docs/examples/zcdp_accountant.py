"""An accountant of one's own: zero-concentrated DP (Bun and Steinke 2016), without amplification."""

import math

from fldp_audit.accountants import Accountant, RandomisedResponse


class ZcdpAccountant(Accountant):
    name = "zcdp"

    def bracket(self, events, delta):
        rho = 0.0
        for event in events:
            # Pure ε-DP is ε²/2-zCDP, and Gaussian noise is 1/(2σ²)-zCDP.
            ratio = (
                event.epsilon
                if isinstance(event, RandomisedResponse)
                else 1 / event.noise_multiplier
            )
            rho += event.steps * ratio**2 / 2
        return 0.0, rho + 2 * math.sqrt(rho * math.log(1 / delta))
