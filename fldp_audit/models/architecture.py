"""A run's model, from its public settings alone."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fldp_audit.common.errors import Refusal
from fldp_audit.engine import Trainer
from fldp_audit.engine.layout import Layout
from fldp_audit.models.building import build_model, get_factory
from fldp_audit.schema import Codes, Schema
from fldp_audit.study import ModelOptions


class Architecture:
    """The model's input shape follows from the codes, and its first weights from the seed."""

    def __init__(self, options: ModelOptions, schema: Schema, seed: int) -> None:
        self.options, self.schema, self._seed = options, schema, seed
        self._factory = get_factory(options.model)
        self._trainers: dict[tuple[int, ...], Trainer] = {}

    def build(self, codes: Codes, weights: Tensor | None = None) -> nn.Module:
        """A new model, which no private row has passed through."""
        shape, outputs = self.schema.input_shape(codes), self.schema.task.outputs
        model = build_model(self._factory, shape, outputs, self._seed).to(self.options.device)
        if weights is not None:
            Layout(model).load(model, weights)
        return model

    def _built_alike(self, codes: Codes) -> nn.Module:
        """The released model is built anew, so what is not trained must come out the same."""
        model, other = self.build(codes), self.build(codes).state_dict(keep_vars=True)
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

    def trainer(self, codes: Codes) -> Trainer:
        """The model is vetted once for each input shape, and may be refused."""
        shape, task = self.schema.input_shape(codes), self.schema.task
        if shape not in self._trainers:
            self._trainers[shape] = Trainer(
                self._built_alike(codes),
                shape,
                task.outputs,
                engine=self.options.engine,
                output_gradient=task.output_gradient,
            )
        return self._trainers[shape]

    def initial_weights(self, codes: Codes) -> Tensor:
        trainer = self.trainer(codes)
        return trainer.layout.weights_of(trainer.model)
