import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from distreg_dask.core.search import leave_one_out


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_equals_refitting_without_each_bag(rng, fit_intercept):
    matrix, ridge = rbf_kernel(rng.normal(size=(12, 2))), 0.01
    targets = 5 + rng.normal(size=(12, 4))
    targets[:3, 1] = targets[:, 3] = np.nan
    expected = np.full_like(targets, np.nan)
    for bag, column in np.argwhere(~np.isnan(targets)):
        rest = np.flatnonzero(~np.isnan(targets[:, column]) & (np.arange(12) != bag))
        intercept = targets[rest, column].mean() * fit_intercept
        model = KernelRidge(alpha=len(rest) * ridge, kernel="precomputed")
        model.fit(matrix[np.ix_(rest, rest)], targets[rest, column] - intercept)
        expected[bag, column] = intercept + model.predict(matrix[[bag]][:, rest])[0]
    np.testing.assert_allclose(leave_one_out(matrix, targets, ridge, fit_intercept), expected)


@pytest.mark.parametrize("ridge", [0, 1e-12, 1])
def test_identical_bags_predict_the_mean_of_the_others(ridge):
    targets = np.arange(5.0)[:, None]
    predicted = leave_one_out(np.ones((5, 5)), targets, ridge, True)
    np.testing.assert_allclose(predicted, (10 - targets) / 4, atol=1e-3)
