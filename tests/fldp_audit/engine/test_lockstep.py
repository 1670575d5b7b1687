"""No input can make one record affect another, whatever the model's code does with its batch."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from fldp_audit import Refusal
from fldp_audit.engine import Cohort, Recipe, Records, Trainer
from fldp_audit.engine.backend import clipped_sum, cross_entropy_gradient
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.generators import secretly_seeded
from fldp_audit.engine.obstacles import Unbatchable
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


def catches_a_bad_index(net, x):
    rows = []
    for row in x:
        try:
            rows.append(row * torch.arange(3.0).gather(0, (row[:1] < -4).long() * 9 + 1))
        except RuntimeError:
            rows.append(-row)
    return net.first(torch.stack(rows))


def rarely(change):
    return lambda net, x: net.first(change(net, x) if (x < 0).any() else x)


def written_where_expanded(net, x):
    own = torch.arange(6.0).expand_as(x).type_as(x)
    return x + own.masked_fill_(x < 0, 5)


def written_through(view):
    def change(net, x):
        x = x.clone()
        view(x).clamp_(min=-1)
        return x

    return rarely(change)


def sets_a_diagonal(net, x):
    """It has as many places as the batch has records."""
    places, pair = torch.arange(40), x.new_zeros(len(x), 40, 6, 40)
    pair[:, places, :, places] = x
    return net.first(pair.sum(1).mean(2))


def strands_a_hook(net, x):
    handle = net.first.register_forward_hook(lambda _, __, outputs: outputs + 1)
    hidden = net.first(x if x.nan_to_num().min() > -4 else -x)
    handle.remove()
    return hidden


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Rounded(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x.round()


# Probes lie between 0 and 2, and are few. Each of these is harmless on them.
HIDDEN = {
    "sorts": sorts_negative_rows_first,
    "weight outside its layer": lambda net, x: net.first(x) + (x < 0) * net.first.bias,
    "batch maximum": lambda net, x: net.first(x / (-x).nan_to_num().max().clamp(min=1)),
    "branch on values": lambda net, x: net.first(x.flip(0) if (x < 0).any() else x),
    "values through NumPy": lambda net, x: net.first(x - min(x.nan_to_num().numpy().min(), 0)),
    "a function that has no rule": lambda net, x: net.first(x - x.clamp(max=0).unique().nansum()),
    "catches a bad index": catches_a_bad_index,
    "flips several axes": rarely(lambda net, x: x.view(-1, 2, 3).flip(2, 0).flatten(1)),
    "fills the last place": rarely(lambda net, x: x.index_fill(1, (x[0, :1] > 0).long() - 1, 7)),
    "writes where it expanded": rarely(written_where_expanded),
    "a gradient of its own": rarely(lambda net, x: Reversed.apply(net.first(x))),
    "a function of its own": rarely(lambda net, x: Rounded.apply(net.first(x))),
    "gets past the stand-in": rarely(lambda net, x: torch.autograd.Variable(x)),
    "writes to what may be a copy": written_through(lambda x: x[:, :2].contiguous()),
    "writes through a view without a rule": written_through(lambda x: x.tensor_split(2, 1)[0]),
    "sets a diagonal": sets_a_diagonal,
    "rolls a number": rarely(lambda net, x: x + x[0, 0].roll(1)),
    "strands a hook": strands_a_hook,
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
        (lambda net, x: net.first(torch.no_grad()(torch.tanh)(x)), None),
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


def lowest(x):
    return x.nan_to_num().min().clamp(max=0).item()


def in_an_attribute(net, x):
    net.low = min(getattr(net, "low", 0.0), lowest(x))
    return net.low


def in_an_object(net, x):
    net.helper.seen["lowest"].append(lowest(x))
    return min(net.helper.seen["lowest"])


@dataclass(slots=True)
class Lowest:
    value: float = 0.0


def in_a_slot(net, x):
    net.slotted.value = min(net.slotted.value, lowest(x))
    return net.slotted.value


def written_to(name):
    def remember(net, x):
        if lowest(x) < 0:
            getattr(net, name).data.clamp_(max=lowest(x))
        return getattr(net, name).detach()

    return remember


@pytest.mark.parametrize("kind", [Batched, RecordByRecord])
@pytest.mark.parametrize(
    "remember",
    [
        in_an_attribute,
        in_an_object,
        in_a_slot,
        *map(written_to, ("buffer", "tensor", "frozen", "trained")),
    ],
)
def test_no_record_leaves_a_trace_in_the_model(remember, kind):
    model = Wired(lambda net, x: net.first(x - remember(net, x)))
    model.buffer, model.tensor = nn.Buffer(torch.zeros(1)), torch.zeros(1)
    model.frozen, model.trained = (nn.Parameter(torch.zeros(1), each) for each in (False, True))
    model.helper, model.slotted = SimpleNamespace(seen={"lowest": []}), Lowest()
    trainer, features = Trainer(model, SHAPE, CLASSES), torch.rand(9, *SHAPE)
    trainer.backend, weights = kind, trainer.layout.weights_of(model)[None]
    before = trainer.predict(weights, features)
    trainer.predict(weights, -50 * features)
    assert trainer.predict(weights, features).equal(before)
    assert not model.frozen


@pytest.mark.parametrize("look_up", [nn.functional.embedding, nn.functional.embedding_bag])
def test_a_lookup_that_shortens_the_rows_of_its_table_is_refused(look_up):
    def wiring(net, x):
        return look_up(x[:, :1].long(), net.first.weight, max_norm=9).view(-1, 6)

    with pytest.raises(Refusal, match="writes to its own parameter 'first"):
        Trainer(Wired(wiring), SHAPE, CLASSES)


def test_no_record_leaves_a_trace_through_its_backward_pass():
    def hooked(net, x):
        hidden = net.first(x + net.seen)
        hidden.register_hook(lambda gradient: net.seen.add_(gradient.sum()) is None or None)
        return hidden

    model = Wired(hooked)
    model.seen = nn.Buffer(torch.zeros(1))
    trainer = Trainer(model, SHAPE, CLASSES)
    weights, batch = (
        trainer.layout.weights_of(model),
        (torch.ones(1, 6), torch.tensor([0]), torch.ones(1)),
    )
    assert torch.equal(*(trainer.sum_without_dropout(weights, batch, 1) for _ in range(2)))


@pytest.mark.parametrize("steps", [3, 2])  # with fewer than all, the rule copies many records
def test_a_write_that_autograd_refuses_for_one_record_fails_for_many_too(steps):
    def overwrites_an_input(net, x):
        hidden = net.first(x)
        some = hidden.view(-1, 3, 2)[:, :steps]
        some += nn.functional.linear(some, net.last.weight[:2, :2])
        return hidden

    trainer = Trainer(Wired(rarely(overwrites_an_input)), SHAPE, CLASSES)
    weights = trainer.layout.weights_of(trainer.model)
    for count in 1, 5:
        batch = -torch.ones(count, 6), torch.zeros(count).long(), torch.ones(count)
        assert not trainer.sum_without_dropout(weights, batch, 1).any()


def test_a_model_that_writes_to_a_parameter_is_refused_though_nothing_changes_yet():
    def clamped(net, x):
        net.first.weight.data.clamp_(-9, 9)
        return net.first(x)

    with pytest.raises(Refusal, match="writes to its own parameter 'first"):
        Trainer(Wired(clamped), SHAPE, CLASSES)


def test_a_backward_hook_that_writes_to_a_parameter_is_refused():
    def hooked(net, x):
        hidden = net.first(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: net.first.bias.data.add_(gradient[0]) * gradient)
        return hidden

    with pytest.raises(Refusal, match="writes to its own parameter 'first"):
        Trainer(Wired(hooked), SHAPE, CLASSES)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x, rows: nn.functional.one_hot(rows, 6).float(),
        lambda x, rows: nn.functional.embedding(rows, x.view(6, 1)),
        lambda x, rows: torch.embedding(x.view(6, 1), rows),
        lambda x, rows: x[:, rows],
        lambda x, rows: x.index_select(1, rows),
    ],
)
def test_an_index_out_of_range_fails_wherever_its_record_stands(look_up):
    model = Wired(lambda net, x: net.first(x + look_up(x, x[:, 0].long())))
    backend, features = Batched(model, cross_entropy_gradient), torch.ones(5, *SHAPE)
    backend.listener, features[2, 0] = lambda _: None, 7
    outputs = backend.outputs(backend.layout.weights_of(model)[None], features)[0]
    assert outputs.isnan().any(dim=1).tolist() == [False, False, True, False, False]


def noised_through_a_view(x):
    x = x.clone()
    x[:, 0].add_(torch.rand(1))
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize("draw", [noised_through_a_view, lambda x: x * random.random()])
def test_a_draw_that_records_would_share_is_noticed_on_a_rare_branch(draw):
    model = Wired(rarely(lambda _, x: draw(x)))
    backend = Batched(model, cross_entropy_gradient)
    backend.forward(torch.ones(3, *SHAPE))
    with pytest.raises(Unbatchable, match="random number"):
        backend.forward(-9 * torch.ones(3, *SHAPE))


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), lambda: random.random()])
def test_a_models_draws_in_training_cannot_be_replayed(draw):
    model = Wired(lambda net, x: net.first(x * draw() if net.training else x))
    trainer, updates = Trainer(model, SHAPE, CLASSES), []
    records = Records(torch.ones(1, *SHAPE), torch.zeros(1, dtype=torch.long))
    cohort = Cohort.of([np.arange(1)], sample_rate=1, noise_multiplier=0, steps=1)
    for _ in range(2):
        torch.manual_seed(0), random.seed(0)
        updates += trainer.updates(trainer.layout.weights_of(model), records, cohort, Recipe(1))
    assert not updates[0][1].equal(updates[1][1])


def test_all_of_torchs_generator_is_secret_and_not_only_a_seed():
    states = []
    for _ in range(2):
        with secretly_seeded():
            states.append(torch.get_rng_state())
            seeded = torch.Generator().manual_seed(torch.initial_seed())
            assert not torch.rand(9).equal(torch.rand(9, generator=seeded))
    # Of the 2,496 bytes, over 100 agree by chance far less often than once in a billion runs.
    assert (states[0] != states[1]).sum() > 2396


def seeded(x):
    torch.manual_seed(0)
    return x * torch.rand_like(x)


def seeded_for_a_while(x):
    with torch.random.fork_rng(devices=[]):
        return seeded(x)


@pytest.mark.parametrize(
    "draw",
    [
        seeded,
        seeded_for_a_while,
        lambda x: x * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)),
    ],
)
def test_seeded_draws_do_not_follow_a_records_place(draw, caplog):
    trainer = Trainer(Wired(rarely(lambda _, x: draw(x))), SHAPE, CLASSES)
    weights = trainer.layout.weights_of(trainer.model)[None]
    with secretly_seeded():
        outputs = trainer.predict(weights, -torch.ones(5, *SHAPE))[0]
    assert len(outputs.unique(dim=0)) == 1
    assert "seeds a generator" in caplog.text


def test_a_checkpoint_repeats_its_own_draws_while_other_threads_draw():
    repeats = []

    def block(hidden, masks):
        time.sleep(0.001)  # which lets the other thread run
        masks.append(torch.rand_like(hidden))
        return (hidden * masks[-1]).tanh()

    def checkpointed(net, x):
        repeats.append(masks := [])
        return checkpoint(block, net.first(x), masks, use_reentrant=False)

    def work(backend):
        backend.gradients(torch.ones(10, *SHAPE), torch.zeros(10, dtype=torch.long))

    backends = [RecordByRecord(Wired(checkpointed), cross_entropy_gradient) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, backends))
    assert [forward.equal(backward) for forward, backward in repeats] == [True] * 20


def test_a_seed_does_not_reach_the_next_record():
    def draws_and_then_seeds(net, x):
        x = x * torch.rand_like(x)
        torch.manual_seed(0)
        return net.first(x)

    backend = RecordByRecord(Wired(draws_and_then_seeds), cross_entropy_gradient)
    with secretly_seeded():
        assert len(backend.forward(torch.ones(5, *SHAPE)).unique(dim=0)) == 5


def test_a_trainer_that_is_made_under_secret_seeds_keeps_its_fast_path():
    with secretly_seeded():
        model = Wired(lambda net, x: nn.functional.dropout(x, 0.5, net.training) + net.first(x))
        assert Trainer(model, SHAPE, CLASSES).backend is Batched


@pytest.mark.parametrize("engine", ["fast", "opacus"])
def test_a_record_without_exactly_one_row_of_outputs_counts_for_nothing(engine):
    class Uneven(Wired):
        def forward(self, x):
            outputs, case = super().forward(x), int(x.min().clamp(max=0))
            return {-1: outputs[:0], -2: outputs.repeat(2, 1), -3: outputs[:, :2]}.get(
                case, outputs
            )

    trainer = Trainer(Uneven(lambda net, x: net.first(x)), SHAPE, CLASSES, engine=engine)
    weights, features = trainer.layout.weights_of(trainer.model)[None], torch.rand(6, *SHAPE)
    expected = trainer.predict(weights, features)
    features[::2, 0], expected[:, ::2] = torch.tensor([-2.0, -3.0, -1.0]), torch.nan
    torch.testing.assert_close(trainer.predict(weights, features), expected, equal_nan=True)


def test_padding_that_no_probe_had_is_not_taken_on_trust(caplog):
    def reads_the_padding(net, x):
        packed = pack_padded_sequence(net.first(x)[:, :, None], (x >= 0).sum(1), True, False)
        return pad_packed_sequence(packed, True)[0].mean(1).expand(-1, 6)

    trainer, features = Trainer(Wired(reads_the_padding), SHAPE, CLASSES), torch.ones(6, 6)
    features -= 2 * features.triu(1)
    with torch.no_grad():
        alone = torch.cat([trainer.model(record[None]) for record in features])
    weights = trainer.layout.weights_of(trainer.model)[None]
    torch.testing.assert_close(trainer.predict(weights, features)[0], alone)
    assert "Pad your sequences with zeros" in caplog.text


def test_stored_statistics_are_held_in_training_mode():
    model = nn.Sequential(nn.BatchNorm1d(6).eval(), nn.Linear(6, CLASSES))
    ready, features = Trainer(model, SHAPE, CLASSES).model.train(), 3 + torch.randn(5, *SHAPE)
    torch.testing.assert_close(ready(features), model(features))
    assert not ready[0].running_mean.any()
