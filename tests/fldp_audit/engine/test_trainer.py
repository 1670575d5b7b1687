"""Sampling and noise. Each statistical assertion has a false-alarm rate below 1e-5."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fldp_audit.engine import Cohort, People, Recipe, Records, Trainer
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.engine.record_gradients import Part, Products, add_clipped
from fldp_audit.engine.rules.dropout import dropout_mask


class Unstackable(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 0


def train_all(trainer, start, records, cohort, recipe):
    trained = start.new_empty(len(cohort), trainer.layout.size)
    for models, updates in trainer.updates(start, records, cohort, recipe):
        trained[models] = updates + (start if start.ndim == 1 else start[models])
    return trained


def counting(records, *, kind=nn.Linear, engine="fast"):
    """A trainer under which weight i counts the draws of record i, in clip norms."""
    trainer = Trainer(
        kind(records, 1, bias=False),
        (records,),
        1,
        engine=engine,
        output_gradient=lambda outputs, _: -torch.ones_like(outputs),
    )
    return trainer, Records(100 * torch.eye(records), torch.zeros(records, dtype=torch.long))


def draws(records, rate, steps, models, **settings):
    trainer, data = counting(records, **settings)
    cohort = Cohort.of(
        [np.arange(records)] * models, sample_rate=rate, noise_multiplier=0, steps=steps
    )
    return train_all(
        trainer, torch.zeros(records), data, cohort, Recipe(rate * records, clip_norm=1)
    ).numpy()


def test_normals_are_normal_and_uncorrelated():
    values = SecureRandom().normal((2_000_001,)).astype(float)
    assert stats.kstest(values, "norm").pvalue > 1e-5
    assert (
        stats.binomtest(int((np.abs(values) > 4).sum()), len(values), 2 * stats.norm.sf(4)).pvalue
        > 1e-5
    )
    for lag in (1, 1 << 16, 1 << 17):
        assert abs(np.corrcoef(values[lag:] ** 2, values[:-lag] ** 2)[0, 1]) < 5 / np.sqrt(
            len(values)
        )


def test_the_tails_do_not_end(monkeypatch):
    random, ordinary = SecureRandom(), SecureRandom()
    extreme = iter([np.array([2**32 - 1], np.uint32) for _ in range(20)])
    monkeypatch.setattr(
        random, "words", lambda count, kind: next(extreme, ordinary.words(count, kind))
    )
    assert np.hypot(*random.normal((2,))) > 14


def test_noise_cannot_be_replayed_or_stored():
    trainer, data = counting(4)
    cohort, results = Cohort.of([np.arange(4)], sample_rate=0.5, noise_multiplier=1, steps=1), []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        results.append(train_all(trainer, torch.zeros(4), data, cohort, Recipe(1, clip_norm=1)))
    assert (results[0] != results[1]).all()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(SecureRandom())


@pytest.mark.parametrize(("records", "rate"), [(100, 0.8), (200, 0.05), (1, 0.3)])
def test_batches_are_poisson_at_the_stated_rate(records, rate):
    counts = draws(records, rate, 3, 3000)
    assert np.abs(counts - counts.round()).max() < 1e-3
    observed = np.bincount(counts.round().astype(int).ravel(), minlength=4)
    assert stats.chisquare(observed, counts.size * stats.binom.pmf(range(4), 3, rate)).pvalue > 1e-5
    assert counts.sum(axis=1).var() == pytest.approx(3 * records * rate * (1 - rate), rel=0.13)
    assert np.abs(counts.mean(axis=0) - 3 * rate).max() < 5.6 * np.sqrt(
        3 * rate * (1 - rate) / 3000
    )


@pytest.mark.parametrize("settings", [{}, {"kind": Unstackable}, {"engine": "opacus"}])
def test_an_empty_batch_is_a_step_with_noise_over_the_expected_size(settings):
    trainer, data = counting(3000, **settings)
    cohort = Cohort.of(
        [np.arange(15), np.arange(15, 20)], sample_rate=1e-6, noise_multiplier=[2, 5], steps=[9, 4]
    )
    weights = train_all(trainer, torch.zeros(3000), data, cohort, Recipe(1e-6, clip_norm=0.5))
    assert weights.std(dim=1).tolist() == pytest.approx(
        [2 * 0.5 * 3 / 15, 5 * 0.5 * 2 / 5], rel=0.06
    )
    assert abs(np.corrcoef(weights)[0, 1]) < 0.09


def test_momentum_matches_torch():
    torch.manual_seed(0)
    model, x, y = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)),
        torch.randn(9, 4),
        torch.arange(9) % 2,
    )
    trainer, cohort = (
        Trainer(model, (4,), 2),
        Cohort.of([np.arange(9)] * 2, sample_rate=1, noise_multiplier=0, steps=[5, 8]),
    )
    ours = train_all(
        trainer, trainer.layout.weights_of(model), Records(x, y), cohort, Recipe(0.1, 0.9)
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    torch.testing.assert_close(ours[0], trainer.layout.weights_of(model))


@pytest.mark.parametrize("settings", [{}, {"kind": Unstackable}, {"engine": "opacus"}])
@pytest.mark.parametrize("most_rows", [3, 9])
def test_a_persons_rows_are_drawn_together_and_share_one_clip_norm(settings, most_rows):
    owners = np.array([0, *[1] * most_rows, 2, 2])
    trainer, data = counting(len(owners), **settings)
    data = Records(data.features, data.labels, People.of(np.arange(len(owners)), owners))
    cohort = Cohort.of([np.arange(3)] * 12, sample_rate=0.5, noise_multiplier=0, steps=1)
    moved = train_all(
        trainer, torch.zeros(len(owners)), data, cohort, Recipe(1.5, clip_norm=1)
    ).numpy()
    drawn = moved * np.bincount(owners)[owners]
    assert set(drawn.round(3).ravel().tolist()) == {0, 1}
    assert np.ptp(drawn[:, owners == 1], axis=1).max() < 1e-4


def test_dropout_keeps_the_mean():
    kept = dropout_mask(SecureRandom(), torch.ones(100_001), 0.25)
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean() == pytest.approx(1, abs=0.01)


def test_the_callers_generator_and_threads_are_left_alone():
    trainer, data = counting(4, kind=Unstackable)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    train_all(
        trainer,
        torch.zeros(4),
        data,
        Cohort.of([np.arange(4)] * 3, sample_rate=1, noise_multiplier=1, steps=1),
        Recipe(1, clip_norm=1),
    )
    assert torch.get_rng_state().equal(state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("rate", [0.1, 1])
def test_one_models_nan_never_reaches_another_in_its_stack(rate):
    trainer, x = Trainer(nn.Linear(3, 2), (3,), 2), torch.ones(100, 3)
    x[0] = torch.nan
    cohort = Cohort.of(
        [np.arange(60), np.arange(60, 100)], sample_rate=rate, noise_multiplier=0, steps=[30, 20]
    )
    weights = train_all(
        trainer, torch.zeros(8), Records(x, torch.arange(100) % 2), cohort, Recipe(0.1)
    )
    assert weights.isfinite().all(dim=1).tolist() == [False, True]


@pytest.mark.parametrize("positions", [0, 1, 2])
def test_a_tiny_error_on_a_huge_input_is_still_clipped(positions):
    """The square of the error underflows, and the gradient is 2,000 clip norms long."""
    errors, inputs = (
        torch.full((1, positions or 1, 64), 2e-23),
        torch.full((1, positions or 1, 64), 1e18),
    )
    if positions:
        total = torch.zeros(64 * 64)
        add_clipped(total, [Part(slice(0, 64 * 64), Products(errors, inputs))], torch.ones(1), 1e-6)
    else:
        trainer = Trainer(nn.Linear(64, 64), (64,), 64).with_loss(
            lambda outputs, _: errors.expand_as(outputs)
        )
        assert trainer.backend.stacks
        batch = inputs[0], torch.zeros(1, dtype=torch.long), torch.ones(1)
        total = trainer.sum_without_dropout(torch.zeros(trainer.layout.size), batch, 1e-6)
    assert 0 < total.double().norm() <= 1e-6
