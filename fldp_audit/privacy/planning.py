"""From options and a schema to a plan. No row is in reach, and what no proof covers is refused."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from fldp_audit.accountants import Gaussian, calibrate_noise, get_accountant, spend
from fldp_audit.accountants.limits import MIN_DELTA
from fldp_audit.common.errors import Refusal
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.privacy import counts_planning
from fldp_audit.privacy.cover import cover_of
from fldp_audit.privacy.defaults import TrainingDefaults, default_delta, largest_rate
from fldp_audit.privacy.ledger import Ledger
from fldp_audit.privacy.mechanisms import mechanism_for
from fldp_audit.privacy.optimisers import ADAM_MOMENTUM, ServerOptimiser
from fldp_audit.privacy.plan import Earlier, Plan
from fldp_audit.privacy.spending import Spending
from fldp_audit.privacy.trust import TrustModel, choose_trust
from fldp_audit.privacy.units import UNITS
from fldp_audit.schema import Schema
from fldp_audit.study import PrivacyOptions, TrainingOptions

MAX_CLIENT_ROUNDS = 20_000_000

_WITNESS_FRACTION, _MOST_WITNESS_DELTA = 1e-7, 1e-12
_SETTLING_TIME = 8  # times the memory of its momentum, which a run needs in order to settle
_MOST_SPENT_EARLIER = 0.98  # of the budget
_SCHEDULE_STREAM = 1  # of the public generator; dropouts use another


def _delta(privacy: PrivacyOptions, trust: TrustModel, schema: Schema) -> float:
    """δ is held against all units together, since each has its own chance of an exception."""
    sizes, whole_sites = [each.units for each in schema.clients], UNITS[schema.unit].is_whole_site
    everyone = sum(sizes) + (0 if whole_sites else sum(each.held_out for each in schema.clients))
    default = default_delta(everyone, sum(sizes) if trust.pools_noise else max(sizes))
    if privacy.large_delta and not schema.public_data:
        raise Refusal("--large-delta is for public data only.")
    if (privacy.delta or 0) >= 1 / everyone and not (privacy.no_privacy or privacy.large_delta):
        raise Refusal(
            f"A delta of {privacy.delta:g} is at least 1/{everyone}, so it would allow publishing"
            f" one {schema.unit} outright. Choose one well below that, such as {default:g}."
        )
    if (privacy.delta or default) < 10 * MIN_DELTA:
        raise Refusal(f"A run needs a delta of at least {10 * MIN_DELTA:g}.")
    return privacy.delta or default


def _schedule(clients: int, per_round: int, rounds: int, seed: int) -> tuple[tuple[int, ...], ...]:
    """Random, but even. It is public, so no guarantee is amplified by it."""
    random, turns = np.random.default_rng([seed, _SCHEDULE_STREAM]), np.zeros(clients)
    schedule = []
    for _ in range(rounds):
        chosen = np.sort(np.argpartition(turns + random.random(clients), per_round - 1)[:per_round])
        turns[chosen] += 1
        schedule.append(tuple(chosen.tolist()))
    return tuple(schedule)


def _server_optimiser(
    training: TrainingOptions, defaults: TrainingDefaults, rounds: int, *, is_whole_site: bool
) -> ServerOptimiser | None:
    momentum = training.server_momentum
    if momentum is None:
        # The usual momentum goes with the usual steps, and one is enough.
        is_usual = not (is_whole_site or training.momentum or training.server_learning_rate)
        usual = round(max(min(defaults.server_momentum, 1 - _SETTLING_TIME / rounds), 0), 2)
        momentum = usual if is_usual and training.optimizer == "sgd" else 0.0
        momentum = ADAM_MOMENTUM if training.server_optimizer == "adam" else momentum
    average_last = defaults.average_last if training.average_last is None else training.average_last
    chosen = ServerOptimiser(
        name=training.server_optimizer, momentum=momentum, average_last=average_last
    )
    return None if chosen == ServerOptimiser() else chosen


def _outline(
    training: TrainingOptions,
    privacy: PrivacyOptions,
    schema: Schema,
    defaults: TrainingDefaults,
    seed: int,
    earlier: Earlier | None,
) -> Plan:
    """The plan, still without noise."""
    unit, trust = UNITS[schema.unit], choose_trust(privacy)
    mechanism, (clients, rounds) = mechanism_for(unit).outline(
        training, privacy, trust, schema, defaults
    )
    rounds, per_round = training.rounds or rounds, training.clients_per_round or len(clients)
    if per_round > len(clients):
        raise Refusal(f"--clients-per-round is {per_round}, but there are {len(clients)} clients.")
    if rounds * len(clients) > MAX_CLIENT_ROUNDS:
        raise Refusal(
            f"Rounds times clients is {rounds * len(clients):,}; the limit is"
            f" {MAX_CLIENT_ROUNDS:,}."
        )
    in_secret = trust.hides_participants and unit.is_whole_site
    scheduled = per_round < len(clients) and not in_secret
    delta = _delta(privacy, trust, schema)
    return Plan(
        trust=trust,
        unit=schema.unit,
        mechanism=mechanism,
        clients=clients,
        rounds=rounds,
        schedule=_schedule(len(clients), per_round, rounds, seed) if scheduled else None,
        client_sample_rate=per_round / len(clients) if in_secret else 1.0,
        seed=seed,
        server_learning_rate=training.server_learning_rate or 1.0,
        server=_server_optimiser(training, defaults, rounds, is_whole_site=unit.is_whole_site),
        earlier=earlier,
        witness_covers_swaps=True,
        sites_per_person=schema.sites_per_person,
        counts_turns=scheduled and schema.sites_per_person > 1,
        epsilon=privacy.epsilon,
        delta=delta,
        witness_delta=max(min(_WITNESS_FRACTION * delta, _MOST_WITNESS_DELTA), 2 * MIN_DELTA),
        accountant=privacy.accountant,
        budget=privacy.budget,
    )


def _with_noise(plan: Plan, needed: list[float]) -> Plan:
    """`needed` has the noise multiplier that each client's guarantee must count."""
    if plan.trust.pools_noise or plan.counts_turns:
        needed = [max(needed)] * len(needed)
    shares = [plan.trust.share_out(each, plan.clients_per_round) for each in needed]
    clients = tuple(
        replace(client, noise_multiplier=noise.client)
        for client, noise in zip(plan.clients, shares, strict=True)
    )
    return replace(plan, clients=clients, server_noise_multiplier=shares[0].server)


