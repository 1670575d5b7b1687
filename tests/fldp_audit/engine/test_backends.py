"""Every backend's clipped sum, against Opacus and against plain autograd on each record."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fldp_audit import Refusal
from fldp_audit.engine import Trainer, products
from fldp_audit.engine.backend import clip_factors, clipped_sum, cross_entropy_gradient
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.layout import Layout
from fldp_audit.engine.observation import without_dropout
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.engine.record_gradients import Explicit, Products
from fldp_audit.engine.reference import OpacusReference
from fldp_audit.engine.sampling import Batch
from fldp_audit.engine.stacked import Stacked
from fldp_audit.experiments.benchmarks.workloads import TUNED_ON
from fldp_audit.models import BUILT_IN

CLASSES = 3
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Wired(nn.Module):
    """A model from its parts and a function that wires them."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def sum_by(kind, model, features, clip_norm=0.05):
    backend = kind(model, cross_entropy_gradient)
    without_dropout(backend.model)
    if kind is Batched:
        backend.fallback = None
    labels = torch.arange(len(features), device=features.device) % CLASSES
    batch = Batch(
        features[None],
        labels[None],
        torch.linspace(1, 0.5, len(features), device=features.device).round(decimals=1)[None],
    )
    return clipped_sum(backend, Layout(model).weights_of(model)[None], batch, clip_norm)[0]


def assert_agree(model, features, *references, expected=None):
    trainer = Trainer(model, tuple(features.shape[1:]), CLASSES)
    backend, model = trainer.backend, trainer.model
    assert expected in (None, backend)
    for clip_norm in (0.05, 1e3, None):
        ours = sum_by(backend, model, features, clip_norm)
        for reference in references:
            theirs = sum_by(reference, model, features, clip_norm)
            assert (ours - theirs).norm() <= 5e-4 * theirs.norm()


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["small-cnn", "lenet", "resnet", "conv1d", "dense", "transformer"])
def test_the_benchmarks_models_agree_with_opacus_on_a_fast_backend(name, device):
    workload = TUNED_ON[name]
    model, features = (
        workload.factory(workload.shape, CLASSES).to(device),
        workload.draw((11, *workload.shape)).to(device),
    )
    assert_agree(model, features, OpacusReference, expected=Stacked if name == "dense" else Batched)


@st.composite
def architectures(draw):
    dimensions = draw(st.sampled_from([0, 1, 2]))
    shape = (draw(st.sampled_from([1, 2, 4])), *[draw(st.integers(9, 12))] * dimensions)
    layers, channels = [], shape[0]
    for _ in range(draw(st.integers(1, 2)) if dimensions else 0):
        out, convolution = draw(st.sampled_from([2, 4, 24])), (nn.Conv1d, nn.Conv2d)[dimensions - 1]
        choices = {
            "kernel_size": [1, 2, 3],
            "stride": [1, 2],
            "padding": [1, 2],
            "dilation": [1, 2],
            "bias": [True, False],
            "groups": [1, math.gcd(channels, out)],
        }
        layers.append(
            convolution(
                channels,
                out,
                **{name: draw(st.sampled_from(values)) for name, values in choices.items()},
            )
        )
        layers.append(
            draw(st.sampled_from([nn.GroupNorm(1, out), nn.PReLU(), nn.Tanh(), nn.ReLU()]))
        )
        channels = out
    width = nn.Sequential(*layers)(torch.zeros(1, *shape)).shape[-1]
    layers += [
        nn.Linear(width, 5),
        draw(st.sampled_from([nn.LayerNorm(5), nn.RMSNorm(5), nn.Sigmoid(), nn.GELU()])),
        nn.Flatten(),
    ]
    return (
        nn.Sequential(
            *layers, nn.Linear(nn.Sequential(*layers)(torch.zeros(1, *shape)).numel(), CLASSES)
        ),
        shape,
    )


@settings(max_examples=20)
@given(architectures())
def test_generated_architectures_agree_with_opacus_and_autograd(architecture):
    model, shape = architecture
    assert Trainer(model, shape, CLASSES).backend in (Stacked, Batched)
    assert_agree(model, torch.randn(7, *shape), OpacusReference, RecordByRecord)


