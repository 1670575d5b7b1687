"""CanaryFinding where a function seems weakest. It only chooses where canaries go, and proves nothing."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from fldp_audit.attacks.noise_cancelling import cancel_noise
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification.probe import DIRECTIONS, Basis, along, parameter_of

_SURELY = 4.5  # standard deviations
_BY_CHANCE = 3e-8  # for each direction


@dataclass(frozen=True)
class Placement:
    """A canary is `group` of the `records`, all aimed at one of the `directions`."""

    basis: Basis
    records: Indices
    group: int = 1
    directions: Indices = field(default_factory=lambda: np.arange(DIRECTIONS))
    relative_noise: Floats = field(default_factory=lambda: np.ones(DIRECTIONS))
    # For each direction, an empty one whose noise it shares, and by how much.
    partners: tuple[Indices, Floats] | None = None
    most: int = DIRECTIONS // 2  # the other half shows the noise
    opposed: bool = False  # all other records pull against the canary

    @property
    def canaries(self) -> int:
        return min(len(self.records) // self.group, len(self.directions), self.most)

    def read(self, standard: Floats, directions: Indices) -> Floats:
        """The columns for `directions`, in deviations of the noise that is left in them."""
        values = standard[:, directions]
        if self.partners:
            partner, slope = self.partners
            values = values - slope[directions] * standard[:, partner[directions]]
        return np.asarray(values / self.relative_noise[directions])


def _quiet(noise: Floats, basis: Basis, records: Indices) -> Placement | None:
    variance = np.mean(along(basis, noise) ** 2, axis=0)
    quiet = special.chdtr(len(noise), len(noise) * variance) < _BY_CHANCE
    names = parameter_of()
    for name in np.unique(names) if basis == "coordinates" else ():
        own = names == name
        together = (variance[own].mean() - 1) * np.sqrt(own.sum() * len(noise) / 2)
        if together < -_SURELY and quiet[own].mean() < 0.1:
            quiet[own], variance[own] = True, variance[own].mean()
    return (
        Placement(basis, records, 1, np.flatnonzero(quiet), np.sqrt(variance) + 1e-3)
        if quiet.any()
        else None
    )


def _twinned(noise: Floats, records: Indices) -> Placement | None:
    lengths = np.linalg.norm(noise, axis=0) + 1e-300
    correlation = (noise / lengths).T @ (noise / lengths)
    related = correlation**2 > special.betainccinv(
        0.5, (len(noise) - 1) / 2, _BY_CHANCE / DIRECTIONS
    )
    partner, own = related.argmax(axis=1), np.arange(DIRECTIONS)
    directions = np.flatnonzero(
        related[own, partner] & (partner < own) & (partner[partner] == partner)
    )
    if not len(directions):
        return None
    left = np.sqrt(np.maximum(1 - correlation[own, partner] ** 2, 0)) + 1e-3
    return Placement(
        "coordinates",
        records,
        1,
        directions,
        left,
        (partner, correlation[own, partner] * lengths / lengths[partner]),
    )


def weak_directions(blank: Floats, records: Indices) -> Placement | None:
    """Where updates without any gradient have too little noise, or the same as somewhere else."""
    if len(blank) < 4 or not blank.any():
        return None
    # Momentum ties the steps together, which would make chance differences look real.
    noise = cancel_noise(blank, np.ones(DIRECTIONS, bool), blank[:0]).innovations
    noise = noise / (np.sqrt(np.mean(noise**2, axis=1, keepdims=True)) + 1e-300)
    return (
        _twinned(noise, records)
        or _quiet(noise, "coordinates", records)
        or _quiet(noise, "spread", records)
    )


def exposed_records(excess: Floats) -> Indices:
    """The records that stand out most, if any clearly does."""
    return np.flatnonzero(excess > (excess.max() / 2 if excess.max() > _SURELY else np.inf))
