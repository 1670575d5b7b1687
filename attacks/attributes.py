"""Attribute inference: each value is tried in a row whose other columns are known."""

import numpy as np
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from fldp_audit.attacks.protocol import Knowledge
from fldp_audit.attacks.updates import alignment
from fldp_audit.attacks.views import PublicView, View
from fldp_audit.common.arrays import Floats, Indices, Mask

_FOLDS, _LESSONS = 4, 8
_LEAST_CHANCE = 1e-4


def _folds(rows: int) -> list[Mask]:
    return [np.arange(rows) % _FOLDS == fold for fold in range(_FOLDS)]


def prior(known: Floats, truth: Indices, values: int) -> Floats:
    """(rows, values): the log chance of each value from the `known` columns, as learned from other rows."""
    known = (known - known.mean(axis=0)) / (known.std(axis=0).mean() + 1e-12)
    chances = np.zeros((len(truth), values))
    for own in _folds(len(truth)):
        others = ~own & (truth >= 0)
        if len(seen := np.unique(truth[others])) > 1 and known.shape[1]:
            model = LogisticRegression(C=1.0, max_iter=1000, tol=1e-3).fit(
                known[others], truth[others]
            )
            chances[np.ix_(own, seen)] = model.predict_proba(known[own])
        else:
            chances[np.ix_(own, seen)] = 1
    return np.log(chances + _LEAST_CHANCE)


def signals(view: View, variants: Knowledge) -> Floats:
    """(variants, signals): how well the final model fits each, and how much of it is in the updates."""
    outputs = variants.trainer.predict(view.final[None], variants.features)[0]
    found = [
        variants.signal(view.final[None])[0],
        variants.task.losses(outputs, variants.labels).numpy(force=True),
    ]
    if not isinstance(view, PublicView) and view.rounds:
        seen, each = alignment(view, variants), np.arange(len(variants.sites))
        own = 0 * each if seen.senders is None else np.searchsorted(seen.senders, variants.sites)
        own = np.minimum(own, len(seen.z) - 1)
        z, strength = seen.z[own, each], seen.strength[own, each]
        found += [z, z * strength, strength**2, np.log(strength + 1e-30)]
    return np.asarray(np.nan_to_num(np.column_stack(found), posinf=0, neginf=0))


def _weights(evidence: Floats, truth: Indices) -> Floats:
    """Of a conditional logit, which shrinks towards the prior alone."""
    start, rows = np.eye(evidence.shape[2])[0], np.arange(len(truth))

    def loss(weights: Floats) -> tuple[float, Floats]:
        logs = special.log_softmax(evidence @ weights, axis=1)
        slope = np.einsum("rv,rvs->s", np.exp(logs), evidence) - evidence[rows, truth].sum(axis=0)
        return np.square(weights - start).sum() - logs[rows, truth].sum(), slope + 2 * (
            weights - start
        )

    return np.asarray(optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x)


def guesses(log_prior: Floats, seen: Floats, truth: Indices, is_member: Mask) -> Indices:
    """A value for each row, from its `seen` signals (rows, values, signals).

    The first rows only teach, and get -1.
    The signals are weighed on earlier members alone. Rows that taught each other would be lucky together.
    """
    seen = seen - seen.mean(axis=1, keepdims=True)
    evidence = np.dstack((log_prior, seen / (seen.std(axis=(0, 1)) + 1e-30)))
    found = np.full(len(truth), -1)
    for own in np.array_split(np.arange(len(truth)), min(_LESSONS, len(truth)))[1:]:
        known = np.flatnonzero((is_member & (truth >= 0))[: own[0]])
        found[own] = (evidence[own] @ _weights(evidence[known], truth[known])).argmax(axis=1)
    return found