def tied():
    model = Wired(
        lambda m, x: m.head(m.out(m.table(x.abs().long() % 4)).mean(1)),
        table=nn.Embedding(4, 6, padding_idx=0),
        out=nn.Linear(6, 4),
        head=nn.Linear(4, CLASSES),
    )
    model.out.weight = model.table.weight
    return model


def frozen():
    model = nn.Sequential(
        nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, CLASSES)
    )
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    return model


def with_layers(wiring, **more):
    return lambda: Wired(wiring, inner=nn.Linear(6, 6), head=nn.Linear(6, CLASSES), **more)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def chain(m, x):
    x = m.norm(functional.gelu(m.inner(x.view(len(x), -1))))
    return functional.log_softmax(m.head(functional.dropout(x, 0.2, m.training)), dim=1)


def filled_in(m, x):
    both = torch.zeros(len(x), 6)
    both[:, :3], both[:, 3:] = m.inner(x)[:, 3:], x[:, :3]
    return m.head(both)


def for_some_rows(m, x):
    hidden, chosen = x.clone(), x[:, 0] > 0
    hidden[chosen] += m.inner(x[chosen])
    return m.head(hidden)


def activations():
    layers = nn.SiLU(), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.GELU("tanh"), nn.ReLU(inplace=True)
    pairs = (each for layer in layers for each in (nn.Linear(6, 6), layer))
    return nn.Sequential(nn.LayerNorm(6), *pairs, nn.Linear(6, CLASSES, bias=False))


def normalised(apply):
    return lambda: nn.Sequential(apply(nn.Linear(6, 6)), nn.Tanh(), nn.Linear(6, CLASSES))


AWKWARD = {
    "a dense network of its own class": (with_layers(chain, norm=nn.LayerNorm(6)), Stacked),
    "each activation": (activations, Stacked),
    "an unused layer": (with_layers(lambda m, x: m.head(x)), Stacked),
    "a skip": (with_layers(lambda m, x: m.head(x + m.inner(x))), Batched),
    "tied weights": (tied, Batched),
    "frozen layers": (frozen, Batched),
    "a layer called twice": (with_layers(lambda m, x: m.head(m.inner(m.inner(x).tanh()))), Batched),
    "a constant buffer": (
        with_layers(lambda m, x: m.head(m.inner(x) + m.offset), offset=nn.Buffer(torch.ones(6))),
        Batched,
    ),
    "in place on a sequence": (
        with_layers(lambda m, x: m.head(m.inner(x[:, None].expand(-1, 2, -1)).relu_().sum(1))),
        Batched,
    ),
    "a view of a convolution": (
        with_layers(
            lambda m, x: m.head(m.conv(x.view(-1, 2, 3, 1)).view(-1, 6)), conv=nn.Conv2d(2, 2, 1)
        ),
        Batched,
    ),
    "a weight used outside its layer": (
        with_layers(lambda m, x: m.head(m.inner(x) @ m.inner.weight @ m.inner.weight.T)),
        Batched,
    ),
    "time first": (with_layers(lambda m, x: m.head(m.inner(x.expand(5, -1, -1)).mean(0))), Batched),
    "a bare parameter": (
        with_layers(lambda m, x: m.head(x * m.gain), gain=nn.Parameter(torch.tensor(1.5))),
        Batched,
    ),
    "weight normalisation": (normalised(nn.utils.weight_norm), Batched),
    "a parametrisation": (normalised(nn.utils.parametrizations.weight_norm), Batched),
    "a tensor that is filled in": (with_layers(filled_in), Batched),
    "a branch for some rows": (with_layers(for_some_rows), Batched),
    "a branch on the batch": (
        with_layers(lambda m, x: m.head(x / 2 if x.max() > 1e9 else x)),
        Batched,
    ),
    "a backward pass of its own": (
        with_layers(lambda m, x: m.head(Doubled.apply(m.inner(x)))),
        RecordByRecord,
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_get_exact_norms(name):
    factory, backend = AWKWARD[name]
    assert_agree(factory(), 3 * torch.randn(5, 6), RecordByRecord, expected=backend)


@pytest.mark.parametrize("kind", [Stacked, Batched, RecordByRecord, OpacusReference])
@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38, 1e18])
def test_one_wild_record_has_bounded_influence(kind, value):
    model, features = BUILT_IN["mlp"]((6,), CLASSES), torch.randn(5, 6)
    wild = features.clone()
    wild[2, 1] = value
    assert (
        sum_by(kind, model, wild, 0.05) - sum_by(kind, model, features, 0.05)
    ).norm() <= 2 * 0.05


