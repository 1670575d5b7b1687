"""Removing whatever part of the noise can be predicted.

Directions that carry no canary show the noise alone. If it follows from earlier noise there, as
it does with momentum or a reused seed, it does so in the canaries' directions too.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fldp_audit.common.arrays import Floats

_RELATED = 0.5  # far beyond chance for hundreds of directions
_FLOOR = 1e-4  # of all movement; below it is round-off


class Cleaned(NamedTuple):
    innovations: Floats  # the updates less what the one before predicts; a later call's reference
    standard: Floats  # with all predictable noise removed, in deviations of what is left
    noise_left: float  # as a share of the raw noise, in the median step
    echo: int | None  # the row, of the references and then the innovations, that helped most


def _rms(values: Floats) -> Floats:
    return np.asarray(np.sqrt(np.mean(values**2, axis=-1)))


def cancel_noise(updates: Floats, spare: NDArray[np.bool_], references: Floats) -> Cleaned:
    """`updates` and `references` have a row for each step, and `spare` marks the empty directions."""
    noise = updates[:, spare]
    carried = np.vdot(noise[1:], noise[:-1]) / (np.vdot(noise[:-1], noise[:-1]) + 1e-300)
    innovations = updates.copy()
    innovations[1:] -= carried * updates[:-1]

    earlier = np.concatenate((references, innovations))
    own, others = innovations[:, spare], earlier[:, spare]
    floor = _FLOOR * _rms(updates).max() + 1e-100
    lengths = _rms(others) + floor
    slopes = np.tril(own @ others.T / spare.sum() / lengths**2, len(references) - 1)
    correlation = np.abs(slopes) * lengths / (_rms(own)[:, None] + floor)
    best, steps = correlation.argmax(axis=1), np.arange(len(updates))
    related = correlation[steps, best] > _RELATED
    residual = innovations - (related * slopes[steps, best])[:, None] * earlier[best]

    left = _rms(residual[:, spare]) + floor
    echo = int(np.median(best[related])) if related.any() else None
    return Cleaned(
        innovations, residual / left[:, None], float(np.median(left / (_rms(noise) + floor))), echo
    )
