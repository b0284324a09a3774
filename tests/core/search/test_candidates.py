import re

import numpy as np
import pytest

from distreg_dask.core.embeddings import Sample
from distreg_dask.core.search import Profile, candidate_views, sample_size


def candidates(points, n_bags, size, size_varies=False, has_covariates=False):
    dim = points.shape[1]
    sample = Sample(points, points.mean(axis=0), points.var(axis=0), np.zeros(dim), np.ones(dim))
    sizes = np.full(sample_size(n_bags), size)
    views = candidate_views(Profile(n_bags, sizes, sample, size_varies, has_covariates))
    for name, view in views.items():
        assert re.fullmatch("[a-z-]+", name)
        view.fit(sample, np.random.default_rng(0))
    return views


def names(views):
    return {view.name for view in views.values()}


def test_the_sample_is_bounded():
    assert [sample_size(n) for n in (2, 1024, 10**6)] == [2, 1024, 1024]


def test_a_large_study_gets_only_cheap_views(rng):
    views = candidates(rng.normal(size=(4096, 3)), 20_000, 1000)
    assert names(views) == {"location", "spread", "shape", "sliced", "mean", "column-summaries"}


def test_a_small_study_also_gets_the_costly_views(rng):
    views = candidates(rng.normal(size=(4096, 3)), 100, 40, size_varies=True, has_covariates=True)
    assert {"exact", "sinkhorn", "size", "covariates"} <= names(views)


def test_a_shared_grid_makes_exact_views_affordable(rng):
    assert "exact" in names(candidates(rng.integers(20, size=(4096, 2)) * 1.0, 1000, 150))
    assert "exact" not in names(candidates(rng.uniform(0, 20, size=(4096, 2)), 1000, 150))


def test_repeated_draws_from_tiny_bags_are_not_taken_for_a_shared_grid(rng):
    assert "exact" not in names(candidates(rng.normal(size=(1024, 2)).repeat(4, 0), 30_000, 1))


def test_bandwidths_follow_the_units_and_the_dimension(rng):
    def bandwidths(points):
        views = candidates(points, 50, 10).values()
        return np.array([view.bandwidth for view in views if view.name == "exact"])

    flat, wide = rng.normal(size=(500, 2)), rng.normal(size=(500, 100))
    assert bandwidths(7 * flat + 500) == pytest.approx(7 * bandwidths(flat))
    assert np.ptp(np.log(bandwidths(wide))) < np.ptp(np.log(bandwidths(flat)))


@pytest.mark.parametrize("dim", [1, 4])
def test_identical_points(dim):
    assert "location" in candidates(np.zeros((100, dim)), 2, 1)
