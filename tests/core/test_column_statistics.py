"""The statistics by which columns are judged: exact for few bags, and fair for many."""

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import pytest

from distreg_dask import Bags
from distreg_dask.core.column_statistics import SAMPLED_BAGS, BagStatistics

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "sparse": lambda rng, shape: rng.poisson(0.02, shape) * 1.0,
    "constant": lambda rng, shape: np.full(shape, 0.1),
}


def statistics_of(points):
    """Return the statistics of an (n, N, d) array of bags."""
    count = len(points)
    moments = points.mean(axis=1), points.var(axis=1)
    return BagStatistics(np.arange(count), np.ones(count), *moments, np.empty((count, 0)))


def test_a_summary_weighs_each_bag_the_same_and_each_point_by_its_weight():
    rng = np.random.default_rng(0)
    points = [rng.normal(5, 2, (size, 2)) for size in (3, 40, 9)]
    weights = [rng.uniform(size=len(bag)) for bag in points]
    bags = replace(Bags.from_arrays(points, weights), columns=("u", "v"))
    summary = BagStatistics.of(bags, np.arange(3), ["v"], {}).summary()
    values, shares = np.concatenate(points)[:, 1], np.concatenate([w / w.sum() for w in weights])
    np.testing.assert_allclose(summary.mean, np.average(values, weights=shares))
    np.testing.assert_allclose(summary.deviation**2, np.cov(values, aweights=shares, ddof=0))


@pytest.mark.parametrize("count", [10, 40, 400])
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("kind", DRAWS)
def test_rolling_a_tenth_of_a_steady_window_hardly_ever_counts(kind, size, count):
    rng, step, alarms = np.random.default_rng(0), count // 10, 0
    for _ in range(100):
        every = statistics_of(DRAWS[kind](rng, (count + step, size, 1)))
        then = every[np.arange(count)].summary()
        alarms += bool(every[np.arange(count) + step].change_since(then, ["x"], []))
    assert alarms <= (3 if kind in ("lognormal", "cauchy") else 0)


@pytest.mark.parametrize("spoilt", [1, 300])
def test_a_bounded_sample_of_many_bags_notices_that_outliers_have_gone(spoilt):
    points = np.random.default_rng(0).normal(size=(50_000, 4, 3))
    points[1000 : 1000 + spoilt, 0, 1] = 999999
    every, names = statistics_of(points), ["a", "b", "c"]
    sample = reduce(add, (every[rows] for rows in np.split(np.arange(len(points)), 50)))
    then = sample.summary()
    assert len(sample) <= 2 * SAMPLED_BAGS
    np.testing.assert_allclose(then.deviation, points.std(axis=(0, 1)), rtol=0.05)
    assert sample[sample.bag_keys < 40_000].change_since(then, names, []) is None
    mended = sample[(sample.bag_keys < 1000) | (sample.bag_keys >= 1000 + spoilt)]
    assert mended.change_since(then, names, []).startswith("'b' has a standard deviation of")
