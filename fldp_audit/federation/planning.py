"""From a study and the public shape of its data to a plan. What no proof covers is refused."""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import median

import numpy as np

from fldp_audit.accountants import SampledGaussian, calibrate, calibrate_noise, get_accountant
from fldp_audit.accountants.comparison import steps_in_epochs
from fldp_audit.common.errors import Refusal
from fldp_audit.federation import defaults
from fldp_audit.federation.ledger import Ledger, Spending, stated_epsilon
from fldp_audit.federation.plan import ClientPlan, LocalWork, Plan
from fldp_audit.study import Study, Unit

MAX_CLIENT_ROUNDS = 20_000_000

# Preprocessing gets the noise at which a histogram's error is this share of the rows, unless that
# would cost more than the given share of ε. Under tight composition, 0.45 leaves training 0.87.
_HISTOGRAM_ERROR, _USELESS_ERROR = 1e-3, 0.3
_MOST_FOR_PREPROCESSING = {True: 0.45, False: 0.2}  # by whether the composition is tight


@dataclass(frozen=True)
class PublicShape:
    """All that planning may know about the data."""

    names: list[str]
    units: list[int]
    input_shape: tuple[int, ...]
    sites_per_person: int = 1
    unknown_columns: int = 0
    preprocessing_passes: int = 0


def unit_of(study: Study, has_people: bool) -> Unit:
    if study.unit == "person" and not has_people:
        raise Refusal("--unit person needs --person-column, to know whose rows belong together.")
    return study.unit or ("person" if has_people else "record")


def _refuse_unproven(study: Study, unit: Unit, clients: int) -> None:
    if not study.given("epsilon", "noise_multiplier", "no_privacy"):
        raise Refusal("Give one of --epsilon, --noise-multiplier and --no-privacy.")
    if study.stop_at_epsilon and study.noise_multiplier is None:
        raise Refusal("--stop-at-epsilon goes with --noise-multiplier.")
    cohort = study.clients_per_round or clients
    if cohort > clients:
        raise Refusal(f"--clients-per-round is {cohort}, but there are {clients} clients.")
    if study.trust != "distributed" and (study.dropouts or study.dropout_rate):
        raise Refusal("--dropouts and --dropout-rate go with --trust distributed.")
    if study.trust == "distributed" and cohort <= study.colluders + study.dropouts:
        raise Refusal(
            f"Of {cohort} clients a round, {study.colluders} may collude and {study.dropouts} drop"
            " out, which leaves no noise to count on."
        )
    if (
        study.trust != "local"
        and unit != "client"
        and (study.local_epochs or (study.local_steps or 1) > 1)
    ):
        raise Refusal(
            f"With --trust {study.trust} and --unit {unit}, the proof covers one step a round: a"
            " second local step would start from weights that lack the noise. Drop --local-epochs"
            " and --local-steps, or use --trust local or --unit client."
        )


def _delta(study: Study, unit: Unit, units: list[int]) -> float:
    # Under local trust each client's release stands alone.
    protected = max(units) if study.trust == "local" and unit != "client" else sum(units)
    if study.delta and study.delta >= 1 / protected and not study.no_privacy:
        raise Refusal(
            f"A delta of {study.delta:g} is at least 1/{protected}, so it would allow publishing"
            f" one {unit} outright. Choose one well below that, such as"
            f" {defaults.delta(protected):g}."
        )
    return study.delta or defaults.delta(protected)


def _clients(
    study: Study, shape: PublicShape, unit: Unit, batch_size: int
) -> tuple[ClientPlan, ...]:
    # Shared noise, or a person at several sites, needs the same mechanism everywhere.
    common = study.trust != "local" or shape.sites_per_person > 1
    plans = []
    for name, units in zip(shape.names, shape.units, strict=True):
        basis = round(sum(shape.units) / len(shape.units)) if common else units
        steps = study.local_steps or steps_in_epochs(basis, batch_size, study.local_epochs or 1)
        if not study.given("rounds", "batch_size", "local_epochs", "local_steps"):
            steps = min(steps, defaults.LOCAL_STEPS)
        one_step = unit == "client" or study.trust != "local"
        plans.append(
            ClientPlan(name, units, min(batch_size / basis, 1.0), 1 if one_step else steps, 0.0)
        )
    return tuple(plans)


def _schedule(clients: int, cohort: int, rounds: int, seed: int) -> tuple[tuple[int, ...], ...]:
    """Random, but even. It is public, so no guarantee is amplified by it."""
    random, turns, schedule = np.random.default_rng([seed, 1]), np.zeros(clients), []
    for _ in range(rounds):
        chosen = np.sort(np.argpartition(turns + random.random(clients), cohort - 1)[:cohort])
        turns[chosen] += 1
        schedule.append(tuple(chosen.tolist()))
    return tuple(schedule)


def _with_noise(plan: Plan, sigmas: list[float]) -> Plan:
    """`sigmas` are each client's under local trust, and otherwise that of the whole sum."""
    if plan.trust == "central":
        return replace(plan, server_noise_multiplier=max(sigmas))
    if plan.trust == "distributed":
        shares = plan.clients_per_round - plan.colluders - plan.dropouts
        sigmas = [max(sigmas) / math.sqrt(shares)] * len(sigmas)
    pairs = zip(plan.clients, sigmas, strict=True)
    return replace(
        plan, clients=tuple(replace(client, noise_multiplier=sigma) for client, sigma in pairs)
    )


