"""Each rule against the same code on each record alone, with plain autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fldp_audit.engine import lockstep
from fldp_audit.engine.backend import clipped_sum
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.lockstep import Lockstep
from fldp_audit.engine.observation import without_dropout
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.opacus_layers import use_torchs_recurrent_layers
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.rules import RULES, pointwise
from fldp_audit.engine.sampling import Batch

# As many records as a record has steps and values, so that a wrong axis would go through.
SIZE = 4
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


class Around(nn.Module):
    """A function of (1, steps, values) and of a layer, between weights that need its gradient."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer, self.first = function, layer, nn.Linear(SIZE, SIZE)

    def forward(self, x):
        self.lengths = (x[:, :, 0] != 0).sum(1)
        self.words = (x.abs() * 3).long().clamp(max=6)[:, :, 0]
        given = self.function(self, self.first(x))
        parts = [given] if isinstance(given, torch.Tensor) else given
        flat = torch.cat([each.reshape(1, -1).float() for each in parts], dim=1)
        return flat.sin() * torch.linspace(1, 2, flat.shape[1], device=x.device)


def assert_as_alone(model, device="cpu", reference=None):
    features = torch.randn(SIZE, SIZE, SIZE) * torch.ones(SIZE, SIZE).tril()[:, :, None]
    features, found = features.to(device), []
    for kind, own in (Batched, model), (RecordByRecord, reference or model):
        backend = kind(own.to(device), lambda outputs, _: outputs.cos())
        without_dropout(backend.model)
        backend.use(backend.layout.weights_of(own))
        each = features.new_zeros(SIZE, backend.layout.size)
        for span, gradients in backend.gradients(features.clone(), torch.zeros(SIZE)):
            each[:, span] = gradients.written_out()
            torch.testing.assert_close(
                gradients.squared_norms(), each[:, span].square().sum(1), rtol=1e-3, atol=1e-4
            )
        found.append((each, backend.forward(features.clone()).detach()))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@pytest.fixture
def by_rules_alone(monkeypatch):
    """Torch's private functions for packed sequences, among others, must still reach their rules."""
    without_rule = Lockstep._without_rule

    def refuse(self, function, *arguments):
        assert function is torch.Tensor.__getitem__, f"{function} has lost its rule."
        return without_rule(self, function, *arguments)

    monkeypatch.setattr(Lockstep, "_without_rule", refuse)


def test_each_pointwise_rule_is_for_a_function_of_each_value_alone():
    values, compared = torch.rand(3, SIZE, SIZE, SIZE) + 0.5, []
    functions = [function for function, rule in RULES.items() if rule is pointwise._pointwise]
    for function in functions:
        for arguments in (
            values[:1], values[:2], values, values[:1] > 1, values[:2] > 1,
            (values[0], values[1] > 1, 2.0), (values[0], 2.0),
        ):  # fmt: skip

            def one(record, arguments=arguments):
                return [e[record].clone() if isinstance(e, torch.Tensor) else e for e in arguments]

            try:
                alone = torch.stack([function(*one(record)) for record in range(SIZE)])
            except (TypeError, RuntimeError):
                continue
            step = Lockstep(SIZE, RULES, SecureRandom())
            given = [
                step.stand_in(e) if isinstance(e, torch.Tensor) else e for e in one(slice(None))
            ]
            with step:
                result = function(*given)
            torch.testing.assert_close(step.values(result), alone, equal_nan=True)
            compared.append(function)
            break
    assert [each for each in functions if each not in compared] == []


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_each_function_along_an_axis(dim, by_rules_alone):
    def along(_, x):
        x = torch.cat((x, 2 * x))
        names = (
            "sum mean prod amax amin std var logsumexp cumsum cumprod softmax log_softmax argmax"
        )
        return (
            *(getattr(x, name)(dim) for name in (*names.split(), "squeeze", "unsqueeze", "flip")),
            *x.max(dim), *x.min(dim=dim, keepdim=True), *x.sort(dim), *x.unbind(dim), *x.chunk(2, dim),
            *x.split(1, dim=dim), x.select(dim, 1), x.narrow(dim, 1, 1), x.unflatten(dim, (2, -1)),
            x.transpose(dim, 1), x.flatten(dim), torch.stack((x, -x), dim), torch.cat((x, -x), dim),
            functional.softmax(x, dim=dim), (x > 0).any(dim), (x > 0).all(dim), x.mean((dim,)),
            x.gather(dim, x.argsort(dim)), x.scatter(dim, x.argsort(dim), x),
        )  # fmt: skip

    assert_as_alone(Around(along))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum(-4),
        lambda x: x.transpose(-4, 0),
        lambda x: x.unsqueeze(-5),
        lambda x: x[0, 0, 0, 0],
        lambda x: torch.cat((x, x), -4),
        lambda x: functional.pad(x, (0, 0, 0, 0, 0, 0, 1, -1)),
        lambda x: functional.layer_norm(x, (SIZE, 1, SIZE, SIZE)),
        lambda x: x.view(SIZE, SIZE, SIZE),
        lambda x: x[0, 0, 0] @ torch.eye(SIZE),
        lambda x: functional.avg_pool2d(x[0], 3, 1, 1),
    ],
)
def test_the_records_axis_cannot_be_named(function):
    with pytest.raises((IndexError, RuntimeError)):
        Batched(Around(lambda _, x: function(x)), None).forward(torch.randn(SIZE, SIZE, SIZE))


