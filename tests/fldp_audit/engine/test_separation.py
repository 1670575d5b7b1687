"""A batched path is used only where no input could make one record affect another."""

import pytest
import torch
from torch import nn

from fldp_audit.engine import Trainer
from fldp_audit.engine.backend import cross_entropy_gradient
from fldp_audit.engine.sampling import Batch
from fldp_audit.engine.separation import Separation
from fldp_audit.engine.vetting import clipped_sum
from fldp_audit.engine.whole_model import RecordByRecord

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


# Probes lie between 0 and 2, and are few. Each of these is harmless on them.
HIDDEN = {
    "sorts": sorts_negative_rows_first,
    "weight outside its layer": lambda net, x: net.first(x) + (x < 0) * net.first.bias,
    "batch maximum": lambda net, x: net.first(x / (-x).nan_to_num().max().clamp(min=1)),
    "branch on values": lambda net, x: net.first(x.flip(0) if (x < 0).any() else x),
    "values through NumPy": lambda net, x: net.first(x - min(x.nan_to_num().numpy().min(), 0)),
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
    torch.testing.assert_close(trainer.predict(weights, features, alone=True), each)


@pytest.mark.parametrize(
    ("wiring", "is_proven"),
    [
        (lambda net, x: net.first(x).softmax(1), True),
        (lambda net, x: net.first(x).softmax(0), False),
        (lambda net, x: net.first(x.view(-1, 2, 3).transpose(1, 2).flatten(1)), True),
        (lambda net, x: net.first(x.T.reshape(-1, 6)), False),
        (lambda net, x: net.first(x.sort(1).values.cumsum(1)), True),
        (lambda net, x: net.first(x.cumsum(0)), False),
        (lambda net, x: net.first(x + torch.arange(6)), True),
        (lambda net, x: net.first(x + torch.arange(len(x))[:, None]), False),
        (lambda net, x: net.first(x / len(x)), False),
        (lambda net, x: net.first(x.flip(0) if torch.rand(1) < 1e-9 else x), False),
        (lambda net, x: net.first(x * (torch.rand(len(x), 1) < 0.9)), True),
        (lambda net, x: net.first(x @ x.T @ x), False),
    ],
)
def test_the_proof_follows_the_records_axis(wiring, is_proven):
    assert (Separation(Wired(wiring), SHAPE).obstacle(6) is None) == is_proven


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
