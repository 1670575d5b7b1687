"""Per-record gradients of any model from one backward pass, with its code run in `Lockstep`."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from fldp_audit.engine import record_gradients
from fldp_audit.engine.backend import OutputGradient
from fldp_audit.engine.generators import host_positions, seeding_undone
from fldp_audit.engine.layout import from_storage_order, in_storage_order
from fldp_audit.engine.lockstep import Lockstep
from fldp_audit.engine.obstacles import Unbatchable
from fldp_audit.engine.one_model import OneModelBackend, RecordByRecord
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import Explicit, Part, RecordGradients
from fldp_audit.engine.rules import RULES

# The layers' outputs in one chunk: those that stay near the cache, and the most that memory should hold.
_CACHED_ACTIVATIONS, _MOST_ACTIVATIONS = 3 << 21, 1 << 26
_CHUNK_STEP, _LONGEST_CHUNK = 16, 2048
_WORTH_A_PASS = 64  # records, below which a pass costs more than leaving the cache does
MAY_PAD = "_fldp_audit_may_pad"  # an attribute of a vetted model
DRAWS_ON_HOST = "it draws random numbers from Python or NumPy. Draw them from torch"


def _chunk_for(activations: float, device: torch.device) -> int:
    """For records that each have that many."""
    most = max(int(_MOST_ACTIVATIONS / activations), 1)
    cached = max(int(_CACHED_ACTIVATIONS / activations) // _CHUNK_STEP, 1) * _CHUNK_STEP
    cached = max(cached, min(2 * cached, _WORTH_A_PASS))
    return min(cached if device.type == "cpu" else most, most, _LONGEST_CHUNK)


class Batched(OneModelBackend):
    def __init__(self, model: nn.Module, output_gradient: OutputGradient) -> None:
        super().__init__(model, output_gradient)
        self._spans = {id(p): self.layout.spans[name] for name, p in self.parameters.items()}
        self._random, self._may_branch, self.has_padded = SecureRandom(), True, False
        self._views: tuple[int, dict[str, Tensor]] = 0, {}

    @cached_property
    def fallback(self) -> OneModelBackend | None:
        slow = RecordByRecord(self.model, self.output_gradient)
        for parameter in slow.parameters.values():  # the model may rely on torch's own layout
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return slow

    def use(self, weights: Tensor) -> None:
        if self._views[0] != weights.data_ptr():
            self._views = weights.data_ptr(), self.layout.views(weights)
        for name, view in self._views[1].items():
            self.parameters[name].data = view

    def _pass(self, features: Tensor) -> tuple[Tensor, Lockstep]:
        state = self.state
        step = Lockstep(len(features), RULES, self._random, state.refuse_write)
        step.may_pad = getattr(self.model, MAY_PAD, True)
        inputs = step.stand_in(features.unsqueeze(1))
        generators = host_positions() if self._may_branch else None
        try:
            with seeding_undone(), step:
                returned = self.model(inputs)
        finally:
            state.restore_containers()
            if step.has_told_python or step.has_written:
                state.restore_values()
            if step.obstacle:
                raise step.obstacle
        if generators and generators != host_positions():
            raise Unbatchable(DRAWS_ON_HOST)
        self._may_branch = step.has_told_python  # code that learns no value always does the same
        self.has_padded |= step.has_padded
        outputs = step.values(returned)
        self._require_one_row(outputs.shape[1:])
        self.chunk = _chunk_for(step.activations / step.records + 1, features.device)
        return outputs[:, 0], step

    def forward(self, features: Tensor) -> Tensor:
        return self._pass(features)[0]

    @torch.enable_grad()
    def gradients(self, features: Tensor, labels: Tensor) -> list[Part]:
        outputs, step = self._pass(features)
        if not (outputs.requires_grad and step.uses):
            return []
        seeds = self.output_gradient(outputs.detach(), labels)
        # Asking only for the calls' outputs keeps autograd from computing any weight's gradient.
        edges = [use.output for use in step.uses]
        backward = torch.autograd.grad(outputs, edges, seeds, allow_unused=True)
        uses: dict[Tensor, list[RecordGradients]] = {}
        with torch.no_grad():
            for use, gradient in zip(step.uses, backward, strict=True):
                for weight, own in () if gradient is None else use.gradients(gradient):
                    uses.setdefault(weight, []).append(own)
            for parameter, own in list(self._pulled_back(uses)):
                uses.setdefault(parameter, []).append(own)
            return [
                Part(self._spans[id(weight)], record_gradients.combined(own))
                for weight, own in uses.items()
                if id(weight) in self._spans
            ]

    def _pulled_back(
        self, uses: dict[Tensor, list[RecordGradients]]
    ) -> Iterator[tuple[Tensor, RecordGradients]]:
        """From weights that were computed, as by weight normalisation, to the parameters behind them."""
        computed = [weight for weight in uses if not weight.is_leaf]
        if not computed:
            return
        seeds = [
            from_storage_order(record_gradients.combined(uses[each]).written_out(), each.shape)
            for each in computed
        ]
        parameters = list(self.parameters.values())
        found = torch.autograd.grad(
            computed, parameters, seeds, allow_unused=True, is_grads_batched=True
        )
        for parameter, gradient in zip(parameters, found, strict=True):
            if gradient is not None:
                yield parameter, Explicit(in_storage_order(gradient, leading=1))