def written_through_a_view(_, x):
    x = x * 2
    x[:, 1:].mul_(3)
    x.view(-1)[0] = 5
    return x


FUNCTIONS = {
    "broadcasting": lambda _, x: (x + x[0, 0], x[0, 0, 0] * x, x[0, 0] / torch.arange(1, 5)[:, None]),
    "all axes": lambda _, x: (x.sum(), x.max(), x.squeeze(), x.mean([]), x.mT),
    "indexing": lambda _, x: (x[..., 1], x[:, None, ::2], x[:, [2, 0]], x[0, x[0, 0].argmax()]),
    "products": lambda _, x: (x @ x.mT, x[0] @ x, x[0, 0] @ x[0], torch.einsum("bij,bjk->bk", x, x)),
    "shapes": lambda _, x: (x.permute(2, 0, 1), x.view(2, -1), x.expand(2, 3, -1, -1), x.repeat(2, 1, 1)),
    "choices": lambda _, x: (x.where(x > 0, 0), torch.where(x > 0, 1.0, x), x.topk(2).values),
    "ties": lambda _, x: (x - x.detach()).max() + (x >= 0.07 * x.double().sum()),
    "padding": lambda _, x: (functional.pad(x, (1, 2)), functional.pad(x, (1, 1, 1, 1, 1, 1))),
    "images": lambda _, x: (functional.interpolate(x, 7), functional.max_pool2d(x, 2)),
    "a write through a view": written_through_a_view,
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "without"),
    [(name, without) for name in FUNCTIONS for without in ("nothing", "rules")]
    # The loop gives copies, but torch.vmap takes every view.
    + [(name, "rules and vmap") for name in FUNCTIONS if "view" not in name],
)
def test_functions_by_rule_by_vmap_and_in_the_loop(name, without, monkeypatch):
    if without != "nothing":
        monkeypatch.setattr("fldp_audit.engine.batched.RULES", {})
    if without == "rules and vmap":
        monkeypatch.setattr(lockstep.torch, "vmap", lambda *_, **__: None)
    assert_as_alone(Around(FUNCTIONS[name]))


def test_a_wrong_result_of_vmap_is_noticed(monkeypatch):
    monkeypatch.setattr(lockstep, "suits_vmap", lambda *_: True)
    model = Around(lambda _, x: x + x[0, 0, 0].roll(1))  # torch rolls the records
    weights, features = Layout(model).weights_of(model)[None], torch.randn(SIZE, SIZE, SIZE)
    torch.testing.assert_close(
        *(kind(model, None).outputs(weights, features) for kind in (Batched, RecordByRecord))
    )


def flat(given):
    return [given] if isinstance(given, torch.Tensor) else [e for part in given for e in flat(part)]


def packed(net, x):
    sequences = pack_padded_sequence(x, net.lengths.cpu(), batch_first=True, enforce_sorted=False)
    outputs, last = net.layer(sequences)
    return flat((pad_packed_sequence(outputs, batch_first=True, total_length=SIZE + 1)[0], last))


def from_a_state(net, x):
    state = x[:, :2, :3].expand(2, -1, -1).contiguous()
    return flat(net.layer(x.view(2, 2, 4), (state, -state) if net.layer.mode == "LSTM" else state))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind", [nn.LSTM, nn.GRU, nn.RNN, lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k)]
)
def test_recurrent_layers(kind, device, by_rules_alone):
    for function, layer in (
        (lambda net, x: flat(net.layer(x)), kind(SIZE, 3, batch_first=True, bias=False)),
        (lambda net, x: flat(net.layer(x[0])), kind(SIZE, 3, num_layers=2, dropout=0.5)),
        (from_a_state, kind(SIZE, 3, bidirectional=True)),
        (packed, kind(SIZE, 3, num_layers=2, bidirectional=True)),
    ):
        assert_as_alone(Around(function, layer), device)


