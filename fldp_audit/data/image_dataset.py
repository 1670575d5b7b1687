"""A folder of images as a data set."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fldp_audit.common.errors import Refusal
from fldp_audit.data.array_dataset import dataset_of_arrays
from fldp_audit.data.dataset import Dataset, Inference, Note
from fldp_audit.data.images import read_images
from fldp_audit.encoders import image_size
from fldp_audit.study import DataOptions


def dataset_of_images(folder: Path, options: DataOptions) -> Dataset:
    size = options.image_size or image_size(options.encoder or "scattering")
    channels = {"grey": 1, "colour": 3}.get(options.image_colour or "")
    images = read_images(folder, size, channels=channels, ignored=options.ignore_file)
    arrays = {"x": images.pixels, "y": np.array(images.labels)}
    if images.sites:
        arrays["client"] = np.array(images.sites)
    if images.is_test is not None and images.is_test.all():
        raise Refusal(f"There are only test images in {folder}.")
    dataset = dataset_of_arrays(arrays, options)
    inferences, notes = dataset.inferences, dataset.notes
    if len(images.in_colour) and not channels:
        doubt = (
            f"{images.files[images.in_colour[0]]} is one of too few images in colour, and the model's"
            " shape would give them away. Give --image-colour grey or colour."
        )
        inferences += (Inference(images.in_colour, doubt),)
    if images.passed_over:
        notes += (
            Note(f"In {folder}, these were not read as images: {', '.join(images.passed_over)}."),
        )
    return replace(
        dataset,
        is_test=images.is_test,
        is_ordered_by_label=True,
        inferences=inferences,
        notes=notes,
        describe_row=images.files.__getitem__,
    )
