"""Images through a pretrained network."""

from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.encoders import model_files
from fldp_audit.encoders.network import Network, loading
from fldp_audit.encoders.pixels import squares
from fldp_audit.encoders.rows import in_batches, unit_rows


@dataclass(frozen=True)
class Preparation:
    """The size and scale of the images that a model was trained on."""

    side: int
    white: float
    mean: list[float]
    spread: list[float]

    @classmethod
    def of(cls, name: str) -> Self:
        folder = model_files.folder_of(name, model_files.SETTINGS)
        model_files.model_settings(name, folder)
        file = folder / "preprocessor_config.json"
        if not file.exists():
            raise Refusal(f"The encoder {name} is not a model for images: it has no {file.name}.")
        given = model_files.read_settings(name, file)
        with loading(name, "images"):
            size = (given.get("do_center_crop", True) and given.get("crop_size")) or given["size"]
            side = (size.get("height") or size["shortest_edge"]) if isinstance(size, dict) else size
            factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
            if not given.get("do_normalize", True):
                return cls(int(side), white=255 * factor, mean=[0.0], spread=[1.0])
            return cls(int(side), 255 * factor, given["image_mean"], given["image_std"])

    def __call__(self, image: NDArray[Any]) -> Tensor:
        mean, spread = (torch.tensor(each).reshape(-1, 1, 1) for each in (self.mean, self.spread))
        return (squares(image[None], self.side).expand(-1, 3, -1, -1) * self.white - mean) / spread


class PretrainedImages:
    """The network sees one image at a time, so nothing can pass between records."""

    def __init__(self, name: str, channels: int) -> None:
        if channels not in (1, 3):
            raise Refusal(
                f"The encoder {name} takes images with 1 or 3 channels, and these have {channels}."
                " The encoder scattering takes any number."
            )
        self._prepare = Preparation.of(name)
        folder = model_files.folder_of(name, model_files.SETTINGS + model_files.WEIGHTS)
        with loading(name, "images"):
            self._network = Network(name, folder, "images")
            sample = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)
            self.width = self._network.tried_width(lambda: self._features(sample))
        self.identity = self._network.identity("images-1", astuple(self._prepare))

    def _features(self, image: NDArray[Any]) -> Tensor:
        output = self._network.model(pixel_values=self._prepare(image), return_dict=True)
        pooled: Tensor | None = output.get("pooler_output") if self._network.has_pooler else None
        if pooled is not None:
            return pooled.flatten(1)
        last: Tensor = output.last_hidden_state
        return last.mean((2, 3)) if last.ndim == 4 else last[:, 0]

    def __call__(self, inputs: NDArray[Any], progress: Progress = quiet) -> NDArray[np.float32]:
        def encode(record: slice) -> NDArray[np.float32]:
            return unit_rows(self._features(inputs[record.start]).numpy())

        return in_batches(encode, (len(inputs), self.width), 1, "Encoding images", progress)
