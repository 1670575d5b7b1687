"""From the user's records to their model's inputs: as they are, or through their own function."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import check_size
from fldp_audit.external.tables import Columns, Records, Tables, is_number, take

Preprocess = Callable[[Any], Any]

WIDEST_TABLE = 256  # columns, beyond which they are more likely pixels or embeddings
_ROWS_PROBED = 500


def _as_frame(columns: Columns, originals: dict[str, tuple[Any, Any]]) -> Any:
    try:
        pandas = import_module("pandas")
    except ImportError as problem:
        raise Refusal("--preprocess gets a pandas data frame, so install pandas.") from problem
    kept = {name: originals.get(name, (name, None)) for name in columns}
    series = {key: pandas.Series(columns[name], dtype=kind) for name, (key, kind) in kept.items()}
    return pandas.DataFrame(series, copy=True)


def _as_they_are(columns: Columns) -> np.ndarray:
    if texts := [name for name, values in columns.items() if not is_number(values)]:
        raise Refusal(
            f"Not every cell is a number in the columns {', '.join(texts[:20])}. Give --drop for a"
            " column that the model does not take, --decimal comma if numbers are written so, or"
            " --preprocess FILE.py:FUNCTION to turn the table into inputs as training did."
        )
    return np.column_stack(list(columns.values())).astype(float)


def _differ(first: Tensor, second: Tensor) -> Tensor:
    """For each input, beyond round-off."""
    return ~torch.isclose(first, second, 1e-4, 1e-6).all(dim=0).flatten()


class Inputs:
    """`values` has a row for each row of the tables."""

    def __init__(self, tables: Tables, preprocess: Preprocess | None) -> None:
        self._tables, self._preprocess = tables, preprocess
        self.values = self.of(tables.records)
        if not (is_finite := self.values.isfinite().flatten(1)).all():
            row, place = (~is_finite).nonzero()[0].tolist()
            is_column = tables.columns and not preprocess
            where = list(tables.columns)[place] if is_column else f"input {place + 1}"
            raise Refusal(
                f"In {tables.describe_row(row)}, {where} is missing or infinite. Fill it in as"
                " training did, with --preprocess."
            )
        if preprocess:
            self._refuse_fitting()

    def _called(self, preprocess: Preprocess, records: Records) -> np.ndarray:
        originals = self._tables.originals
        given = _as_frame(records, originals) if isinstance(records, dict) else records.copy()
        try:
            result = preprocess(given)
            if isinstance(result, Tensor):
                result = result.numpy(force=True)
            values = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
            values = values if is_number(values) else values.astype(float)
        except Exception as failure:
            raise Refusal(
                f"The preprocessing failed to give numbers: {type(failure).__name__}: {failure}"
            ) from failure
        if values.shape[:1] != (len(given),):
            raise Refusal(
                f"For {len(given):,} rows, the preprocessing returned shape {values.shape}. It must"
                " return the inputs alone, with a row for each row."
            )
        return values

    def of(self, records: Records) -> Tensor:
        if self._preprocess:
            values = self._called(self._preprocess, records)
        else:
            values = _as_they_are(records) if isinstance(records, dict) else records
        if not is_number(values) or not values.size:
            raise Refusal("The model's inputs must be numbers. Make them so with --preprocess.")
        check_size(len(values), values[0].size)
        with np.errstate(over="ignore"):
            inputs = torch.from_numpy(values.astype(np.float32, order="C"))
        return inputs[:, None] if inputs.ndim == 1 else inputs

    def _refuse_fitting(self) -> None:
        """A scaler that is fitted anew would give other inputs than those of training, without an error."""
        numbers = (each for each in self._tables.columns.values() if is_number(each))
        gaps = [np.isnan(each).argmax() for each in numbers]  # which a mean may have filled
        rows = np.unique([*gaps, 0, len(self.values) // 2, len(self.values) - 1])[::-1].copy()
        alone = self.of(take(self._tables.records, rows))
        if alone.shape != self.values[rows].shape or _differ(alone, self.values[rows]).any():
            raise Refusal(
                "The preprocessing gives a row other inputs when it gets other rows with it, or is"
                " random. Use the means and categories of training: `transform`, not"
                " `fit_transform` or `get_dummies`."
            )

    @cached_property
    def by_column(self) -> dict[str, Indices] | None:
        """The places of the inputs that follow each column. None for arrays and very wide tables."""
        columns = self._tables.columns
        if not self._preprocess and columns:
            return {name: np.array([place]) for place, name in enumerate(columns)}
        if not 0 < len(columns) <= WIDEST_TABLE:
            return None
        flat = self.values.flatten(1)
        # The extremes bring in the rare categories.
        spread = np.arange(0, len(flat), len(flat) // _ROWS_PROBED + 1)
        rows = np.unique(np.concatenate((spread, flat.argmax(dim=0), flat.argmin(dim=0))))
        probe = {name: values[rows] for name, values in columns.items()}
        moved = (self.of(probe | {name: np.roll(own, 1)}) for name, own in probe.items())
        return {
            name: np.flatnonzero(_differ(each, self.values[rows]))
            for name, each in zip(probe, moved, strict=True)
        }

    @property
    def used_columns(self) -> Columns:
        """Those that reach the model."""
        places = self.by_column
        return {k: v for k, v in self._tables.columns.items() if not places or len(places[k])}
