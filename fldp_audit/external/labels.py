"""Which of the model's outputs stands for which value of the label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.external.tables import Tables, as_codes, is_number
from fldp_audit.presentation.plain_text import listed
from fldp_audit.schema import Classification, Regression, Task


class Labels(NamedTuple):
    task: Task
    values: Tensor
    centre: float = 0.0  # of a number, which the attacks get with a mean of 0 and a deviation of 1
    scale: float = 1.0


def _coded(tables: Tables) -> tuple[np.ndarray, list[str]]:
    codes, names = as_codes(tables.labels)
    if "" in names:
        row = int((codes == names.index("")).argmax())
        raise Refusal(f"In {tables.describe_row(row)}, {tables.label_name} is missing.")
    return codes, names


def class_name(value: object) -> str:
    """As the same value in the label's column is named."""
    return as_codes(np.array([value]))[1][0]


def count_classes(tables: Tables, declared: Sequence[str]) -> int:
    return len(declared) or len(_coded(tables)[1])


def as_numbers(tables: Tables, outputs: int) -> Labels:
    _coded(tables)  # refuses a missing label
    if not is_number(tables.labels) or not np.isfinite(tables.labels).all():
        raise Refusal(f"For regression, every value of {tables.label_name} must be a number.")
    if outputs != 1:
        raise Refusal(f"For regression the model must have one output, but it has {outputs:,}.")
    values = tables.labels.astype(float)
    centre, scale = float(values.mean()), float(values.std()) or 1.0
    scaled = torch.from_numpy((values - centre) / scale).float()
    return Labels(Regression(tables.label_name), scaled, centre, scale)


def as_classes(tables: Tables, outputs: int, declared: Sequence[str]) -> Labels:
    """They are in the `declared` order; else a whole number is its output's place; else they are sorted."""
    (codes, names), count = _coded(tables), max(outputs, 2)
    model = f"the model has {outputs:,} outputs" if outputs > 1 else "the model's one output fits 2"
    if declared:
        order = list(declared)
        if len(set(order)) != len(order) or len(order) != count:
            raise Refusal(f"--classes names {len(set(order)):,} different classes, but {model}.")
        if undeclared := [name for name in names if name not in order]:
            raise unknown(f"value of {tables.label_name}", undeclared[0], order)
    elif set(names) <= set(places := [str(each) for each in range(count)]):
        order = places
    elif len(names) == count:
        order = names
    else:
        raise Refusal(
            f"{tables.label_name} has {len(names):,} values ({listed(names)}), but {model}. Give"
            " --classes for each output in turn, or --task regression if the label is a number."
        )
    values = np.array([order.index(each) for each in names])[codes]
    return Labels(Classification(tables.label_name, tuple(order)), torch.from_numpy(values))
