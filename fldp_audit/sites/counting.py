"""The exact counts behind preprocessing and evaluation, before any noise."""

from collections.abc import Callable

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Categories, Dataset
from fldp_audit.data.encoding import buckets_of
from fldp_audit.data.holdings import Holdings
from fldp_audit.federation.binning import Binning
from fldp_audit.federation.messages import (
    ClippingRequest,
    CountsRequest,
    HistogramRequest,
    MomentsRequest,
)
from fldp_audit.federation.preprocessing import Passes
from fldp_audit.models.architecture import Architecture
from fldp_audit.privacy.plan import Plan
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.sites.norms import norms_of

_VALUES_AT_ONCE = 1 << 21


def histograms(
    dataset: Dataset, rows: Indices, row_weights: Floats, binnings: tuple[Binning, ...]
) -> Floats:
    """End to end. Guarantee: a row adds its weight to one bin of each."""
    counts: list[np.ndarray] = [np.zeros(0)]
    for binning in binnings:
        column = dataset.counted(binning.column)
        values = buckets_of(column) if isinstance(column, Categories) else column.values
        counts.append(np.bincount(binning.bins(values[rows]), row_weights, binning.size))
    return np.concatenate(counts)


def exact_counts(
    request: CountsRequest,
    plan: Plan,
    holdings: Holdings,
    architecture: Architecture,
    rows: Indices,
    weights: Floats,
    on_outputs: Callable[[np.ndarray], None] | None = None,
) -> Floats:
    """Guarantee: to each of the request's histograms, a row adds a vector no longer than its weight."""
    if isinstance(request, HistogramRequest):
        return histograms(holdings.dataset, rows, weights, request.binnings)
    records, schema = holdings.records(request.encoding), architecture.schema
    places = torch.from_numpy(rows).to(holdings.device)
    if isinstance(request, MomentsRequest):
        moments = Passes(plan, schema).moments(request.encoding)
        at_once = max(_VALUES_AT_ONCE // records.features[0].numel(), 1)
        sums = []
        for part in (slice(at, at + at_once) for at in range(0, len(rows), at_once)):
            inputs, own_labels = (each.cpu().numpy() for each in records.take(places[part]))
            sums.append(moments.sums(inputs, own_labels, weights[part]))
        return np.asarray(np.sum(sums, axis=0))
    model = torch.from_numpy(request.weights).to(holdings.device)[None]
    trainer = architecture.trainer(request.encoding)
    if isinstance(request, ClippingRequest):
        norms = norms_of(plan, holdings, trainer, records, model[0], rows)
        if on_outputs:
            on_outputs(norms.copy())
        return np.array([weights @ np.where(norms <= (request.clip_norm or 0), 1, -1)])
    features, labels = records.take(places)
    outputs = trainer.predict(model, features)[0]
    if on_outputs:
        on_outputs(outputs.cpu().numpy().copy())
    return Breakdown(schema, request.encoding, plan.detail).counts(
        outputs.cpu().numpy(),
        labels.cpu().numpy(),
        weights,
        holdings.split.client_of[rows],
        holdings.groups_of(rows),
    )
