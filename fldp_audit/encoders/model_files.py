"""Finding a pretrained model's files, in a folder or on the hub."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fldp_audit.common.errors import Failure, Refusal
from fldp_audit.presentation.plain_text import one_line

SETTINGS = ("config.json", "preprocessor_config.json")
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
TOKENIZER = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the libraries' bars and advice, which are addressed to programmers."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), disable_progress_bars():
            yield
    finally:
        logging.disable(level)


def cause(problem: Exception) -> str:
    """A library's first sentence on what went wrong."""
    return (one_line(str(problem)).split(". ")[0].rstrip(".") or type(problem).__name__) + "."


def folder_of(name: str, wanted: tuple[str, ...]) -> Path:
    """The folder `name`, or else one with the `wanted` files of the hub's model of that name."""
    not_built_in = f"The encoder {name} is not built in (scattering for images, hashing for text)"
    if find_spec("transformers") is None:
        raise Refusal(
            f"{not_built_in}, and a pretrained model needs an extra:"
            " pip install 'fldp-audit[encoders]'."
        )
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import errors, snapshot_download

    try:
        with quietly():
            return Path(snapshot_download(name, allow_patterns=list(wanted)))
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as problem:
        raise Refusal(
            f"{not_built_in}, and is neither a folder nor a model on the hub that you have access to."
        ) from problem
    except Exception as problem:  # the hub's client passes on its HTTP library's own errors
        raise Failure(
            f"{not_built_in}, and could not be downloaded. Check its name and the connection, or give"
            f" a folder that holds it. The cause: {cause(problem)}"
        ) from problem


def read_settings(name: str, file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as problem:
        raise Refusal(f"The encoder {name} has no {file.name} that can be read.") from problem


def model_settings(name: str, folder: Path) -> dict[str, Any]:
    settings = read_settings(name, folder / "config.json")
    if "pretrained_cfg" in settings:
        raise Refusal(
            f"The encoder {name} is a timm model, which needs timm and torchvision. Give a"
            " transformers model, such as microsoft/resnet-50 or facebook/dinov2-small."
        )
    return settings
