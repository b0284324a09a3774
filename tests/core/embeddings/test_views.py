from dataclasses import replace

import numpy as np
import pytest

from distreg_dask.core.embeddings import Covariates, Shape, Size, Spread
from distreg_dask.errors import InputError
from tests.core.embeddings.oracles import cell_averages, embed, fit, make_bags


def test_spread_and_shape_follow_their_definitions():
    rng = np.random.default_rng(0)
    points, weights = rng.exponential(size=(300, 3)), rng.random(300)
    bags, spread, shape = make_bags([points], [weights]), Spread(20), Shape(20, 8)
    projections = points @ fit(spread, bags)["directions"].T
    projections -= np.average(projections, axis=0, weights=weights)
    deviations = np.sqrt(np.average(projections**2, axis=0, weights=weights))
    cells = [cell_averages(column, weights, 8) for column in (projections / deviations).T]
    np.testing.assert_allclose(embed(spread, bags)[0] * np.sqrt(20), deviations, rtol=1e-6)
    np.testing.assert_allclose(embed(shape, bags)[0] * np.sqrt(160), np.ravel(cells), atol=1e-6)


def test_shape_ignores_location_and_scale():
    points = np.random.default_rng(1).exponential(size=(50, 2))
    values = embed(Shape(), make_bags([points, 1e-4 * points + 30]))
    np.testing.assert_allclose(values[0], values[1], atol=1e-7)


def test_a_flat_projection_has_no_shape():
    line = np.outer(np.random.default_rng(2).normal(size=30), [1, 3])
    state = {"directions": np.array([[3, -1], [1, 3]]) / np.sqrt(10), "n_quantiles": np.array(4)}
    values = Shape().transform(make_bags([line, line[:1]]), state).reshape(2, 2, 4)
    assert values.any(axis=2).tolist() == [[False, True], [False, False]]


def test_size_is_the_log_of_the_total_weight():
    arrays = [[1, 2, 3], [4]]
    np.testing.assert_allclose(np.exp(embed(Size(), make_bags(arrays))), [[3], [1]])
    weighted = make_bags(arrays, [[1, 2, 4], [0.5]])
    np.testing.assert_allclose(np.exp(embed(Size(), weighted)), [[7], [0.5]])


def test_covariates_are_stacked():
    bags = make_bags([[1, 2], [3]])
    covariates = {"age": np.array([30.0, 40.0]), "north": np.array([1.0, 0.0])}
    assert embed(Covariates(), replace(bags, covariates=covariates)).tolist() == [[30, 1], [40, 0]]
    with pytest.raises(InputError, match="--covariate"):
        embed(Covariates(), bags)
