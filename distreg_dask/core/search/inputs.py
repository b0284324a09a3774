"""The inputs of the search: the distances between the bags in each view, and the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.search.held_out import label_patterns
from distreg_dask.core.tails import clip_wild_labels

# The budget for Σ (labelled bags)³, over the groups of targets that are used.
_WORK_BUDGET = 2 * 1024**3


@dataclass(frozen=True, eq=False)
class ViewDistances:
    """The squared distances among m bags in V views, each scaled to have a mean of 1.

    Attributes
    ----------
    distances : V arrays of shape (m, m)
    norms : V arrays of shape (m,)
        The squared norms, on the same scale.
    units : (V,) array
        What each view's squared distances were divided by.
    """

    names: Sequence[str]
    distances: Sequence[Array]
    norms: Sequence[Array]
    units: Array

    @classmethod
    def of(
        cls, names: Sequence[str], distances: Mapping[str, Array], norms: Mapping[str, Array]
    ) -> Self:
        """Take the views in `names`, and scale each to a mean squared distance of 1."""
        units = {name: float(distances[name].mean()) or 1.0 for name in names}
        return cls(
            names,
            [np.divide(distances[name], units[name], dtype=np.float64) for name in names],
            [norms[name] / units[name] for name in names],
            np.array(list(units.values())),
        )

    def __len__(self) -> int:
        return len(self.names)

    def select(self, kept: Array) -> "ViewDistances":
        """Return only the views at the indices `kept`."""
        return ViewDistances(
            [self.names[view] for view in kept],
            [self.distances[view] for view in kept],
            [self.norms[view] for view in kept],
            self.units[kept],
        )

    def subset(self, rows: Array) -> "ViewDistances":
        """Return the distances among only the bags at `rows`, which must be increasing."""
        if len(rows) == len(self.norms[0]):
            return self
        distances = [view.take(rows, axis=0).take(rows, axis=1) for view in self.distances]
        return ViewDistances(self.names, distances, [view[rows] for view in self.norms], self.units)

    def combine(self, weights: Array) -> tuple[Array, Array]:
        """Return the weighted sums, over the views, of the squared distances and squared norms."""
        squared = weights[0] * self.distances[0]
        for weight, view in zip(weights[1:], self.distances[1:], strict=True):
            squared += weight * view
        return squared, weights @ np.array(self.norms)


@dataclass(frozen=True, eq=False)
class TargetGroup:
    """Targets that label the same bags, and so share one factorisation of the kernel matrix.

    Attributes
    ----------
    rows : (k,) int array
        The bags that they label.
    values : (k, T) array
        The principal components of the labels.
    independent : float
        The effective number of uncorrelated targets, in which a repeated target counts once.
    """

    rows: Array
    values: Array
    n_independent: float

    @classmethod
    def of(cls, rows: Array, values: Array) -> Self:
        """Reduce `values` to their principal components, which are all that the loss depends on."""
        left, singular, _ = np.linalg.svd(values, full_matrices=False)
        power = singular**2 / np.sum(singular**2)
        kept = power > 1e-14
        return cls(rows, left[:, kept] * np.sqrt(power[kept]), float(1 / np.sum(power**2)))


def standardise_targets(targets: Array, classify: bool, fit_intercept: bool) -> Array:
    """Put the targets on one scale, which no wild label sets, and drop those that are constant."""
    columns = []
    for column in map(clip_wild_labels, targets.T.astype(np.float64)):
        known = column[~np.isnan(column)]
        if len(known) > 1 and np.ptp(known) > 1e-14 * np.abs(known).max():
            centre = known.mean() if fit_intercept else 0.0
            # One-hot columns keep their scale, or the rarest class would count for the most.
            scale = 1.0 if classify else np.sqrt(np.mean((known - centre) ** 2))
            columns.append((column - centre) / scale)
    return np.array(columns).reshape(len(columns), len(targets)).T


def affordable_groups(targets: Array, effort: float) -> list[TargetGroup]:
    """Return the groups of targets with the most labels, as many as the work budget allows.

    Each group labels different bags, and so needs its own factorisation at every step.
    """
    patterns = label_patterns(targets)
    work = np.cumsum([max(len(rows), 256) ** 3 for rows, _ in patterns])
    affordable = max(1, int(np.searchsorted(work, _WORK_BUDGET * effort, "right")))
    return [
        TargetGroup.of(rows, targets[rows][:, columns])
        for rows, columns in patterns[:affordable]
        if targets[rows][:, columns].any()
    ]
