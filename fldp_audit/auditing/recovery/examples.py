"""Real rows and their reconstructions, as a reader would know them. All of this is confidential."""

import base64
import io

import numpy as np
from PIL import Image
from torch import Tensor

from fldp_audit.attacks.reconstruction.domain import Field
from fldp_audit.auditing.recovery.marking import Mark, Marker
from fldp_audit.data.dataset import Categories
from fldp_audit.data.tables.dates import date_of
from fldp_audit.findings.reconstruction import Example, Version

_MOST_EXAMPLES = 8
_MOST_LOOKED_UP = 20_000
_LARGEST_SIDE = 96
_MISSING = "missing"
_LONGEST_CELL = 40


class _Reader:
    """Turns inputs back into cells, by what the real rows' cells were turned into."""

    def __init__(self, marker: Marker, shown: list[int]) -> None:
        self._domain, self._dataset = marker.domain, marker.rows.dataset
        spread = np.arange(0, len(self._dataset), len(self._dataset) // _MOST_LOOKED_UP + 1)
        self._rows = np.union1d(spread, shown) if self._domain.fields else spread[:100]
        self._plain = self._domain.unscaled(marker.records(self._rows)).numpy()

    def _cell(self, field: Field, inputs: np.ndarray, row: int | None) -> str:
        """With a `row`, that row's own cell: several may have been turned into the same inputs."""
        column, known = self._dataset.counted(field.code.name), self._plain[:, field.inputs]
        if isinstance(column, Categories):
            alike = column.codes[self._rows[known.argmax(axis=1) == inputs.argmax()]]
            if row is None and not len(alike):
                return "another value"
            code = np.bincount(alike + 1).argmax() - 1 if row is None else column.codes[row]
            return column.names[code][:_LONGEST_CELL] if code >= 0 else _MISSING
        values = column.values[self._rows]
        order = np.argsort(values)[: np.isfinite(values).sum()]
        if row is not None:
            value = column.values[row]
        elif not len(order) or (field.code.flags_missing and inputs[1] > 0.5):
            return _MISSING
        else:
            value = np.interp(inputs[0], known[order, 0], values[order])
        if np.isnan(value):
            return _MISSING
        if column.kind == "date":
            return date_of(round(value)).isoformat()
        if column.kind == "yes/no":
            return "yes" if value > 0.5 else "no"
        if (values[order] % 1 == 0).all():
            return str(round(value))
        return np.format_float_positional(float(value), 4, fractional=False, trim="-")

    def _image(self, plain: np.ndarray) -> str | None:
        shape = self._domain.shape
        if len(shape) != 3 or shape[0] not in (1, 3):
            return None
        low, high = self._plain.min(), self._plain.max()
        pixels = np.clip((plain.reshape(shape) - low) / (high - low + 1e-30), 0, 1) * 255
        pixels = np.broadcast_to(pixels.round().astype(np.uint8), (3, *shape[1:]))
        image, file = Image.fromarray(pixels.transpose(1, 2, 0)), io.BytesIO()
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(file, "png")
        return base64.b64encode(file.getvalue()).decode()

    def version(self, record: Tensor, right: list[bool], row: int | None = None) -> Version:
        plain = np.nan_to_num(self._domain.unscaled(record).numpy())
        cells = [self._cell(each, plain[each.inputs], row) for each in self._domain.fields]
        return Version(cells, right, None if cells else self._image(plain))


def examples(marker: Marker, marks: list[Mark], plain_marks: list[Mark] | None) -> list[Example]:
    """The rows that came back best, without privacy if that was tried. An encoder's features give none."""
    pairs = zip(marks, plain_marks or marks, strict=True)
    paired = {
        own.row: (own, plain)
        for own, plain in pairs
        if own.guess is not None and plain.guess is not None
    }
    best = sorted(paired.values(), key=lambda pair: -pair[1].right.mean())[:_MOST_EXAMPLES]
    reader, found = _Reader(marker, [own.row for own, _ in best]), []

    def guessed(mark: Mark) -> Version:
        assert mark.guess is not None
        return reader.version(mark.guess, (mark.right > 0).tolist())

    for own, plain in best:
        original = reader.version(
            marker.records(np.array([own.row]))[0], [True] * len(own.right), own.row
        )
        if original.cells or original.image:
            found.append(Example(original, guessed(own), guessed(plain) if plain_marks else None))
    return found
