"""All signals together, weighed by a classifier that is fitted on shadow federations."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from fldp_audit.attacks.protocol import Knowledge, MembershipAttack
from fldp_audit.attacks.released_model import confidence
from fldp_audit.attacks.updates import alignment, at_own_site, loss_change
from fldp_audit.attacks.views import View
from fldp_audit.common.arrays import Floats


def _signals(view: View, knowledge: Knowledge) -> Floats:
    """(signals, candidates)"""
    aligned, changed = alignment(view, knowledge), loss_change(view, knowledge)
    return np.array(
        [
            at_own_site(aligned, knowledge.sites),
            aligned.z.max(axis=0),
            at_own_site(changed, knowledge.sites),
            confidence(view.final, knowledge)[0],
            np.log(aligned.strength.mean(axis=0) + 1e-6),
        ]
    )


class Learned(MembershipAttack):
    name, observers, shadows_needed, shadow_views_needed = "learned", ("server", "client"), 4, 4

    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        shadow = np.array(
            [_signals(each, knowledge) for each in knowledge.shadows.views[view.observer]]
        )
        included = knowledge.shadows.included[: len(shadow)]
        pairs = np.arange(len(shadow)) // 2

        def calibrated(signals: Floats, pair: int | np.integer) -> Floats:
            """Beside each signal, its usual value and its rise with membership, from other shadows.

            Shadows come in pairs with opposite members, so a whole pair is left out at a time.
            """
            others, sign = shadow[pairs != pair], 2.0 * included[pairs != pair, None] - 1
            excess, rise = signals - others.mean(axis=0), (others * sign).mean(axis=0)
            return np.concatenate((signals, excess[:-1], rise[:1], rise[3:4])).T

        examples = np.concatenate(
            [calibrated(signals, pair) for signals, pair in zip(shadow, pairs, strict=True)]
        )
        model = make_pipeline(
            StandardScaler(),
            PolynomialFeatures(2),
            StandardScaler(),
            LogisticRegression(C=0.03, max_iter=1000),
        )
        model.fit(examples, included.reshape(-1))
        target = _signals(view, knowledge)
        return np.asarray(
            np.mean(
                [model.decision_function(calibrated(target, pair)) for pair in np.unique(pairs)],
                axis=0,
            )
        )
