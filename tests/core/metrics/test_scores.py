import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from distreg_dask.core.metrics.scores import (
    classification_scores,
    folds,
    linear_baseline,
    regression_scores,
)
from distreg_dask.errors import InputError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_regression_scores_match_scikit_learn(rng):
    y = 1000 + 3 * rng.normal(size=800)
    predicted = y + 0.3 + rng.normal(size=800)
    scores = regression_scores(np.append(y, np.nan), np.append(predicted, 0))
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, predicted))
    assert scores["r2"] == pytest.approx(metrics.r2_score(y, predicted))
    explained = metrics.explained_variance_score(y, predicted)
    assert scores["explained_variance"] == pytest.approx(explained)
    assert scores["rmse_se"] == pytest.approx(scores["rmse"] / np.sqrt(2 * 800), rel=0.2)


@pytest.mark.parametrize("n", [0, 1, 7])
def test_undefined_scores_are_none(n):
    scores = regression_scores(np.full(n, 0.1), np.zeros(n))
    assert scores["r2"] is scores["r2_se"] is None
    one_class = classification_scores(np.zeros(n, int), np.full((n, 2), 0.5), ["a", "b"])
    assert one_class["auc"] is one_class["recall"]["b"] is None
    json.dumps([scores, one_class], allow_nan=False)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_classification_scores_match_scikit_learn(rng, n_classes):
    labels = rng.integers(n_classes, size=400)
    tied_logits = np.eye(n_classes)[labels] + rng.integers(3, size=(400, n_classes))
    probabilities = softmax(tied_logits, axis=1)
    scores = classification_scores(labels, probabilities, "abcd"[:n_classes])
    guessed = probabilities.argmax(axis=1)
    accuracy = metrics.accuracy_score(labels, guessed)
    assert scores["accuracy"] == pytest.approx(accuracy)
    assert scores["accuracy_se"] == pytest.approx(np.sqrt(accuracy * (1 - accuracy) / 400), rel=0.2)
    auc = metrics.roc_auc_score(np.eye(n_classes)[labels], probabilities, average="macro")
    assert scores["auc"] == pytest.approx(auc)
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(labels, probabilities))
    recall = metrics.recall_score(labels, guessed, average=None)
    assert list(scores["recall"].values()) == pytest.approx(recall)


@pytest.mark.parametrize("width", [5, 90])
def test_linear_baseline_matches_scikit_learn(rng, width):
    features = rng.normal(size=(70, width)) * rng.uniform(0.1, 100, width) + 50
    features[:, 1] = 0.1
    targets = features[:60, [0, 2]] + 20 * rng.normal(size=(60, 2))
    targets[:10, 1] = np.nan
    predicted = linear_baseline(features[:60], targets, features[60:], classify=False)
    for column, start in enumerate([0, 10]):
        oracle = make_pipeline(StandardScaler(), RidgeCV((60 - start) * np.logspace(-8, 3, 34)))
        oracle.fit(features[start:60], targets[start:, column])
        np.testing.assert_allclose(predicted[:, column], oracle.predict(features[60:]), rtol=1e-6)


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


def test_folds_balance_sizes_and_strata(rng):
    strata = rng.choice(["a", "b", "c"], size=103, p=[0.7, 0.2, 0.1])
    fold = folds(103, 5, seed=1, strata=strata)
    for members in [fold, *(fold[strata == name] for name in "abc")]:
        assert np.ptp(np.bincount(members, minlength=5)) <= 1
    np.testing.assert_array_equal(fold, folds(103, 5, seed=1, strata=strata))
    assert (fold != folds(103, 5, seed=2, strata=strata)).any()


def test_folds_keep_groups_whole(rng):
    groups = rng.integers(40, size=300)
    fold = folds(300, 4, seed=0, strata=groups % 5 == 0, groups=groups)
    assert all(np.ptp(fold[groups == group]) == 0 for group in np.unique(groups))
    assert np.bincount(fold).min() > 60
    assert set(fold[groups % 5 == 0]) == {0, 1, 2, 3}
    assert set(folds(3, 3, seed=0, strata=np.arange(3), groups=np.arange(3))) == {0, 1, 2}


def test_more_folds_than_groups_are_refused():
    with pytest.raises(InputError, match="3 groups into 5 folds"):
        folds(9, 5, seed=0, groups=np.arange(9) % 3)
