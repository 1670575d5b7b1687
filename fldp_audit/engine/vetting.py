"""Making a model ready to train, and finding the fastest backend that is exact for it.

It runs on the model's own device and on made-up records, so no outcome depends on private data.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fldp_audit.common.errors import Refusal
from fldp_audit.engine.backend import Backend, OutputGradient
from fldp_audit.engine.batch_norm import hold_statistics
from fldp_audit.engine.batched import DRAWS_ON_HOST, MAY_PAD, Batched
from fldp_audit.engine.copies import copy_of
from fldp_audit.engine.generators import host_positions, host_seeded, secretly_seeded, torch_seeded
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.notices import warn_of_slow_path
from fldp_audit.engine.observation import without_dropout
from fldp_audit.engine.obstacles import Unbatchable
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.opacus_layers import use_torchs_recurrent_layers
from fldp_audit.engine.outputs import OutputRows
from fldp_audit.engine.precision import refuse_coarse_products
from fldp_audit.engine.probes import device_of, give_output_rows, padded, probe_features, tried
from fldp_audit.engine.refusals import refuse_by_behaviour, refuse_by_name, refuse_state, state_of
from fldp_audit.engine.sampling import Batch
from fldp_audit.engine.stacked import Stacked

Engine = Literal["fast", "opacus"]
MadeUpLabels = Callable[[Tensor], Tensor]  # a valid label for each of some whole numbers

_COMMON_LAYERS = """
    Sequential Identity Linear Conv1d Conv2d Conv3d GroupNorm Dropout ReLU LeakyReLU ELU GELU SiLU Tanh
    Sigmoid MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d LayerNorm Flatten
