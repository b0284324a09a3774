"""The predictors that a model is compared with: a constant, linear ridge, and boosted trees."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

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

_Fold: TypeAlias = tuple[Labels, Array]  # The labels that it may see, and its mask of test bags.


def predict_baselines(
    run: Run, catalog: Catalog, known: Sequence[Labels], encoder: Encoder, split: Folds
) -> dict[str, Array]:
    """Return each baseline's (n, width) out-of-fold numbers and probabilities, by its name.

    `known` has the labels that each fold may see. All but the constant are fitted to the targets as
    the model is, after any transform.
    """
    index, targets = _embed_features(run, catalog, encoder), known[0].targets
    folds = list(zip(known, split.test_masks, strict=True))

    def block(*view_names: str) -> Block:
        views = {name: index.views[name] for name in view_names if name in index.views}
        return EmbeddingIndex(views).block(catalog.bag_keys)

    stored = _read_features(run.store, block("location", "covariates"))
    linear = {"bag_mean": stored.pop("location"), **stored}
    if "covariates" in linear:
        linear["bag_mean_and_covariates"] = np.hstack(list(linear.values()))
    fitted = {name: _predict_linear(features, folds) for name, features in linear.items()}

    table = block("aggregates", "size", "covariates")
    order = in_random_order(catalog, np.arange(len(catalog)), 0)
    work = partial(_fit_trees, run.store, table, len(encoder.points.numeric), order)
    trees = np.full(known[0].matrix.shape, np.nan)
    results = run.map("Boosting", work, folds, [1] * len(folds))
    for (_, test), values in zip(folds, results, strict=True):
        trees[test] = values
    fitted["boosted_trees"] = trees
    fitted = {name: in_own_units(targets, scores) for name, scores in fitted.items()}
    return {"constant": _predict_constant(folds, bool(split.earlier)), **fitted}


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


def _fit_trees(store: Store, block: Block, n_numeric: int, order: Array, fold: _Fold) -> Array:
    """Predict a fold's test bags from its labelled ones, which are taken in the given `order`.

    Of a one-hot column only the mean is used, which is its category's share.
    """
    views = _read_features(store, block)
    summaries = views.pop("aggregates").reshape(len(block), -1, len(Aggregates.summaries))
    by_name = dict(zip(Aggregates.summaries, np.moveaxis(summaries, 2, 0), strict=True))
    by_name["range"] = by_name["max"] - by_name["min"]
    means = by_name.pop("mean")
    features = np.hstack([means, *(a[:, :n_numeric] for a in by_name.values()), *views.values()])
    labels, test = fold
    train = order[labels.labelled[order]]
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


def _predict_linear(features: Array, folds: Sequence[_Fold]) -> Array:
    """Return the out-of-fold predictions of linear ridge on `features`."""
    predicted = np.full(folds[0][0].matrix.shape, np.nan)
    for labels, test in folds:
        train = labels.labelled
        for target, columns in target_columns(labels.targets):
            predicted[test, columns] = linear_baseline(
                features[train],
                labels.matrix[train, columns],
                features[test],
                bool(target.classes),
                labels.design[train].weights,
            )
    return predicted


def _predict_constant(folds: Sequence[_Fold], is_backtest: bool) -> Array:
    """Predict each fold's training mean for a number, and fixed class shares for a class.

    A class is rarer in training exactly where it is commoner in the held-out fold. Shares that
    varied by fold would therefore give a pooled AUC and accuracy below chance. In a backtest they
    do vary, since fixed ones would come from the future.
    """
    first = folds[0][0]
    predicted = np.full(first.matrix.shape, np.nan)
    ever_trained_on = replace(first, matrix=reduce(np.fmax, (each.matrix for each, _ in folds)))
    for labels, test in folds:
        for target, columns in target_columns(labels.targets):
            seen = ever_trained_on if target.classes and not is_backtest else labels
            predicted[test, columns] = seen.in_own_units().means()[columns]
    return predicted
