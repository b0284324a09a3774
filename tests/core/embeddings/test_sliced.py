import tracemalloc

import numpy as np
import ot
import pytest
from scipy.spatial.distance import pdist

from distreg_dask.core.embeddings import SlicedWasserstein, quantiles
from distreg_dask.core.embeddings.directions import draw_directions
from tests.core.embeddings.oracles import cell_averages, embed, fit, make_bags


def test_distance_matches_pot_when_sizes_divide_the_cells():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(size, 5)) for size in (1, 8, 15, 40, 120)]
    directions = rng.normal(size=(21, 5))  # Not of unit length: both sides use them as given.
    values = embed(SlicedWasserstein(n_quantiles=120, directions=directions), make_bags(arrays))
    expected = [
        ot.sliced_wasserstein_distance(arrays[i], arrays[j], projections=directions.T)
        for i, j in zip(*np.triu_indices(len(arrays), 1), strict=True)
    ]
    np.testing.assert_allclose(pdist(values), expected, rtol=1e-6)


def test_distance_rises_to_that_of_pot_for_weighted_bags():
    rng = np.random.default_rng(1)
    arrays, weights = rng.normal(size=(2, 37, 3)), rng.dirichlet(np.ones(37), 2)
    bags, directions = make_bags(arrays, weights), draw_directions(9, 3, rng)
    truth = ot.sliced_wasserstein_distance(*arrays, *weights, projections=directions.T)
    bounds = [
        pdist(embed(SlicedWasserstein(n_quantiles=cells, directions=directions), bags))[0]
        for cells in (4, 32, 4096)
    ]
    assert bounds[0] < bounds[1] < bounds[2] < truth < 1.002 * bounds[2]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_cell_averages_are_exact_for_every_size(weighted, tied):
    rng = np.random.default_rng(2)
    sizes = [*range(1, 70), 127, 128, 129, 1000, 8192, 8193, 30_000]
    arrays = [rng.normal(size=(size, 2)).round(0 if tied else 12) for size in sizes]
    weights = [rng.exponential(size=size) ** 3 if weighted else np.ones(size) for size in sizes]
    directions = draw_directions(17, 2, rng)
    embedding = SlicedWasserstein(n_quantiles=12, directions=directions)
    values = embed(embedding, make_bags(arrays, weights if weighted else None))
    expected = [
        np.concatenate(
            [cell_averages(points @ direction, bag_weights, 12) for direction in directions]
        )
        for points, bag_weights in zip(arrays, weights, strict=True)
    ]
    np.testing.assert_allclose(values * np.sqrt(17 * 12), expected, atol=2e-6)


@pytest.mark.parametrize("size", [1, 8, 33, 9000])
def test_levels_are_point_quantiles(size):
    rng = np.random.default_rng(3)
    points, weights = rng.normal(size=(size, 2)), rng.integers(1, 5, size)
    levels = [0, 0.125, 0.5, 0.93, 1]
    embedding = SlicedWasserstein(directions=np.eye(2), levels=levels)
    values = embed(embedding, make_bags([points], [weights]))
    expected = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(values[0] * np.sqrt(10), expected.T.ravel(), atol=1e-6)


def test_a_long_bag_is_projected_a_few_directions_at_a_time(monkeypatch):
    bags = make_bags([np.random.default_rng(4).normal(size=(100_000, 4))])
    embedding = SlicedWasserstein()
    state = fit(embedding, bags)
    at_once = embedding.transform(bags, state)
    monkeypatch.setattr(quantiles, "_SCRATCH", 300_000)
    tracemalloc.start()
    in_chunks = embedding.transform(bags, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < bags.points.nbytes
    np.testing.assert_allclose(in_chunks, at_once, atol=1e-8)


@pytest.mark.parametrize("dim", [1, 2, 3, 12])
def test_drawn_directions_are_isotropic(dim):
    directions = draw_directions(24, dim, np.random.default_rng(5))
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1)
    np.testing.assert_allclose(directions.T @ directions / 24, np.eye(dim) / dim, atol=1e-12)
