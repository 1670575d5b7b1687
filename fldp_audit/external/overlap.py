"""Rows that occur more than once, within a table or in both."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fldp_audit.common.arrays import Indices, Mask

_BEYOND_CHANCE = 3.0  # times the share of equal pairs within the tables


class Overlap(NamedTuple):
    """Rows are equal if the model cannot tell them apart: they have the same inputs and label."""

    in_both: int  # non-members that equal a member
    is_chance: bool  # they are no more than the repeats within the tables lead one to expect
    outsiders: Indices  # the non-members that count as such
    distinct: Indices  # of those and the members, one row of each kind


def overlap_of(
    inputs: Tensor, labels: Tensor, is_member: Mask, random: np.random.Generator
) -> Overlap:
    """Guarantee: if both tables are independent draws from one source, and the overlap `is_chance`,
    which of equal rows is kept does not depend on its table.
    """
    rows = zip((inputs + 0.0).numpy(), labels.numpy(), strict=True)  # adding 0 turns -0 into 0
    digests = [blake2b(x.tobytes() + y.tobytes(), digest_size=16).digest() for x, y in rows]
    kinds = np.unique(np.array(digests), return_inverse=True)[1]
    ours, theirs = (
        np.bincount(kinds[side], minlength=kinds.max() + 1).astype(float)
        for side in (is_member, ~is_member)
    )
    across = ours @ theirs / (ours.sum() * theirs.sum())
    pairs = max(sum(each.sum() * (each.sum() - 1) for each in (ours, theirs)), 1)
    within = sum(each @ (each - 1) for each in (ours, theirs)) / pairs
    is_chance, is_shared = across <= _BEYOND_CHANCE * within, ~is_member & (ours[kinds] > 0)
    counts = np.ones_like(is_member) if is_chance else ~is_shared
    order = random.permutation(np.flatnonzero(counts))
    distinct = np.sort(order[np.unique(kinds[order], return_index=True)[1]])
    outsiders = np.flatnonzero(counts & ~is_member)
    return Overlap(int(is_shared.sum()), bool(is_chance), outsiders, distinct)
