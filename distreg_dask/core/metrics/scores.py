"""Scores of predicted numbers and classes, with bootstrap standard errors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array


def regression_scores(y: Array, predicted: Array) -> dict[str, float | None]:
    """Return ``rmse``, ``r2`` and ``explained_variance``, each with a bootstrap ``<name>_se``.

    Both arrays are (n,). Bags whose `y` is NaN are left out. An undefined score is None.
    """
    labelled = ~np.isnan(y)
    y = y[labelled].astype(np.float64)
    errors = y - predicted[labelled]

    def statistics(counts: Array) -> Sequence[float]:
        shares = counts / len(y)
        squared_error = shares @ errors**2
        variance = _variance(y, shares) if np.ptp(y[counts > 0]) > 0 else np.nan
        return (
            squared_error**0.5,
            1 - squared_error / variance,
            1 - _variance(errors, shares) / variance,
        )

    return _bootstrap(("rmse", "r2", "explained_variance"), statistics, len(y))


def classification_scores(
    labels: Array, probabilities: Array, classes: Sequence[object]
) -> dict[str, Any]:
    """Return ``accuracy``, ``auc``, ``log_loss``, their bootstrap ``<name>_se``, and ``recall``.

    Parameters
    ----------
    labels : (n,) int array
        Each bag's class, as an index into `classes`.
    probabilities : (n, C) array
    classes : sequence
        The C names of the classes, which become the keys of ``recall``.

    Notes
    -----
    ``auc`` is one class against the rest, averaged over the classes that occur. An undefined score
    is None.
    """
    correct = (probabilities.argmax(axis=1) == labels).astype(np.float64)
    log_losses = -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15))
    members = [labels == label for label in range(len(classes))]
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    def statistics(counts: Array) -> Sequence[float]:
        areas = [
            _area_under_curve(rank, counts * member, counts * ~member)
            for rank, member in zip(ranks, members, strict=True)
            if 0 < counts @ member < len(labels)
        ]
        auc = sum(areas) / len(areas) if areas else np.nan
        return counts @ correct / len(labels), auc, counts @ log_losses / len(labels)

    recall = {
        str(name): float(correct[member].mean()) if member.any() else None
        for name, member in zip(classes, members, strict=True)
    }
    return {
        **_bootstrap(("accuracy", "auc", "log_loss"), statistics, len(labels)),
        "recall": recall,
    }


def _variance(values: Array, shares: Array) -> float:
    return float(shares @ (values - shares @ values) ** 2)


def _area_under_curve(ranks: Array, positives: Array, negatives: Array) -> float:
    """Return the probability that a positive outranks a negative, with ties counting half."""
    positives, negatives = np.bincount(ranks, positives), np.bincount(ranks, negatives)
    negatives_below = np.cumsum(negatives) - negatives / 2
    return float(positives @ negatives_below / (positives.sum() * negatives.sum()))


def _bootstrap(
    names: Sequence[str], statistics: Callable[[Array], Sequence[float]], n: int
) -> dict[str, float | None]:
    """Return each named statistic of the n bags, and its bootstrap standard error.

    `statistics` maps the (n,) number of times that each bag is drawn to a value per name.
    """
    scores: dict[str, float | None] = {key: None for name in names for key in (name, f"{name}_se")}
    if n == 0:
        return scores
    rng = np.random.default_rng(0)
    repeats = int(np.clip(10_000_000 // n, 40, 200))
    draws = (np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(repeats))
    resampled = np.array([statistics(counts.astype(np.float64)) for counts in draws])
    for name, value, others in zip(names, statistics(np.ones(n)), resampled.T, strict=True):
        if np.isfinite(value):
            scores[name] = float(value)
            defined = others[np.isfinite(others)]
            if min(n, len(defined)) > 1:
                scores[f"{name}_se"] = float(defined.std(ddof=1))
    return scores
