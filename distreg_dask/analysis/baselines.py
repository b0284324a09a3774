"""The predictors that a model is compared with: a constant, linear ridge, and boosted trees."""

from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.analysis.splits import Folds
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.embeddings import Block, EmbeddingIndex
from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import Aggregates, Covariates, Embedding, Location, Size
from distreg_dask.core.encoder import Encoder, View
from distreg_dask.core.labels import Labels, in_own_units, target_columns
from distreg_dask.core.metrics.baseline import linear_baseline
from distreg_dask.core.metrics.trees import boosted_trees
from distreg_dask.pipeline.embed.bags import embed
from distreg_dask.pipeline.run import Run
from distreg_storage import Store


def predict_baselines(
    run: Run, catalog: Catalog, labels: Labels, encoder: Encoder, split: Folds
) -> dict[str, Array]:
    """Return each baseline's (n, width) out-of-fold numbers and probabilities, by its name.

    All but the constant are fitted to the targets as the model is, after any transform.
    """
    index = _embed_features(run, catalog, encoder)

    def block(*view_names: str) -> Block:
        views = {name: index.views[name] for name in view_names if name in index.views}
        return EmbeddingIndex(views).block(catalog.bag_keys)

    stored = _read_features(run.store, block("location", "covariates"))
    linear = {"bag_mean": stored.pop("location"), **stored}
    if "covariates" in linear:
        linear["bag_mean_and_covariates"] = np.hstack(list(linear.values()))
    fitted = {name: _predict_linear(features, labels, split) for name, features in linear.items()}

    table = block("aggregates", "size", "covariates")
    order = in_random_order(catalog, np.arange(len(catalog)), 0)
    work = partial(_fit_trees, run.store, table, len(encoder.points.numeric), labels, order)
    trees, masks = np.full(labels.matrix.shape, np.nan), split.test_masks
    for test, values in zip(masks, run.map("Boosting", work, masks, [1] * len(masks)), strict=True):
        trees[test] = values
    fitted["boosted_trees"] = trees
    fitted = {name: in_own_units(labels.targets, scores) for name, scores in fitted.items()}
    return {"constant": _predict_constant(labels.in_own_units(), split), **fitted}


def _embed_features(run: Run, catalog: Catalog, encoder: Encoder) -> EmbeddingIndex:
    """Compute the baselines' features as views, which the study stores and shares with a fit."""
    embeddings: list[Embedding] = [Location(), Aggregates(), Size()]
    if encoder.covariates.names:
        embeddings.append(Covariates())
    views = {embedding.name: View(embedding, {}) for embedding in embeddings}
    points, covariates = (
        replace(each, tails=None) for each in (encoder.points, encoder.covariates)
    )
    plain = Encoder(points, covariates, views, None, encoder.seed)
    return run.stage("embed", partial(embed, run, catalog, plain, np.arange(len(catalog))))


def _read_features(store: Store, block: Block) -> dict[str, Array]:
    return {name: view.to_arrays()["values"] for name, view in block.read(store).items()}


def _fit_trees(
    store: Store, block: Block, n_numeric: int, labels: Labels, order: Array, test: Array
) -> Array:
    """Predict the `test` bags from the others, which are taken in the given `order`.

    Of a one-hot column only the mean is used, which is its category's share.
    """
    views = _read_features(store, block)
    summaries = views.pop("aggregates").reshape(len(block), -1, len(Aggregates.summaries))
    by_name = dict(zip(Aggregates.summaries, np.moveaxis(summaries, 2, 0), strict=True))
    by_name["range"] = by_name["max"] - by_name["min"]
    means = by_name.pop("mean")
    features = np.hstack([means, *(a[:, :n_numeric] for a in by_name.values()), *views.values()])
    train = order[~test[order]]
    return np.hstack(
        [
            boosted_trees(
                features[train],
                labels.matrix[train, columns],
                features[test],
                bool(target.classes),
                labels.design[train].weights,
            )
            for target, columns in target_columns(labels.targets)
        ]
    )


def _predict_linear(features: Array, labels: Labels, split: Folds) -> Array:
    """Return the out-of-fold predictions of linear ridge on `features`."""
    predicted = np.full(labels.matrix.shape, np.nan)
    for test in split.test_masks:
        for target, columns in target_columns(labels.targets):
            predicted[test, columns] = linear_baseline(
                features[~test],
                labels.matrix[~test, columns],
                features[test],
                bool(target.classes),
                labels.design[~test].weights,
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
            predicted[test, columns] = labels[rows].means()[columns]
    return predicted
