import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distreg_dask.core import theory
from distreg_dask.errors import InputError


@pytest.mark.parametrize(
    ("b", "c", "sufficient", "earlier"), [(2, 2, 0.8, 1.2), (2, 1.1, 1.09375, 1.3125)]
)
def test_worked_exponents(b, c, sufficient, earlier):
    assert theory.sufficient_exponent(b, c) == pytest.approx(sufficient)
    assert theory.earlier_exponent(b, c) == pytest.approx(earlier)


@settings(max_examples=300)
@given(st.floats(1, 1e6, exclude_min=True), st.floats(1, 2, exclude_min=True))
def test_fewer_points_suffice_than_earlier_work_needed(b, c):
    assert 0 < theory.sufficient_exponent(b, c) < theory.earlier_exponent(b, c)


def test_minimax_rate_and_ridge():
    assert theory.minimax_ridge(32, b=2, c=1.5) == pytest.approx(32**-0.5)
    assert theory.minimax_rate(32, b=2, c=1.5) == pytest.approx(32**-0.375)


def test_bounds_term_by_term():
    expected = 3 / 8 + 3 / 4 + (3 / 2 + 3 / 4) / 3
    assert theory.sampling_bound(4, 16, ridge=0.5, magnitude=3) == pytest.approx(expected)
    assert theory.earlier_bound(16, ridge=0.5, magnitude=3) == pytest.approx(1.5)


@pytest.mark.parametrize("n_bags", [10**2, 10**4, 10**6])
def test_the_gain_is_the_root_of_the_number_of_bags(n_bags):
    n_points, ridge = 10 * n_bags, n_bags**-0.5
    gain = theory.earlier_bound(n_points, ridge) / theory.sampling_bound(n_bags, n_points, ridge)
    assert 0.3 < gain / n_bags**0.5 < 1


@pytest.mark.parametrize(("b", "c"), [(1, 2), (2, 1), (2, 2.5), (float("nan"), 2)])
def test_problems_outside_the_theory_are_refused(b, c):
    with pytest.raises(InputError, match="must be"):
        theory.sufficient_exponent(b, c)


def test_bounds_need_a_positive_ridge():
    with pytest.raises(InputError, match="ridge must be positive"):
        theory.sampling_bound(10, 10, ridge=0)
