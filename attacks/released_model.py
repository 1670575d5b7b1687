"""Membership attacks on the final model alone."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fldp_audit.attacks.protocol import Knowledge, MembershipAttack
from fldp_audit.attacks.views import View
from fldp_audit.common.arrays import Floats

_MODELS_AT_ONCE = 8
_VARIANCE_PRIOR = 16  # shadow models' worth of trust in the variance pooled over all candidates


def confidence(weights: Tensor, knowledge: Knowledge) -> Floats:
    """(models, candidates), for one vector of weights or a matrix of them."""

    def compute() -> Floats:
        groups = torch.atleast_2d(weights).split(_MODELS_AT_ONCE)
        return np.concatenate([knowledge.signal(group) for group in groups])

    return knowledge.remember("confidence", weights, compute)


def masked_mean(values: Floats, mask: np.ndarray) -> Floats:
    return np.asarray((values * mask).sum(axis=0) / np.maximum(mask.sum(axis=0), 1))


def _spread(residuals: Floats, freedom: np.ndarray | int) -> Floats:
    """Each candidate's deviation, drawn towards the common one while shadows are few."""
    own = (residuals**2).sum(axis=0)
    pooled = own.sum() / max(np.sum(freedom * np.ones_like(own)), 1)
    return np.asarray(
        np.sqrt((own + _VARIANCE_PRIOR * pooled) / (freedom + _VARIANCE_PRIOR)) + 1e-9
    )


class LossThreshold(MembershipAttack):
    """A member's loss is lower (Yeom et al. 2018)."""

    name, observers = "loss", ("public",)

    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        return np.asarray(confidence(view.final, knowledge)[0])


class OnlineLira(MembershipAttack):
    """The likelihood ratio between shadows with and without the candidate (Carlini et al. 2022)."""

    name, observers, shadows_needed = "lira", ("public",), 4

    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        shadow, included = (
            confidence(knowledge.shadows.final, knowledge),
            knowledge.shadows.included,
        )
        within, without = masked_mean(shadow, included), masked_mean(shadow, ~included)
        spread = _spread(shadow - np.where(included, within, without), len(shadow) - 2)
        target = confidence(view.final, knowledge)[0]
        return np.asarray(((target - without) ** 2 - (target - within) ** 2) / (2 * spread**2))


class OfflineLira(MembershipAttack):
    """How unusual the confidence is among shadows without the candidate (Carlini et al. 2022)."""

    name, observers, shadows_needed = "lira-offline", ("public",), 4

    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        shadow, left_out = (
            confidence(knowledge.shadows.final, knowledge),
            ~knowledge.shadows.included,
        )
        without = masked_mean(shadow, left_out)
        spread = _spread((shadow - without) * left_out, left_out.sum(axis=0) - 1)
        return np.asarray((confidence(view.final, knowledge)[0] - without) / spread)


class Rmia(MembershipAttack):
    """The candidate's probability over its mean in the shadows (Zarifzadeh, Liu and Shokri 2024).

    The paper's score counts the population records whose ratio is smaller. That count rises with
    the ratio, so the ratio itself has the same ROC curve, without the ties.
    """

    name, observers, shadows_needed = "rmia", ("public",), 2

    def scores(self, view: View, knowledge: Knowledge) -> Floats:
        expected = special.expit(confidence(knowledge.shadows.final, knowledge)).mean(axis=0)
        return np.asarray(
            special.log_expit(confidence(view.final, knowledge)[0]) - np.log(expected + 1e-300)
        )
