"""Which units the clip norm would clip, for adaptive clipping."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.holdings import Holdings
from fldp_audit.engine import Records, Trainer
from fldp_audit.privacy.plan import Plan


def asked_rows(holdings: Holdings, stride: int) -> list[Indices]:
    """For each client, the training rows of every `stride`-th place. No value decides which."""
    members = holdings.split.members
    if holdings.unit == "client":
        return [rows[: len(rows) * (k % stride == 0)] for k, rows in enumerate(members)]
    if holdings.unit == "record":  # in the order of the split, which a secret shuffle may have set
        return [rows[::stride] for rows in members]
    ranks = (np.unique(holdings.place_of[rows], return_inverse=True)[1] for rows in members)
    return [rows[own % stride == 0] for rows, own in zip(members, ranks, strict=True)]


def _update_norms(
    plan: Plan, trainer: Trainer, records: Records, weights: Tensor, rows: Sequence[Indices]
) -> Floats:
    mechanism, norms = plan.mechanism, np.empty(len(rows))
    cohort = mechanism.cohort(rows, plan.clients, np.arange(len(rows)))
    for models, updates in trainer.updates(weights, records, cohort, mechanism.recipe(None)):
        norms[models] = updates.norm(dim=1).cpu().numpy()
    return norms


def norms_of(
    plan: Plan,
    holdings: Holdings,
    trainer: Trainer,
    records: Records,
    weights: Tensor,
    rows: Indices,
) -> Floats:
    """For each row, the norm that would be clipped: of its gradient, or of its client's update.

    Guarantee: a row's norm depends on its own unit alone.
    """
    if not len(rows):
        return np.zeros(0)
    if plan.mechanism.clips_each_record:
        features, labels = records.take(torch.from_numpy(rows).to(holdings.device))
        return trainer.gradient_norms(weights, features, labels).cpu().numpy().astype(float)
    clients, client_of = np.unique(holdings.split.client_of[rows], return_inverse=True)
    own = [holdings.split.members[client] for client in clients]
    return _update_norms(plan, trainer, records, weights, own)[client_of]
