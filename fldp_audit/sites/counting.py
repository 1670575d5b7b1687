"""The exact counts behind preprocessing and evaluation, before any noise."""

import numpy as np
import torch
from torch import Tensor

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Categories, Dataset
from fldp_audit.data.encoding import buckets_of
from fldp_audit.engine import Records, Trainer
from fldp_audit.federation.binning import Binning
from fldp_audit.schema import Task


def histograms(
    dataset: Dataset, rows: Indices, row_weights: Floats, binnings: tuple[Binning, ...]
) -> Floats:
    """End to end. Guarantee: a row adds its weight to one bin of each."""
    counts: list[np.ndarray] = [np.zeros(0)]
    for binning in binnings:
        column = dataset.columns[binning.column]
        values = buckets_of(column) if isinstance(column, Categories) else column.values
        counts.append(np.bincount(binning.bins(values[rows]), row_weights, binning.size))
    return np.concatenate(counts)


def tallies(
    task: Task,
    trainer: Trainer,
    weights: Tensor,
    records: Records,
    rows: Indices,
    row_weights: Floats,
) -> Floats:
    """Guarantee: a row adds a vector no longer than its weight."""
    features, labels = records.take(torch.from_numpy(rows).to(weights.device))
    each = task.tallies(trainer.predict(weights[None], features, alone=True)[0], labels)
    return np.asarray(row_weights @ each.double().cpu().numpy())
