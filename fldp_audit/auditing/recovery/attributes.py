"""The attribute game: one column of training rows is guessed from the rest, and that of held-out rows too."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fldp_audit.attacks import Knowledge, Shadows, attributes
from fldp_audit.attacks.reconstruction import Domain
from fldp_audit.attacks.views import coalition_of, view_of
from fldp_audit.auditing.games import Allowance, Result, Skipped
from fldp_audit.auditing.membership import pick_candidates
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.recovery.failures import skippable
from fldp_audit.auditing.recovery.gain import gain
from fldp_audit.auditing.shadow_models import Candidates
from fldp_audit.common.arrays import Floats, Indices, Mask
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.data.dataset import Categories, Dataset, Prose
from fldp_audit.federation.transcript import evenly
from fldp_audit.findings import AttributeFinding
from fldp_audit.privacy.risks import most_inferred
from fldp_audit.schema import Classification, Task
from fldp_audit.study import Observer, name_key

_MOST_VALUES, _QUARTERS = 16, 4
_FEWEST_A_SIDE, _MOST_A_SIDE = 50, 2000
_FEWEST_JUDGED = 20
_MOST_ROUNDS = 16
_WORK = 6  # of aligning one variant with one round, in records of a step


def find_column(dataset: Dataset, wanted: str) -> str:
    """As the data spells it."""
    labels = dataset.label_name, dataset.event_name or dataset.label_name
    names = {name_key(each): each for each in (*dataset.columns, *labels)}
    if name_key(wanted) not in names:
        if name_key(wanted) in map(name_key, dataset.roles):
            raise Refusal(
                f"The column {wanted!r} is neither an input of the model nor its label, so it"
                " cannot be --sensitive."
            )
        raise unknown("--sensitive column", wanted, names.values())
    if isinstance(dataset.columns.get(name := names[name_key(wanted)]), Prose):
        raise Refusal(
            f"The column {name!r} is free text, so it has no values among which to choose."
        )
    return name


def values_among(own: np.ndarray, *, is_number: bool) -> tuple[Indices, Indices]:
    """Each row's value, or -1 for a rare one, and for each value the place of a row that stands for it."""
    kinds = own = np.nan_to_num(own, nan=-np.inf) if is_number else own
    if is_number and len(np.unique(own)) > _QUARTERS + 1:
        cuts = np.quantile(
            own[np.isfinite(own)], np.arange(1, _QUARTERS) / _QUARTERS, method="lower"
        )
        kinds = np.where(np.isfinite(own), np.searchsorted(cuts, own), -1)
    seen, counts = np.unique(kinds, return_counts=True)
    truth, donors = np.full(len(own), -1), []
    for value, kind in enumerate(seen[np.argsort(-counts, kind="stable")[:_MOST_VALUES]]):
        truth[alike := np.flatnonzero(kinds == kind)] = value
        donors.append(alike[np.argsort(own[alike])[len(alike) // 2]])
    return truth, np.array(donors)


def _values(dataset: Dataset, name: str, rows: Indices) -> tuple[Indices, Indices]:
    column = (
        dataset.labels
        if name == (dataset.event_name if dataset.targets else dataset.label_name)
        else dataset.counted(name)
    )
    if isinstance(column, Categories):
        return values_among(column.codes[rows], is_number=False)
    return values_among(column.values[rows], is_number=True)


def with_label(known: Tensor, labels: Tensor, task: Task) -> Tensor:
    is_class = isinstance(task, Classification)
    told = torch.nn.functional.one_hot(labels) if is_class else labels[:, None]
    return torch.cat((known, told * known.std()), dim=1)


def attribute_finding(
    name: str,
    observer: Observer,
    guesses: Indices,
    truth: Indices,
    is_member: Mask,
    *,
    values: int,
    claimed_epsilon: float | None,
    allowed: Callable[[float], Floats | float],
) -> AttributeFinding:
    """A guess of -1 is not judged. `allowed` gives the most success that the claim allows at a baseline."""
    is_guessed = guesses >= 0
    truth, is_member, guesses = truth[is_guessed], is_member[is_guessed], guesses[is_guessed]
    right = (guesses == truth).astype(float)
    found = gain(right[is_member], right[~is_member])
    return AttributeFinding(
        **found,
        attack=AttributeInference.family,
        observer=observer,
        summary=(
            f"It inferred {name} for {found['success']:.0%} of members and"
            f" {found['baseline']:.0%} of others."
        ),
        trials=len(truth),
        claimed_epsilon=claimed_epsilon,
        allowed=float(allowed(found["baseline_limit"])),
        column=name,
        values=values,
        commonest=float((truth == 0).mean()),
    )


class _Puzzle(NamedTuple):
    truth: Indices
    known: Tensor  # each row's other columns
    variants: Knowledge  # each row with each value in turn


def _puzzle(run: OwnedRun, name: str, candidates: Candidates) -> _Puzzle:
    truth, donors = _values(run.holdings.dataset, name, candidates.rows)
    features, labels = run.take(candidates.rows)
    known, values = features.flatten(1).clone(), len(donors)
    variants, their_labels = (each.repeat_interleave(values, dim=0) for each in (features, labels))
    dataset, given = run.holdings.dataset, labels[donors].repeat(len(labels))
    # A survival label holds two columns: its size is the time, and its sign the event.
    if name == dataset.event_name:
        their_labels = their_labels.copysign(given)
        known = with_label(known, labels.abs(), run.task)
    elif name == dataset.label_name and dataset.event_name:
        their_labels = given.copysign(their_labels)
        known = with_label(known, labels.sign(), run.task)
    elif name == dataset.label_name:
        their_labels = given
    else:
        (inputs,) = (
            e.inputs for e in Domain(run.encoding, features.cpu()).fields if e.code.name == name
        )
        variants[:, inputs], known[:, inputs] = features[donors, inputs].repeat(len(labels), 1), 0
        known = with_label(known, labels, run.task)
    mechanism, sites = run.plan.mechanism, candidates.clients.repeat(values)
    clip_norm = mechanism.clip_norm if mechanism.clips_each_record else None
    no_shadows = Shadows.none(len(sites), run.final)
    return _Puzzle(
        truth,
        known,
        Knowledge(run.task, run.trainer, variants, their_labels, sites, clip_norm, no_shadows),
    )


class AttributeInference(RealRowGame):
    """Real rows are not independent trials, so these findings bound no ε and raise no violation."""

    family = "attribute"
    time_fraction = 0.15

    @property
    def is_requested(self) -> bool:
        return bool(self.options.sensitive) or self.family in self.options.attack

    def check(self, dataset: Dataset) -> None:
        if not self.options.sensitive:
            raise Refusal("Attribute inference needs a column to infer. Name one with --sensitive.")
        for wanted in self.options.sensitive:
            find_column(dataset, wanted)

    def _column(
        self, run: OwnedRun, name: str, observers: list[Observer], allowance: Allowance
    ) -> Result:
        rounds = [run.rounds[at] for at in evenly(_MOST_ROUNDS, len(run.rounds))]
        a_row = _QUARTERS * len(observers) * (len(rounds) + 1) * _WORK * run.cost.a_record
        seconds = allowance.seconds * min(allowance.workers.machines, len(observers))
        a_side = int(np.clip(seconds / (2 * a_row), _FEWEST_A_SIDE, _MOST_A_SIDE))
        candidates, result = pick_candidates(run, a_side, "Attribute inference"), Result()
        truth, known, variants = _puzzle(run, name, candidates)
        if (values := int(truth.max()) + 1) < 2:
            raise Skipped(
                f"The column {name} has one value in the rows that were tried, so nothing could be inferred."
            )
        views = (view_of(observer, run.plan, run.final, rounds) for observer in observers)
        started = [allowance.workers.start(partial(attributes.signals, e, variants)) for e in views]
        prior = attributes.prior(known.double().numpy(force=True), truth, values)
        for observer, signals in zip(observers, started, strict=True):
            # Curious clients know their own records.
            judged = ~np.isin(
                candidates.clients, coalition_of(run.plan) if observer == "client" else ()
            )
            if judged.sum() < _FEWEST_JUDGED:
                result.skipped.append(
                    "Attribute inference by a client needs more held-out rows at the other clients."
                )
                continue
            with skippable(f"Attribute inference by the {observer}", result.skipped):
                seen = signals()
                own, is_member = truth[judged], candidates.is_member[judged]
                guesses = attributes.guesses(
                    prior[judged], seen.reshape(len(truth), values, -1)[judged], own, is_member
                )
                finding = attribute_finding(
                    name,
                    observer,
                    guesses,
                    own,
                    is_member,
                    values=values,
                    claimed_epsilon=run.ledger.worst_guarantee(observer).epsilon,
                    allowed=partial(most_inferred, run.ledger, observer),
                )
                result.findings.append(finding)
        return result

    def play(self, run: OwnedRun, allowance: Allowance) -> Result:
        names = list(
            dict.fromkeys(find_column(run.holdings.dataset, e) for e in self.options.sensitive)
        )
        observers = [e for e in self.observers if e != "client" or len(run.plan.clients) > 1]
        result = Result()
        for done, name in enumerate(names if observers else []):
            allowance.progress("Attribute inference", done, len(names), "")
            with skippable("Attribute inference", result.skipped):
                if done and allowance.is_long_over:
                    raise Skipped(f"--audit-seconds ran out before the column {name} was inferred.")
                result.add(self._column(run, name, observers, allowance.part(1 / len(names))))
        allowance.progress("Attribute inference", len(names), len(names), "")
        return result
