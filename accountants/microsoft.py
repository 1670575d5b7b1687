"""Microsoft's prv-accountant package (Gopi, Lee and Wutschitz 2021), as an independent check."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import prv_accountant as package
from prv_accountant import privacy_random_variables as variables
from scipy import fft, special

from fldp_audit.accountants.events import (
    Event,
    Gaussian,
    Laplace,
    RandomisedResponse,
    SampledGaussian,
)
from fldp_audit.accountants.protocol import Accountant
from fldp_audit.accountants.prv import PrvAccountant
from fldp_audit.accountants.rdp import RenyiAccountant
from fldp_audit.common.arrays import Floats
from fldp_audit.common.errors import Refusal

_MAX_LOSS = 5000.0  # its exponential must fit a long double
_DELTA_ERROR = 1e-3  # as a share of δ


class _Gaussian(variables.GaussianMechanism):  # type: ignore[misc]
    """The package's own, without the overhead of `scipy.stats` in each of its many calls."""

    def cdf(self, t: Floats) -> Floats:
        return np.asarray(special.ndtr(np.double(t / self.mu - self.mu / 2)))


class _AddedUnit(variables.PrivacyRandomVariable):  # type: ignore[misc]
    """The sampled Gaussian's loss in the direction that the package leaves out."""

    def __init__(self, sample_rate: float, sigma: float) -> None:
        self.sample_rate, self.sigma = sample_rate, sigma

    def cdf(self, t: Floats) -> Floats:
        ratio = np.maximum(1 + np.expm1(-np.asarray(t, dtype=float)) / self.sample_rate, 0)
        return np.asarray(
            special.ndtr(-self.sigma * np.log(ratio) - 0.5 / self.sigma), np.longdouble
        )


def _variable(event: Event, *, adding: bool) -> variables.PrivacyRandomVariable:
    match event:
        case Gaussian():
            return _Gaussian(event.noise_multiplier)
        case SampledGaussian():
            kind = _AddedUnit if adding else variables.PoissonSubsampledGaussianMechanism
            return kind(event.sample_rate, event.noise_multiplier)
        case Laplace():
            return variables.LaplaceMechanism(1 / event.noise_multiplier)
        case RandomisedResponse():
            return variables.PureDPMechanism(event.epsilon)


def _widened(reach: float, mesh: float) -> float:
    """A slightly larger reach, at which the package's grid has a size that is quick to transform."""
    half = fft.next_fast_len(math.ceil(reach / mesh) + 2, real=True)
    return float(half - 1.5) * mesh  # it rounds each end outwards, and adds two points


def _refuse(reason: str) -> Refusal:
    return Refusal(f"prv-microsoft cannot answer here: {reason}. The accountant 'prv' can.")


@dataclass(frozen=True)
class MicrosoftAccountant(Accountant):
    """The package's upper bound, in both directions of adjacency.

    The package does not bound its own round-off, so an answer that falls outside the bracket of
    `prv` is refused.
    """

    accuracy: float = 2e-3
    max_points: int = 1_000_000  # over all distinct events; a few seconds of work
    name = "prv-microsoft"

    def bracket(self, events: Sequence[Event], delta: float) -> tuple[float, float]:
        counts, delta_error = [event.steps for event in events], delta * _DELTA_ERROR
        renyi = RenyiAccountant()
        # The package's own rule for the domain, without its slow search over fixed orders.
        single = (
            renyi.bracket([replace(e, steps=1)], delta_error / 8 / sum(counts)) for e in events
        )
        reach = 3 + max(renyi.bracket(events, delta_error / 4)[1], *(upper for _, upper in single))
        at_least, at_most = PrvAccountant().bracket(events, delta)
        work = 2 * reach * math.sqrt(sum(counts) / 2 * math.log(12 / delta_error))
        error = max(self.accuracy * at_most, 1e-3, work * len(events) / self.max_points)
        if reach > _MAX_LOSS or error > max(0.03 * at_most, 0.01):
            raise _refuse("its grid would be too large")
        if np.finfo(np.longdouble).eps * work / error > delta / 2:
            raise _refuse(f"its round-off would exceed a delta of {delta:g}")

        brackets, reach = [], _widened(reach, mesh=2 * reach * error / work)
        is_sampled = any(isinstance(event, SampledGaussian) for event in events)
        for adding in (False, True) if is_sampled else (False,):
            losses = [_variable(event, adding=adding) for event in events]
            try:
                with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                    composer = package.PRVAccountant(losses, error, delta_error, counts, reach)
                    brackets.append(composer.compute_epsilon(delta, counts))
            except (RuntimeError, ValueError, AssertionError, IndexError) as failure:
                raise _refuse(f"the package failed with {str(failure).rstrip('.')!r}") from failure
        lower, _, upper = np.max(brackets, axis=0)
        if not (max(upper, 0) >= at_least and lower <= at_most):
            raise _refuse(
                f"it puts epsilon between {lower:.6g} and {upper:.6g}, "
                f"and 'prv' between {at_least:.6g} and {at_most:.6g}"
            )
        return lower, upper
