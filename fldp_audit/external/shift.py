"""Whether the two tables can be told apart without the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import Ridge

from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.common.arrays import Floats, Mask
from fldp_audit.external.tables import Columns, as_codes, is_number
from fldp_audit.findings.base import Interval

FALSE_ALARM_RATE = 0.01  # half for the classifier, and half for the columns
_SHUFFLES = 999
_MOST_CATEGORIES = 20
_MOST_INPUTS = 1024  # of a wider record, the classifier gets an even selection
_TREES, _LEAF = 40, 5


@dataclass(frozen=True)
class Shift:
    """`auc` is that of a classifier which saw the rows and never the model."""

    tables_differ: bool
    p_value: float
    auc: float
    auc_interval: Interval
    columns: list[str]  # that differ on their own
    false_alarm_rate: float = FALSE_ALARM_RATE


def _p_values(marks: Floats, is_member: Mask, random: np.random.Generator) -> Floats:
    """For each column of `marks`, how often a shuffle of the tables parts any column as far."""
    standard = ((marks - marks.mean(axis=0)) / (marks.std(axis=0) + 1e-30)).astype(np.float32)
    shuffled = random.permuted(np.tile(is_member, (_SHUFFLES, 1)), axis=1)
    gaps = np.abs(np.vstack((is_member, shuffled)).astype(np.float32) @ standard)
    # Round-off must not break a tie in the tables' disfavour.
    as_far = gaps[1:].max(axis=1)[:, None] >= gaps[0] * (1 - 1e-4) - 1e-3
    return np.asarray((1 + as_far.sum(axis=0)) / (1 + _SHUFFLES))


def _marks(values: np.ndarray) -> Iterator[np.ndarray]:
    """A number's rank and its distance from the middle, or which common category a row has."""
    codes = as_codes(values)[0]
    if is_number(values):
        ranks = stats.rankdata(codes)
        yield from (ranks, np.abs(ranks - ranks.mean()), np.isnan(values))
    else:
        commonest = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_CATEGORIES]
        yield from (codes == each for each in commonest)


def _blind_scores(rows: Floats, is_member: Mask, taught: int, seed: int) -> Floats:
    """(other rows, 2): by a linear model and by trees, which learn from the first `taught` rows."""
    rows = (rows - rows.mean(axis=0)) / (rows.std(axis=0) + 1e-30)
    lesson, rest = (rows[:taught], is_member[:taught]), rows[taught:]
    linear = Ridge(alpha=taught, solver="lsqr").fit(*lesson).predict(rest)
    trees = ExtraTreesClassifier(_TREES, min_samples_leaf=_LEAF, random_state=seed).fit(*lesson)
    return np.column_stack((linear, trees.predict_proba(rest)[:, -1]))


def shift_of(
    inputs: np.ndarray,
    columns: Columns,
    beside: Columns,
    is_member: Mask,
    random: np.random.Generator,
) -> Shift:
    """Two permutation tests: of a classifier on rows that it has not seen, and of each column.

    The classifier gets the `inputs`, which were made from the `columns`, and what is `beside` them.

    Guarantee: if the rows are exchangeable between the tables, as after a random split, `tables_differ`
    is true with a chance of at most `FALSE_ALARM_RATE`. Several rows of one person are not exchangeable.
    """
    named = [(name, e) for name, values in (columns | beside).items() for e in _marks(values)]
    by_column = _p_values(np.column_stack([mark for _, mark in named]), is_member, random)
    halves = [
        np.array_split(random.permutation(np.flatnonzero(e)), 2) for e in (is_member, ~is_member)
    ]
    taught, tried = map(np.concatenate, zip(*halves, strict=True))
    spread = inputs[:, :: math.ceil(inputs.shape[1] / _MOST_INPUTS)].astype(float)
    rows = np.column_stack([spread, *(e for values in beside.values() for e in _marks(values))])
    order, truth = np.concatenate((taught, tried)), is_member[tried]
    scores = _blind_scores(rows[order], is_member[order], len(taught), int(random.integers(2**31)))
    ranks = stats.rankdata(scores, axis=0)
    ranks = np.column_stack((ranks, ranks.sum(axis=1)))
    by_classifier = _p_values(ranks, truth, random)
    p_value = min(2 * float(min(by_column.min(), by_classifier.min())), 1.0)
    differing = [
        named[at][0] for at in np.argsort(by_column) if 2 * by_column[at] <= FALSE_ALARM_RATE
    ]
    both = Scores.of(ranks[truth, -1], ranks[~truth, -1])
    return Shift(
        p_value <= FALSE_ALARM_RATE,
        p_value,
        both.auc,
        both.auc_interval(),
        list(dict.fromkeys(differing)),
    )
