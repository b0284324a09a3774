"""The linear baseline: ridge regression on a few features of each bag, such as its mean."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.metrics.calibration import Probabilities

_RIDGES = np.logspace(-8, 3, 34)  # Values of λ. scikit-learn's alpha is nλ.


def linear_baseline(
    train_features: Array,
    train_targets: Array,
    test_features: Array,
    classify: bool = False,
    weights: Array | None = None,
) -> Array:
    """Predict by linear ridge on standardised features, with the ridge chosen by leave-one-out.

    Parameters
    ----------
    train_features : (m, d) array
    train_targets : (m, T) array
        NaN where a bag has no label. Each column has its own ridge, unless `classify` is set.
    test_features : (n, d) array
    classify : bool
        Whether the columns are the one-hot classes of one target, which share a ridge.
    weights : (m,) array, optional

    Returns
    -------
    (n, T) array
        Predicted numbers, or class probabilities. A target with no label at all gives NaN.
    """
    n_targets = train_targets.shape[1]
    predicted = np.full((len(test_features), n_targets), np.nan)
    for columns in [slice(None)] if classify else [slice(t, t + 1) for t in range(n_targets)]:
        labelled = ~np.isnan(train_targets[:, columns]).any(axis=1)
        if labelled.any():
            train, test = _standardise(train_features[labelled], test_features)
            targets = train_targets[labelled, columns].astype(np.float64)
            own = None if weights is None else weights[labelled] / weights[labelled].mean()
            predicted[:, columns] = _predict(train, targets, test, classify, own)
    return predicted


def _standardise(train: Array, test: Array) -> tuple[Array, Array]:
    """Z-score both arrays as `train` is, and drop the columns that are constant in it."""
    varies = np.ptp(train, axis=0) > 1e-12 * np.abs(train).max(axis=0)
    train = train[:, varies].astype(np.float64)
    shift, scale = train.mean(axis=0), train.std(axis=0)
    return (train - shift) / scale, (test[:, varies] - shift) / scale


def _predict(
    train: Array, targets: Array, test: Array, classify: bool, weights: Array | None
) -> Array:
    """Fit one target. Class scores become probabilities, calibrated on leave-one-out scores."""
    # scikit-learn is slow to import, and most importers of this module never fit a baseline.
    from sklearn.linear_model import RidgeCV

    scores, held_out = (
        np.tile(np.average(targets, 0, weights), (len(rows), 1)) for rows in (test, train)
    )
    if train.shape[1]:
        model = RidgeCV(len(train) * _RIDGES, gcv_mode="svd").fit(train, targets, weights)
        scores = model.predict(test).reshape(scores.shape)
        if classify:
            # With a named score, `cv_results_` holds the leave-one-out predictions. They are
            # stored for the chosen ridge alone, since those of every ridge could fill the memory.
            model.set_params(
                alphas=[model.alpha_], scoring="neg_mean_squared_error", store_cv_results=True
            )
            held_out = model.fit(train, targets, weights).cv_results_.reshape(held_out.shape)
    if classify:
        return Probabilities.fit(held_out, targets.argmax(axis=1), weights).predict(scores)
    return scores
