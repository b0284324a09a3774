"""Learned weights of columns: their gradient, their batches, and when they are kept."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from distreg_dask.core.hilbert import Vectors
from distreg_dask.core.search import MarginalView, choose, learn_weights
from distreg_dask.core.search.inputs import affordable_patterns
from distreg_dask.core.search.learner import SearchBatch, WeightedKernel
from distreg_dask.core.search.neighbourhoods import batches_of_neighbours
from tests.examples import KERNELS


@pytest.mark.parametrize("kernel", ["matern32", "laplace", "gaussian"])
def test_the_gradient_is_that_of_the_loss_with_each_bag_really_left_out(kernel):
    rng = np.random.default_rng(0)
    x, other, targets = rng.normal(size=(40, 3)), rng.normal(size=(40, 2)), rng.normal(size=(40, 2))
    targets[:9, 1], x[1], other[1] = np.nan, x[0], other[0]
    distances = [cdist(other, other, "sqeuclidean"), *(abs(c - c[:, None]) for c in x.T)]
    start, groups = np.array([0.1, 0.2, 0.05, 0.4, 0.3]), affordable_patterns(targets, 1)

    def loss(parameters, labels):
        kernels = KERNELS[kernel](np.sqrt(np.tensordot(parameters[:4], distances, 1)))
        n, y = len(labels.rows), labels.values[:, 0]
        matrix = kernels[np.ix_(labels.rows, labels.rows)] + parameters[4] * np.eye(n)
        others = ~np.eye(n, dtype=bool)
        left_out = [
            matrix[i, rest] @ np.linalg.solve(matrix[np.ix_(rest, rest)], y[rest])
            for i, rest in enumerate(others)
        ]
        squares, blend = (y - left_out) ** 2, n / (n + 100)
        likelihood = n * np.log(y @ np.linalg.solve(matrix, y)) + np.linalg.slogdet(matrix)[1]
        absolute = np.sqrt(squares + 0.01 * squares.mean()).sum()
        return (1 - blend) * likelihood / 2 + blend * n * np.log(absolute)

    expected = [
        sum(loss(start * step, labels) - loss(start / step, labels) for labels in groups) / 2e-5
        for step in np.exp(1e-5 * np.eye(5))
    ]
    batch = SearchBatch(np.arange(40), distances[0][None], x, targets)
    found = batch.gradients(WeightedKernel(kernel, start[:1], start[1:4], start[4]), groups)
    np.testing.assert_allclose(np.hstack(found), expected, rtol=1e-5)


def test_batches_share_no_bag_and_keep_most_nearest_neighbours_together():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    batches = batches_of_neighbours(x, 12)
    assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(3000))
    nearest = np.argsort(cdist(x[batches[0]], x), axis=1)[:, 1]
    assert len(batches) == 4
    assert np.isin(nearest, batches[0]).mean() > 0.8  # It would be a quarter at random.
    assert len(batches_of_neighbours(x, 2)) == 2


def learn(x, y):
    squared = cdist(x, x, "sqeuclidean")
    choice = choose({"all": squared}, {"all": (x**2).sum(axis=1)}, y[:, None])
    view = MarginalView(x, [f"x{j}" for j in range(x.shape[1])], ["mean"] * x.shape[1])
    return learn_weights({"all": Vectors(x)}, {"columns": view}, y[:, None], choice)


def test_the_columns_that_matter_get_the_weight_in_any_units():
    x = np.random.default_rng(0).normal(size=(200, 20))
    x[:, 7] = 5 + 1e-9 * x[:, 0]  # This is constant but for rounding.
    y = np.sin(2 * x[:, 3]) + abs(x[:, 11])
    choice, learned = learn(x, y)
    assert set(list(learned.columns)[:2]) == {"x3", "x11"}
    assert learned.columns["x3"] + learned.columns["x11"] > 0.8
    assert learned.scales["columns"][7] == 0
    again, relearned = learn(x, 1e4 * y + 3)
    assert relearned.columns == pytest.approx(learned.columns, abs=1e-3)
    assert again.length_scale == pytest.approx(choice.length_scale, 1e-2)


def test_fifty_bags_with_labels_of_noise_almost_never_get_weights():
    draws = (np.random.default_rng(seed).normal(size=(50, 31)) for seed in range(20))
    assert sum(learn(draw[:, 1:], draw[:, 0]) is not None for draw in draws) <= 1
