"""The property game: made-up clients with a chosen share of one group, on the run's global models."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fldp_audit.attacks.property_inference import ShareAttack, Updates
from fldp_audit.attacks.views import coalition_of
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.auditing.evidence import FinishedRun, Skipped
from fldp_audit.auditing.findings import Finding, PropertyLeak
from fldp_audit.auditing.verdicts import roc_of
from fldp_audit.common.arrays import Floats, Indices
from fldp_audit.common.errors import Refusal
from fldp_audit.common.progress import Progress
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.tables.cells import name_key
from fldp_audit.data.tables.roles import rows_with
from fldp_audit.federation.rounds import cohort_of
from fldp_audit.federation.watching import KeptRound, evenly
from fldp_audit.study import Observer

_FEWEST_ROWS = 8  # of the group and of the rest, in each half of the data
_FEWEST_TRIALS, _MOST_TRIALS = 12, 200  # of each kind
_KINDS = 8  # two for fitting, three for judging, and bystanders
_MOST_ROUNDS = 8
_COORDINATES = 2048
_UNITS_AT_ONCE = 1 << 23


def find_group(dataset: Dataset, wanted: str | None) -> tuple[str, NDArray[np.bool_]]:
    """The group's name and rows. It is `COLUMN=VALUE`, or a class; by default the last class."""
    column, is_pair, value = (wanted or dataset.labels.keys[-1]).partition("=")
    if not wanted or not is_pair:
        column, value = dataset.label_name, wanted or dataset.labels.keys[-1]
    if name_key(column) == name_key(dataset.label_name) or (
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
    random: np.random.Generator

    def client(self, size: int, share: float) -> Indices:
        count = self.random.binomial(size, share) if size < 10 else round(size * share)
        parts = (self.with_property, count), (self.without, size - count)
        return np.concatenate(
            [self.random.choice(units, n, replace=n > len(units)) for units, n in parts]
        )


class _Game:
    def __init__(
        self, run: FinishedRun, rounds: list[KeptRound], random: np.random.Generator
    ) -> None:
        self.run, self.rounds, self.random, plan = run, rounds, random, run.plan
        # The largest client has the least noise on its data.
        self.target = max(range(len(plan.clients)), key=lambda k: (plan.clients[k].units, k))
        self.size = (
            int(np.median([len(own) for own in run.bench.setup.holdings]))
            if plan.unit == "client"
            else plan.clients[self.target].units
        )
        # The last layers, which speak most directly of the data, and a sample of the rest.
        last = np.arange(max(len(run.final) - _COORDINATES // 2, 0), len(run.final))
        earlier = random.permutation(last[0])[: _COORDINATES // 2]
        self.coordinates = torch.from_numpy(np.append(earlier, last)).to(run.final.device)

    def updates(self, pool: _Pool, shares: Floats) -> Updates:
        """What clients with these shares send, through the real client code."""
        sent = np.empty((len(shares), len(self.rounds), len(self.coordinates)), np.float32)
        for chunk in np.array_split(
            np.arange(len(shares)), math.ceil(len(shares) * self.size / _UNITS_AT_ONCE)
        ):
            clients = np.full(len(chunk), self.target)
            cohort = cohort_of(
                self.run.plan, [pool.client(self.size, share) for share in shares[chunk]], clients
            )
            for index, kept in enumerate(self.rounds):

                def receive(
                    models: Indices,
                    updates: torch.Tensor,
                    chunk: Indices = chunk,
                    index: int = index,
                ) -> None:
                    sent[chunk[models], index] = (
                        updates[:, self.coordinates].nan_to_num(0, 0, 0).cpu().numpy()
                    )

                self.run.bench.clients.send(kept.before, cohort, clients, receive)
        return sent

    def bystanders(self, observer: Observer) -> float | None:
        """How many clients like the target hide it from the observer, or None if it is seen alone."""
        plan = self.run.plan
        if observer == "server" and plan.trust != "distributed":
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
            plan.server_noise()
            / plan.clients[self.target].units
            * self.random.standard_normal(updates.shape, np.float32)
        )
        return np.asarray(
            updates * drawn + math.sqrt(count) * (own - bystanders.mean(axis=0)) + noise, np.float32
        )


def _allowed_auc(run: FinishedRun, observer: Observer) -> float | None:
    """Swapping a client's data is removing one and adding another, so the curve applies twice."""
    fpr = np.linspace(0, 1, 1001)[1:]
    once = run.allowed_tpr(observer, fpr) if run.plan.unit == "client" else None
    twice = None if once is None else run.allowed_tpr(observer, once)
    return None if twice is None else float(twice.mean())


def _summary(run: FinishedRun, leak: PropertyLeak, scores: Scores) -> str:
    shares = f"{leak.low:.0%} from {leak.high:.0%} of {leak.group}"
    told = scores.auc_interval()[0] > 0.5
    text = (
        f"It tells {shares} with AUC {scores.auc:.2f}." if told else f"It could not tell {shares}."
    )
    if leak.auc_allowed is not None:
        return f"{text} The guarantee for whole clients allows an AUC of {leak.auc_allowed:.2f}."
    if run.plan.unit == "client" or run.plan.clip_norm is None:
        return f"{text} There is no guarantee against this."
    return (
        f"{text} Privacy for each {run.plan.unit} does not promise to stop this, so it is no"
        " violation; --unit client would limit it."
    )


def audit_properties(
    run: FinishedRun,
    observers: tuple[Observer, ...],
    wanted: str | None,
    shares: tuple[float, float],
    *,
    seconds: float,
    progress: Progress,
) -> list[Finding]:
    setup, (low, high), random = run.bench.setup, shares, np.random.default_rng()
    observers = tuple(
        each
        for each in observers
        if each == "server" or (each == "client" and len(run.plan.clients) > 1)
    )
    if not observers or not run.rounds:
        raise Skipped(
            "Property inference needs the rounds' updates, as the server or a client sees them."
        )
    group, has_property = find_group(setup.dataset, wanted)
    units = random.permutation(
        np.concatenate([*setup.holdings, setup.units_of(setup.split.outsiders)])
    )
    marked = has_property[run.rows_of_units(units)]
    if min(marked.sum(), (~marked).sum()) < 2 * _FEWEST_ROWS:
        raise Skipped(f"Property inference needs more rows with and without {group}.")
    fitting, judging = (
        _Pool(units[marked][half::2], units[~marked][half::2], random) for half in (0, 1)
    )

    client_rounds = (
        seconds
        * run.plan.rounds
        * run.plan.clients_per_round
        * run.plan.client_sample_rate
        / max(run.training_seconds, 1e-3)
    )
    if client_rounds < _KINDS * _FEWEST_TRIALS / 2 and not wanted:
        raise Skipped(
            "There was no time for property inference. Use --thorough, or name a --property."
        )
    count = int(np.clip(client_rounds / _KINDS / 50, 1, _MOST_ROUNDS))
    rounds = [run.rounds[index] for index in evenly(count, len(run.rounds))]
    trials = int(np.clip(client_rounds / _KINDS / len(rounds), _FEWEST_TRIALS, _MOST_TRIALS))
    game = _Game(run, rounds, random)

    fit_shares = random.uniform(0, min(high + low, 1), 2 * trials)
    fit_shares[:2] = low, high  # both answers occur however few the trials
    trial_shares = np.repeat([low, high, 0.0], trials)
    needs_company = any(game.bystanders(observer) is not None for observer in observers)
    work = [(fitting, fit_shares), (judging, trial_shares)]
    work += [
        (pool, np.full(n, marked.mean())) for pool, n in ((fitting, trials), (judging, 2 * trials))
    ] * needs_company
    sent: list[Updates] = []
    for pool, each in work:
        progress("Property inference", len(sent), len(work), group)
        sent.append(game.updates(pool, each))
    progress("Property inference", len(work), len(work), group)

    findings = []
    for observer in observers:
        company = game.bystanders(observer)
        fit, seen = (
            sent[:2]
            if company is None
            else (game.in_aggregate(sent[i], sent[i + 2], company) for i in (0, 1))
        )
        attack, judged = ShareAttack(fit, fit_shares, low, high), slice(2 * trials)
        values = attack.high_scores(seen[judged])
        scores, onset_accuracy = Scores.of(values[trials:], values[:trials]), None
        if len(rounds) > 2:
            onsets = random.integers(1, len(rounds), trials)
            appeared = (np.arange(len(rounds)) >= onsets[:, None])[:, :, None]
            spliced = np.where(appeared, seen[trials : 2 * trials], seen[2 * trials :])
            onset_accuracy = float((attack.onsets(spliced) == onsets).mean())
        leak = PropertyLeak(
            group=group,
            low=low,
            high=high,
            share_error=float(np.abs(attack.shares(seen[judged]) - trial_shares[judged]).mean()),
            share_error_by_chance=(high - low) / 2,
            onset_accuracy=onset_accuracy,
            onset_chance=None if onset_accuracy is None else 1 / (len(rounds) - 1),
            auc_allowed=_allowed_auc(run, observer),
        )
        findings.append(
            Finding(
                attack="property",
                family="property",
                observer=observer,
                summary=_summary(run, leak, scores),
                trials=2 * trials,
                auc=scores.auc,
                auc_interval=scores.auc_interval(),
                tpr_at_1pct_fpr=float(scores.tpr(0.01)) if trials >= 100 else None,
                claimed_epsilon=(
                    run.worst_guarantee(observer).epsilon if run.plan.unit == "client" else None
                ),
                roc=roc_of(scores),
                property=leak,
            )
        )
    return findings
