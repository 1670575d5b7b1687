import pytest

from fldp_audit.accountants import Gaussian, SampledGaussian, spend, worst_case

TRAINED, HELD_OUT = [SampledGaussian(0.02, 0.9, 300)], [Gaussian(1.45)]


def test_the_worst_path_may_differ_from_stage_to_stage():
    stages = [[[Gaussian(1)], [Gaussian(5)]], [[Gaussian(5)], [Gaussian(1)]]]
    expected = spend([[Gaussian(1, 2)]], 1e-5).epsilon
    assert worst_case.worst_case_epsilon(stages, 1e-5) == pytest.approx(expected)


@pytest.mark.parametrize("alternatives", [[TRAINED, HELD_OUT], [HELD_OUT, [Gaussian(3)]]])
@pytest.mark.parametrize("stages", [7, 30])
def test_many_stages_get_a_close_upper_bound(alternatives, stages):
    first, second = alternatives
    paths = (spend([first] * n + [second] * (stages - n), 1e-5) for n in range(stages + 1))
    worst = max(bound.at_least for bound in paths)
    assert worst <= worst_case.worst_case_epsilon([alternatives] * stages, 1e-5) < 1.1 * worst
