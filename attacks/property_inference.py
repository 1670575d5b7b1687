"""Inferring a group's share of a client's data from its updates."""

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from fldp_audit.common.arrays import Floats

Updates = NDArray[np.float32]  # (clients, rounds, coordinates), as the observer sees them

_PENALTIES = np.geomspace(1e-1, 1e7, 17)


def _standardised(model: BaseEstimator) -> Pipeline:
    return make_pipeline(StandardScaler(), model)


def _summary(updates: Updates) -> Floats:
    """Early and late rounds apart, each averaged so that fresh noise cancels."""
    parts = np.array_split(updates.astype(float), min(updates.shape[1], 2), axis=1)
    return np.concatenate([part.mean(axis=1) for part in parts], axis=1)


class ShareAttack:
    """Meta-classifiers fitted on shadow clients, whose shares the attacker chose."""

    def __init__(self, updates: Updates, shares: Floats, low: float, high: float) -> None:
        self._middle = high / 2
        summary = _summary(updates)
        is_high = shares > (low + high) / 2
        self._low_or_high = _standardised(RidgeClassifierCV(_PENALTIES)).fit(summary, is_high)
        self._share = _standardised(RidgeCV(_PENALTIES)).fit(summary, shares)
        by_round = np.moveaxis(updates.astype(float), 1, 0)
        self._share_by_round = [
            _standardised(RidgeCV(_PENALTIES)).fit(one, shares) for one in by_round
        ]

    def high_scores(self, updates: Updates) -> Floats:
        return np.asarray(self._low_or_high.decision_function(_summary(updates)))

    def shares(self, updates: Updates) -> Floats:
        return np.asarray(self._share.predict(_summary(updates)).clip(0, 1))

    def onsets(self, updates: Updates) -> NDArray[np.intp]:
        """The round, from the second on, in which the share went from none to high."""
        by_round = [
            model.predict(updates[:, index].astype(float))
            for index, model in enumerate(self._share_by_round)
        ]
        from_here_on = np.cumsum(np.array(by_round)[::-1] - self._middle, axis=0)[::-1]
        return np.asarray(1 + from_here_on[1:].argmax(axis=0))
