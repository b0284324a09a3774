"""Leaving out whole groups, and weighing bags, against refits and finite differences."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from distreg_dask.core.labels import Design, merge_groups
from distreg_dask.core.search.held_out import dense_ridge
from distreg_dask.core.search.inputs import ViewDistances, affordable_patterns
from distreg_dask.core.search.learner import SearchBatch, WeightedKernel
from distreg_dask.core.search.loss import Residuals, loss_at

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 2)), RNG.normal(size=(40, 2))
GROUPS, WEIGHTS = RNG.integers(18, size=40), RNG.lognormal(1, 1, 40)
DESIGNS = {
    "groups": Design(GROUPS),
    "weights": Design(None, WEIGHTS),
    "both": Design(GROUPS, WEIGHTS),
}
each_design = pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)


@each_design
@pytest.mark.parametrize("intercept", [True, False])
def test_held_out_predictions_are_those_of_a_refit_without_the_group(design, intercept):
    matrix, units = np.exp(-cdist(X, X)), design.units(40)
    weights = np.ones(40) if design.weights is None else WEIGHTS
    found = dense_ridge(matrix, Y + 3, 0.7, intercept, design)[2]
    for unit in range(units.max() + 1):
        rest = units != unit
        mean = intercept * np.average(Y[rest] + 3, 0, weights[rest])
        system = matrix[np.ix_(rest, rest)] + np.diag(0.7 / weights[rest])
        expected = mean + matrix[~rest][:, rest] @ np.linalg.solve(system, Y[rest] + 3 - mean)
        np.testing.assert_allclose(found[~rest], expected)


@each_design
@pytest.mark.parametrize("kernel", ["matern32", "linear"])
def test_the_gradient_of_the_search_matches_differences(design, kernel):
    distances = [(column - column[:, None]) ** 2 for column in X.T]
    views = ViewDistances(["a", "b"], distances, list(X.T**2), np.ones(2))
    (labels,), position = affordable_patterns(Y, 1, design), np.log([0.3, 0.1, 0.01])

    def loss(step):
        return loss_at(position + step, views, labels, kernel)

    expected = [(loss(step).value - loss(-step).value) / 2e-5 for step in 1e-5 * np.eye(3)]
    np.testing.assert_allclose(loss(0).gradient, expected, rtol=1e-5)


@each_design
def test_the_gradient_of_the_learner_matches_differences(design):
    (labels,), start = affordable_patterns(Y, 1, design), np.array([0.3, 0.1, 0.4])

    def loss(parameters):
        matrix = np.exp(-cdist(X * parameters[:2], X * parameters[:2], "cityblock"))
        fit = Residuals.of(labels.weighted(matrix), parameters[2], labels, robust=True)
        return fit.weight * fit.value

    expected = [(loss(start * s) - loss(start / s)) / 2e-5 for s in np.exp(1e-5 * np.eye(3))]
    batch = SearchBatch(np.arange(40), np.empty((0, 40, 40)), X, Y, design)
    found = batch.gradients(WeightedKernel("gaussian", np.empty(0), start[:2], 0.4), [labels])
    np.testing.assert_allclose(np.hstack(found), expected, rtol=1e-5)


def test_the_loss_of_twins_is_that_of_one_of_each():
    def loss(rows, design):
        views = ViewDistances(["a"], [cdist(X[rows], X[rows]) ** 2], [np.zeros(len(rows))], [1])
        (labels,) = affordable_patterns(Y[rows], 1, design)
        return loss_at(np.log([0.3, 0.01]), views, labels, "laplace")

    twice = np.tile(np.arange(40), 2)
    once, twins = loss(np.arange(40), Design()), loss(twice, Design(twice))
    np.testing.assert_allclose([twins.value, *twins.gradient], [once.value, *once.gradient])


def test_groups_merge_through_the_bags_that_they_share():
    merged = merge_groups(np.array([0, 0, 1, 1, 2, 3]), np.array([0, 1, 1, 2, 3, 4]))
    assert Design(merged).units(6).tolist() == [0, 0, 0, 0, 1, 2]
