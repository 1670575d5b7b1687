"""A client's update, `function(model, dataset, loss_fn)`, as the subject of an audit."""

import copy

import numpy as np
import torch
from torch import nn

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.verification import probe
from fldp_audit.verification.directions import Directions
from fldp_audit.verification.rig import Deal, Rig, Trace, flat_weights
from fldp_audit.verification.rows import Rows
from fldp_audit.verification.sent import Values, values_of, weights_among
from fldp_audit.verification.subject import Call, Crash, Function, Run, Subject

_MOST_TRACED = 20_000_000  # weights, over all steps of a round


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
        self.took_gradients = False
        self._builds_its_own, self._needs_new_object = builds_its_own, False
        self._shapes, self._start = _shapes(model), flat_weights(model).double().numpy()

    def obstacle(self, call: Call) -> tuple[str, str] | None:
        if not self.took_gradients:
            return (
                "The function took no gradient of a PyTorch model on the records that it was given.",
                "Train `model` on `dataset` in this process, or give --model for a model that the"
                " function builds.",
            )
        return super().obstacle(call)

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
        rows = (
            self.rows.with_extremes(deal.extreme, deal.extremity)
            if len(deal.extreme)
            else self.rows
        )
        dataset = (
            run.given.setdefault("dataset", self.rows.dataset())
            if rows is self.rows
            else rows.dataset()
        )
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
        self.took_gradients |= bool(rig.trace.weights) or not rig.trace.is_complete
        values = values_of(returned, "the returned value")
        if not (sets := weights_among(values, self.model)) and not self._builds_its_own:
            values |= values_of(model, "the model")
            sets = [[f"the model[{name!r}]" for name, _ in model.named_parameters()]]
        self.weight_names = {name for names in sets for name in names}
        updates = np.array([self._update(values, names) for names in sets]).reshape(
            -1, len(self._start)
        )
        return Call(updates, values, *self._steps(rig.trace, updates))

    def _update(self, values: Values, names: list[str]) -> Floats:
        """New weights or their change, whichever was sent."""
        sent = np.concatenate([values[name].reshape(-1) for name in names])
        if len(sent) != len(self._start):
            raise Crash("The function changed the number of the model's weights.")
        change = sent - self._start
        return change if change @ change <= sent @ sent else sent

    def _steps(self, trace: Trace, updates: Floats) -> tuple[Floats | None, list[Indices] | None]:
        count = len(trace.weights)
        if not (
            trace.is_complete and len(updates) and 0 < count * len(self._start) <= _MOST_TRACED
        ):
            return None, None
        weights = torch.stack(trace.weights).cpu().double().nan_to_num(0, 1e30, -1e30).numpy()
        steps = np.diff(weights, axis=0, append=self._start + updates[:1])
        batches = [np.unique(torch.cat(each).numpy()) for each in trace.records]
        if count > 1 and np.abs(steps[-1]).max() <= 1e-6 * np.abs(steps[:-1]).max():
            steps, batches = steps[:-1], batches[:-1]  # a gradient that was not applied
        known = [batch[batch < self.units] for batch in batches]
        is_recognised = any(map(len, known)) or not any(map(len, batches))
        return steps, known if is_recognised else None
