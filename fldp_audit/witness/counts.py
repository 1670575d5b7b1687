"""Whether the counts of preprocessing and evaluation are of the right rows, and have their noise."""

import math
from collections.abc import Iterator

import numpy as np

from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.data.dataset import Categories
from fldp_audit.data.encoding import buckets_of
from fldp_audit.data.holdings import Holdings
from fldp_audit.federation.binning import Binning
from fldp_audit.federation.messages import DECOYS, EvaluationRequest, HistogramRequest
from fldp_audit.witness.noise import Test
from fldp_audit.witness.tails import count_is_off, size_is_off
from fldp_audit.witness.terms import Terms

_CERTAIN = np.array(np.inf)
_ROUNDING = 1 / 32  # of the deviation
_CELLS_RECOUNTED, _PARTS = 1_000_000, 5
_SLACK = 1 + 1e-6

CountsRequest = HistogramRequest | EvaluationRequest


class Counts:
    def __init__(self, terms: Terms, holdings: Holdings) -> None:
        self._terms, self._holdings = terms, holdings
        self._earlier = np.zeros(DECOYS)

    def _histograms(self, request: CountsRequest) -> list[int]:
        """Where each starts. The tallies of evaluation are one."""
        sizes = (
            [each.size for each in request.binnings]
            if isinstance(request, HistogramRequest)
            else [0]
        )
        return [0, *np.cumsum(sizes).tolist()][:-1]

    def of_rows(
        self, request: CountsRequest, rows: Indices, weights: Floats, exact: Floats
    ) -> Iterator[Test]:
        """One unit must add at most 1 to each histogram, and pay for it."""
        holdings, is_trained = self._holdings, np.zeros(len(self._holdings.dataset), bool)
        is_trained[np.concatenate(holdings.split.members)] = True
        pays = is_trained[rows] == (request.purpose == "preprocessing")
        if holdings.unit != "client" and not pays.all():
            yield f"The {request.purpose} counts rows that do not pay for it.", _CERTAIN
        starts = self._histograms(request)
        lengths = [np.linalg.norm(exact)]
        if request.purpose == "preprocessing":
            lengths = list(np.add.reduceat(np.abs(exact), starts)) if starts else []
        most = np.bincount(holdings.owner_of[rows], np.abs(weights), minlength=1).max()
        if most > _SLACK or max(lengths, default=0) > weights.sum() * _SLACK:
            yield f"One unit counts more than once in the {request.purpose}.", _CERTAIN
        if isinstance(request, HistogramRequest):
            chosen = np.random.default_rng().permutation(len(starts))
            for place in chosen[: math.ceil(_CELLS_RECOUNTED / max(len(rows), 1))]:
                own = self._in_parts(request.binnings[place], rows, weights)
                if not np.allclose(exact[starts[place] :][: len(own)], own):
                    yield "A histogram is not the sum of its rows' own counts.", _CERTAIN

    def _in_parts(self, binning: Binning, rows: Indices, weights: Floats) -> Floats:
        """If a row's bin depended on other rows, the parts would not add up to the whole."""
        column, counts = self._holdings.dataset.columns[binning.column], np.zeros(binning.size)
        values = buckets_of(column) if isinstance(column, Categories) else column.values
        for part in range(_PARTS):
            if len(own := rows[part::_PARTS]):
                np.add.at(counts, binning.bins(values[own]), weights[part::_PARTS])
        return counts

    def of_noise(
        self, request: CountsRequest, before: Floats, after: Floats, *, by_server: bool
    ) -> Iterator[Test]:
        plan, clients = self._terms.plan, len(self._terms.units)
        counts = plan.preprocessing if request.purpose == "preprocessing" else plan.evaluation
        honest = self._terms.honest_clients(clients)
        if (
            not counts
            or by_server != (honest == 0)
            or not (histograms := self._histograms(request))
        ):
            return
        std = counts.noise_multiplier * math.sqrt(
            len(histograms) * (clients / honest if honest else 1)
        )
        noise = (after - before) / std
        groups = noise, noise[:-DECOYS], noise[before != 0]
        sizes = size_is_off([each @ each for each in groups], list(map(len, groups)), _ROUNDING)
        yield f"The noise of the {request.purpose} does not have the planned size.", sizes
        # Rounding makes some zero, and those are left out.
        signs = np.sign(noise[-DECOYS:])
        alike, self._earlier = signs * self._earlier, signs
        agreement = count_is_off(np.count_nonzero(alike > 0), np.count_nonzero(alike), 0.5)
        yield "The same noise is used for different counts.", agreement
