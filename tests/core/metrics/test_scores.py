import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from distreg_dask.core.metrics.scores import classification_scores, regression_scores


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
