"""Whether the counts of preprocessing and evaluation are of the right rows, each once."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Categories
from fldp_audit.data.encoding import buckets_of
from fldp_audit.data.holdings import Holdings
from fldp_audit.federation.binning import Binning
from fldp_audit.federation.messages import (
    ClippingRequest,
    CountsRequest,
    EvaluationRequest,
    HistogramRequest,
    MomentsRequest,
)
from fldp_audit.federation.preprocessing import Passes
from fldp_audit.schema import Schema
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.witness.tails import CERTAIN, Test
from fldp_audit.witness.terms import Terms

_PARTS = 5  # in which the rows are counted again
_CELLS_RECOUNTED = 1_000_000  # of the histograms
_VALUES_RECOUNTED = 20_000_000  # of the means
_SLACK, _ROUND_OFF = 1 + 1e-6, 1e-5
_MADE_UP_RECORDS = 4
_EXTREME = 1e3  # the size of their values


def histogram_starts(request: CountsRequest) -> list[int]:
    """Where each starts. The means, and the tallies of evaluation, are one."""
    sizes = (
        [each.size for each in request.binnings] if isinstance(request, HistogramRequest) else [0]
    )
    return [0, *np.cumsum(sizes).tolist()][:-1]


class Counts:
    def __init__(self, terms: Terms, holdings: Holdings, schema: Schema) -> None:
        self._terms, self._holdings, self._schema = terms, holdings, schema
        # Of the rows that were counted last: their scores, or their norms.
        self.outputs: np.ndarray | None = None

    def of_rows(
        self, request: CountsRequest, rows: Indices, weights: Floats, exact: Floats
    ) -> Iterator[Test]:
        """One unit must add at most 1 to each histogram, and pay for it."""
        holdings, is_trained = self._holdings, np.zeros(len(self._holdings.dataset), bool)
        is_trained[np.concatenate(holdings.split.members)] = True
        pays = is_trained[rows] == (request.purpose != "evaluation")
        if holdings.unit != "client" and not pays.all():
            yield f"The {request.purpose} counts rows that do not pay for it.", CERTAIN
        starts = histogram_starts(request)
        lengths = [np.linalg.norm(exact)]
        if isinstance(request, HistogramRequest):
            lengths = list(np.add.reduceat(np.abs(exact), starts)) if starts else []
        most = np.bincount(holdings.owner_of[rows], np.abs(weights), minlength=1).max()
        if most > _SLACK or max(lengths, default=0) > weights.sum() * _SLACK:
            yield f"One unit counts more than once in the {request.purpose}.", CERTAIN
        if isinstance(request, MomentsRequest):
            yield from self._of_means(request, rows, weights, exact)
        elif isinstance(request, ClippingRequest):
            assert self.outputs is not None
            within = weights[self.outputs <= self._terms.clip_norm].sum()
            if not np.allclose(exact, 2 * within - weights.sum(), atol=_ROUND_OFF):
                yield "The count of clipped units is not the sum of their own parts.", CERTAIN
        elif isinstance(request, EvaluationRequest):
            yield from self._of_tallies(request)
            if not np.allclose(exact, self._tallies_in_parts(request, rows, weights)):
                yield "The tallies are not the sum of their rows' own parts.", CERTAIN
        else:
            chosen = np.random.default_rng().permutation(len(starts))
            for place in chosen[: math.ceil(_CELLS_RECOUNTED / max(len(rows), 1))]:
                own = self._in_parts(request.binnings[place], rows, weights)
                if not np.allclose(exact[starts[place] :][: len(own)], own):
                    yield "A histogram is not the sum of its rows' own counts.", CERTAIN

    def _of_means(
        self, request: MomentsRequest, rows: Indices, weights: Floats, exact: Floats
    ) -> Iterator[Test]:
        """Made-up records, far larger than any that is expected, must add at most 1."""
        records = self._holdings.records(request.encoding)
        moments = Passes(self._terms.plan, self._schema).moments(request.encoding)
        features, labels = records.features.cpu().numpy(), records.labels.cpu().numpy()
        for label in self._made_up_labels():
            extreme = np.full((1, *features.shape[1:]), _EXTREME, np.float32)
            if np.linalg.norm(moments.sums(extreme, label[None], np.ones(1))) > _SLACK:
                yield "One unit counts more than once in the preprocessing.", CERTAIN
        if len(rows) * features[0].size <= _VALUES_RECOUNTED:
            parts = (slice(part, None, _PARTS) for part in range(min(_PARTS, len(rows))))
            own = sum(moments.sums(features[rows[e]], labels[rows[e]], weights[e]) for e in parts)
            if not np.allclose(exact, own, atol=_ROUND_OFF * weights.sum()):
                yield "The means are not the sum of their rows' own parts.", CERTAIN

    def _made_up_labels(self) -> np.ndarray:
        labels = self._schema.task.made_up_labels(torch.arange(_MADE_UP_RECORDS)).numpy()
        return labels * _EXTREME if labels.dtype.kind == "f" else labels

    def _of_tallies(self, request: EvaluationRequest) -> Iterator[Test]:
        """A made-up record must add at most 1, and nothing to the bins that only another site noises."""
        breakdown = Breakdown(self._schema, request.encoding, self._terms.plan.detail)
        groups = {each.column: np.zeros(1, np.int64) for each in self._schema.groups}
        outputs = np.linspace(-_EXTREME, _EXTREME, self._schema.task.outputs)[None]
        sites = len(self._terms.units)
        for number, label in enumerate(self._made_up_labels()):
            own = breakdown.counts(
                outputs, label[None], np.ones(1), np.array([number % sites]), groups
            )
            by_site = own[: sites * breakdown.bins_a_site].reshape(sites, -1)
            if np.linalg.norm(own) > _SLACK or np.delete(by_site, number % sites, axis=0).any():
                yield "One unit counts more than once in the evaluation.", CERTAIN

    def _tallies_in_parts(
        self, request: EvaluationRequest, rows: Indices, weights: Floats
    ) -> Floats:
        holdings, outputs = self._holdings, self.outputs
        assert outputs is not None
        breakdown = Breakdown(self._schema, request.encoding, self._terms.plan.detail)
        labels = holdings.records(request.encoding).labels.cpu().numpy()
        parts = (np.arange(part, len(rows), _PARTS) for part in range(_PARTS))
        tallies = [
            breakdown.counts(
                outputs[own],
                labels[rows[own]],
                weights[own],
                holdings.split.client_of[rows[own]],
                holdings.groups_of(rows[own]),
            )
            for own in parts
        ]
        return np.asarray(np.sum(tallies, axis=0))

    def _in_parts(self, binning: Binning, rows: Indices, weights: Floats) -> Floats:
        """If a row's bin depended on other rows, the parts would not add up to the whole."""
        column, counts = self._holdings.dataset.counted(binning.column), np.zeros(binning.size)
        values = buckets_of(column) if isinstance(column, Categories) else column.values
        for part in range(_PARTS):
            if len(own := rows[part::_PARTS]):
                np.add.at(counts, binning.bins(values[own]), weights[part::_PARTS])
        return counts
