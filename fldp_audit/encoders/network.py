"""A pretrained network, loaded without running anything that came with it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from fldp_audit.common.errors import Refusal
from fldp_audit.encoders.model_files import WEIGHTS, cause, model_settings, quietly
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.engine.threads import on_one_core

_INPUTS = {"images": "pixel_values", "text": "input_ids"}


@contextmanager
def loading(name: str, kind: str) -> Iterator[None]:
    """Files that others wrote can make transformers raise any kind of error."""
    from transformers.utils.logging import set_tqdm_hook

    hook = set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        with quietly():
            yield
    except Refusal:
        raise
    except Exception as problem:
        raise Refusal(
            f"The encoder {name} cannot be used for {kind}: {cause(problem)}"
        ) from problem
    finally:
        set_tqdm_hook(hook)


class Network:
    """transformers gets the tensors and not the folder, so no file can lead it to a pickle."""

    def __init__(self, name: str, folder: Path, kind: str) -> None:
        self._name, self._settings = name, model_settings(name, folder)
        self._files = sorted(file for pattern in WEIGHTS for file in folder.glob(pattern))
        model_class, config = self._design(kind)
        if not self._files:
            raise Refusal(
                f"The encoder {name} has no weights in a model.safetensors file. Other formats are"
                " never loaded, because a pickle can run code."
            )
        weights = {key: each for file in self._files for key, each in load_file(file).items()}
        with torch_seeded(0):  # loading draws from the caller's generator otherwise
            self.model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=torch.float32,
                attn_implementation="eager",  # the settings could name a kernel to download
                output_loading_info=True,
            )
        self.model.eval()
        missing = sorted(report["missing_keys"])
        # Classifiers are saved without the pooling layer.
        self.has_pooler = not any(key.startswith("pooler.") for key in missing)
        for key in missing:
            if not key.startswith("pooler."):
                raise Refusal(
                    f"The weights of the encoder {name} are incomplete: {key} is missing."
                )

    def _design(self, kind: str) -> tuple[Any, Any]:
        from transformers import CONFIG_MAPPING, MODEL_MAPPING

        model_type = self._settings.get("model_type", "")
        if model_type not in CONFIG_MAPPING or self._settings.get("quantization_config"):
            raise Refusal(
                f"The encoder {self._name} needs code that is not part of transformers, and such"
                " code is never run."
            )
        config = CONFIG_MAPPING[model_type].from_dict(dict(self._settings))
        model_class: Any = MODEL_MAPPING[type(config)]
        if model_class.main_input_name != _INPUTS[kind]:
            raise Refusal(f"The encoder {self._name} is a {model_type} model, not one for {kind}.")
        return model_class, config

    def identity(self, *other_causes: object) -> str:
        """A SHA-256 of the weights, the settings and whatever else decides the features."""
        digest = hashlib.sha256(json.dumps([self._settings, other_causes], sort_keys=True).encode())
        for file in self._files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def tried_width(self, encode_sample: Callable[[], Tensor]) -> int:
        """Lets a model fail on a made-up record, before it can fail on a real one."""
        with torch.inference_mode(), on_one_core():
            first, second = encode_sample(), encode_sample()
        if not torch.equal(first, second):
            raise Refusal(f"The encoder {self._name} does not give the same features every time.")
        return first.shape[1]
