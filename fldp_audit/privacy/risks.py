"""The most that any attacker can reach, given the chance of succeeding by a guess.

These are the bounds of Hayes et al. (2023) and Kulynych et al. (2025). docs/privacy.md has the proof.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fldp_audit.accountants import SampledGaussian
from fldp_audit.common.arrays import Floats
from fldp_audit.privacy import tuning
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.spending import SWAP, Charge, Spending, covering
from fldp_audit.study import Observer

_MOST_CURVES = 8


def _unlimited(chance: ArrayLike) -> Floats:
    return np.ones(np.shape(chance))


def most_recovered(ledger: Ledger, observer: Observer, chance: ArrayLike) -> Floats:
    """Of singling one unit out, or of reconstructing it. It is 1 where there is no guarantee.

    Guarantee: no attack on what `observer` sees succeeds more often, even with all the other units known.
    Assumes that no guess made without the unit's data succeeds more often than `chance`.
    """
    allowed = ledger.allowed_tpr(observer, chance)
    return _unlimited(chance) if allowed is None else allowed


def most_inferred(ledger: Ledger, observer: Observer, chance: ArrayLike) -> Floats:
    """The same for one value of a known member, from the curve for swapping its data for other data.

    Assumes that `chance` is that of the best guess from all else that the attacker knows of the unit.
    """
    if math.isinf(ledger.worst_guarantee(observer).epsilon):
        return _unlimited(chance)
    seen = ledger.seen_by(observer)
    curves = (
        [tuning.selected_curve(seen.selection, SWAP)]
        if seen.selection
        else [each.curve(SWAP) for each in seen.covering_spendings]
    )
    highest = np.max([curve.tpr(chance) for curve in curves], axis=0)
    return np.asarray(np.minimum(highest + ledger.set_aside + ledger.swap_excess, 1))


def most_recovered_if_drawn(ledger: Ledger, observer: Observer, chance: float) -> float:
    """As `most_recovered`, for a unit that is known to be in the batches of one attacked round.

    Sampling hides nothing in that round, so it is counted once more and at a sample rate of 1.
    """
    if ledger.selection or math.isinf(ledger.worst_guarantee(observer).epsilon):
        return 1.0

    trained = [e for e in ledger.seen_by(observer).spendings if e.only("training").charges]
    # Merging spendings loses their rounds, so the least noise and the most steps stand for all.
    events = [each.with_rounds(1).training_event for each in trained]
    certain = SampledGaussian(
        1.0, min(e.noise_multiplier for e in events), max(e.steps for e in events)
    )
    longer = (
        Spending((*e.charges, Charge("training", certain, 1)))
        for e in covering(trained, _MOST_CURVES)
    )
    highest = max(float(each.curve().tpr(chance)) for each in longer)
    return min(highest + ledger.set_aside, 1.0)
