"""Heavy-tailed columns are transformed, and others are left alone."""

import numpy as np
import pytest
from scipy import stats

from distreg_dask.core.tails import TailTransform

NORMAL = np.random.default_rng(0).normal(size=4000)


def fitted(*columns):
    sample = np.column_stack(columns)
    return TailTransform.fit(sample, np.nanstd(sample, axis=0))


def transformed(column):
    return fitted(column).apply(column[:, None])[:, 0]


def test_ordinary_columns_are_left_alone():
    exponential = stats.expon.ppf(stats.norm.cdf(NORMAL))
    rare_flag, constant, empty = (NORMAL > 2.5) * 1.0, 0 * NORMAL + 0.1, NORMAL * np.nan
    sample = np.column_stack([NORMAL, exponential, rare_flag, constant, empty])
    assert TailTransform.fit(sample, np.nan_to_num(sample.std(axis=0))) is None
    assert fitted(NORMAL, np.exp(2 * NORMAL), exponential).columns.tolist() == [1]


@pytest.mark.parametrize("wild", [999999, -9999, 9.97e36])
def test_a_few_wild_values_leave_the_others_as_they_were(wild):
    result = transformed(np.r_[wild, wild, NORMAL])
    np.testing.assert_allclose(result[2:], stats.zscore(NORMAL), atol=0.15)
    assert 3 < np.sign(wild) * result[0] < 4.5


def test_a_wild_value_that_the_sample_lacks_is_known_by_the_deviation():
    tails = TailTransform.fit(NORMAL[:, None], np.array([500.0]))
    np.testing.assert_allclose(tails.apply(np.array([[-1.0], [1.0]])), [[-1], [1]], atol=0.05)


def test_a_log_normal_column_becomes_nearly_its_logarithm_in_any_units():
    skewed = np.exp(2 * NORMAL)
    result = transformed(skewed)
    assert np.corrcoef(result, NORMAL)[0, 1] > 0.98
    assert (np.diff(result[np.argsort(skewed)]) >= 0).all()
    np.testing.assert_allclose(transformed(1e3 * skewed + 50), result, atol=1e-6)


def test_a_rare_population_stays_apart():
    result = transformed(np.r_[NORMAL[:40] + 30, NORMAL])
    assert result[:40].min() > result[40:].max() + 1


def test_missing_values_have_no_say_and_become_the_mean():
    skewed = np.exp(2 * NORMAL)
    result = transformed(np.r_[np.full(500, np.nan), skewed])
    np.testing.assert_array_equal(result, np.r_[np.zeros(500), transformed(skewed)])


@pytest.mark.filterwarnings("error")
def test_the_largest_float_is_clipped_like_any_wild_value():
    tails, largest = fitted(1e-3 * np.exp(2 * NORMAL)), np.finfo(float).max
    result = tails.apply(np.array([[-largest], [largest]]))
    np.testing.assert_array_equal(result, [tails.lowest, tails.highest])
