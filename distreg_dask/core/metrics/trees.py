"""The strongest baseline: gradient-boosted trees on a table with a row for each bag."""

from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from distreg_dask.core.arrays import Array

# Every leaf keeps a histogram of every feature, so time and memory grow with their number.
_MOST_FEATURES = 1024
_STOPPING_STEP = 10  # Every tenth training bag is set aside, to tell when to stop.
_SETTINGS = {"max_iter": 1000, "early_stopping": True, "n_iter_no_change": 20, "random_state": 0}


def boosted_trees(
    train_features: Array,
    train_targets: Array,
    test_features: Array,
    classify: bool = False,
    weights: Array | None = None,
) -> Array:
    """Predict one target by scikit-learn's histogram gradient boosting, on one thread.

    Parameters
    ----------
    train_features : (m, d) array
        The rows must be in random order.
    train_targets : (m, T) array
        One column of numbers or, with `classify`, the one-hot classes. NaN means no label.
    test_features : (n, d) array
    weights : (m,) array, optional

    Returns
    -------
    (n, T) array
        Predicted numbers, or class probabilities. They are the training bags' mean if those are too
        few to set any aside, and NaN if none has a label.
    """
    # scikit-learn is slow to import, and most importers of this module never fit a baseline.
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    labelled = ~np.isnan(train_targets).any(axis=1)
    features, targets = train_features[labelled], train_targets[labelled]
    predicted = np.full((len(test_features), targets.shape[1]), np.nan)
    if not labelled.any():
        return predicted
    weights = None if weights is None else weights[labelled] / weights[labelled].mean()
    predicted[:] = np.average(targets, 0, weights)
    y = targets.argmax(axis=1) if classify else targets[:, 0]
    kept, aside = _most_correlated(features, targets), _set_aside(y, classify)
    if not (len(kept) and aside.any() and np.ptp(y)):
        return predicted

    features, test_features = features[:, kept], test_features[:, kept]
    settings: dict[str, Any] = _SETTINGS | {"min_samples_leaf": int(np.clip(len(y) // 20, 2, 20))}
    given = {"X_val": features[aside]}
    if weights is not None:
        given |= {"sample_weight": weights[~aside], "sample_weight_val": weights[aside]}
    with threadpool_limits(1, "openmp"):
        if classify:
            model = HistGradientBoostingClassifier(**settings)
            model.fit(features[~aside], y[~aside], y_val=y[aside], **given)
            predicted[:, model.classes_] = model.predict_proba(test_features)
        else:
            # The rule for stopping has an absolute tolerance, so the labels are standardised.
            model, z = HistGradientBoostingRegressor(**settings), (y - y.mean()) / y.std()
            model.fit(features[~aside], z[~aside], y_val=z[aside], **given)
            predicted[:, 0] = y.mean() + y.std() * model.predict(test_features)
    return predicted


def _set_aside(y: Array, classify: bool) -> Array:
    """Return the mask of the bags that tell when to stop. It never takes the first of a class."""
    aside: Array = np.arange(len(y)) % _STOPPING_STEP == _STOPPING_STEP - 1
    if classify:
        aside[np.unique(y, return_index=True)[1]] = False
    return aside


def _most_correlated(features: Array, targets: Array) -> Array:
    """Return the columns that vary or, of too many, those most correlated with some target."""
    varying = np.flatnonzero(np.ptp(features, axis=0) > 0)
    if len(varying) <= _MOST_FEATURES:
        return varying
    products = (targets - targets.mean(axis=0)).T @ features[:, varying]
    strength = np.abs(products).max(axis=0) / features[:, varying].std(axis=0)
    return np.sort(varying[np.argsort(-strength, kind="stable")[:_MOST_FEATURES]])
