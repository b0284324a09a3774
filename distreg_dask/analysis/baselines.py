"""The simple predictors that a model is compared with: a constant, and linear ridge."""

from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.analysis.splits import Folds
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import Covariates, Location
from distreg_dask.core.encoder import Encoder, View
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.core.metrics.baseline import linear_baseline
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.run import Run


def predict_baselines(
    run: Run, catalog: Catalog, labels: Labels, encoder: Encoder, split: Folds
) -> dict[str, Array]:
    """Return each baseline's (n, width) out-of-fold numbers and probabilities, by its name."""
    linear = _linear_features(run, catalog, encoder)
    if "covariates" in linear:
        linear["bag_mean_and_covariates"] = np.hstack(list(linear.values()))
    fitted = {name: _predict_linear(features, labels, split) for name, features in linear.items()}
    return {"constant": _predict_constant(labels, split), **fitted}


def _linear_features(run: Run, catalog: Catalog, encoder: Encoder) -> dict[str, Array]:
    """Return the bags' weighted means, and any covariates, as (n, d) arrays by baseline.

    They are computed as views, so they are stored in the study and shared with a fit.
    """
    views = {"location": View(Location(), {})}
    if encoder.covariates.names:
        views["covariates"] = View(Covariates(), {})
    plain = replace(encoder, views=views, max_points=None)
    work = partial(embed, run, catalog, plain, np.arange(len(catalog)))
    stored = run.stage("embed", work).block(catalog.bag_keys).read(run.store)
    return {
        "bag_mean" if view_name == "location" else view_name: view.to_arrays()["values"]
        for view_name, view in stored.items()
    }


def _predict_linear(features: Array, labels: Labels, split: Folds) -> Array:
    """Return the out-of-fold predictions of linear ridge on `features`."""
    predicted = np.full(labels.matrix.shape, np.nan)
    for test in split.test_masks:
        for target, columns in target_columns(labels.targets):
            predicted[test, columns] = linear_baseline(
                features[~test], labels.matrix[~test, columns], features[test], bool(target.classes)
            )
    return predicted


def _predict_constant(labels: Labels, split: Folds) -> Array:
    """Predict each fold's training mean for a number, and fixed class shares for a class.

    A class is rarer in training exactly where it is commoner in the held-out fold. Shares that
    varied by fold would therefore give a pooled AUC and accuracy below chance.
    """
    predicted = np.full(labels.matrix.shape, np.nan)
    ever_trained_on = ~np.all(split.test_masks, axis=0)
    for test in split.test_masks:
        for target, columns in target_columns(labels.targets):
            rows = ever_trained_on if target.classes else ~test
            predicted[test, columns] = np.nanmean(labels.matrix[rows, columns], axis=0)
    return predicted
