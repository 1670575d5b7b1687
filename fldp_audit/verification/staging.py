"""Finding the model and the records with which a client's function works."""

from contextlib import suppress

from torch import nn

from fldp_audit.common.errors import Refusal
from fldp_audit.data.dataset import Dataset
from fldp_audit.verification import own_model, probe, rows
from fldp_audit.verification.client import Client
from fldp_audit.verification.own_model import Gradients, Model
from fldp_audit.verification.rows import Rows
from fldp_audit.verification.subject import Crash, Function, Run

# What a loss of the function's own may want of the probe, tried in this order.
_OUTPUTS = (10,), (1,), ()


def _on_model(
    function: Function,
    rounds: int,
    records: Rows,
    model: nn.Module,
    shape: tuple[int, ...],
    *,
    builds_its_own: bool,
) -> Client:
    gradients = Gradients(model, records, shape)
    whose = "the function's own model" if builds_its_own else "the given model"
    size = sum(each.numel() for each in model.parameters())
    return Client(
        function,
        rounds,
        records if builds_its_own else records.with_outputs(gradients.output_shape),
        model,
        [gradients.far_apart(), *gradients.faint()],
        f"{whose} of {size:,} weights, with {len(records):,} records",
        builds_its_own=builds_its_own,
    )


def _on_probe(function: Function, rounds: int, records: Rows) -> Client:
    description = f"a probe of {probe.SIZE:,} weights, with {len(records):,} records"
    families = [probe.SPREAD, probe.SINGLE_WEIGHTS]
    return Client(function, rounds, records, probe.Probe(), families, description)


def _tried(client: Client) -> Client:
    client.call(Run(), client.everyone())
    return client


def _with_a_fitting_head(function: Function, rounds: int, records: Rows) -> Client:
    try:
        return _tried(_on_probe(function, rounds, records))
    except Crash as first:
        for outputs in _OUTPUTS if records.outputs == (2,) else ():
            with suppress(Crash):
                return _tried(_on_probe(function, rounds, records.with_outputs(outputs)))
        raise Crash(
            f"{first} It was given our probe model. If it needs a model or records of your own, give"
            " --model and --data."
        ) from first.__cause__


def stage(
    function: Function, rounds: int, records: int | None, model: Model | None, data: Dataset | None
) -> Client:
    """On the given model; else on the probe, unless the function trains a model of its own."""
    if data is None and records is None:
        raise Refusal("Give the number of records with --records, or the records with --data.")
    given = rows.of_data(data, records) if data else rows.made_up(records or 0)
    if model is not None:
        module = own_model.built(model, given)
        if data is None:
            given = rows.made_up(len(given), own_model.input_shape(module) or given.shape)
        return _tried(_on_model(function, rounds, given, module, given.shape, builds_its_own=False))
    client = _with_a_fitting_head(function, rounds, given)
    if client.took_gradients:
        return client
    if found := own_model.capture(lambda: client.call(Run(), client.everyone()), client.rows):
        return _tried(_on_model(function, rounds, client.rows, *found, builds_its_own=True))
    return client
