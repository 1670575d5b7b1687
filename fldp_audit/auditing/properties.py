"""The property game: made-up clients with a chosen share of one group, on the run's global models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fldp_audit.attacks.property_inference import ShareAttack, Updates
from fldp_audit.attacks.views import coalition_of
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.games import Allowance, Result, Skipped
from fldp_audit.auditing.owned_run import OwnedRun, RealRowGame
from fldp_audit.auditing.power import roc_of
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.tables.roles import rows_with
from fldp_audit.engine.workers import Workers
from fldp_audit.federation.transcript import KeptRound, evenly
from fldp_audit.findings.properties import PropertyFinding, PropertyLeak
from fldp_audit.privacy.units import UNITS
from fldp_audit.sites.local_training import LocalTraining
from fldp_audit.study import Observer, name_key

_FEWEST_ROWS = 8  # of the group and of the rest, in each half of the data
_FEWEST_TRIALS, _MOST_TRIALS = 12, 200  # of each kind
_KINDS = 8  # two for fitting, three for judging, and bystanders
_MOST_ROUNDS = 8
_TRIALS_BEFORE_MORE_ROUNDS = 50
_COORDINATES = 2048
_UNITS_AT_ONCE = 1 << 23
_FEWEST_TO_ROUND = 10  # units of a client; with fewer, rounding would bias its share


def find_group(dataset: Dataset, wanted: str | None) -> tuple[str, NDArray[np.bool_]]:
    """The group's name and rows. It is `COLUMN=VALUE`, or a class; by default the last class."""
    column, is_pair, value = (wanted or dataset.labels.keys[-1]).partition("=")
    if not wanted or not is_pair:
        column, value = dataset.event_name or dataset.label_name, wanted or dataset.labels.keys[-1]
    if (
        name_key(column) in map(name_key, (dataset.label_name, dataset.event_name or ""))
        and value.strip() in dataset.labels.keys
    ):
        rows = dataset.labels.codes == dataset.labels.keys.index(value.strip())
    elif (name_key(column) == name_key(dataset.label_name) and not dataset.targets) or (
        name_key(column) in ("class", "label") and not dataset.rows_where
    ):
        rows = rows_with(dataset.labels, column, value)
    elif dataset.rows_where:
        rows = dataset.rows_where(column, value)
    else:
        raise Refusal(
            "This data has no columns. Name a class instead, as in --property"
            f" label={dataset.labels.keys[-1]}."
        )
    if wanted and min(rows.sum(), (~rows).sum()) < 4 * _FEWEST_ROWS:
        raise Refusal(
            f"{rows.sum():,} of {len(rows):,} rows have {column.strip()}={value.strip()}. "
            f"Property inference needs {4 * _FEWEST_ROWS} with it and {4 * _FEWEST_ROWS} without."
        )
    return f"{column.strip()}={value.strip()}", rows


@dataclass(frozen=True)
class _Pool:
    """Half of the data. The attacker fits on one, and is judged on the other."""

    with_property: Indices
    without: Indices

    def client(self, size: int, share: float, random: np.random.Generator) -> Indices:
        count = random.binomial(size, share) if size < _FEWEST_TO_ROUND else round(size * share)
        parts = (self.with_property, count), (self.without, size - count)
        return np.concatenate(
            [random.choice(units, n, replace=n > len(units)) for units, n in parts]
        )


@dataclass(frozen=True)
class _Sender:
    """The real client code of the `target`, on made-up holdings of `size` units."""

    training: LocalTraining
    target: int
    size: int
    models: list[Tensor]  # the global one of each round
    coordinates: Tensor

    def updates(self, pool: _Pool, shares: Floats) -> Updates:
        random, clients = np.random.default_rng(), np.full(len(shares), self.target)
        holdings = [pool.client(self.size, share, random) for share in shares]
        cohort = self.training.cohort(holdings, clients)
        sent = np.empty((len(shares), len(self.models), len(self.coordinates)), np.float32)
        for index, model in enumerate(self.models):
            for senders, updates in self.training.updates(model, cohort, clients):
                sent[senders, index] = (
                    updates[:, self.coordinates].nan_to_num(0, 0, 0).cpu().numpy()
                )
        return sent


