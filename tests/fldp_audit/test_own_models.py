"""Models as users bring them, from the factory to the released weights and their predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fldp_audit
from fldp_audit.engine import Trainer, record_gradients, trainer, vetting
from fldp_audit.engine.batched import Batched
from fldp_audit.engine.lockstep import is_own
from fldp_audit.engine.one_model import RecordByRecord
from fldp_audit.models.own_loss import OwnLoss
from fldp_audit.schema import Classification
from fldp_audit.sites import counting
from fldp_audit.store.shared import SharedFolder

WORDS, LENGTH = 20, 6
SMALL = {"clients": 2, "rounds": 2, "epsilon": 8}


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def sentences(count=80):
    random = np.random.default_rng(0)
    words = random.integers(1, WORDS, (count, LENGTH))
    words *= np.arange(LENGTH) < random.integers(1, LENGTH + 1, (count, 1))
    return words.astype(np.float32), words[:, 0] % 2


def packed_gru(shape, classes):
    def forward(net, x):
        lengths = (x != 0).sum(1).cpu()
        packed = pack_padded_sequence(net.words(x.long()), lengths, True, enforce_sorted=False)
        return {"logits": net.head(net.recurrent(packed)[1][-1])}

    layers = {"words": nn.Embedding(WORDS, 4), "recurrent": nn.GRU(4, 5)}
    return Net(forward, **layers, head=nn.Linear(5, classes))


def one_logit(shape, classes):
    return nn.Linear(shape[0], 1)


def squeezed(shape, classes):
    def forward(net, x):
        hidden = net.conv(x[:, None]).mean(2, keepdim=True).squeeze().softmax(dim=1)
        return SimpleNamespace(logits=net.head(hidden).squeeze())

    return Net(forward, conv=nn.Conv1d(1, 4, 3), head=nn.Linear(4, 1))


def pretrained(shape, classes):
    norm = nn.BatchNorm1d(shape[0])
    norm.running_mean.fill_(5), norm.running_var.fill_(30), norm.num_batches_tracked.fill_(900)
    return nn.Sequential(norm, nn.Linear(shape[0], classes))


@pytest.mark.parametrize("factory", [packed_gru, one_logit, squeezed, pretrained])
def test_it_is_vetted_once_trained_witnessed_and_used(factory, tmp_path, monkeypatch, caplog):
    vet, vetted = trainer.vet, []
    monkeypatch.setattr(trainer, "vet", lambda *given: vetted.append(given) or vet(*given))
    x, y = sentences()
    run = fldp_audit.train(data=(x, y), model=factory, out=tmp_path / "run", **SMALL)
    assert len(vetted) == 1
    assert "slower" not in caplog.text
    assert SharedFolder(run.folder).testimony().examination.problems == {}

    released = fldp_audit.load_model(run.folder, factory)
    assert released.state_dict().keys() == factory((LENGTH,), 2).state_dict().keys()
    returned = released(torch.from_numpy(x))
    logits = returned["logits"] if factory is packed_gru else getattr(returned, "logits", returned)
    logits = logits.detach().reshape(len(x), -1)
    expected = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
    for rows in x, x[:1]:
        found = fldp_audit.predict(run.folder, rows, model=factory)["probability_1"]
        np.testing.assert_allclose(found, expected[: len(rows), -1], atol=1e-5)


def test_stored_statistics_are_released_as_they_came_and_the_scale_is_trained(tmp_path):
    run = fldp_audit.train(data=sentences(), model=pretrained, out=tmp_path / "run", **SMALL)
    norm = fldp_audit.load_model(run.folder, pretrained)[0]
    assert (norm.running_mean == 5).all()
    assert (norm.running_var == 30).all()
    assert (norm.weight != 1).all()


@pytest.mark.parametrize("factory", [packed_gru, one_logit])
def test_every_attack_copes_even_with_rows_on_which_the_model_fails(
    factory, tmp_path, caplog, audit_work, coarse, undrawn, monkeypatch
):
    audit_work(1.0)
    monkeypatch.setattr("fldp_audit.auditing.checks._MOST_STEPS_ALONE", 100)
    monkeypatch.setattr("fldp_audit.auditing.properties._MOST_TRIALS", 12)
    x, y = sentences()
    x[::7] = 0
    run = fldp_audit.train(data=(x, y), model=factory, out=tmp_path / "run", **SMALL)
    assert ("count for nothing" in caplog.text) == (factory is packed_gru)
    audit = fldp_audit.audit(run.folder, data=(x, y), model=factory)
    assert audit.verdict == "no-violation-found"
    assert "membership" in {finding.family for finding in audit.findings}
    if factory is packed_gru:
        with pytest.raises(fldp_audit.Refusal, match=r"fails on record 1: .*Length"):
            fldp_audit.predict(run.folder, x, model=factory)


def test_an_own_loss_gets_the_one_logit_that_the_model_gave(tmp_path):
    def loss(outputs, labels):
        assert outputs.shape[1] == 1
        return nn.functional.binary_cross_entropy_with_logits(
            outputs[:, 0], labels.float(), reduction="none"
        )

    settings = {"data": sentences(), "model": one_logit, "clients": 2, "rounds": 3}
    settings |= {"no_privacy": True, "learning_rate": 0.01, "batch_size": 80}
    own, usual = (
        fldp_audit.load_model(fldp_audit.train(**settings, **more).folder, one_logit).weight
        for more in ({"loss": loss}, {})
    )
    torch.testing.assert_close(own, usual)


def test_a_paid_evaluation_does_not_draw_from_the_callers_seed(
    tmp_path, clinic_options, monkeypatch
):
    draws, exact_counts = [], counting.exact_counts

    def counts(request, *others):
        if request.purpose == "evaluation":
            draws.append(torch.rand(4))
        return exact_counts(request, *others)

    monkeypatch.setattr(counting, "exact_counts", counts)
    for name in "ab":
        torch.manual_seed(0)
        fldp_audit.train(**clinic_options, rounds=1, epsilon=3, out=tmp_path / name)
    first, second = draws
    assert not first.equal(second)


@pytest.mark.parametrize("factor", [1, 2])
def test_the_witness_recomputes_the_steps_of_torchs_encoder_layer(factor, tmp_path, monkeypatch):
    def model(shape, classes):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(32, classes))

    honest = record_gradients.clip_factors
    monkeypatch.setattr(vetting._Comparison, "_wrong_parameter", lambda *_: None)
    monkeypatch.setattr(record_gradients, "clip_factors", lambda *each: factor * honest(*each))
    data = np.random.default_rng(0).normal(size=(60, 4, 8)), np.arange(60) % 3
    run = fldp_audit.train(
        data=data, model=model, clients=2, rounds=2, epsilon=3, clip_norm=0.1, out=tmp_path / "a"
    )
    assert (run.audit and run.audit.verdict) == ("violation" if factor > 1 else None)


def test_it_trains_in_a_callers_inference_mode(tmp_path, caplog):
    def model(shape, classes):
        return nn.Sequential(nn.Linear(shape[0], 4), nn.ELU(), nn.Linear(4, classes))

    rows = np.random.default_rng(0).normal(size=(60, 3))
    with torch.inference_mode():
        run = fldp_audit.train(
            data=(rows, rows[:, 0] > 0),
            model=model,
            clients=1,
            rounds=2,
            epsilon=3,
            out=tmp_path / "a",
        )
    assert run.audit is None
    assert "The model" not in caplog.text


def test_a_bad_index_in_an_own_loss_stays_with_its_record():
    def loss(outputs, labels):
        return outputs.index_fill(1, (labels > 9).long().max()[None] * -1, 0).sum(1)

    own = OwnLoss(loss, Classification("label", ("a", "b", "c")))
    gradients = own.output_gradient(torch.ones(3, 3), torch.tensor([0, 50, 1]))
    assert gradients.tolist() == [[0, 1, 1], [1, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("odd_one", [50, -50])
def test_an_own_loss_takes_the_same_path_whatever_the_company(odd_one):
    def loss(outputs, labels):
        if labels.max() > 9:
            labels = torch.from_numpy(np.array(labels.tolist()))
        # Only a path that this record takes by itself gives it a factor of 2.
        return outputs.gather(1, labels[:, None])[:, 0] * (1 + is_own(outputs))

    own, labels = OwnLoss(loss, Classification("label", ("a", "b", "c"))), torch.tensor([0, 1])
    alone = own.output_gradient(torch.ones(2, 3), labels)
    together = own.output_gradient(torch.ones(3, 3), torch.tensor([0, odd_one, 1]))
    assert together[::2].tolist() == alone.tolist() == [[2, 0, 0], [0, 2, 0]]
    assert together[1].isnan().all()


def test_batch_norm_that_must_learn_can_be_replaced():
    def model():
        inner = nn.Sequential(nn.Linear(LENGTH, 12), nn.BatchNorm1d(12))
        return nn.Sequential(inner, nn.Linear(12, 2))

    with pytest.raises(fldp_audit.Refusal, match=r"'0.1' \(BatchNorm1d\).*replace_batch_norm"):
        Trainer(model(), (LENGTH,), 2)
    replaced = Trainer(fldp_audit.replace_batch_norm(model()), (LENGTH,), 2)
    weights = replaced.layout.weights_of(replaced.model)[None]
    assert replaced.predict(weights, torch.randn(9, LENGTH)).std(dim=1).min() > 0.05


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, 2, bias=False)
        self.up = nn.Linear(2, frozen.out_features, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


@pytest.mark.parametrize("kind", ["bert", "bert with LoRA", "gpt2"])
def test_transformers_train_exactly_and_in_one_pass(kind, monkeypatch):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind.split()[0], vocab_size=WORDS, **sizes)
    torch.manual_seed(0)
    inner = transformers.AutoModelForSequenceClassification.from_config(config)
    if "LoRA" in kind:
        attention = inner.requires_grad_(False).bert.encoder.layer[0].attention.self
        attention.value = LowRank(attention.value)
    model = Net(lambda net, x: net.inner(x.long(), attention_mask=(x != 0).long()), inner=inner)
    fast, (x, y) = Trainer(model, (LENGTH,), 2), map(torch.from_numpy, sentences(9))
    x[0] = 1  # one record without padding, for which transformers would skip the mask
    slow = fast.with_loss(fast.output_gradient)
    slow.backend, passes, one_pass = RecordByRecord, [], Batched._pass
    monkeypatch.setattr(Batched, "_pass", lambda *given: passes.append(1) or one_pass(*given))
    weights, batch = fast.layout.weights_of(fast.model), (x, y, torch.ones(9))
    ours, exact = (each.sum_without_dropout(weights, batch, 0.01) for each in (fast, slow))
    assert (ours - exact).norm() <= 1e-4 * exact.norm()
    assert len(passes) == 1
