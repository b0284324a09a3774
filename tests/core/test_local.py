"""The partition of unity, and the solve on one of its patches."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from distreg_dask.core.hilbert import Joint, Vectors
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.local import Partition, solve_patch
from tests.examples import dense_predictions, kernel_matrix

RNG = np.random.default_rng(0)
CLOUDS = {
    "normal": RNG.normal(size=(8000, 6)),
    "a line": RNG.uniform(size=(8000, 1)),
    "a grid": RNG.integers(6, size=(8000, 3)).astype(float),
    "half alike": RNG.normal(size=(8000, 4)) * (RNG.random((8000, 1)) < 0.5),
    "a wild pivot": RNG.normal(size=(8000, 4)) + 1e6 * (np.arange(8000) == 3)[:, None],
}


def shares_of(partition, x, pivots):
    matrix = np.zeros((len(x), len(partition)))
    for patch, rows, shares in partition.cover(cdist(x, pivots, "sqeuclidean")):
        matrix[rows, patch] = shares
    return matrix


def fitted(x):
    distances = cdist(x[:4000], x[:64], "sqeuclidean").astype(np.float32)
    return Partition.fit(distances, len(x), 400)


@pytest.mark.parametrize("name", CLOUDS)
def test_shares_sum_to_one_and_rounding_does_not_move_them(name):
    x = CLOUDS[name]
    partition = fitted(x)
    shares = shares_of(partition, x, x[:64])
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    rounded = x.astype(np.float32)
    assert np.abs(shares_of(partition, rounded, x[:64]) - shares).max() < 1e-3
    sizes = np.sort((shares > 0).sum(axis=0))
    assert 1.2 < sizes.sum() / len(x) < 3.5
    assert sizes[0] > 60
    assert np.median(sizes) < 500
    assert sizes[-1] < (4600 if name == "half alike" else 600)


def test_a_bag_shares_a_patch_with_its_nearest_neighbour():
    x = CLOUDS["normal"][:, :3]
    covered = shares_of(fitted(x), x, x[:64]) > 0
    nearest = np.argsort(cdist(x[:500], x), axis=1)[:, 1]
    assert (covered[:500] & covered[nearest]).any(axis=1).mean() > 0.97


def test_shares_change_continuously_along_a_path_through_many_patches():
    x = CLOUDS["normal"]
    partition, steps = fitted(x), []
    for count in (10_000, 100_000):
        shares = shares_of(partition, np.linspace(-2 * x[70], 2 * x[71], count), x[:64])
        steps.append(np.abs(np.diff(shares, axis=0)).max())
    assert (shares > 0).any(axis=0).sum() >= 4
    assert steps[1] == pytest.approx(steps[0] / 10, rel=0.05)


def test_bags_that_are_all_alike_make_one_patch():
    partition = Partition.fit(np.zeros((5000, 64), np.float32), 5000, 400)
    ((patch, rows, shares),) = partition.cover(np.zeros((3, 64)))
    assert (len(partition), patch, rows.tolist(), shares.tolist()) == (1, 0, [0, 1, 2], [1, 1, 1])


@pytest.mark.parametrize("intercept", [True, False])
def test_a_patch_matches_dense_solves_with_each_bag_left_out(intercept):
    x, labels = CLOUDS["normal"][:40], 5 + CLOUDS["a grid"][:40].copy()
    labels[:15, 1], labels[:, 2] = np.nan, np.nan
    found = solve_patch(
        Joint.of([Vectors(x)], [1]), labels, Kernel("laplace", 2), np.full(3, 0.1), intercept
    )
    matrix = kernel_matrix("laplace", 2, x, x)

    def dense(rows, column):
        train, ridge = matrix[np.ix_(rows, rows)], 0.1 / len(rows)
        return dense_predictions(train, matrix[:, rows], labels[rows, column], ridge, intercept)

    for column, rows in enumerate([np.arange(40), np.arange(15, 40)]):
        predicted = found.intercept[column] + matrix @ found.coefficients[:, column]
        np.testing.assert_allclose(predicted, dense(rows, column))
        left_out = [dense(rows[rows != row], column)[row] for row in rows]
        np.testing.assert_allclose(found.held_out[rows, column], left_out)
    assert np.isnan(found.intercept[2])
    assert not found.coefficients[:, 2].any()
    np.testing.assert_allclose(found.nearest, np.sort(cdist(x, x), axis=1)[:, 1] ** 2)


def test_a_patch_too_large_for_one_solve_is_close_to_it(monkeypatch):
    monkeypatch.setattr("distreg_dask.core.local.solve.LARGEST_SOLVE", 200)
    x = CLOUDS["a grid"][:900, :1]
    y = np.sin(x) + RNG.normal(0, 0.1, x.shape)
    found = solve_patch(
        Joint.of([Vectors(x)], [1]), y, Kernel("gaussian", 1), np.array([50.0]), True
    )
    matrix = kernel_matrix("gaussian", 1, x, x)
    expected = dense_predictions(matrix, matrix, y, 50 / 900)
    np.testing.assert_allclose(found.intercept + matrix @ found.coefficients, expected, atol=0.02)
