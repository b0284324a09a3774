import subprocess
import sys

import numpy as np
import pytest

from distreg_dask.core.metrics.baseline import linear_baseline
from distreg_dask.core.metrics.calibration import Probabilities


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def refit_without_each_bag(train, targets, test):
    """Solve the normal equations for each ridge and each left-out bag, and keep the best ridge."""
    varies = np.ptp(train, axis=0) > 0
    train, test = train[:, varies], test[:, varies]
    train, test = ((x - train.mean(axis=0)) / train.std(axis=0) for x in (train, test))

    def predict(x, y, new, alpha):
        centred = x - x.mean(axis=0)
        normal = centred.T @ centred + alpha * np.eye(x.shape[1])
        slopes = np.linalg.solve(normal, centred.T @ (y - y.mean(axis=0)))
        return y.mean(axis=0) + (new - x.mean(axis=0)) @ slopes

    def held_out(alpha):
        others = ~np.eye(len(train), dtype=bool)
        return np.array([predict(train[r], targets[r], train[~r][0], alpha) for r in others])

    alphas = len(train) * np.logspace(-8, 3, 34)
    best = min(alphas, key=lambda alpha: np.sum((held_out(alpha) - targets) ** 2))
    return predict(train, targets, test, best), held_out(best)


@pytest.mark.parametrize("width", [5, 90])
def test_linear_baseline_matches_refitting_without_each_bag(rng, width):
    features = rng.normal(size=(70, width)) * rng.uniform(0.1, 100, width) + 50
    features[:, 1] = 0.1
    targets = features[:60, [0, 2, 3]] + 20 * rng.normal(size=(60, 3))
    targets[:10, 1] = targets[:, 2] = np.nan
    predicted = linear_baseline(features[:60], targets, features[60:], classify=False)
    for column, start in enumerate([0, 10]):
        train, labels = features[start:60], targets[start:, column]
        expected, _ = refit_without_each_bag(train, labels, features[60:])
        np.testing.assert_allclose(predicted[:, column], expected, rtol=1e-6)
    assert np.isnan(predicted[:, 2]).all()


def test_probabilities_are_calibrated_on_leave_one_out_scores(rng):
    labels = rng.integers(3, size=50)
    features = np.eye(3)[labels] + rng.normal(size=(50, 3))
    targets = np.eye(3)[labels[:40]]
    targets[:5] = np.nan
    scores, held_out = refit_without_each_bag(features[5:40], targets[5:], features[40:])
    expected = Probabilities.fit(held_out, labels[5:40]).predict(scores)
    predicted = linear_baseline(features[:40], targets, features[40:], classify=True)
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


def test_scikit_learn_is_not_imported_until_a_baseline_is_fitted():
    modules = "distreg_dask.cli, distreg_dask.pipeline.fit.driver, distreg_dask.analysis.evaluate"
    code = f"import sys, {modules}; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_linear_baseline_classifies(rng):
    labels = rng.integers(3, size=300)
    features = 4 * np.eye(3)[labels] + rng.normal(size=(300, 3))
    probabilities = linear_baseline(features[:200], np.eye(3)[labels[:200]], features[200:], True)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert np.mean(probabilities.argmax(axis=1) == labels[200:]) > 0.95


@pytest.mark.parametrize("shape", [(4, 0), (4, 2), (1, 2)])
def test_linear_baseline_without_information_is_the_mean(shape):
    targets = np.arange(shape[0], dtype=float)[:, None]
    predicted = linear_baseline(np.ones(shape), targets, np.zeros((3, shape[1])), False)
    np.testing.assert_allclose(predicted, targets.mean())
