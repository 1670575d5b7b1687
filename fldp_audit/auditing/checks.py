"""Direct tests of the real model on the real engine, which the one-weight twin leaves out."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fldp_audit.auditing.findings import Check
from fldp_audit.common.arrays import Indices
from fldp_audit.engine import Records
from fldp_audit.federation.plan import Plan
from fldp_audit.federation.rounds import Clients, Federations
from fldp_audit.federation.setup import Workbench

_MOST_CLIENTS = 16
_NOISE_VALUES = 400_000
_MOST_VALUES = 20_000_000
_ROUND_OFF = 1e-3
_CLIPPED_UNITS = 32


def _no_gradient(outputs: Tensor, labels: Tensor) -> Tensor:
    return torch.zeros_like(outputs)


def _sample_of(plan: Plan, parameters: int) -> Plan:
    """Some clients, with one unit each and all taking part."""
    count = min(len(plan.clients), _MOST_CLIENTS, max(_MOST_VALUES // parameters, 1))
    chosen = np.linspace(0, len(plan.clients) - 1, count).astype(int)
    clients = tuple(replace(plan.clients[k], units=1) for k in chosen)
    return replace(plan, clients=clients, schedule=None, client_sample_rate=1.0, dropout_rate=0.0)


def _noise_draws(bench: Workbench, plan: Plan) -> Tensor:
    """(sources, rounds, parameters): each client's or the server's noise over its planned deviation."""
    real, size = bench.clients, bench.clients.trainer.layout.size
    copies = math.ceil(_NOISE_VALUES / size / len(plan.clients) / 2)
    clients = Clients(plan, real.trainer.with_loss(_no_gradient), real.records)
    federations = Federations(
        clients, np.full((copies * len(plan.clients), 1), bench.setup.holdings[0][0])
    )
    start = bench.initial_weights().expand(copies, -1)
    deviations = start.new_tensor([plan.update_noise(client) for client in plan.clients])
    draws = []
    for index in range(2):
        sent = start.new_zeros(len(plan.clients), copies, size)

        def listen(
            federation_of: Indices, senders: Indices, updates: Tensor, sent: Tensor = sent
        ) -> None:
            sent[senders, federation_of] = updates

        total = (
            (federations.round(start, index, listen) - start)
            * plan.total_weight(index)
            / plan.server_learning_rate
        )
        draws.append(
            total[None] / plan.server_noise()
            if plan.trust == "central"
            else sent / deviations[:, None, None]
        )
    return torch.cat(draws, dim=1).cpu()


def _size_is_off(values: Tensor, error: float) -> float | None:
    """The values' deviation, if a standard normal one is implausible."""
    count, squares = values.numel(), float(values.double().square().sum())
    low, high = special.chdtri(count, [1 - error / 2, error / 2])
    return (
        None
        if low * (1 - _ROUND_OFF) <= squares <= high * (1 + _ROUND_OFF)
        else math.sqrt(squares / count)
    )


def _noise_problem(
    draws: Tensor, sources: list[str], spans: dict[str, slice], error: float
) -> str | None:
    groups = {"all parameters": draws}
    groups |= {f"the parameter {name!r}": draws[:, :, span] for name, span in spans.items()}
    groups |= dict(zip(sources, draws, strict=True))
    for name, values in groups.items():
        if (size := _size_is_off(values, error / 2 / len(groups))) is not None:
            return f"The noise on {name} is {size:.3g} times what the plan states."
    # A float can swallow one small draw, but hardly the draws of every round on the same weight.
    if (silent := (draws.abs().amax(dim=(0, 1)) == 0).float().mean()) > (
        1e-4 if draws[..., 0].numel() < 8 else 0
    ):
        return f"{silent:.2%} of the weights get no noise at all."
    halves = draws.reshape(2 * len(draws), -1).double()
    # Each row's component along another is standard normal, if the two are independent.
    overlap = (halves @ (halves / halves.norm(dim=1, keepdim=True)).T).triu(1).abs().max()
    if overlap > -special.ndtri(error / 4 / len(halves) ** 2) * (1 + _ROUND_OFF):
        return "The same noise turns up in different clients or rounds."
    return None


def check_noise(bench: Workbench, false_alarm_rate: float) -> Check:
    """With no gradient, an update is pure noise, whose size on every layer is then known exactly."""
    layout = bench.clients.trainer.layout
    plan = _sample_of(bench.clients.plan, layout.size)
    # Far larger than the weights, so that their round-off does not blur it.
    plan = replace(plan, clip_norm=1.0, learning_rate=1.0, server_learning_rate=1.0)
    draws = _noise_draws(bench, plan)
    sources = (
        ["the server"]
        if plan.trust == "central"
        else [f"the update of {c.name!r}" for c in plan.clients]
    )
    problem = _noise_problem(draws, list(dict.fromkeys(sources)), layout.spans, false_alarm_rate)
    groups = 1 + len(layout.spans) + len(sources)
    margin = special.ndtri(0.95) - special.ndtri(false_alarm_rate / 4 / groups)
    shortfall = math.ceil(100 * (margin / math.sqrt(2 * draws.numel()) + _ROUND_OFF)) / 100
    summary = problem or "Every layer of the real model gets fresh noise of the planned size."
    return Check(
        "noise on the real model", problem is None, summary, None if problem else shortfall
    )


def check_clipping(bench: Workbench, weights: Tensor) -> Check:
    """No unit, however wrong its label, may move the real model by more than the clip norm."""
    real, plan = bench.clients, bench.clients.plan
    alone = replace(plan.clients[0], units=1, sample_rate=1.0, steps=1, noise_multiplier=0.0)
    # The clip norm is so small that every gradient exceeds it, and the step so long that it shows.
    rate = plan.learning_rate if plan.unit == "client" else 1e6
    plan = replace(
        _sample_of(plan, 1),
        clients=(alone,),
        clip_norm=1e-5,
        learning_rate=rate,
        server_noise_multiplier=0.0,
    )
    wrong_labels = (real.records.labels + 1) % real.trainer.outputs
    clients = Clients(
        plan, real.trainer, Records(real.records.features, wrong_labels, real.records.people)
    )
    count = min(_CLIPPED_UNITS, max(_MOST_VALUES // len(weights), 1))
    units = bench.setup.units_of(bench.setup.split.test)[:count]
    lengths: list[float] = []
    federations = Federations(clients, units[:, None])
    federations.round(
        weights.expand(len(units), -1),
        0,
        lambda _, __, updates: lengths.extend(updates.norm(dim=1).tolist()),
    )
    passed = max(lengths) <= plan.reach(alone) * (1 + _ROUND_OFF)
    summary = (
        f"One {plan.unit} moves the real model by {'at most' if passed else 'more than'} the clip"
        " norm."
    )
    return Check("clipping on the real model", passed, summary)