class _Trials:
    def __init__(self, run: OwnedRun, rounds: list[KeptRound], random: np.random.Generator) -> None:
        self.run, self.rounds, self.random, plan = run, rounds, random, run.plan
        # The largest client has the least noise on its data.
        self.target = max(range(len(plan.clients)), key=lambda k: (plan.clients[k].units, k))
        self.size = plan.clients[self.target].units
        if UNITS[plan.unit].is_whole_site:
            self.size = int(np.median([len(own) for own in run.holdings.trained]))
        # The last layers, which speak most directly of the data, and a sample of the rest.
        last = np.arange(max(len(run.final) - _COORDINATES // 2, 0), len(run.final))
        earlier = random.permutation(last[0])[: _COORDINATES // 2]
        self.coordinates = torch.from_numpy(np.append(earlier, last)).to(run.final.device)

    def updates(self, pool: _Pool, shares: Floats, workers: Workers) -> Callable[[], Updates]:
        """What to call for the updates of clients with these shares."""
        tasks = max(math.ceil(len(shares) * self.size / _UNITS_AT_ONCE), workers.slots)
        models = [kept.before for kept in self.rounds]
        sender = _Sender(self.run.training, self.target, self.size, models, self.coordinates)
        parts = np.array_split(shares, min(tasks, len(shares)))
        started = [workers.start(partial(sender.updates, pool, part)) for part in parts]
        return lambda: np.concatenate([result() for result in started])

    def bystanders(self, observer: Observer) -> float | None:
        """How many clients like the target hide it from the observer, or None if it is seen alone."""
        plan = self.run.plan
        if observer == "server" and plan.trust.server_sees_updates:
            return None
        known = coalition_of(plan) if observer == "client" else ()
        others = [
            client.units
            for k, client in enumerate(plan.clients)
            if k != self.target and k not in known
        ]
        taking_part = plan.client_sample_rate * plan.clients_per_round / len(plan.clients)
        return taking_part * sum(others) / plan.clients[self.target].units

    def in_aggregate(self, updates: Updates, bystanders: Updates, count: float) -> Updates:
        """The sum has the mean and covariance of `count` bystanders; each trial has one of its own."""
        plan = self.run.plan
        drawn = self.random.random((*updates.shape[:2], 1)) < plan.client_sample_rate
        own = bystanders[
            self.random.permutation(len(bystanders))[np.arange(len(updates)) % len(bystanders)]
        ]
        noise = (
            plan.server_noise_std
            / plan.clients[self.target].units
            * self.random.standard_normal(updates.shape, np.float32)
        )
        return np.asarray(
            updates * drawn + math.sqrt(count) * (own - bystanders.mean(axis=0)) + noise, np.float32
        )


def _summary(run: OwnedRun, leak: PropertyLeak, scores: Scores) -> str:
    shares = f"{leak.low:.0%} from {leak.high:.0%} of {leak.group}"
    told = scores.auc_interval()[0] > 0.5
    text = (
        f"It tells {shares} with AUC {scores.auc:.2f}." if told else f"It could not tell {shares}."
    )
    if leak.auc_allowed is not None:
        return f"{text} The guarantee for whole clients allows an AUC of {leak.auc_allowed:.2f}."
    if UNITS[run.plan.unit].is_whole_site or not run.has_claim:
        return f"{text} There is no guarantee against this."
    return (
        f"{text} Privacy for each {run.plan.unit} does not promise to stop this, so it is no"
        " violation; --unit client would limit it."
    )


class PropertyInference(RealRowGame):
    family = "property"
    time_fraction = 0.12

    @property
    def is_requested(self) -> bool:
        return super().is_requested or bool(self.options.property)

    def check(self, dataset: Dataset) -> None:
        if self.options.property:
            find_group(dataset, self.options.property)
        if self.options.property_low >= self.options.property_high:
            raise Refusal("--property-low must be below --property-high.")

    def _effort(self, run: OwnedRun, seconds: float) -> tuple[list[KeptRound], int]:
        """The rounds to use, and the trials of each kind."""
        plan = run.plan
        updates_made = plan.rounds * plan.clients_per_round * plan.client_sample_rate
        of_each_kind = seconds * updates_made / run.training_seconds / _KINDS
        if of_each_kind < _FEWEST_TRIALS / 2 and not self.options.property:
            raise Skipped(
                "The audit's work did not cover property inference. Use --thorough, or name a --property."
            )
        count = int(np.clip(of_each_kind / _TRIALS_BEFORE_MORE_ROUNDS, 1, _MOST_ROUNDS))
        rounds = [run.rounds[index] for index in evenly(count, len(run.rounds))]
        return rounds, int(np.clip(of_each_kind / len(rounds), _FEWEST_TRIALS, _MOST_TRIALS))

    def play(self, run: OwnedRun, allowance: Allowance) -> Result:
        observers = [
            each
            for each in self.observers
            if each == "server" or (each == "client" and len(run.plan.clients) > 1)
        ]
        if not observers or not run.rounds:
            raise Skipped(
                "Property inference needs the rounds' updates, as the server or a client sees them."
            )
        random = np.random.default_rng()
        group, has_property = find_group(run.holdings.dataset, self.options.property)
        units = random.permutation(run.all_units)
        marked = has_property[run.rows_of(units)]
        if min(marked.sum(), (~marked).sum()) < 2 * _FEWEST_ROWS:
            raise Skipped(f"Property inference needs more rows with and without {group}.")
        fitting, judging = (
            _Pool(units[marked][half::2], units[~marked][half::2]) for half in (0, 1)
        )
        rounds, count = self._effort(run, allowance.seconds * allowance.workers.machines)
        trials = _Trials(run, rounds, random)

        low, high = self.options.property_low, self.options.property_high
        fit_shares = random.uniform(0, min(high + low, 1), 2 * count)
        fit_shares[:2] = low, high  # both answers occur however few the trials
        work = [(fitting, fit_shares), (judging, np.repeat([low, high, 0.0], count))]
        if any(trials.bystanders(observer) is not None for observer in observers):
            usual = np.full(count, marked.mean())
            work += [(fitting, usual), (judging, np.tile(usual, 2))]
        sent: list[Updates] = []
        for updates in [trials.updates(*each, allowance.workers) for each in work]:
            if allowance.is_long_over:
                raise Skipped("--audit-seconds ran out during property inference.")
            allowance.progress("Property inference", len(sent), len(work), group)
            sent.append(updates())
        allowance.progress("Property inference", len(work), len(work), group)

        result = Result()
        for observer in observers:
            fit, seen = sent[:2]
            if (bystanders := trials.bystanders(observer)) is not None:
                fit, seen = (trials.in_aggregate(sent[i], sent[i + 2], bystanders) for i in (0, 1))
            attack = ShareAttack(fit, fit_shares, low, high)
            result.findings.append(self._judge(trials, observer, group, attack, seen))
        return result

    def _judge(
        self, trials: _Trials, observer: Observer, group: str, attack: ShareAttack, seen: Updates
    ) -> PropertyFinding:
        """`seen` has equally many clients with the low share, with the high one and with none."""
        run, rounds = trials.run, len(trials.rounds)
        low, high = self.options.property_low, self.options.property_high
        with_low, with_high, with_none = np.split(seen, 3)
        scores, onset_accuracy = Scores.of(*map(attack.high_scores, (with_high, with_low))), None
        if rounds > 2:
            onsets = trials.random.integers(1, rounds, len(with_high))
            appeared = (np.arange(rounds) >= onsets[:, None])[:, :, None]
            found = attack.onsets(np.where(appeared, with_high, with_none))
            onset_accuracy = float((found == onsets).mean())
        errors = attack.shares(with_low) - low, attack.shares(with_high) - high
        leak = PropertyLeak(
            group=group,
            low=low,
            high=high,
            share_error=float(np.abs(errors).mean()),
            share_error_by_chance=(high - low) / 2,
            onset_accuracy=onset_accuracy,
            onset_chance=None if onset_accuracy is None else 1 / (rounds - 1),
            auc_allowed=run.ledger.allowed_auc(observer),
        )
        claim = run.ledger.worst_guarantee(observer).epsilon
        return PropertyFinding(
            attack="property",
            observer=observer,
            summary=_summary(run, leak, scores),
            trials=len(with_low) + len(with_high),
            auc=scores.auc,
            auc_interval=scores.auc_interval(),
            tpr_at_1pct_fpr=float(scores.tpr(0.01)) if len(with_low) >= 100 else None,
            claimed_epsilon=claim if UNITS[run.plan.unit].is_whole_site else None,
            roc=roc_of(scores),
            property=leak,
        )