@pytest.mark.parametrize("name", ["DPLSTM", "DPGRU", "DPRNN"])
def test_opacus_layers_compute_the_same_by_torchs(name, by_rules_alone):
    from opacus import layers

    models = []
    for _ in range(2):
        torch.manual_seed(0)
        settings = {"nonlinearity": "relu"} if name == "DPRNN" else {}
        layer = getattr(layers, name)(SIZE, 3, num_layers=2, bidirectional=True, **settings)
        models.append(Around(packed, layer))
    use_torchs_recurrent_layers(models[0])
    assert_as_alone(models[0], reference=models[1])


def in_a_loop(net, x):
    state = None
    for step in x.unbind(1):
        state = net.layer(step, state)
    return flat(state)


def plainly(net, x):
    return net.layer(x)


def in_one_bag(net, x):
    starts = net.lengths.cumsum(0) - net.lengths
    return x, net.layer(net.words[net.words != 0].long(), starts)


def attending(**masks):
    def function(net, x):
        hidden = torch.arange(SIZE, device=x.device) >= net.lengths[:, None]
        own = {
            name: each.to(x.device) if torch.is_tensor(each) else each
            for name, each in masks.items()
        }
        return net.layer(x, x, x, key_padding_mask=hidden, **own)[0]

    return function


def with_weights(layer):
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    return layer


def with_statistics(layer):
    layer.running_mean.normal_(), layer.running_var.uniform_(1, 2)
    return with_weights(layer)


def as_images(net, x):
    return net.layer(x.reshape(2, 2, 2, 2))


LAYERS = {
    "LSTMCell": (in_a_loop, lambda: nn.LSTMCell(SIZE, 3)),
    "GRUCell": (in_a_loop, lambda: nn.GRUCell(SIZE, 3, bias=False)),
    "LSTM with a projection": (lambda net, x: net.layer(x)[0], lambda: nn.LSTM(SIZE, 3, proj_size=2)),
    "Embedding": (lambda net, x: x * net.layer(net.words), lambda: nn.Embedding(7, SIZE, -7)),
    "positions": (lambda net, x: x + net.layer(torch.arange(4, device=x.device)), lambda: nn.Embedding(9, 4)),
    "bag of means": (in_one_bag, lambda: nn.EmbeddingBag(7, 3, sparse=True)),
    "bag of maxima": (in_one_bag, lambda: nn.EmbeddingBag(7, 3, mode="max", padding_idx=1)),
    "weighted bag": (
        lambda net, x: net.layer(net.words, per_sample_weights=x[:, 0]),
        lambda: nn.EmbeddingBag(7, 3, mode="sum", padding_idx=0),
    ),
    "attention": (attending(need_weights=False), lambda: nn.MultiheadAttention(4, 2, batch_first=True)),
    "attention with two masks": (
        attending(need_weights=False, attn_mask=torch.ones(4, 4, dtype=torch.bool).triu(1)),
        lambda: nn.MultiheadAttention(4, 2, bias=False, batch_first=True),
    ),
    "attention over several sequences": (
        lambda net, x: net.layer(x.view(4, 2, 2)),
        lambda: nn.TransformerEncoderLayer(2, 2, 8),
    ),
    "attention with weights": (attending(), lambda: nn.MultiheadAttention(4, 2, batch_first=True)),
    "decoder": (
        lambda net, x: net.layer(x, x.flip(1), nn.Transformer.generate_square_subsequent_mask(4, x.device)),
        lambda: nn.TransformerDecoderLayer(SIZE, 2, 8, batch_first=True),
    ),
    "Conv1d, same": (plainly, lambda: nn.Conv1d(SIZE, 3, 2, padding="same", dilation=3)),
    "Conv2d on two images": (as_images, lambda: nn.Conv2d(2, 3, 2, padding=1)),
    "wide Conv2d on two images": (as_images, lambda: nn.Conv2d(2, 64, 4, padding=1)),
    "grouped Conv2d": (as_images, lambda: nn.Conv2d(2, 4, 2, padding=1, groups=2)),
    "Conv3d": (lambda net, x: net.layer(x.view(1, 2, 2, 2, 2)), lambda: nn.Conv3d(2, 3, 2, padding=1)),
    "circular Conv1d": (plainly, lambda: nn.Conv1d(SIZE, 3, 3, padding=1, padding_mode="circular")),
    "ConvTranspose1d": (plainly, lambda: nn.ConvTranspose1d(SIZE, 3, 2, stride=2)),
    "GroupNorm": (as_images, lambda: nn.GroupNorm(1, 2)),
    "GroupNorm with weights": (plainly, lambda: with_weights(nn.GroupNorm(2, SIZE))),
    "GroupNorm without": (plainly, lambda: nn.GroupNorm(SIZE, SIZE, affine=False)),
    "GroupNorm of rows": (lambda net, x: net.layer(x[0]), lambda: with_weights(nn.GroupNorm(1, SIZE))),
    "LayerNorm": (plainly, lambda: nn.LayerNorm((1, SIZE, SIZE))),
    "stored BatchNorm": (plainly, lambda: with_statistics(nn.BatchNorm1d(SIZE))),
    "InstanceNorm": (plainly, lambda: nn.InstanceNorm1d(SIZE, affine=True)),
    "Bilinear": (lambda net, x: net.layer(x, x), lambda: nn.Bilinear(SIZE, SIZE, 2)),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, device):
    function, layer = LAYERS[name]
    assert_as_alone(Around(function, layer()), device)


