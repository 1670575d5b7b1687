import math

import numpy as np
import pytest
from scipy import stats

from fldp_audit import Refusal
from fldp_audit.accountants import Gaussian, TradeOff, spend
from fldp_audit.auditing import estimators
from fldp_audit.auditing.estimators.betting import Bets
from fldp_audit.auditing.estimators.one_run import (
    Guesses,
    guesses_of,
    steinke_epsilon,
    steinke_p_value,
)
from fldp_audit.auditing.estimators.scores import Scores
from fldp_audit.experiments import validity

ALL = [getattr(estimators, name) for name in estimators.__all__]


@pytest.mark.parametrize(("estimator", "mechanism"), validity.CASES)
def test_bounds_exceed_the_truth_no_more_often_than_they_may(estimator, mechanism):
    """An estimator that uses all of its 5% would fail here once in 1,000 seeds."""
    trials = 8 if estimator == "mechanism" else 60
    result = validity.measure(estimator, mechanism, trials)
    assert result["exceeded"] <= stats.binom.isf(1e-3, trials, 0.05)
    assert result["median"] >= 0.15 * result["truth"]


def test_many_scores_come_close_to_the_truth():
    random, truth = np.random.default_rng(0), spend([[Gaussian(1)]], 1e-5).epsilon
    present, absent = 1 + random.standard_normal(200_000), random.standard_normal(200_000)
    shares = {each.__name__: each(present, absent, 1e-5) / truth for each in ALL}
    assert 0.96 < shares["mechanism_bound"] < 1
    assert (
        0.3 < shares["steinke_bound"] < shares["clopper_pearson_bound"] < shares["mechanism_bound"]
    )
    assert shares["steinke_bound"] < shares["mahloujifar_bound"] < 1


def test_a_wrong_curve_is_why_the_two_bounds_have_two_names():
    random = np.random.default_rng(0)
    present, absent = (
        random.random(50_000) < chance for chance in (math.e / (1 + math.e), 1 / (1 + math.e))
    )
    assert 0.9 < estimators.clopper_pearson_bound(present, absent, 1e-5) <= 1
    assert estimators.mechanism_bound(present, absent, 1e-5) > 4


def test_ties_do_not_favour_either_side():
    """With 1,530 canaries one fixed order of ties alarms in most trials."""
    random = np.random.default_rng(0)
    sizes = random.binomial(1530, 0.5, 100)
    assert (
        sum(
            estimators.steinke_bound(np.zeros(n), np.zeros(1530 - n), 1e-5, seed=random) > 0
            for n in sizes
        )
        <= 13
    )


@pytest.mark.parametrize(
    ("each", "wrong", "epsilon"), [(100, 10, 1.0), (2000, 0, 4.0), (3000, 700, 0.5)]
)
def test_steinkes_p_value_covers_the_formula_written_out(each, wrong, epsilon):
    survival = stats.binom(each, 1 / (1 + math.exp(-epsilon))).sf
    right, free = each - wrong, np.arange(1, each - wrong + 1)
    exact = (
        survival(right - 1)
        + 2 * 5000 * 1e-5 * ((survival(right - free - 1) - survival(right - 1)) / free).max()
    )
    assert (
        exact * (1 - 1e-9)
        <= steinke_p_value(Guesses(5000, 1, each, wrong), epsilon, 1e-5)
        <= 1.5 * exact
    )


def test_canaries_that_share_their_luck_are_not_taken_for_independent_trials():
    """(0, δ)-DP: with chance δ a run publishes everything. False alarms: 5% at most, 13 of 100 allowed."""
    random, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        present = random.random((30, 200)) < 0.5
        scores = np.where(random.random((30, 1)) < 0.02, present, random.random(present.shape))
        alarms += steinke_epsilon(guesses_of(scores, present), 0.02, 0.05) > 0
    assert alarms <= 13


def test_bets_survive_post_processing_that_ties_canaries_together_and_still_have_power():
    random, curve = np.random.default_rng(0), TradeOff.of([Gaussian(1)])

    def refuted(shift):
        present = random.random(20_000) < 0.5
        seen = shift * present + random.standard_normal(20_000)
        return Bets.of(seen * random.uniform(0.5, 2) - seen[0], present).refutes(curve, 0.01)

    assert sum(refuted(1.0) for _ in range(100)) <= 5  # a false alarm once in 2,000 seeds at most
    assert sum(refuted(1.25) for _ in range(20)) >= 19


def test_the_roc_summary_agrees_with_scikit_learn():
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(0)
    present, absent = random.integers(0, 12, 900), random.integers(0, 10, 700)
    scores = Scores.of(present, absent)
    assert scores.auc == pytest.approx(roc_auc_score(np.arange(1600) < 900, np.r_[present, absent]))
    low, high = scores.tpr_interval(0.01)
    assert low < scores.tpr(0.01) == (present > 9).mean() < high


@pytest.mark.parametrize("bound", ALL)
def test_bad_scores_are_refused(bound):
    for present, confidence in ([], 0.95), ([math.nan], 0.95), ([[1.0]], 0.95), ([1.0], 95):
        with pytest.raises(Refusal):
            bound(present, [0.0], 1e-5, confidence)
