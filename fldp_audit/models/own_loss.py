"""A user's loss, applied to each record alone."""

import math
from collections.abc import Callable
from pathlib import PurePath

import torch
from torch import Tensor

from fldp_audit.common.errors import Refusal
from fldp_audit.common.user_code import load_function
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.engine.lockstep import Lockstep
from fldp_audit.engine.obstacles import in_groups
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.rules import RULES
from fldp_audit.schema import Task

Loss = Callable[[Tensor, Tensor], Tensor]

_FEWEST_PROBES = 7


def loss_name(loss: object) -> str | None:
    if loss is None:
        return None
    return PurePath(loss).name if isinstance(loss, str) else "a loss from Python"


class OwnLoss:
    """Guarantee: the function only ever sees one record, so no record's gradient depends on another's.

    Assumes that it passes nothing on by other means, such as a global variable.
    """

    def __init__(self, function: str | Loss, task: Task, *, has_one_logit: bool = False) -> None:
        self._function = load_function(function) if isinstance(function, str) else function
        self._task, self._has_one_logit = task, has_one_logit
        self._vet()

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._has_one_logit:  # the loss gets what the model gave
            outputs = outputs[:, 1:]
        return self._function(outputs, self._task.for_own_loss(labels))

    def _gradient(self, output: Tensor, label: Tensor) -> Tensor:
        gradient: Tensor = torch.func.grad(lambda own: self.losses(own[None], label[None])[0])(
            output
        )
        return gradient

    def _gradient_or_nan(self, output: Tensor, label: Tensor) -> Tensor:
        """Stopping would reveal the record, so one on which the loss fails counts for nothing."""
        try:
            return self._gradient(output, label)
        except Exception:
            return torch.full_like(output, math.nan)

    @torch.enable_grad()
    def _in_lockstep(self, outputs: Tensor, labels: Tensor) -> Tensor:
        step, own = Lockstep(len(labels), RULES, SecureRandom()), outputs.requires_grad_()
        given = [step.stand_in(each[:, None].clone()) for each in (own, labels)]
        with step:
            losses = self.losses(*given)
        if step.obstacle:
            raise step.obstacle
        return torch.autograd.grad(step.values(losses)[:, 0].sum(), own)[0]

    def output_gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Guarantee: the way in which a record's gradient is computed depends on that record alone."""
        rows, labels = outputs.detach().reshape(-1, outputs.shape[-1]), labels.reshape(-1)
        with torch.inference_mode(False):
            gradients, places = torch.empty_like(rows), torch.arange(len(rows), device=rows.device)
            for group, own in in_groups(places, lambda at: self._in_lockstep(rows[at], labels[at])):
                if isinstance(own, Exception):
                    # A loss may write to its input.
                    alone = (map(torch.clone, each[group]) for each in (rows, labels))
                    own = torch.stack(list(map(self._gradient_or_nan, *alone)))
                gradients[group] = own
        return gradients.view(outputs.shape)

    def _vet(self) -> None:
        """On made-up records, to catch mistakes."""
        count = max(self._task.outputs + 1, _FEWEST_PROBES)
        labels = self._task.made_up_labels(torch.arange(count))
        with torch_seeded(0):
            outputs = torch.randn(count, self._task.outputs)
            try:
                together, again = (self.losses(outputs.clone(), labels.clone()) for _ in range(2))
                if not isinstance(together, Tensor) or together.shape != (count,):
                    raise Refusal(
                        f"For the outputs of {count} records, the loss must return one value for"
                        f" each record, not {tuple(getattr(together, 'shape', ()))}. Use"
                        ' reduction="none", and outputs[:, 0] where there is one output.'
                    )
                alone = torch.cat(list(map(self.losses, outputs.split(1), labels.split(1))))
                gradients = torch.stack(list(map(self._gradient, outputs, labels)))
            except Refusal:
                raise
            except Exception as failure:
                raise Refusal(
                    f"The loss fails on made-up records: {type(failure).__name__}: {failure}"
                ) from failure
        if not together.allclose(again, equal_nan=True):
            raise Refusal(
                "The loss gives different values for the same records. It must not be random."
            )
        if not together.allclose(alone, 1e-4, 1e-6, equal_nan=True):
            raise Refusal(
                "One record's loss depends on the others, as in Cox's likelihood or a ranking loss."
                " Clipping cannot bound its influence then. Use a loss of each record alone."
            )
        if not gradients.nan_to_num(0).any():
            raise Refusal("The loss has no gradient with respect to the model's outputs.")