def gradients_by(kind, model, features):
    backend = kind(model.eval(), lambda outputs, _: outputs.cos())
    batch = Batch(features[None], *torch.ones(2, 1, len(features)))
    return clipped_sum(backend, backend.layout.weights_of(model)[None], batch, None)


def test_a_lone_image_gets_its_gradient_through_stored_statistics():
    layers = nn.Conv2d(3, 16, 3), with_statistics(nn.BatchNorm2d(16)), nn.SiLU(), nn.Flatten()
    model, image = nn.Sequential(*layers), torch.randn(1, 3, 8, 8)
    found, exact = (gradients_by(kind, model, image) for kind in (Batched, RecordByRecord))
    assert (found - exact).norm() < 1e-4 * exact.norm()


def test_group_norm_keeps_its_precision_far_from_zero():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(8, 8), nn.Flatten(), nn.Linear(1568, 3))
    images = 1000 + torch.randn(8, 3, 16, 16)
    found, exact = (gradients_by(kind, model, images) for kind in (Batched, RecordByRecord))
    assert (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_flat_images_round_off_does_not_depend_on_its_company(kernel):
    model = nn.Sequential(nn.Conv2d(3, 8, kernel), nn.GroupNorm(8, 8), nn.ReLU(), nn.Flatten())
    backend, images = Batched(model, lambda outputs, _: outputs), torch.full((17, 3, 16, 16), 255.0)
    backend.use(backend.layout.weights_of(model))
    firsts = torch.stack([backend.forward(images[:count])[0] for count in (1, 2, 15, 17)])
    assert len(firsts.unique(dim=0)) == 1


def test_a_group_of_one_value_fails_in_company_as_it_does_alone():
    with pytest.raises(ValueError, match="more than 1 value"):
        gradients_by(Batched, nn.GroupNorm(SIZE, SIZE), torch.randn(2, SIZE))


@pytest.mark.parametrize("sizes", [(1024, 8), (8, 1024), (9, 32), (32, 9)])
def test_products_that_are_quicker_when_transposed(sizes):
    model = nn.Sequential(nn.Linear(2, sizes[0]), nn.Linear(*sizes), nn.Flatten())
    features = torch.randn(4, 64, 2)
    found, exact = (gradients_by(kind, model, features) for kind in (Batched, RecordByRecord))
    assert (found - exact).norm() < 1e-4 * exact.norm()


def test_packed_sequences_are_right_without_their_rules(monkeypatch):
    kept = {each: rule for each, rule in RULES.items() if "pack" not in each.__name__}
    monkeypatch.setattr("fldp_audit.engine.batched.RULES", kept)
    model, features = Around(packed, nn.GRU(SIZE, 3)), torch.randn(SIZE, SIZE, SIZE)
    features *= torch.ones(SIZE, SIZE).tril()[:, :, None]
    ours, exact = (kind(model, None) for kind in (Batched, RecordByRecord))
    ours.listener, weights = lambda _: None, ours.layout.weights_of(model)[None]
    torch.testing.assert_close(ours.outputs(weights, features), exact.outputs(weights, features))


def test_attention_is_right_without_torchs_way_into_it(monkeypatch):
    monkeypatch.delattr(torch.overrides, "redispatch_function")
    test_layers("attention", "cpu")


@pytest.mark.parametrize("mask", ["none", "causal", "true or false", "added"])
def test_attention_with_dropout_is_right_on_average(mask):
    """Each of 64 means is within five standard errors, so a false alarm has a chance of 4e-5."""
    query, key, value = torch.randn(3, 1, 2, SIZE, 8)
    shown = torch.ones(SIZE, SIZE).tril(-1) > 0  # the first query sees nothing
    settings = {
        "none": {"scale": 0.9},
        "causal": {"is_causal": True},
        "true or false": {"attn_mask": shown},
        "added": {"attn_mask": torch.randn(SIZE, SIZE).masked_fill(~shown, -torch.inf)},
    }[mask]
    step = Lockstep(4000, RULES, SecureRandom())
    with step:
        drawn = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=0.3, **settings
        )
    drawn = step.values(drawn)
    error = drawn.mean(0) - functional.scaled_dot_product_attention(query, key, value, **settings)
    assert drawn.std(0).mean() > 0.1
    assert (error.abs() <= 5 * drawn.std(0) / 4000**0.5).all()
