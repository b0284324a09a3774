"""Held-out scores that can be compared bag by bag, for learning curves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, spans
from distreg_dask.core.search import leave_one_out


@dataclass(frozen=True, eq=False)
class Score:
    """A number, and each bag's first-order share of its error.

    Two scores of the same bags err together, so their difference is known better than either.
    """

    value: float
    influence: Array

    @property
    def se(self) -> float:
        """The standard error."""
        return float(np.linalg.norm(self.influence))

    def __sub__(self, other: Score) -> Score:
        return Score(self.value - other.value, self.influence - other.influence)


def varying(labels: Labels) -> Labels:
    """Only the targets that differ between some two bags, since no others can be scored."""
    kept, columns = [], np.zeros(labels.matrix.shape[1], bool)
    for target, span in spans(labels.targets):
        block = labels.matrix[:, span]
        known = block[~np.isnan(block[:, 0])]
        if (known != known[:1]).any():
            kept.append(target)
            columns[span] = True
    return Labels(tuple(kept), labels.matrix[:, columns])


def metric_of(labels: Labels) -> str:
    """What `skill` is called for these targets."""
    names = {"Brier skill" if target.classes else "R²" for target in labels.targets}
    name = " and ".join(sorted(names, reverse=True))
    return f"mean {name}" if len(labels.targets) > 1 else name


def skill(labels: Labels, predicted: Array) -> Score:
    """The share of each target's squared deviations that is explained, averaged over targets.

    That is R² for a number, and the Brier skill score for one-hot classes. Accuracy moves in
    steps, which would hide the small differences that a curve is read for.
    """
    errors = (labels.matrix - predicted) ** 2
    deviations = (labels.matrix - np.nanmean(labels.matrix, axis=0)) ** 2
    values, influences = [], []
    for _, span in spans(labels.targets):
        error, deviation = (np.nansum(part[:, span], axis=1) for part in (errors, deviations))
        unexplained = error.sum() / deviation.sum()
        values.append(1 - unexplained)
        influences.append((unexplained * deviation - error) / deviation.sum())
    return Score(float(np.mean(values)), np.mean(influences, axis=0))


def within_groups(
    kernel_matrix: Array, targets: Array, n_groups: int, ridge: float, fit_intercept: bool
) -> Array:
    """Deal the bags into groups, and predict each bag from the rest of its group.

    However few bags a fit has, every bag is then predicted once, so all scores can be paired.
    """
    # A target's only bag in a group is predicted as 0, which centring makes the mean.
    centre = np.nanmean(targets, axis=0) if fit_intercept else 0.0
    predicted = np.empty_like(targets)
    for group in range(n_groups):
        rows = slice(group, None, n_groups)
        predicted[rows] = centre + leave_one_out(
            kernel_matrix[rows, rows], targets[rows] - centre, ridge, fit_intercept
        )
    return predicted
