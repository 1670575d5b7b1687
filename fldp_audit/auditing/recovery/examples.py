"""Real rows and their reconstructions, as a reader would know them. All of this is confidential."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

from fldp_audit.auditing.recovery.marking import Mark, Marker
from fldp_audit.findings.reconstruction import Example, Version

_MOST_EXAMPLES = 8
_LARGEST_SIDE = 96


def _image(marker: Marker, record: Tensor) -> str | None:
    shape, low, high = marker.domain.shape, marker.low, marker.high
    if len(shape) != 3 or shape[0] not in (1, 3) or marker.rows.encoding.encoder:
        return None
    pixels = np.clip((marker.plain(record).reshape(shape) - low) / (high - low + 1e-30), 0, 1) * 255
    pixels = np.broadcast_to(pixels.round().astype(np.uint8), (3, *shape[1:]))
    image, file = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def _original(marker: Marker, mark: Mark) -> Version:
    row = np.array([mark.row])
    cells = [each.text(each.own(row)[0]) for each in marker.cells]
    return Version(cells, [True] * len(mark.right), _image(marker, marker.records(row)))


def _guessed(marker: Marker, mark: Mark) -> Version:
    assert mark.guess is not None
    plain = marker.plain(mark.guess[None])
    cells = [each.text(each.read(plain)[0]) for each in marker.cells]
    return Version(cells, (mark.right > 0).tolist(), _image(marker, mark.guess))


def examples(marker: Marker, marks: list[Mark], plain_marks: list[Mark] | None) -> list[Example]:
    """The rows that came back best, without privacy if that was tried. An encoder's features give none."""
    pairs = zip(marks, plain_marks or marks, strict=True)
    paired = {
        own.row: (own, plain)
        for own, plain in pairs
        if own.guess is not None and plain.guess is not None
    }
    best = sorted(paired.values(), key=lambda pair: -pair[1].right.mean())[:_MOST_EXAMPLES]
    return [
        Example(original, _guessed(marker, own), _guessed(marker, plain) if plain_marks else None)
        for own, plain in best
        if (original := _original(marker, own)).cells or original.image
    ]
