"""What an attack needs of a model. The engine's `Trainer` has it, and so does a model from elsewhere."""

from typing import Protocol

from torch import Tensor, nn

from fldp_audit.engine.backend import OutputGradient
from fldp_audit.engine.layout import Layout


class Predictor(Protocol):
    @property
    def model(self) -> nn.Module: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def output_gradient(self) -> OutputGradient: ...

    def predict(self, weights: Tensor, features: Tensor) -> Tensor:
        """The outputs (models, records, outputs) of each row of `weights` on the same records."""
