"""Tensors from safetensors files, under the names that the model gives them."""

import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fldp_audit.common.errors import Refusal
from fldp_audit.models.building import with_weights
from fldp_audit.presentation.plain_text import listed

# Of Opacus, DistributedDataParallel and torch.compile.
_WRAPPERS = re.compile(r"^(?:(?:_module|module|_orig_mod)\.)+")
_PICKLES = ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise Refusal(f"There is no file {path}.")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as problem:
        if path.suffix.lower() in _PICKLES:
            raise Refusal(
                f"{path.name} seems to be a pickle, which is never loaded. Save the model with"
                ' safetensors.torch.save_model(model, "weights.safetensors").'
            ) from problem
        raise Refusal(f"{path} cannot be read as safetensors: {problem}") from problem


def named_as(state: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The file's tensors. Those that are in `state`, a model's, have been checked against it.

    Flower numbers a list of arrays, which is then in the order of `state`.
    """
    tensors = read_tensors(path)
    if sum(map(str.isdecimal, tensors)) == len(state):
        names = {str(place): name for place, name in enumerate(state)}
        tensors = {names.get(key, key): each for key, each in tensors.items()}
    tensors = {k if k in state else _WRAPPERS.sub("", k): v for k, v in tensors.items()}
    for name in (each for each in state if each in tensors):
        own, saved = state[name], tensors[name]
        if not nn.parameter.is_lazy(own) and own.shape != saved.shape:
            raise Refusal(
                f"In {path}, {name} has shape {tuple(saved.shape)}, but the model's has shape"
                f" {tuple(own.shape)}. Check the model's sizes, the columns and the classes."
            )
        if isinstance(own, nn.Parameter) and not saved.float().isfinite().all():
            raise Refusal(f"In {path}, {name} holds a NaN or an infinite value.")
    return tensors


def load_weights(model: nn.Module, path: Path) -> None:
    """All of the model must be in the file, and all of the file in the model. Tied weights count once."""
    state = model.state_dict(keep_vars=True)
    tensors = named_as(state, path)
    saved = {id(state[name]): each for name, each in tensors.items() if name in state}
    lacking = [name for name, each in state.items() if id(each) not in saved]
    spare = [name for name in tensors if name not in state]
    if lacking or spare:
        parts = [f"lacks the model's {listed(lacking)}"] if lacking else []
        parts += [f"has {listed(spare)}, for which the model has no place"] if spare else []
        raise Refusal(f"{path.name} does not fit the model: it {', and '.join(parts)}.")
    with_weights(model, {name: saved[id(each)] for name, each in state.items()})
