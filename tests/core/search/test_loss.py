import numpy as np
import pytest
from scipy.stats import multivariate_normal

from distreg_dask.core.kernels import KERNELS, Kernel
from distreg_dask.core.search import leave_one_out
from distreg_dask.core.search.inputs import LabelPattern, ViewDistances
from distreg_dask.core.search.loss import loss_at


@pytest.fixture
def views(rng, distances_and_norms):
    vectors = {name: rng.normal(size=(30, 2))[[0, *range(29)]] for name in "ab"}
    return ViewDistances.of("ab", *distances_and_norms(vectors))


@pytest.mark.parametrize("kernel", KERNELS)
def test_gradient_matches_differences(rng, views, kernel):
    labels = LabelPattern.of(np.arange(25), rng.normal(size=(25, 3)))
    position = np.array([0.3, -1.0, -5.0])
    values = [
        [loss_at(position + sign * step, views, labels, kernel).value for sign in (1, -1)]
        for step in 1e-5 * np.eye(3)
    ]
    loss = loss_at(position, views, labels, kernel)
    np.testing.assert_allclose(loss.gradient, -np.diff(values).ravel() / 2e-5, atol=1e-3)
    assert np.linalg.eigvalsh(loss.curvature).min() > -1e-9


def test_value_blends_the_likelihood_and_the_held_out_error(rng, views):
    y = rng.normal(size=30)
    excesses = []
    for position in rng.normal(size=(3, 3)) - [0, 0, 4]:
        squared, norms = views.combine(np.exp(position[:2]))
        matrix, shift = (
            Kernel("laplace", 1.0).apply(squared, norms, norms),
            30 * np.exp(position[2]),
        )
        covariance = matrix + shift * np.eye(30)
        covariance *= y @ np.linalg.solve(covariance, y) / 30
        likelihood = multivariate_normal(cov=covariance).logpdf(y)
        errors = leave_one_out(matrix, y[:, None], shift / 29, False)[:, 0] - y
        expected = (100 * -likelihood + 30 * 15 * np.log(errors @ errors)) / 130
        labels = LabelPattern.of(np.arange(30), y[:, None])
        excesses.append(loss_at(position, views, labels, "laplace").value - expected)
    assert np.ptp(excesses) < 1e-9
