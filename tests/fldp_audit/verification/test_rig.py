"""The rig sees the same step, however the function has torch take its gradients."""

import numpy as np
import pytest
import torch
from torch.func import functional_call, grad, jacfwd, jacrev, vmap

from fldp_audit.verification import probe, rows
from fldp_audit.verification.rig import Deal, Rig

BATCH, CANARY, DIRECTION = [1, 4, 6], 4, 77


def whole_batch(loss, weights, x, y):
    return grad(loss)(weights, x, y)


def each_record(loss, weights, x, y, transform=grad):
    found = vmap(transform(loss), (None, 1, 0))(weights, x.T, y)
    return {name: each.sum(dim=0) for name, each in found.items()}


def by_jacobian(loss, weights, x, y):
    return each_record(loss, weights, x, y, jacrev)


def around_vmap(loss, weights, x, y):
    return grad(lambda at: vmap(loss, (None, 0, 0))(at, x, y).sum())(weights)


def by_backward(loss, weights, x, y):
    vmap(vmap(loss, (None, 0, 0)), (None, 0, 0))(weights, x[None], y[None]).sum().backward()
    return {name: each.grad for name, each in weights.items()}


def with_weights_each(loss, weights, x, y):
    copies = {name: each.expand(len(x), *each.shape) for name, each in weights.items()}
    return {name: each.sum(dim=0) for name, each in vmap(grad(loss))(copies, x, y).items()}


def forwards(loss, weights, x, y):
    return jacfwd(loss)(weights, x, y)


def traced(differentiate):
    """The trace of an evaluation and then a gradient, which must be the canary's alone."""
    records, model = rows.made_up(8), probe.Probe()
    deal = Deal(np.array([[CANARY]]), probe.SPREAD.aims(np.array([DIRECTION])))
    rig = Rig(records, deal, lambda module: module is model.layers, is_probe=True)

    def loss(weights, x, y):
        outputs = functional_call(model, weights, x).reshape(-1, 2)
        return torch.nn.functional.cross_entropy(outputs, y.reshape(-1), reduction="sum")

    with rig.installed():
        vmap(model)(records.features[:1])
        weights = dict(model.named_parameters())
        found = differentiate(loss, weights, records.features[BATCH], records.labels[BATCH])
    gradient = torch.cat([each.detach().flatten() for each in found.values()])
    torch.testing.assert_close(gradient, -probe.gradients(deal.aims)[0] / 2)
    seen = rig.trace.rows_seen()
    assert list(seen) == [0, *BATCH]
    assert all(row.equal(records.features[number]) for number, row in seen.items())
    return rig.trace


@pytest.mark.parametrize("way", [whole_batch, each_record, by_jacobian, around_vmap, by_backward])
def test_a_step_is_traced_inside_torchs_transforms(way):
    (chain,) = traced(way).chains
    assert [each.tolist() for each in chain.weights] == [[0] * probe.SIZE]
    assert [each.tolist() for each in chain.records[0]] == [BATCH]


@pytest.mark.parametrize(("way", "is_complete"), [(with_weights_each, False), (forwards, True)])
def test_a_step_that_cannot_be_seen_is_not_made_up(way, is_complete):
    trace = traced(way)
    assert (trace.chains, trace.is_complete) == ([], is_complete)
