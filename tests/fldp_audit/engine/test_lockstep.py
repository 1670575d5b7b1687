"""No input can make one record affect another, whatever the model's code does with its batch."""

import random

import pytest
import torch
from torch import nn

from fldp_audit.engine import Trainer
from fldp_audit.engine.backend import clipped_sum, cross_entropy_gradient
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.sampling import Batch

SHAPE, CLASSES = (6,), 3


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.first, self.last = wiring, nn.Linear(6, 6), nn.Linear(6, CLASSES)

    def forward(self, x):
        return self.last(self.wiring(self, x).tanh())


def sorts_negative_rows_first(net, x):
    order = (x[:, 0] >= 0).long().argsort(stable=True)
    return net.first(x[order])[order.argsort()]


def remembers_the_lowest(net, x):
    net.low = min(getattr(net, "low", 0.0), x.nan_to_num().min().item())
    return net.first(x - net.low)


def fails_for_some(net, x):
    if x[:, 0].min() < -4:
        raise ValueError("too low")
    return net.first(x)


def catches_everything(net, x):
    try:
        is_low = bool(x.nan_to_num().min() < 0)
    except BaseException:
        is_low = False
    return net.first(-x if is_low else x)


def reads_past_its_record(net, x):
    if (x < 0).any():
        x = x.as_strided(x.shape, (0, 1), 0)
    return net.first(x)


def writes_to_a_shared_tensor(net, x):
    if (x < 0).any():
        x = x + torch.arange(6.0).add_(x.sum(0))
    return net.first(x)


# Probes lie between 0 and 2, and are few. Each of these is harmless on them.
HIDDEN = {
    "sorts": sorts_negative_rows_first,
    "weight outside its layer": lambda net, x: net.first(x) + (x < 0) * net.first.bias,
    "batch maximum": lambda net, x: net.first(x / (-x).nan_to_num().max().clamp(min=1)),
    "branch on values": lambda net, x: net.first(x.flip(0) if (x < 0).any() else x),
    "values through NumPy": lambda net, x: net.first(x - min(x.nan_to_num().numpy().min(), 0)),
    "a function that has no rule": lambda net, x: net.first(x - x.clamp(max=0).unique().nansum()),
    "catches everything": catches_everything,
    "reads past its record": reads_past_its_record,
    "writes to a shared tensor": writes_to_a_shared_tensor,
    "one length of batch": lambda net, x: net.first(x - x.mean(0) if len(x) == 40 else x),
}


@pytest.mark.parametrize("engine", ["fast", "opacus"])
@pytest.mark.parametrize("name", HIDDEN)
def test_each_record_adds_its_own_clipped_gradient_whatever_the_batch(name, engine):
    torch.manual_seed(0)
    model, features = Wired(HIDDEN[name]), 5 * torch.randn(40, *SHAPE)
    trainer = Trainer(model, SHAPE, CLASSES, engine=engine)
    weights, batch = (
        trainer.layout.weights_of(model),
        (features, torch.arange(40) % 3, torch.ones(40)),
    )
    alone = RecordByRecord(model, cross_entropy_gradient)
    exact = clipped_sum(alone, weights[None], Batch(*(each[None] for each in batch)), 0.1)[0]
    torch.testing.assert_close(
        trainer.sum_without_dropout(weights, batch, 0.1), exact, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", HIDDEN)
def test_a_paid_evaluation_sees_each_record_alone(name):
    torch.manual_seed(0)
    trainer, features = Trainer(Wired(HIDDEN[name]), SHAPE, CLASSES), 5 * torch.randn(40, *SHAPE)
    weights = trainer.layout.weights_of(trainer.model)[None]
    each = torch.cat([trainer.predict(weights, record[None]) for record in features], dim=1)
    torch.testing.assert_close(trainer.predict(weights, features), each)


@pytest.mark.parametrize(
    ("wiring", "advice"),
    [
        (lambda net, x: net.first(x * (torch.rand(len(x), 1) < 2)), None),
        (lambda net, x: net.first(-x if torch.rand(1) > 2 else x), "Use torch.where"),
        (lambda net, x: net.first(-x if random.random() > 2 else x), "Draw them from torch"),
        (lambda net, x: net.first(torch.from_numpy(x.numpy())), "numpy reaches past"),
        (lambda net, x: net.first(torch.add(x, 1, out=torch.empty_like(x))), "with out="),
    ],
)
def test_a_slow_model_is_told_why_and_what_to_change(wiring, advice, caplog):
    assert Trainer(Wired(wiring), SHAPE, CLASSES).backend is (RecordByRecord if advice else Batched)
    assert len(caplog.records) == bool(advice)
    assert (advice or "") in caplog.text


def test_the_warning_names_the_line_that_splits_the_records(caplog):
    def by_value(net, x):
        return net.first(x + 0 * x.nan_to_num().sum().item())

    trainer = Trainer(Wired(by_value), SHAPE, CLASSES)
    trainer.predict(trainer.layout.weights_of(trainer.model)[None], torch.randn(9, *SHAPE))
    line = by_value.__code__.co_firstlineno + 1
    assert f"masks or torch.where. See line {line} of test_lockstep.py." in caplog.text


def test_a_record_on_which_the_model_fails_takes_no_other_with_it(caplog):
    torch.manual_seed(0)
    trainer, features = Trainer(Wired(fails_for_some), SHAPE, CLASSES), 5 * torch.randn(40, *SHAPE)
    weights, is_good = trainer.layout.weights_of(trainer.model), features[:, 0] >= -4
    batch = features, torch.arange(40) % 3, torch.ones(40)
    torch.testing.assert_close(
        trainer.sum_without_dropout(weights, batch, 0.1),
        trainer.sum_without_dropout(weights, [each[is_good] for each in batch], 0.1),
    )
    assert trainer.predict(weights[None], features)[0].isfinite().all(dim=1).equal(is_good)
    assert trainer.gradient_norms(weights, *batch[:2]).isfinite().equal(is_good)
    assert caplog.text.count("count for nothing") == 1


@pytest.mark.parametrize(
    "noise",
    [
        lambda: torch.randn(6),
        lambda: torch.empty(6).normal_(),
        lambda: torch.distributions.Normal(torch.arange(6.0), 1).rsample(),
        lambda: nn.functional.dropout(torch.arange(600.0)).view(6, -1).sum(1) / 1e4,
    ],
)
def test_each_record_gets_random_draws_of_its_own(noise):
    """Two records get the same by chance less than once in a thousand runs."""
    model = Wired(lambda net, x: net.first(x + noise()))
    backend = Batched(model, cross_entropy_gradient)
    outputs = backend.outputs(backend.layout.weights_of(model)[None], torch.zeros(8, *SHAPE))[0]
    assert len(outputs.unique(dim=0)) == 8


def test_no_record_leaves_a_trace_in_an_attribute():
    model, features = Wired(remembers_the_lowest), torch.rand(9, *SHAPE)
    trainer, labels = Trainer(model, SHAPE, CLASSES), torch.arange(9) % 3
    weights, other = trainer.layout.weights_of(model), features.clone()
    other[0] = -50
    sums = [
        trainer.sum_without_dropout(weights, (x, labels, torch.ones(9)), 0.1)
        for x in (features, other)
    ]
    assert (sums[0] - sums[1]).norm() <= 0.2
