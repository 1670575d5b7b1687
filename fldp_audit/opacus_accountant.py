"""Our `prv` for Opacus. After importing this module: `PrivacyEngine(accountant="fldp-prv")`."""

from typing import Any

from opacus.accountants import IAccountant, register_accountant

from fldp_audit.accountants import PrvAccountant, SampledGaussian

NAME = "fldp-prv"


class OpacusAccountant(IAccountant):  # type: ignore[misc]
    """Assumes, as Opacus does, that its batches are Poisson draws at the rate that it reports."""

    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        setting = noise_multiplier, sample_rate
        repeats = self.history and tuple(self.history[-1][:2]) == setting
        earlier = self.history.pop()[2] if repeats else 0
        self.history.append((*setting, earlier + 1))

    def get_epsilon(self, delta: float, **_: Any) -> float:
        events = (SampledGaussian(rate, noise, steps) for noise, rate, steps in self.history)
        return PrvAccountant().epsilon(events, delta).epsilon

    def __len__(self) -> int:
        return sum(steps for *_, steps in self.history)

    @classmethod
    def mechanism(cls) -> str:
        return NAME


register_accountant(NAME, OpacusAccountant, force=True)
