"""How well the model fits the tables, which shows whether it was given its rows as in training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fldp_audit.common.arrays import Mask
from fldp_audit.presentation.rounding import percent
from fldp_audit.schema import Classification, Task


@dataclass(frozen=True)
class Fit:
    metric: str
    members: float
    non_members: float
    constant: float  # of the best prediction for the members that ignores their inputs
    is_poor: bool  # on the members, in both the metric and the loss

    def shown(self, value: float) -> str:
        return percent(value) if self.metric == "accuracy" else f"{value:.3g}"


def fit_of(task: Task, outputs: Tensor, labels: Tensor, is_member: Mask) -> Fit:
    ours, theirs = torch.from_numpy(is_member), torch.from_numpy(~is_member)
    losses = task.losses(outputs, labels)
    if isinstance(task, Classification):
        right = (outputs.argmax(dim=1) == labels).double()
        shares = labels[ours].bincount().double() / ours.sum()
        found = float(right[ours].mean()), float(right[theirs].mean()), float(shares.max())
        is_poor = found[0] <= found[2] and losses[ours].mean() >= torch.special.entr(shares).sum()
        return Fit("accuracy", *found, bool(is_poor))
    members, others = (
        float(1 - 2 * losses[side].mean() / labels[side].var(correction=0).clamp(min=1e-30))
        for side in (ours, theirs)
    )
    return Fit("R²", members, others, 0.0, members <= 0)
