"""A client's update, `function(model, dataset, loss_fn)`, as the subject of an audit."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fldp_audit.common.arrays import Floats
from fldp_audit.verification import probe
from fldp_audit.verification.directions import Directions
from fldp_audit.verification.rig import Deal, Rig
from fldp_audit.verification.rows import Rows
from fldp_audit.verification.sent import (
    MODEL,
    RETURNED,
    Values,
    could_hold_weights,
    values_of,
    weights_among,
)
from fldp_audit.verification.subject import Call, Crash, Function, Run, Subject
from fldp_audit.verification.trace import Trace, flat_weights

_MILDLY_EXTREME = 3.0


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [each.shape for each in module.parameters()]


class Client(Subject):
    """Every round starts from the weights of `model`, as a server may choose.

    A function that `builds_its_own` has a model like that one, and is handed the probe to ignore.
    """

    def __init__(
        self,
        function: Function,
        rounds: int,
        rows: Rows,
        model: nn.Module,
        families: list[Directions],
        description: str,
        *,
        builds_its_own: bool = False,
    ) -> None:
        super().__init__(function, rounds)
        self.rows, self.model, self.families = rows, model, families
        self.units, self.description = len(rows), description
        self.is_probe = isinstance(model, probe.Probe)
        self.names = [(name, each.numel()) for name, each in model.named_parameters()]
        self.took_gradients, self._recognised_records, self._trace = False, False, Trace()
        self._builds_its_own, self._needs_new_object = builds_its_own, False
        self._shapes, self._start = _shapes(model), flat_weights(model).double().numpy()

    def obstacle(self, call: Call) -> tuple[str, str] | None:
        if not self.took_gradients:
            return (
                "The function took no gradient of a PyTorch model on the records that it was given.",
                "Train `model` on `dataset` in this process, or give --model for a model that the"
                " function builds.",
            )
        if not self._recognised_records:
            return (
                "The records were changed on their way to the model, so no canary could be placed.",
                "Pass them to the model as they are. Scaling by the records' own statistics is a leak too.",
            )
        return super().obstacle(call)

    def mixes_records(self) -> bool:
        """Whether a record reaches the model changed when others change, as with scaling by their mean."""
        some = np.arange(0, self.units, 4)
        seen = []
        for extreme in some[:0], some[:0], some:
            self.call(Run(), replace(self.blank(), extreme=extreme, extremity=_MILDLY_EXTREME))
            seen.append(self._trace.rows_seen())
        others = (seen[0].keys() & seen[1].keys() & seen[2].keys()) - {*some.tolist(), self.units}
        return any(
            seen[0][e].equal(seen[1][e]) and not seen[0][e].allclose(seen[2][e]) for e in others
        )

    def _reset(self, module: nn.Module) -> None:
        own, starts = ([*each.parameters(), *each.buffers()] for each in (module, self.model))
        for tensor, start in zip(own, starts, strict=False):
            tensor.data.copy_(start.detach())

    def _rig(self, rows: Rows, deal: Deal) -> Rig:
        started: list[nn.Module] = []

        def accepts(module: nn.Module) -> bool:
            if self.is_probe:
                return isinstance(module, probe.GatedLayers)
            if _shapes(module) != self._shapes:
                return False
            if self._builds_its_own and not started:
                started.append(module)
                self._reset(module)
            return True

        return Rig(rows, deal, accepts, is_probe=self.is_probe)

    def _model_of(self, run: Run) -> nn.Module:
        if self._needs_new_object or "model" not in run.given:
            run.given["model"] = (
                probe.Probe() if self._builds_its_own else copy.deepcopy(self.model)
            )
        elif not self._builds_its_own:
            self._reset(run.given["model"])
        model: nn.Module = run.given["model"]
        return model

    def _call(self, run: Run, deal: Deal) -> Call:
        if len(deal.extreme):
            rows = self.rows.with_extremes(deal.extreme, deal.extremity)
            dataset = rows.dataset()
        else:
            rows, dataset = self.rows, run.given.setdefault("dataset", self.rows.dataset())
        model, rig = self._model_of(run), self._rig(rows, deal)
        try:
            with rig.installed():
                returned = self.invoke(run, model, dataset, rows.loss())
        except Crash:
            # Opacus refuses to wrap a model twice, and a deployment gets a new one each round anyway.
            if not run.round or self._needs_new_object:
                raise
            self._needs_new_object = True
            return self._call(run, deal)
        self._trace = trace = rig.trace
        self.took_gradients |= bool(trace.chains) or not trace.is_complete
        self._recognised_records |= any((numbers < self.units).any() for numbers, _ in trace.inputs)
        values, updates = self._sent(returned, model)
        if not (len(updates) and (traced := trace.steps_to(updates[0], self._start))):
            return Call(updates, values)
        steps, batches = traced
        return Call(updates, values, steps, [batch[batch < self.units] for batch in batches])

    def _sent(self, returned: object, model: nn.Module) -> tuple[Values, Floats]:
        values = values_of(returned, RETURNED)
        if not (sets := weights_among(values, self.model)) and not self._builds_its_own:
            self.may_send_other_weights |= could_hold_weights(values, len(self._start))
            values |= values_of(model, MODEL)
            sets = [[f"{MODEL}[{name!r}]" for name, _ in model.named_parameters()]]
        self.weight_names = {name for names in sets for name in names if name}
        updates = [self._update(values, names) for names in sets]
        return values, np.reshape(updates, (-1, len(self._start)))

    def _update(self, values: Values, names: Sequence[str | None]) -> Floats:
        """New weights or their change, whichever was sent. A parameter that is left out stays as it was."""
        sizes = [size for _, size in self.names]
        parts = [
            values[e].ravel() if e else np.full(n, np.nan)
            for e, n in zip(names, sizes, strict=False)
        ]
        if len(sent := np.concatenate(parts)) != len(self._start):
            raise Crash("The function changed the number of the model's weights.")
        change, sent = np.nan_to_num(sent - self._start), np.nan_to_num(sent)
        return np.asarray(change if change @ change <= sent @ sent else sent)
