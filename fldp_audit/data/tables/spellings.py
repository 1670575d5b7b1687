"""Values that are probably one value, spelled in two ways."""

import re
from collections.abc import Iterator

import numpy as np
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist

from fldp_audit.data.dataset import Categories

_MOST_VALUES = 1000
_RARER = 5  # times, for a slip of the hand
# Shorter words, like the A in "Ward A" or the II in "Stage II", differ on purpose.
_SHORTEST_WORD = 4
_LONG = 12  # letters, in which two may slip


def _bare(key: str) -> str:
    """Signs that carry meaning stay, as in A+ and A-, <5 and >5, or 1.5 and 15."""
    return re.sub(r"(?<=\D)[-_ ./'’]+(?=[^\W\d])|[.,;:!*]+$|(?<=[^\W\d])[-_ ]+(?=\d)", "", key)


def _is_slip(rare: str, common: str) -> bool:
    differing = set(rare.split()) ^ set(common.split())
    has_same_digits = re.findall(r"\d+", rare) == re.findall(r"\d+", common)
    if not (has_same_digits and all(re.fullmatch(r"[^\W\d]+", each) for each in differing)):
        return False
    is_near = OSA.distance(rare, common) <= (2 if len(common) >= _LONG else 1)
    return is_near and min(map(len, differing)) >= _SHORTEST_WORD


def near_duplicates(column: Categories) -> Iterator[tuple[int, int]]:
    """Pairs of codes, the rarer first, that differ only in punctuation or by a rare slip."""
    if not 1 < len(column.keys) <= _MOST_VALUES:
        return
    counts = np.bincount(column.codes + 1, minlength=len(column.keys) + 1)[1:]
    bare = [_bare(key) for key in column.keys]
    distances = cdist(bare, bare, scorer=OSA.distance, score_cutoff=2)
    has_letters = np.array([any(map(str.isalpha, key)) for key in bare])
    is_rarer = counts[:, None] * _RARER <= counts
    candidates = np.where(distances == 0, True, is_rarer) & (distances <= 2) & has_letters
    for rare, common in np.argwhere(candidates & (counts[:, None] > 0)).tolist():
        is_first = (counts[rare], rare) < (counts[common], common)
        if is_first and (
            bare[rare] == bare[common] or _is_slip(column.keys[rare], column.keys[common])
        ):
            yield rare, common
