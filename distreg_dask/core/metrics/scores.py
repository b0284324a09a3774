"""Scores of predicted numbers and classes, with bootstrap standard errors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import INDEPENDENT, Design

CLASS_SCORES = ("accuracy", "balanced_accuracy", "auc", "average_precision", "log_loss")


def regression_scores(
    y: Array, predicted: Array, design: Design = INDEPENDENT
) -> dict[str, float | None]:
    """Return ``rmse``, ``r2`` and ``explained_variance``, each with a bootstrap ``<name>_se``.

    Both arrays are (n,). Bags whose `y` is NaN are left out. An undefined score is None.
    """
    labelled = ~np.isnan(y)
    y = y[labelled].astype(np.float64)
    errors = y - predicted[labelled]

    def statistics(counts: Array) -> Sequence[float]:
        shares = counts / counts.sum()
        squared_error = shares @ errors**2
        variance = _variance(y, shares) if np.ptp(y[counts > 0]) > 0 else np.nan
        return (
            squared_error**0.5,
            1 - squared_error / variance,
            1 - _variance(errors, shares) / variance,
        )

    return _bootstrap(("rmse", "r2", "explained_variance"), statistics, len(y), design[labelled])


def classification_scores(
    labels: Array, probabilities: Array, classes: Sequence[object], design: Design = INDEPENDENT
) -> dict[str, Any]:
    """Return each of `CLASS_SCORES` with its bootstrap ``<name>_se``, and ``recall``.

    Parameters
    ----------
    labels : (n,) int array
        Each bag's class, as an index into `classes`.
    probabilities : (n, C) array
    classes : sequence
        The C names of the classes, which become the keys of ``recall``.

    Notes
    -----
    ``auc`` is one class against the rest, averaged over the classes that occur. So is
    ``average_precision``, but of two classes it is the rarer one's. An undefined score is None.
    """
    correct = (probabilities.argmax(axis=1) == labels).astype(np.float64)
    log_losses = -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15))
    members = [labels == label for label in range(len(classes))]
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    weights = np.ones(len(labels)) if design.bag_weights is None else design.bag_weights
    rarer = int(weights @ members[1] <= weights @ members[0]) if len(classes) == 2 else None

    def statistics(counts: Array) -> Sequence[float]:
        recalls, areas, precisions = [], [], []
        for index, (rank, member) in enumerate(zip(ranks, members, strict=True)):
            if (positives := counts * member).any():
                recalls.append(positives @ correct / positives.sum())
            if positives.any() and (negatives := counts * ~member).any():
                by_rank = np.bincount(rank, positives), np.bincount(rank, negatives)
                areas.append(_area_under_curve(*by_rank))
                precisions += [_average_precision(*by_rank)] if rarer in (None, index) else []
        means = (sum(each) / len(each) if each else np.nan for each in (recalls, areas, precisions))
        return counts @ correct / counts.sum(), *means, counts @ log_losses / counts.sum()

    recall = {
        str(name): float(np.average(correct, weights=weights * member)) if member.any() else None
        for name, member in zip(classes, members, strict=True)
    }
    return {
        **_bootstrap(CLASS_SCORES, statistics, len(labels), design),
        "recall": recall,
    }


def _variance(values: Array, shares: Array) -> float:
    return float(shares @ (values - shares @ values) ** 2)


def _area_under_curve(positives: Array, negatives: Array) -> float:
    """Return the probability that a positive outranks a negative, with ties counting half."""
    negatives_below = np.cumsum(negatives) - negatives / 2
    return float(positives @ negatives_below / (positives.sum() * negatives.sum()))


def _average_precision(positives: Array, negatives: Array) -> float:
    """Return the mean, over the positives, of the precision among the bags that rank as high."""
    found, called = np.cumsum(positives[::-1]), np.cumsum((positives + negatives)[::-1])
    precisions = found / np.where(called > 0, called, 1)
    return float(positives[::-1] @ precisions / positives.sum())


def _bootstrap(
    names: Sequence[str], statistics: Callable[[Array], Sequence[float]], n: int, design: Design
) -> dict[str, float | None]:
    """Return each named statistic of the n bags, and its bootstrap standard error.

    `statistics` maps each bag's weight in a draw to a value per name. Groups are drawn whole.
    """
    scores: dict[str, float | None] = {key: None for name in names for key in (name, f"{name}_se")}
    if n == 0:
        return scores
    rng = np.random.default_rng(0)
    repeats = int(np.clip(10_000_000 // n, 40, 200))
    units, weights = (
        design.units(n),
        np.ones(n) if design.bag_weights is None else design.bag_weights,
    )
    count = units.max() + 1
    draws = (np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(repeats))
    resampled = np.array([statistics(weights * drawn[units]) for drawn in draws])
    for name, value, others in zip(names, statistics(weights), resampled.T, strict=True):
        if np.isfinite(value):
            scores[name] = float(value)
            defined = others[np.isfinite(others)]
            if min(count, len(defined)) > 1:
                scores[f"{name}_se"] = float(defined.std(ddof=1))
    return scores