def remembering(model, x):
    model.seen.add_(x.mean(0).detach())
    return model.head(x)


def remembering_in_python(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    return model.head(x * model.calls)


REFUSED = {
    "BatchNorm1d.*replace_batch_norm": lambda: nn.Sequential(
        nn.BatchNorm1d(6).requires_grad_(False), nn.Linear(6, CLASSES)
    ),
    "BatchNorm1d.*would learn": lambda: nn.Sequential(
        nn.BatchNorm1d(6, track_running_stats=False).eval(), nn.Linear(6, CLASSES)
    ),
    "InstanceNorm1d": lambda: nn.Sequential(
        nn.InstanceNorm1d(6, track_running_stats=True), nn.Linear(6, CLASSES)
    ),
    "max_norm": with_layers(
        lambda m, x: m.head(m.table(x.long()).mean(1)), table=nn.Embedding(9, 6, max_norm=1)
    ),
    "mixes the records": with_layers(lambda m, x: m.head(x - x.mean(0))),
    "mixes the records of": with_layers(lambda m, x: m.head(x / x.abs().max().clamp(min=1e9))),
    r"keeps state .*'seen'": with_layers(remembering, seen=nn.Buffer(torch.zeros(6))),
    "keeps state": with_layers(remembering_in_python),
    "outputs of shape": lambda: nn.Linear(6, 1),
    "fails on input": lambda: nn.Linear(5, CLASSES),
    "is TorchScript": lambda: torch.jit.script(nn.Linear(6, CLASSES)),
    "no trainable": lambda: nn.Linear(6, CLASSES).requires_grad_(False),
    "float32": lambda: nn.Linear(6, CLASSES).double(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_models_that_cannot_be_protected_are_refused_by_name(cause):
    with pytest.raises(Refusal, match=cause):
        Trainer(REFUSED[cause](), (6,), CLASSES)


def test_opacus_is_passed_over_where_its_norms_would_be_wrong(caplog):
    model = AWKWARD["a weight used outside its layer"][0]()
    assert Trainer(model, (6,), CLASSES, engine="opacus").backend is RecordByRecord
    assert "Use the default engine" in caplog.text


def test_opacus_gets_whole_batches_only_where_no_hook_could_mix_them():
    """It reads torch's private lists of hooks."""
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, CLASSES))
    assert Trainer(model, (6,), CLASSES, engine="opacus").backend is OpacusReference
    for register in model[0].register_forward_hook, model[0].register_forward_pre_hook:
        with register(lambda *_: None):
            assert Trainer(model, (6,), CLASSES, engine="opacus").backend is RecordByRecord


def test_the_papers_network_has_its_size():
    assert Layout(BUILT_IN["cnn"]((1, 28, 28), 10)).size == 1_199_882


def first_mean(model, x):
    if not hasattr(model, "centre"):
        model.centre = x.mean(0).detach()
    return model.head(x - model.centre)


def monitored():
    model = with_layers(lambda m, x: m.head(x), seen=nn.Buffer(torch.zeros(6)))()
    model.head.register_forward_pre_hook(
        lambda _, inputs: model.seen.copy_(inputs[0][0].detach()) is None or None
    )
    return model


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (with_layers(first_mean), "keeps state"),
        (monitored, "keeps state"),
        (with_layers(lambda m, x: m.head(x - x.mean(0) if len(x) >= 64 else x)), "mixes"),
    ],
)
def test_leaks_that_a_small_probe_of_a_copy_would_miss(factory, cause):
    with pytest.raises(Refusal, match=cause):
        Trainer(factory(), (6,), CLASSES)


