"""Where the probe's noise seems weakest. It only chooses where canaries go, and proves nothing."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from fldp_audit.common.arrays import Floats
from fldp_audit.verification.directions import TINY, Directions
from fldp_audit.verification.probe import SINGLE_WEIGHTS, SIZE, SPREAD
from fldp_audit.verification.subject import Subject

_NAME = "weak-directions"
_SURELY = 4.5  # standard deviations
_BY_CHANCE = 3e-8  # for each direction
_CANCELS = "The noise cancels in some directions, so it is repeated across layers or weights."


class Weakness(NamedTuple):
    directions: Directions
    cause: str


def _is_quiet(variance: Floats, draws: int) -> np.ndarray:
    return np.asarray(special.chdtr(draws, draws * variance) < _BY_CHANCE)


def _quiet_weights(noise: Floats, subject: Subject) -> Weakness | None:
    variance = np.mean(noise**2, axis=0)
    quiet = _is_quiet(variance, len(noise))
    names = np.repeat([name for name, _ in subject.names], [size for _, size in subject.names])
    for name, size in subject.names:
        own = names == name
        together = (variance[own].mean() - 1) * np.sqrt(size * len(noise) / 2)
        if together < -_SURELY and quiet[own].mean() < 0.1:
            quiet[own] = True
    if not quiet.any():
        return None
    share = float(np.sqrt(variance[quiet].mean()))
    how = "is missing" if share < 0.05 else f"is about {share:.0%} of the usual"
    cause = (
        f"The noise on {quiet.sum():,} of the probe's weights {how}, in"
        f" {', '.join(np.unique(names[quiet]))}."
    )
    return Weakness(SINGLE_WEIGHTS.only(_NAME, np.flatnonzero(quiet)), cause)


def _quiet_patterns(noise: Floats) -> Weakness | None:
    quiet = np.flatnonzero(_is_quiet(np.mean(SPREAD.read(noise) ** 2, axis=0), len(noise)))
    return Weakness(SPREAD.only(_NAME, quiet), _CANCELS) if len(quiet) else None


def _twins(noise: Floats) -> Weakness | None:
    """Weights whose noise follows from that of an earlier one, which gets no canary."""
    lengths = np.linalg.norm(noise, axis=0) + TINY
    unit = (noise / lengths).astype(np.float32)
    correlation = unit.T @ unit
    related = correlation**2 > special.betainccinv(0.5, (len(noise) - 1) / 2, _BY_CHANCE / SIZE)
    partner, own = related.argmax(axis=1), np.arange(SIZE)
    twins = np.flatnonzero(related[own, partner] & (partner < own) & (partner[partner] == partner))
    if not len(twins):
        return None
    partners = partner[twins]
    slopes = correlation[twins, partners] * lengths[twins] / lengths[partners]
    directions = replace(
        SINGLE_WEIGHTS.only(_NAME, twins),
        read=lambda updates: updates[:, twins] - slopes * updates[:, partners],
    )
    return Weakness(directions, _CANCELS)


def weak_directions(noise: Floats, subject: Subject) -> Weakness | None:
    """`noise` has independent rows of unit size."""
    if not noise.any():
        return None
    return _twins(noise) or _quiet_weights(noise, subject) or _quiet_patterns(noise)
