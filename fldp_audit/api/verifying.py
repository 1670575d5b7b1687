"""Auditing a function of the user's."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Literal, ParamSpec, get_args

from threadpoolctl import threadpool_limits

from fldp_audit.accountants import Neighbours, Scheme, limits
from fldp_audit.accountants.events import Norm
from fldp_audit.accountants.neighbours import Adjacency
from fldp_audit.accountants.scheme import NoiseName, Sampling
from fldp_audit.common.errors import Refusal, unknown
from fldp_audit.common.progress import Progress, quiet
from fldp_audit.common.user_code import Reloader
from fldp_audit.data.dataset import Dataset
from fldp_audit.data.loading import load
from fldp_audit.engine.threads import on_one_core
from fldp_audit.findings import FALSE_ALARM_RATE
from fldp_audit.reporting.standalone import check_destination, write_document
from fldp_audit.study import DataOptions, flag
from fldp_audit.verification.aggregator import Aggregator
from fldp_audit.verification.claim import Claim, Unit
from fldp_audit.verification.mechanism import Mechanism
from fldp_audit.verification.own_model import Model
from fldp_audit.verification.referee import Referee
from fldp_audit.verification.result import Verification
from fldp_audit.verification.seeds import unseeded
from fldp_audit.verification.staging import stage
from fldp_audit.verification.subject import Function

Arguments = ParamSpec("Arguments")

_SCHEME = "sampling", "noise", "max_batch_size", "count_noise_multiplier", "sensitivity", "norm"
_READING = "label", "task", "drop"


def _mechanism(given: dict[str, Any], units: int, *, is_client: bool) -> Mechanism | None:
    scheme = {name: given[name] for name in _SCHEME if name in given}
    if "noise_multiplier" in given and "noise_schedule" in given:
        raise Refusal("Give the noise multiplier or a schedule, not both.")
    noise = (
        [given["noise_multiplier"]] if "noise_multiplier" in given else given.get("noise_schedule")
    )
    rate, steps = given.get("sample_rate"), given.get("steps_per_round")
    if noise is None and rate is None and steps is None and not scheme.keys() - {"sampling"}:
        return None  # the kind of sampling alone says nothing that the audit does not see itself
    if is_client:  # a whole update is noised once
        rate, steps = 1.0 if rate is None else rate, 1 if steps is None else steps
    if noise is None or rate is None or steps is None:
        raise Refusal(
            "Give the sample rate, the noise multiplier and the steps a round together, or none of them."
        )
    records = units if "max_batch_size" in scheme else None
    return Mechanism.stated(Scheme(**scheme, records=records), rate, steps, noise, given["rounds"])


def _data(given: dict[str, Any]) -> Dataset | None:
    reading = {name: given[name] for name in _READING if name in given}
    if "data" in given:
        return load(DataOptions(data=given["data"], **reading), built_in_model=False)
    if reading:
        raise Refusal(f"{flag(next(iter(reading)))} goes with --data.")
    return None


def _check(given: dict[str, Any]) -> None:
    if given.get("unit", "record") not in get_args(Unit):
        raise unknown("unit", str(given["unit"]), get_args(Unit))
    limits.check_range("share of noise to detect", given.get("must_detect", 0.5), 0.01, 0.98)
    if given.get("aggregator"):
        if "clients" not in given:
            raise Refusal("An aggregator needs the number of --clients.")
        if given.get("unit") == "record":
            raise Refusal("An aggregator sees no records, so its unit is the client.")
        if unfit := sorted({"records", "model", "data"} & given.keys()):
            raise Refusal(
                f"{flag(unfit[0])} does not apply to an aggregator, which is given made-up updates."
            )
    elif "clients" in given:
        raise Refusal("--clients goes with --aggregator.")
    elif given.get("unit") == "client" and given.get("group_size", 1) != 1:
        raise Refusal("One client's function cannot be audited for groups of clients.")
    if "out" in given:
        check_destination(Path(given["out"]))


def verify(
    update: Function | str,
    *,
    rounds: int,
    epsilon: float,
    delta: float,
    records: int | None = None,
    unit: Unit | None = None,
    aggregator: bool = False,
    clients: int | None = None,
    model: Model | None = None,
    data: Any = None,
    label: str | None = None,
    task: Literal["classification", "regression"] | None = None,
    drop: Sequence[str] | None = None,
    sample_rate: float | None = None,
    noise_multiplier: float | None = None,
    noise_schedule: Sequence[float] | None = None,
    steps_per_round: int | None = None,
    sampling: Sampling | None = None,
    noise: NoiseName | None = None,
    max_batch_size: int | None = None,
    count_noise_multiplier: float | None = None,
    sensitivity: int | None = None,
    norm: Norm | None = None,
    adjacency: Adjacency = "zero-out",
    group_size: int = 1,
    seconds: float = 40.0,
    false_alarm_rate: float = FALSE_ALARM_RATE,
    must_detect: float | None = None,
    out: str | Path | None = None,
    progress: Progress = quiet,
) -> Verification:
    """Audit `update(model, dataset, loss_fn)`, which does one round of a client's training.

    With `aggregator=True` it is `update(updates, sizes)`, which returns what a server releases.
    It may be named as "file.py:function", which also finds seeds that the file sets as it is run.

    >>> verify(update, records=1000, rounds=20, epsilon=6.4, delta=1e-5).verdict  # doctest: +SKIP
    'no-violation-found'

    Guarantee: the verdict is `violation` with chance at most `false_alarm_rate`, if `rounds` calls
    are (ε, δ)-DP for any loss of a record, a stated mechanism has that ε, noise that passes the
    tests for being Gaussian is so, and a value that never varied has no noise.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    limits.check_count("number of rounds", rounds, 1, limits.MAX_STEPS)
    limits.check_range("time in seconds", seconds, 0.1, 1e6)
    limits.check_range("false-alarm rate", false_alarm_rate, 1e-12, 0.05)
    _check(given)
    unit, dataset = "client" if aggregator else unit or "record", _data(given)
    units = clients or records or (len(dataset) if dataset else 2)
    mechanism = _mechanism(given, units, is_client=unit == "client")
    claim = Claim(unit, int(rounds), epsilon, delta, Neighbours(adjacency, group_size), mechanism)
    with unseeded():
        reload = Reloader(update) if isinstance(update, str) else None
        if not callable(function := reload() if reload else update):
            raise Refusal(f"What is audited must be a function, not a {type(update).__name__}.")
        with on_one_core(), threadpool_limits(1):  # the operations are small
            subject = (
                Aggregator(function, claim.rounds, given["clients"])
                if aggregator
                else stage(function, claim.rounds, records, model, dataset)
            )
            referee = Referee(subject, claim, seconds, false_alarm_rate, must_detect, progress)
            found = referee.conduct(reload)
    if out is not None:
        own_name = getattr(update, "__name__", type(update).__name__)
        name = update if isinstance(update, str) else own_name
        write_document(Path(out), "Audit of training code", found.blocks(name))
    return found


def _as_assertion(audit: Callable[Arguments, Verification]) -> Callable[Arguments, Verification]:
    @wraps(audit, assigned=("__annotations__",))
    def assert_private(*arguments: Arguments.args, **options: Arguments.kwargs) -> Verification:
        """`verify` for a test suite. It also fails if the audit is inconclusive."""
        found = audit(*arguments, **options)
        if found.verdict != "no-violation-found":
            lines = (item for _, items in found.lists() for item in items)
            raise AssertionError("\n".join([f"{found.verdict}: {found.summary}", *lines]))
        return found

    return assert_private


assert_private = _as_assertion(verify)