def _calibrated(plan: Plan, epsilon: float) -> Plan:
    @cache
    def noise_for(spent: Spending) -> float:
        event = spent.with_rounds(1).training_event
        return plan.noise_split * calibrate_noise(
            sample_rate=event.sample_rate,
            steps_per_round=event.steps,
            rounds=max(spent.training.count, 1),
            epsilon=epsilon,
            delta=plan.mechanism_delta,
            accountant=plan.accountant,
            budget=plan.budget,
            earlier=spent.with_rounds(0).by_round(),
        )

    return _with_noise(plan, [noise_for(each.trained) for each in Ledger.forecast(plan).accounts])


def _worst_epsilon(plan: Plan) -> float:
    return Ledger.forecast(plan).worst_guarantee().epsilon


def _cut_to_budget(plan: Plan, epsilon: float) -> Plan:
    def first(rounds: int) -> Plan:
        schedule = plan.schedule and plan.schedule[:rounds]
        return replace(plan, rounds=rounds, schedule=schedule, epsilon=epsilon)

    affordable, too_many = 0, plan.rounds + 1
    while too_many - affordable > 1:
        middle = (affordable + too_many) // 2
        if _worst_epsilon(first(middle)) <= epsilon:
            affordable = middle
        else:
            too_many = middle
    if not affordable:
        raise Refusal(f"Even one round costs more than an epsilon of {epsilon:g} at this noise.")
    return first(affordable)


def _final_noise_std(plan: Plan) -> float:
    """Of all the noise that ends up in each weight of the final model."""

    def variance(index: int) -> float:
        return (plan.sum_noise_std(plan.invited(index)) / plan.total_weight(index)) ** 2

    variances = list(map(variance, range(plan.rounds))) if plan.schedule else variance(0)
    gains = (plan.server or ServerOptimiser()).round_gains(plan.rounds)
    return plan.server_learning_rate * math.sqrt((gains**2 * variances).sum())