def test_a_model_that_may_mix_by_chance_sees_one_record_at_a_time():
    model = with_layers(lambda m, x: m.head(x.flip(0) if random.random() < 1e-9 else x))()
    assert Trainer(model, (6,), CLASSES).backend is RecordByRecord


def test_round_off_never_lets_a_gradient_past_the_clip_norm():
    spiky = torch.ones(2, 3_000_000)
    spiky[:, 0] = 4000
    inputs = torch.rand(200, 1, 4096) + 1e-4 * torch.randn(200, 2, 4096)
    outputs = torch.randn(200, 1, 8) * torch.tensor([1.0, -1.0])[:, None]
    for gradients in Explicit(spiky), Products(outputs, inputs):
        exact = type(gradients)(*(each.double() for each in gradients)).written_out().norm(dim=1)
        assert (exact * clip_factors(gradients.squared_norms(), 1e-6)).max() <= 1e-6


@pytest.mark.parametrize("name", ["resnet", "conv1d"])
def test_a_nan_stays_with_its_record_in_grouped_convolutions(name):
    model, features = (
        TUNED_ON[name].factory(TUNED_ON[name].shape, CLASSES),
        torch.randn(6, *TUNED_ON[name].shape),
    )
    wild = features.clone()
    wild[2] = math.nan
    assert (sum_by(Batched, model, wild) - sum_by(Batched, model, features)).norm() <= 0.05


def test_the_private_product_of_onednn_is_as_it_was():
    """If this fails after an update of torch, training is still right, but slower with AVX-512."""
    assert products.onednn_works() == torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("operation", ["real", "gone", "changed"])
def test_large_products_are_right_whatever_becomes_of_it(operation, monkeypatch, request):
    real, calls = products._onednn_product, []

    def planted(left, right, bias):
        calls.append(len(left))
        if operation == "gone":
            raise AttributeError
        return real(left, right, bias if operation == "real" else None)

    monkeypatch.setattr(products, "_HAS_WIDE_VECTORS", True)
    monkeypatch.setattr(products, "_onednn_product", planted)
    products.onednn_works.cache_clear()
    request.addfinalizer(products.onednn_works.cache_clear)
    model = nn.Sequential(nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 3))
    features = torch.randn(16, 400)
    exact = sum_by(RecordByRecord, model, features)
    monkeypatch.setattr(Batched, "chunk", 16)
    for kind in Stacked, Batched:
        assert (sum_by(kind, model, features) - exact).norm() <= 1e-4 * exact.norm()
    assert (len(calls) > 1) == (operation == "real")


def test_coarse_products_are_switched_off_or_refused():
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = True
    Trainer(nn.Linear(6, CLASSES), (6,), CLASSES)
    assert torch.get_float32_matmul_precision() == "highest"
    libraries = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul
    assert {each.fp32_precision for each in libraries} == {"ieee"}
    with torch.autocast("cpu"), pytest.raises(Refusal, match="less than float32"):
        Trainer(nn.Linear(6, CLASSES), (6,), CLASSES)


@pytest.mark.parametrize("device", DEVICES)
def test_no_record_passes_the_clip_norm_though_tf32_was_asked_for(device):
    torch.set_float32_matmul_precision("high")
    model = nn.Sequential(nn.Conv1d(8, 64, 3), nn.Flatten(), nn.Linear(64 * 30, CLASSES)).to(device)
    trainer, one = Trainer(model, (8, 32), CLASSES), torch.ones(1, device=device)
    weights = trainer.layout.weights_of(model)
    for record in torch.randn(30, 1, 8, 32, device=device):
        added = trainer.sum_without_dropout(weights, (record, one.long(), one), 0.01)
        assert 0.0099 < added.double().norm() <= 0.01
