"""The embeddings with L¹ distances, and the aggregates, against SciPy, POT and NumPy."""

import numpy as np
import ot
import pytest
from scipy.stats import wasserstein_distance

from distreg_dask.core.embeddings import Aggregates, MarginalWasserstein, SlicedW1
from tests.core.embeddings.oracles import embed, fit, make_bags


def squared_distance(pair):
    return pair.squared_distances(pair, np.float64)[0, 1]


@pytest.mark.parametrize("dim", [1, 16, 37])
def test_the_marginal_distance_is_the_mean_of_the_columns_w1(dim):
    rng = np.random.default_rng(dim)
    x, y = rng.normal(size=(6, dim)), rng.lognormal(size=(3, dim))
    a, b = np.ones(6), np.array([1, 4, 7])
    expected = np.mean([wasserstein_distance(u, v, a, b) for u, v in zip(x.T, y.T, strict=True)])
    exact, coarse = (embed(MarginalWasserstein(q), make_bags([x, y], [a, b])) for q in (12, 2))
    assert squared_distance(exact) == pytest.approx(expected, rel=1e-6)
    assert 0.5 * expected < squared_distance(coarse) <= expected * (1 + 1e-6)


def test_the_sliced_distance_is_that_of_pot_along_the_same_directions():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 4)), rng.gamma(2, size=(8, 4))
    bags, embedding = make_bags([x, y]), SlicedW1(n_directions=21, n_quantiles=40)
    state = fit(embedding, bags)
    expected = ot.sliced_wasserstein_distance(x, y, p=1, projections=state["directions"].T)
    assert squared_distance(embedding.transform(bags, state)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("size", [1, 30, 9000])
def test_the_aggregates_are_those_of_numpy(size):
    rng = np.random.default_rng(size)
    x, w = rng.lognormal(size=(size, 18)), rng.random(size)
    mean = np.average(x, 0, w)
    deviation = np.sqrt(np.average((x - mean) ** 2, 0, w))
    quartiles = np.quantile(x, np.linspace(0, 1, 5), axis=0, weights=w, method="inverted_cdf")
    expected = np.vstack([mean, deviation, quartiles]).T.ravel()
    np.testing.assert_allclose(embed(Aggregates(), make_bags([x], [w]))[0], expected, 1e-6, 1e-6)
