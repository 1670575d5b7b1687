"""Direct tests of the real model on the real engine, which the one-weight twin leaves out.

They use made-up records, so that their results may be published.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fldp_audit.auditing.games import PublicRun
from fldp_audit.common.arrays import Indices
from fldp_audit.engine import People, Records, Trainer
from fldp_audit.engine.generators import torch_seeded
from fldp_audit.engine.probes import probe_features
from fldp_audit.findings import Check
from fldp_audit.privacy.plan import Plan
from fldp_audit.sites.local_training import LocalTraining, Replicas

_MOST_CLIENTS = 16
_NOISE_VALUES = 400_000
_MOST_STEPS_ALONE = 400
_MOST_VALUES = 20_000_000
_ROUND_OFF = 1e-3
_CLIPPED_UNITS = 32
_ROWS_OF_A_PERSON = 3


def _no_gradient(outputs: Tensor, labels: Tensor) -> Tensor:
    return torch.zeros_like(outputs)


def _sample_of(plan: Plan, parameters: int) -> Plan:
    """Some clients, with one unit each and all taking part, and no optimiser to blur their steps."""
    count = min(len(plan.clients), _MOST_CLIENTS, max(_MOST_VALUES // parameters, 1))
    chosen = np.linspace(0, len(plan.clients) - 1, count).astype(int)
    clients = tuple(replace(plan.clients[k], units=1) for k in chosen)
    plain = replace(plan.mechanism, optimizer="sgd", fedprox=0.0)
    plan = replace(plan, mechanism=plain, server=None)
    return replace(plan, clients=clients, schedule=None, client_sample_rate=1.0, dropout_rate=0.0)


def _made_up(run: PublicRun, units: int) -> Records:
    """A person's rows are copies of one, so that their gradients add up in full."""
    rows_each, trainer = _ROWS_OF_A_PERSON if run.plan.unit == "person" else 1, run.trainer
    owners = np.repeat(np.arange(units), rows_each)
    with torch_seeded(0):
        features = probe_features(units, trainer.input_shape)[owners].to(run.final.device)
    labels = trainer.made_up_labels(torch.from_numpy(owners)).to(run.final.device)
    people = People.of(np.arange(len(owners)), owners) if rows_each > 1 else None
    return Records(features, labels, people)


def _noise_draws(plan: Plan, trainer: Trainer, records: Records) -> Tensor:
    """(sources, rounds, parameters): each client's or the server's noise over its planned deviation."""
    size = trainer.layout.size
    copies = math.ceil(_NOISE_VALUES / size / len(plan.clients) / 2)
    if not trainer.backend.stacks:  # then each step of each copy takes a millisecond or more
        steps = 2 * sum(client.steps for client in plan.clients)
        copies = min(copies, math.ceil(_MOST_STEPS_ALONE / steps))
    training = LocalTraining(plan, trainer.with_loss(_no_gradient), records)
    replicas = Replicas(training, np.zeros((copies * len(plan.clients), 1), np.int64))
    start = trainer.layout.weights_of(trainer.model).expand(copies, -1)
    sent = start.new_zeros(2, len(plan.clients), copies, size)

    def listen(index: int, copy_of: Indices, senders: Indices, updates: Tensor) -> None:
        sent[index, senders, copy_of] = updates

    totals = [
        replicas.server.total_behind(start, replicas.round(start, index, listen), index)
        for index in range(2)
    ]
    if plan.server_noise_std:
        return torch.cat(totals).cpu()[None] / plan.server_noise_std
    stds = torch.from_numpy(plan.update_noise_stds).float()
    return torch.cat(list(sent), dim=1).cpu() / stds[:, None, None]


def _size_is_off(values: Tensor, alpha: float) -> float | None:
    """The values' deviation, if a standard normal one is implausible."""
    count, squares = values.numel(), float(values.double().square().sum())
    low, high = special.chdtri(count, [1 - alpha / 2, alpha / 2])
    return (
        None
        if low * (1 - _ROUND_OFF) <= squares <= high * (1 + _ROUND_OFF)
        else math.sqrt(squares / count)
    )


def _noise_problem(
    draws: Tensor, sources: list[str], spans: dict[str, slice], alpha: float
) -> str | None:
    groups = {"all parameters": draws}
    groups |= {f"the parameter {name!r}": draws[:, :, span] for name, span in spans.items()}
    groups |= dict(zip(sources, draws, strict=True))
    for name, values in groups.items():
        if (size := _size_is_off(values, alpha / 2 / len(groups))) is not None:
            return f"The noise on {name} is {size:.3g} times what the plan states."
    # A float can swallow one small draw, but hardly the draws of every round on the same weight.
    if (silent := (draws.abs().amax(dim=(0, 1)) == 0).float().mean()) > (
        1e-4 if draws[..., 0].numel() < 8 else 0
    ):
        return f"{silent:.2%} of the weights get no noise at all."
    halves = draws.reshape(2 * len(draws), -1).double()
    # Each row's component along another is standard normal, if the two are independent.
    overlap = (halves @ (halves / halves.norm(dim=1, keepdim=True)).T).triu(1).abs().max()
    if overlap > -special.ndtri(alpha / 4 / len(halves) ** 2) * (1 + _ROUND_OFF):
        return "The same noise turns up in different clients or rounds."
    return None


def check_noise(run: PublicRun, false_alarm_rate: float) -> Check:
    """With no gradient, an update is pure noise, whose size on every layer is then known exactly."""
    layout = run.trainer.layout
    # Far larger than the weights, so that their round-off does not blur it.
    plan = _sample_of(run.plan, layout.size)
    loud = replace(plan.mechanism, clip_norm=1.0, learning_rate=1.0)
    plan = replace(plan, mechanism=loud, server_learning_rate=1.0)
    draws = _noise_draws(plan, run.trainer, _made_up(run, 1))
    sources = [f"the update of '{client.name}'" for client in plan.clients]
    if plan.server_noise_std:
        sources = ["the server"]
    problem = _noise_problem(draws, list(dict.fromkeys(sources)), layout.spans, false_alarm_rate)
    summary = (
        problem
        or "On made-up records, every layer of the real model gets fresh noise of the planned size."
    )
    return Check("noise on the real model", problem is None, summary)


def check_clipping(run: PublicRun) -> Check:
    """No unit, however wrong its label, may move the real model by more than the clip norm."""
    alone = replace(run.plan.clients[0], units=1, sample_rate=1.0, steps=1, noise_multiplier=0.0)
    # The clip norm is so small that every gradient exceeds it, and the step so long that it shows.
    plan = _sample_of(run.plan, 1)
    mechanism = replace(plan.mechanism, clip_norm=1e-5)
    if mechanism.clips_each_record:
        mechanism = replace(mechanism, learning_rate=1e6)
    plan = replace(plan, clients=(alone,), mechanism=mechanism, server_noise_multiplier=0.0)
    count = min(_CLIPPED_UNITS, max(_MOST_VALUES // len(run.final), 1))
    training = LocalTraining(plan, run.trainer, _made_up(run, count))
    lengths: list[float] = []

    def listen(_: int, __: Indices, ___: Indices, updates: Tensor) -> None:
        lengths.extend(updates.norm(dim=1).tolist())

    Replicas(training, np.arange(count)[:, None]).round(run.final.expand(count, -1), 0, listen)
    passed = max(lengths) <= mechanism.update_sensitivity(alone) * (1 + _ROUND_OFF)
    summary = (
        f"One made-up {plan.unit} moves the real model by {'at most' if passed else 'more than'} the clip"
        " norm."
    )
    return Check("clipping on the real model", passed, summary)
