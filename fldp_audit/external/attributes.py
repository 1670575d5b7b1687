"""Attribute inference: each value of a column goes through the user's own preprocessing."""

import numpy as np
from torch import Tensor

from fldp_audit.attacks import Knowledge, PublicView, Shadows, View, attributes
from fldp_audit.auditing.games import Skipped
from fldp_audit.auditing.recovery.attributes import attribute_finding, values_among, with_label
from fldp_audit.auditing.recovery.failures import skippable
from fldp_audit.auditing.recovery.gain import Gain
from fldp_audit.common.arrays import Indices
from fldp_audit.external.case import Case, Played, p_value_of
from fldp_audit.external.tables import as_codes, is_number

_FEWEST_A_SIDE, _MOST_A_SIDE = 20, 2000
_VALUES_A_SIDE = 1 << 22  # since each row is copied for each value


def _variants(case: Case, name: str, rows: Indices, donors: Indices) -> tuple[Tensor, Tensor]:
    """The inputs and labels of each row with each donor's value in turn."""
    own, given = rows.repeat(len(donors)), np.tile(donors, len(rows))
    if name == case.tables.label_name:
        return case.inputs.values[own], case.labels.values[given]
    columns = {k: v[given if k == name else own] for k, v in case.tables.columns.items()}
    return case.inputs.of(columns), case.labels.values[own]


def _by(case: Case, name: str, view: View, among: Indices) -> Played:
    a_side = np.clip(_VALUES_A_SIDE // case.inputs.values[0].numel(), _FEWEST_A_SIDE, _MOST_A_SIDE)
    rows, tables, claim = case.some_of(among, int(a_side)), case.tables, case.claim
    if np.bincount(is_member := tables.is_member[rows], minlength=2).min() < _FEWEST_A_SIDE:
        raise Skipped(
            f"Attribute inference by the {view.observer} needs {_FEWEST_A_SIDE} members and as many"
            " non-members."
        )
    is_label = name == tables.label_name
    column = (tables.labels if is_label else tables.columns[name])[rows]
    is_amount = is_number(column) and not (is_label and case.labels.task.outputs > 1)
    truth, donors = values_among(
        column.astype(float) if is_amount else as_codes(column)[0], is_number=is_amount
    )
    if (values := len(donors)) < 2:
        raise Skipped(f"The column {name} has one value, so nothing could be inferred.")
    features, labels = _variants(case, name, rows, rows[donors])
    known = features[::values].flatten(1)  # with one and the same value in every row
    known = (known - known.mean(dim=0)) / (known.std(dim=0) + 1e-6)
    known = known if is_label else with_label(known, labels[::values], case.labels.task)
    sites, model = case.client_of[rows].repeat(values), case.model
    no_shadows = Shadows.none(len(sites), model.final)
    variants = Knowledge(model.task, model, features, labels, sites, case.clip_norm, no_shadows)
    seen = attributes.signals(view, variants).reshape(len(rows), values, -1)
    prior = attributes.prior(known.double().numpy(), truth, values)
    finding = attribute_finding(
        name,
        view.observer,
        attributes.guesses(prior, seen, truth, is_member),
        truth,
        is_member,
        values=values,
        claimed_epsilon=case.claimed_epsilon,
        # Swapping a row for another is removing one and adding one.
        allowed=lambda chance: claim.allowed(claim.allowed(chance)) if claim else 1.0,
    )
    gain = Gain(
        success=finding.success,
        success_interval=finding.success_interval,
        baseline=finding.baseline,
        baseline_limit=finding.baseline_limit,
        gain_interval=finding.gain_interval,
    )
    return Played(finding, p_value_of(gain))


def infer_attributes(case: Case, names: list[str], skipped: list[str]) -> list[Played]:
    rows, found = case.overlap.distinct, []
    views: list[tuple[View, Indices]] = [(PublicView(case.model.final), rows)]
    if case.updates:
        views.append((case.server_view, rows[case.are_watched(rows)]))
    for done, name in enumerate(names):
        for view, among in views:
            case.progress("Attribute inference", done, len(names), "")
            with skippable(f"Attribute inference by the {view.observer}", skipped):
                found.append(_by(case, name, view, among))
        case.progress("Attribute inference", done + 1, len(names), "")
    return found
