"""Whether the counts of preprocessing and evaluation have their noise."""

import math
from collections.abc import Iterator

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.federation.messages import DECOYS, CountsRequest, EvaluationRequest
from fldp_audit.schema import Schema
from fldp_audit.scoring.breakdown import Breakdown
from fldp_audit.witness.counts import histogram_starts
from fldp_audit.witness.tails import Test, count_is_off, size_is_off
from fldp_audit.witness.terms import Terms

_ROUNDING = 1 / 32  # of the deviation, by which rounding may move a noisy count


class CountsNoise:
    def __init__(self, terms: Terms, schema: Schema) -> None:
        self._terms, self._schema = terms, schema
        self._earlier = np.zeros(DECOYS)

    def of(
        self, request: CountsRequest, before: Floats, after: Floats, *, by_server: bool
    ) -> Iterator[Test]:
        plan, clients = self._terms.plan, len(self._terms.units)
        counts = plan.counts_for(request.purpose)
        honest = self._terms.honest_clients(clients)
        if (
            not counts
            or by_server != (honest == 0)
            or not (histograms := histogram_starts(request))
        ):
            return
        adding = len(self._terms.watched)
        std = counts.noise_multiplier * math.sqrt(
            len(histograms) * (adding / honest if honest else 1)
        )
        noise, is_noised = (after - before) / std, np.ones(len(after), bool)
        if isinstance(request, EvaluationRequest) and plan.trust.type == "local":
            # A site's own bins have that site's noise alone.
            breakdown = Breakdown(self._schema, request.encoding, plan.detail)
            owners = breakdown.noised_by(len(noise) - DECOYS, DECOYS)
            noise[owners >= 0] *= math.sqrt(adding)
            is_noised = (owners < 0) | self._terms.is_watched[owners]
        parts = slice(None), slice(-DECOYS), slice(-DECOYS, -DECOYS // 2), slice(-DECOYS // 2, None)
        groups = [noise[before != 0], *(noise[each][is_noised[each]] for each in parts)]
        sizes = size_is_off([each @ each for each in groups], list(map(len, groups)), _ROUNDING)
        yield f"The noise of the {request.purpose} does not have the planned size.", sizes
        # Rounding makes some zero, and those are left out.
        signs = np.sign(noise[-DECOYS:])
        alike, self._earlier = signs * self._earlier, signs
        agreement = count_is_off(np.count_nonzero(alike > 0), np.count_nonzero(alike), 0.5)
        yield "The same noise is used for different counts.", agreement