def _adam_rate(server: ServerOptimiser, rounds: int, defaults: TrainingDefaults) -> float:
    """Adam scales the noise in an update to about 1, whatever the clients' learning rate."""
    return largest_rate(defaults.max_adam_rate, math.hypot(*server.round_gains(rounds)), defaults)


def _share_left(plan: Plan, epsilon: float) -> float:
    """What is left of the budget, as a share of its μ²."""
    if not (plan.earlier and plan.earlier.mu):
        return 1.0
    if plan.mechanism_delta < plan.delta / 2:
        raise Refusal(
            f"To start from an earlier run, delta must be at least {3 * plan.earlier.delta:.1g}."
        )
    spent = spend([[Gaussian(1 / plan.earlier.mu)]], plan.mechanism_delta, plan.accountant).epsilon
    if spent > _MOST_SPENT_EARLIER * epsilon:
        raise Refusal(
            f"The budget is for both runs together, and the earlier one has spent ε = {rounded_up(spent)}"
            f" of {epsilon:g}. Give a larger one."
        )
    return 1 - (spent / epsilon) ** 2


def make_plan(
    training: TrainingOptions,
    privacy: PrivacyOptions,
    schema: Schema,
    defaults: TrainingDefaults,
    seed: int = 0,
    earlier: Earlier | None = None,
) -> Plan:
    """Guarantee: with a target ε, running the whole plan keeps every unit within it."""
    if privacy.epsilon is None and privacy.noise_multiplier is None and not privacy.no_privacy:
        raise Refusal("Give one of --epsilon, --noise-multiplier and --no-privacy.")
    if privacy.stop_at_epsilon and privacy.noise_multiplier is None:
        raise Refusal("--stop-at-epsilon goes with --noise-multiplier.")
    if privacy.clip_quantile and not privacy.makes_claim:
        raise Refusal("--clip-quantile goes with a run that has noise.")
    get_accountant(privacy.accountant)  # refuses an unknown name
    # A clip norm that adapts is only a first guess, and so does not set the learning rates.
    usual = replace(privacy, clip_norm=None) if privacy.clip_quantile else privacy
    plan = _outline(training, usual, schema, defaults, seed, earlier)
    plan = replace(
        plan, centring=counts_planning.wanted_centring(schema, training, privacy, defaults)
    )
    if privacy.epsilon:
        left = privacy.epsilon * math.sqrt(_share_left(plan, privacy.epsilon))
        plan = counts_planning.with_shared_budget(
            plan, schema, left if earlier else privacy.epsilon, privacy.clip_quantile
        )
        plan = _calibrated(plan, privacy.epsilon)
    else:
        plan = _with_noise(plan, [privacy.noise_multiplier or 0.0] * len(plan.clients))
        epsilon = privacy.stop_at_epsilon or _worst_epsilon(plan)
        plan = counts_planning.with_shared_budget(plan, schema, epsilon, privacy.clip_quantile)
        if privacy.stop_at_epsilon:
            plan = _cut_to_budget(plan, privacy.stop_at_epsilon)
    mechanism, server_rate = plan.mechanism.tuned(training, _final_noise_std(plan), defaults)
    if plan.clipping and not training.server_learning_rate:
        server_rate = min(server_rate, 1.0)  # updates then keep about their own length
    if plan.server and plan.server.name == "adam" and not training.server_learning_rate:
        server_rate = _adam_rate(plan.server, plan.rounds, defaults)
    if plan.centring and plan.centring.norm:
        knots = counts_planning.useful_knots(plan, schema) if defaults.may_bend else 0
        knots = knots if training.knots is None else training.knots
        plan = replace(plan, centring=replace(plan.centring, knots=knots))
    elif training.knots:
        raise Refusal("--knots goes with inputs that this run centres. Give --centre-inputs yes.")
    # The noise was set for a run that loses no round.
    plan = replace(
        plan,
        mechanism=mechanism,
        server_learning_rate=server_rate,
        dropout_rate=privacy.dropout_rate,
    ).with_clip_norm(privacy.clip_norm)
    return counts_planning.with_held_out_budget(replace(plan, cover=cover_of(plan)), schema)