"""
_COMPARED_RECORDS = 5
# Some layers mix only batches that are large enough, so a model gets as many as are cheap.
_MOST_RECORDS, _MOST_VALUES, _MOST_WEIGHT_USES = 512, 1 << 15, 1 << 24
_NUDGE = 0.02  # away from the start, where zero weights would hide whole layers from the checks
_CLIP_NORM = 1e-2  # which clips every probe
_TOLERANCE, _FLOOR = 5e-3, 1e-5  # of one parameter's sum, and of the whole
# Round-off may put a value on the other side of a ReLU's kink, but seldom at other weights again.
_TRIES, _SMALL_NUDGE = 5, 1e-3


class Vetted(NamedTuple):
    model: nn.Module  # a copy that returns a tensor of outputs, and learns no statistics
    backend: type[Backend]


def _is_sequence_of_common_layers(model: nn.Module) -> bool:
    """None of them does anything along the first axis of a batch, and no hook changes one."""
    known = {getattr(nn, name) for name in _COMMON_LAYERS.split()}
    return all(
        type(layer) in known
        and getattr(layer, "start_dim", 1) >= 1
        and "forward" not in vars(layer)
        and not getattr(layer, "_forward_pre_hooks", True)
        and all(
            isinstance(e, OutputRows) for e in getattr(layer, "_forward_hooks", {0: 0}).values()
        )
        for layer in model.modules()
    )


def _nudged(weights: Tensor, deviation: float) -> Tensor:
    return weights + deviation * torch.randn(weights.shape).to(weights.device)


def _probes(model: nn.Module, input_shape: tuple[int, ...]) -> Tensor:
    size = sum(parameter.numel() for parameter in model.parameters())
    count = min(_MOST_RECORDS, _MOST_VALUES // math.prod(input_shape), _MOST_WEIGHT_USES // size)
    features = probe_features(max(count, _COMPARED_RECORDS), input_shape).to(device_of(model))
    with suppress(Exception):  # not every model can take zeros
        if tried(copy_of(model).eval(), padded(features)).isfinite().all():
            return padded(features)
    return features


class _Comparison:
    """With plain autograd on each record alone."""

    def __init__(self, model: nn.Module, output_gradient: OutputGradient, batch: Batch) -> None:
        self._model, self._output_gradient, self._batch = model, output_gradient, batch
        self._layout, self.has_padded = Layout(model), False
        self._weights = self._layout.weights_of(model)[None]

    def sum_by(self, kind: type[Backend], *, with_dropout: bool = False) -> Tensor:
        """Of the batch and of its first record alone, for which torch may pick other kernels."""
        backend = kind(self._model, self._output_gradient)
        backend.model.train()
        if not with_dropout:
            without_dropout(backend.model)
        if isinstance(backend, Batched):
            backend.fallback = None
        total = torch.zeros_like(self._weights)
        for batch in self._batch, Batch(*(each[:, :1] for each in self._batch)):
            backend.add_gradients(total, self._weights, batch, _CLIP_NORM)
        self.has_padded |= isinstance(backend, Batched) and backend.has_padded
        return total[0]

    def _wrong_parameter(self, kind: type[Backend]) -> str | None:
        exact = self.sum_by(RecordByRecord)
        errors, floor = self.sum_by(kind) - exact, _FLOOR * exact.norm()
        for name, span in self._layout.spans.items():
            if not errors[span].norm() <= _TOLERANCE * exact[span].norm() + floor:
                return name
        return None

    def require_exact(self, kind: type[Backend]) -> None:
        with secretly_seeded():  # as in training
            generators = host_positions()
            self.sum_by(kind, with_dropout=True)  # which cannot be compared, but must run
            if generators != host_positions():
                raise Unbatchable(DRAWS_ON_HOST)
        for _ in range(_TRIES):
            if (name := self._wrong_parameter(kind)) is None:
                return
            self._weights = _nudged(self._weights, _SMALL_NUDGE)
        raise Unbatchable(
            f"the gradient of {name!r} comes out otherwise when many records are taken at once. "
            "Draw random numbers only in training mode, and put no hook on a gradient"
        )


def _fastest_exact(model: nn.Module, engine: Engine, comparison: _Comparison) -> type[Backend]:
    kind: type[Backend] = Batched
    try:
        if engine == "fast":
            with suppress(Exception):
                comparison.require_exact(Stacked)
                return Stacked
        elif _is_sequence_of_common_layers(model):
            from fldp_audit.engine.reference import OpacusReference  # takes seconds to import

            kind = OpacusReference
        else:
            raise Unbatchable(
                "Opacus is given whole batches only for a Sequential of torch's common layers. Use the"
                " default engine"
            )
        comparison.require_exact(kind)
    except Exception as failure:  # whatever the cause, the slow way may cope
        comparison.sum_by(RecordByRecord, with_dropout=True)
        warn_of_slow_path(Unbatchable.caused_by(failure))
        return RecordByRecord
    return kind


def vet(
    original: nn.Module,
    input_shape: tuple[int, ...],
    outputs: int,
    output_gradient: OutputGradient,
    made_up_labels: MadeUpLabels,
    engine: Engine,
) -> Vetted:
    """Raises a `Refusal` for a model that cannot be protected. The original is left alone."""
    refuse_by_name(original)
    refuse_coarse_products(device := device_of(original))
    before = {name: value.clone() for name, value in state_of(original).items()}
    try:
        with torch_seeded(0), host_seeded(0):
            ready = copy_of(original)
            hold_statistics(ready)
            use_torchs_recurrent_layers(ready)
            give_output_rows(ready, input_shape, outputs)
            model, layout = copy_of(ready), Layout(ready)
            layout.load(model, _nudged(layout.weights_of(model), _NUDGE))
            features = _probes(model, input_shape)
            refuse_by_behaviour(model, features)
            refuse_state(before, original)  # a copy's hooks may still write to the original
            labels = made_up_labels(torch.arange(_COMPARED_RECORDS)).to(device)
            batch = features[: len(labels)], labels, features.new_ones(len(labels))
            comparison = _Comparison(model, output_gradient, Batch(*(each[None] for each in batch)))
            backend = _fastest_exact(model, engine, comparison)
            setattr(ready, MAY_PAD, comparison.has_padded)
            return Vetted(ready, backend)
    except Refusal:
        raise
    except Exception as failure:
        raise Refusal(
            f"The model fails on made-up records: {type(failure).__name__}: {failure}"
        ) from failure
