"""Judging predictions: scores with standard errors, a linear baseline, and folds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from distreg_dask.core.arrays import Array
from distreg_dask.core.metrics.calibration import Probabilities
from distreg_dask.errors import InputError, counted

_BASELINE_RIDGES = np.logspace(-8, 3, 34)


def regression_scores(y: Array, predicted: Array) -> dict[str, float | None]:
    """``rmse``, ``r2`` and ``explained_variance``, each with a bootstrap ``<name>_se``.

    Both arrays are (n,). Bags whose `y` is NaN are left out. An undefined score is None.
    """
    labelled = ~np.isnan(y)
    y = y[labelled].astype(np.float64)
    errors = y - predicted[labelled]

    def measure(counts: Array) -> Sequence[float]:
        shares = counts / len(y)
        squared_error = shares @ errors**2
        spread = _variance(y, shares) if np.ptp(y[counts > 0]) > 0 else np.nan
        return (
            squared_error**0.5,
            1 - squared_error / spread,
            1 - _variance(errors, shares) / spread,
        )

    return _bootstrap(("rmse", "r2", "explained_variance"), measure, len(y))


def classification_scores(
    labels: Array, probabilities: Array, classes: Sequence[object]
) -> dict[str, Any]:
    """``accuracy``, ``auc`` and ``log_loss``, each with a bootstrap ``<name>_se``, and ``recall``.

    Parameters
    ----------
    labels : (n,) int array
        Positions in `classes`.
    probabilities : (n, C) array
    classes : the C names, which are the keys of ``recall``

    Notes
    -----
    ``auc`` is one class against the rest, averaged over the classes that occur. An undefined score
    is None.
    """
    correct = (probabilities.argmax(axis=1) == labels).astype(np.float64)
    surprise = -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15))
    members = [labels == label for label in range(len(classes))]
    ranks = [np.unique(column, return_inverse=True)[1] for column in probabilities.T]

    def measure(counts: Array) -> Sequence[float]:
        areas = [
            _area_under_curve(rank, counts * member, counts * ~member)
            for rank, member in zip(ranks, members, strict=True)
            if 0 < counts @ member < len(labels)
        ]
        auc = sum(areas) / len(areas) if areas else np.nan
        return counts @ correct / len(labels), auc, counts @ surprise / len(labels)

    recall = {
        str(name): float(correct[member].mean()) if member.any() else None
        for name, member in zip(classes, members, strict=True)
    }
    return {**_bootstrap(("accuracy", "auc", "log_loss"), measure, len(labels)), "recall": recall}


def _variance(values: Array, shares: Array) -> float:
    return float(shares @ (values - shares @ values) ** 2)


def _area_under_curve(ranks: Array, positives: Array, negatives: Array) -> float:
    """The chance that a positive outranks a negative, with ties counting half."""
    positives, negatives = np.bincount(ranks, positives), np.bincount(ranks, negatives)
    beaten = np.cumsum(negatives) - negatives / 2
    return float(positives @ beaten / (positives.sum() * negatives.sum()))


def _bootstrap(
    names: Sequence[str], measure: Callable[[Array], Sequence[float]], n: int
) -> dict[str, float | None]:
    """Apply `measure`, a function of how often each bag is drawn, to the bags and to resamples."""
    scores: dict[str, float | None] = {key: None for name in names for key in (name, f"{name}_se")}
    if n == 0:
        return scores
    rng = np.random.default_rng(0)
    repeats = int(np.clip(10_000_000 // n, 40, 200))
    draws = (np.bincount(rng.integers(n, size=n), minlength=n) for _ in range(repeats))
    resampled = np.array([measure(counts.astype(np.float64)) for counts in draws])
    for name, value, others in zip(names, measure(np.ones(n)), resampled.T, strict=True):
        if np.isfinite(value):
            scores[name] = float(value)
            defined = others[np.isfinite(others)]
            if min(n, len(defined)) > 1:
                scores[f"{name}_se"] = float(defined.std(ddof=1))
    return scores


def linear_baseline(
    train_features: Array, train_targets: Array, test_features: Array, classify: bool = False
) -> Array:
    """Linear ridge on standardised features, with the ridge chosen by leave-one-out.

    Parameters
    ----------
    train_features : (m, d) array
    train_targets : (m, T) array
        NaN where a bag has no label. Classes are one-hot columns, which share one ridge.
    test_features : (n, d) array

    Returns
    -------
    (n, T) array
        Predictions, NaN for a target with no label at all, or class probabilities.
    """
    n_targets = train_targets.shape[1]
    predicted = np.full((len(test_features), n_targets), np.nan)
    for columns in [slice(None)] if classify else [slice(t, t + 1) for t in range(n_targets)]:
        labelled = ~np.isnan(train_targets[:, columns]).any(axis=1)
        if labelled.any():
            targets = train_targets[labelled, columns].astype(np.float64)
            scores, held_out = _tuned_ridge(train_features[labelled], targets, test_features)
            if classify:
                scores = Probabilities.fit(held_out, targets.argmax(axis=1)).predict(scores)
            predicted[:, columns] = scores
    return predicted


def _tuned_ridge(features: Array, targets: Array, new: Array) -> tuple[Array, Array]:
    """Predictions for `new`, and leave-one-out predictions for the training rows."""
    count, intercept = len(features), targets.mean(axis=0)
    varies = np.ptp(features, axis=0) > 1e-12 * np.abs(features).max(axis=0)
    if not varies.any():
        return np.tile(intercept, (len(new), 1)), np.tile(intercept, (count, 1))
    features = features[:, varies].astype(np.float64)
    shift, scale = features.mean(axis=0), features.std(axis=0)
    left, singular, right = scipy.linalg.svd((features - shift) / scale, full_matrices=False)
    centred, leverages = targets - intercept, left**2
    projected = left.T @ centred

    def held_out_errors(ridge: float) -> Array:
        kept = singular**2 / (singular**2 + count * ridge)
        fitted = left @ (kept[:, None] * projected)
        errors: Array = (centred - fitted) / (1 - 1 / count - leverages @ kept)[:, None]
        return errors

    ridge = min(_BASELINE_RIDGES, key=lambda ridge: np.sum(held_out_errors(ridge) ** 2))
    slopes = right.T @ ((singular / (singular**2 + count * ridge))[:, None] * projected)
    return intercept + (new[:, varies] - shift) / scale @ slopes, targets - held_out_errors(ridge)


def folds(
    n: int, k: int, seed: int = 0, strata: Array | None = None, groups: Array | None = None
) -> Array:
    """Deal n bags into k folds, none of them empty, and return each bag's (n,) fold number.

    Bags that share a value of `groups` share a fold. Each value of `strata` is spread over the
    folds as evenly as the groups allow.
    """
    rng = np.random.default_rng(seed)
    stratum = np.zeros(n, int) if strata is None else np.unique(strata, return_inverse=True)[1]
    group = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    n_groups = int(group.max(initial=-1)) + 1
    if not 2 <= k <= n_groups:
        units = counted(n_groups, "bag" if groups is None else "group")
        remedy = f"Ask for 2 to {n_groups:,} folds." if n_groups > 1 else "At least 2 are needed."
        raise InputError(f"Cannot split {units} into {counted(k, 'fold')}. {remedy}")
    order = rng.permutation(n_groups)
    fold = np.empty(n_groups, dtype=np.int64)
    if groups is None:
        fold[order[np.argsort(stratum[order], kind="stable")]] = np.arange(n) % k
        return fold

    contents = np.zeros((n_groups, stratum.max() + 1))
    np.add.at(contents, (group, stratum), 1)
    shares = contents / contents.sum(axis=0)
    filled = np.zeros((k, contents.shape[1]))
    for index in order[np.argsort(-contents.sum(axis=1)[order], kind="stable")]:
        # The fold with the least of this group's strata, and of those the smallest.
        fold[index] = np.lexsort((filled.sum(axis=1), filled @ shares[index]))[0]
        filled[fold[index]] += contents[index]
    return fold[group]
