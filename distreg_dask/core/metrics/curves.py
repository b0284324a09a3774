"""Held-out scores that can be compared bag by bag, for learning curves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.core.search import leave_one_out
from distreg_dask.core.table import grouped


@dataclass(frozen=True, eq=False)
class PairedScore:
    """A score, with each group's first-order contribution to its sampling error.

    The errors of two scores of the same bags are correlated. Subtracting the scores subtracts their
    `influence` too, which gives the paired standard error of the difference.
    """

    value: float
    influence: Array

    @property
    def se(self) -> float:
        """The standard error."""
        return float(np.linalg.norm(self.influence))

    def __sub__(self, other: PairedScore) -> PairedScore:
        return PairedScore(self.value - other.value, self.influence - other.influence)


def drop_constant_targets(labels: Labels) -> Labels:
    """Keep only the targets that are not constant, since a constant one cannot be scored."""
    kept, columns = [], np.zeros(labels.matrix.shape[1], bool)
    for target, owned in target_columns(labels.targets):
        block = labels.matrix[:, owned]
        known = block[~np.isnan(block[:, 0])]
        if (known != known[:1]).any():
            kept.append(target)
            columns[owned] = True
    return Labels(tuple(kept), labels.matrix[:, columns], labels.design)


def metric_name(labels: Labels) -> str:
    """Return the name of the score for these targets, such as ``R²`` or ``Brier skill``."""
    names = {"Brier skill" if target.classes else "R²" for target in labels.targets}
    name = " and ".join(sorted(names, reverse=True))
    return f"mean {name}" if len(labels.targets) > 1 else name


def explained_share(labels: Labels, predicted: Array) -> PairedScore:
    """Compute the share of each target's variance that is explained, averaged over the targets.

    That is R² for a number, and the Brier skill score for one-hot classes. Accuracy is not used,
    because it moves in steps that would hide the small differences along a learning curve.
    """
    weights = labels.design.relative_weights(len(predicted))[:, None]
    errors = weights * (labels.matrix - predicted) ** 2
    deviations = weights * (labels.matrix - labels.means()) ** 2
    values, influences = [], []
    for _, owned in target_columns(labels.targets):
        error, deviation = (np.nansum(part[:, owned], axis=1) for part in (errors, deviations))
        unexplained = error.sum() / deviation.sum()
        values.append(1 - unexplained)
        influences.append((unexplained * deviation - error) / deviation.sum())
    by_group = np.bincount(labels.design.units(len(predicted)), np.mean(influences, axis=0))
    return PairedScore(float(np.mean(values)), by_group)


def predict_within_parts(
    kernel_matrix: Array, labels: Labels, n_parts: int, ridge: float, fit_intercept: bool
) -> Array:
    """Deal the bags into parts, and predict each bag from a fit on the other groups of its part.

    However small the parts are, every bag is predicted once, so all scores can be paired.
    """
    # A target's only group in a part is predicted as 0, which centring makes the mean.
    centre, predicted = fit_intercept * labels.means(), np.empty_like(labels.matrix)
    for _, rows in grouped(labels.design.units(len(predicted)) % n_parts):
        own, centred = kernel_matrix[np.ix_(rows, rows)], labels.matrix[rows] - centre
        predicted[rows] = centre + leave_one_out(
            own, centred, ridge, fit_intercept, labels.design[rows]
        )
    return predicted