def _calibrated(plan: Plan, epsilon: float) -> Plan:
    @cache
    def noise_for(event: SampledGaussian, rounds: int) -> float:
        return calibrate_noise(
            sample_rate=event.sample_rate,
            steps_per_round=event.steps,
            rounds=max(rounds, 1),
            epsilon=epsilon,
            delta=plan.delta,
            accountant=plan.accountant,
            budget=plan.budget,
            earlier=[(plan.preprocessing,)] if plan.preprocessing else (),
        )

    split = 1.0 if plan.trust == "local" else math.sqrt(plan.sites_per_person)
    accounts = Ledger.open(plan).accounts
    return _with_noise(
        plan, [split * noise_for(each.spent.each_round, each.allowance) for each in accounts]
    )


def _worst_epsilon(plan: Plan) -> float:
    spendings: set[Spending] = {account.spent for account in Ledger.forecast(plan).accounts}
    return max(stated_epsilon(each, plan.delta, plan.accountant, plan.budget) for each in spendings)


def _preprocessing(plan: Plan, shape: PublicShape, epsilon: float) -> SampledGaussian | None:
    passes = shape.preprocessing_passes
    if not passes or epsilon == 0:
        return None
    if epsilon == math.inf:
        return SampledGaussian(1.0, 0.0, passes)
    tight = plan.budget == "whole-run" and plan.accountant not in ("basic", "advanced")
    least = calibrate(
        sample_rate=1.0,
        epsilon=epsilon * _MOST_FOR_PREPROCESSING[tight],
        steps=passes,
        delta=plan.delta if tight else plan.delta / (plan.rounds + 1),
        accountant="prv" if tight else plan.accountant,
    )
    error_per_sigma = (
        plan.pooled_noise_factor() * math.sqrt(shape.unknown_columns) / sum(shape.units)
    )
    if least * error_per_sigma > _USELESS_ERROR:
        return None
    return SampledGaussian(
        1.0, max(least, min(_HISTOGRAM_ERROR / error_per_sigma, 20 * least)), passes
    )


def _cut_to_budget(plan: Plan, epsilon: float) -> Plan:
    def first(rounds: int) -> Plan:
        return replace(
            plan, rounds=rounds, schedule=plan.schedule and plan.schedule[:rounds], epsilon=epsilon
        )

    affordable, too_many = 0, plan.rounds + 1
    while too_many - affordable > 1:
        middle = (affordable + too_many) // 2
        affordable, too_many = (
            (middle, too_many) if _worst_epsilon(first(middle)) <= epsilon else (affordable, middle)
        )
    if not affordable:
        raise Refusal(f"Even one round costs more than an epsilon of {epsilon:g} at this noise.")
    return first(affordable)


def _outline(study: Study, shape: PublicShape, unit: Unit, habits: defaults.Habits) -> Plan:
    """The plan, still without noise."""
    typical = round(median(shape.units))
    batch_size = study.batch_size or (
        defaults.UPDATE_BATCH_SIZE if unit == "client" else defaults.batch_size(habits, typical)
    )
    clients = _clients(study, shape, unit, batch_size)
    middle = sorted(clients, key=lambda client: client.units)[len(clients) // 2]
    rounds = study.rounds or (
        defaults.UPDATE_ROUNDS
        if unit == "client"
        else defaults.rounds(habits, middle.sample_rate, middle.steps)
    )
    cohort = study.clients_per_round or len(clients)
    if rounds * len(clients) > MAX_CLIENT_ROUNDS:
        raise Refusal(
            f"Rounds times clients is {rounds * len(clients):,}; the limit is"
            f" {MAX_CLIENT_ROUNDS:,}."
        )
    in_secret = study.trust == "central" and unit == "client"
    return Plan(
        trust=study.trust,
        unit=unit,
        clients=clients,
        rounds=rounds,
        schedule=(
            None
            if in_secret or cohort == len(clients)
            else _schedule(len(clients), cohort, rounds, study.seed)
        ),
        client_sample_rate=cohort / len(clients) if in_secret else 1.0,
        local_work=(
            LocalWork(batch_size, study.local_epochs or 1, study.local_steps)
            if unit == "client"
            else None
        ),
        learning_rate=study.learning_rate or habits.plain_learning_rate * (1 - study.momentum),
        momentum=study.momentum,
        server_learning_rate=study.server_learning_rate or 1.0,
        clip_norm=(
            None
            if study.no_privacy
            else study.clip_norm
            or (defaults.UPDATE_CLIP_NORM if unit == "client" else defaults.CLIP_NORM)
        ),
        colluders=study.colluders,
        dropouts=study.dropouts,
        dropout_rate=study.dropout_rate,
        sites_per_person=shape.sites_per_person,
        epsilon=study.epsilon,
        delta=_delta(study, unit, shape.units),
        accountant=study.accountant,
        budget=study.budget,
    )


def make_plan(study: Study, shape: PublicShape, unit: Unit) -> Plan:
    """Guarantee: with a target ε, running the whole plan keeps every client within it."""
    _refuse_unproven(study, unit, len(shape.names))
    get_accountant(study.accountant)
    habits = defaults.habits_of(study.model, shape.input_shape)
    plan = _outline(study, shape, unit, habits)
    if study.epsilon:
        plan = replace(plan, preprocessing=_preprocessing(plan, shape, study.epsilon))
        plan = _calibrated(plan, study.epsilon)
    else:
        plan = _with_noise(plan, [study.noise_multiplier or 0.0] * len(plan.clients))
        epsilon = study.stop_at_epsilon or _worst_epsilon(plan)
        plan = replace(plan, preprocessing=_preprocessing(plan, shape, epsilon))
        if study.stop_at_epsilon:
            plan = _cut_to_budget(plan, study.stop_at_epsilon)

    tuned = "server_learning_rate" if unit == "client" else "learning_rate"
    if plan.clip_norm and getattr(study, tuned) is None:
        plan = replace(plan, **{tuned: defaults.private_step(plan, habits)})  # type: ignore[arg-type]
    return plan
