"""A run's model, from its public settings alone."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fldp_audit.common.errors import Refusal
from fldp_audit.engine import Trainer
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.probes import gives_one_value
from fldp_audit.models.building import build_model, get_factory, load_weights
from fldp_audit.models.built_in import BUILT_IN
from fldp_audit.models.own_loss import OwnLoss
from fldp_audit.schema import Encoding, Schema, Task
from fldp_audit.study import ModelOptions


class Architecture:
    """The model's input shape follows from the encoding, and its first weights from the seed or `start`."""

    def __init__(
        self,
        options: ModelOptions,
        schema: Schema,
        seed: int,
        start: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.options, self.schema, self._seed, self.start = options, schema, seed, start
        self._factory = get_factory(options.model)
        self.loss: OwnLoss | Task = self._own_loss() if options.loss else schema.task
        self._trainers: dict[tuple[object, ...], Trainer] = {}

    def _own_loss(self) -> OwnLoss:
        task, encoding = self.schema.task, self.schema.encoding
        has_one_logit = task.outputs == 2 and gives_one_value(
            self.build(encoding), self.schema.input_shape(encoding)
        )
        return OwnLoss(self.options.loss, task, has_one_logit=has_one_logit)

    def _intercepts(self, encoding: Encoding) -> tuple[float, ...]:
        """Only a built-in model is known to end in a bias."""
        is_built_in = self._factory in BUILT_IN.values()
        return encoding.scaling.intercepts if encoding.scaling and is_built_in else ()

    def build(self, encoding: Encoding, weights: Tensor | None = None) -> nn.Module:
        """A new model, which no private row has passed through."""
        shape, outputs = self.schema.input_shape(encoding), self.schema.task.outputs
        model = build_model(self._factory, shape, outputs, self._seed)
        if self.start is not None:
            load_weights(model, self.start)
        elif intercepts := self._intercepts(encoding):
            list(model.parameters())[-1].data = torch.tensor(intercepts)
        model = model.to(self.options.device)
        if weights is not None:
            Layout(model).load(model, weights)
        return model

    def _built_alike(self, encoding: Encoding) -> nn.Module:
        """The released model is built anew, so what is not trained must come out the same."""
        model, other = self.build(encoding), self.build(encoding).state_dict(keep_vars=True)
        for name, value in model.state_dict(keep_vars=True).items():
            is_fixed = isinstance(value, Tensor) and not value.requires_grad
            if (
                is_fixed
                and not is_lazy(value)
                and not value.allclose(other[name], 0, 0, equal_nan=True)
            ):
                raise Refusal(
                    f"The model's {name!r} is not trained, and differs each time that the model is"
                    " built. Draw it from torch's generator, which is seeded."
                )
        return model

    def trainer(self, encoding: Encoding) -> Trainer:
        """The model is vetted once for each input shape, and may be refused."""
        shape, task = self.schema.input_shape(encoding), self.schema.task
        if (key := (shape, self._intercepts(encoding))) not in self._trainers:
            self._trainers[key] = Trainer(
                self._built_alike(encoding),
                shape,
                task.outputs,
                engine=self.options.engine,
                output_gradient=self.loss.output_gradient,
                made_up_labels=task.made_up_labels,
            )
        return self._trainers[key]

    def initial_weights(self, encoding: Encoding) -> Tensor:
        trainer = self.trainer(encoding)
        return trainer.layout.weights_of(trainer.model)
