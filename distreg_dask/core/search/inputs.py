"""The inputs of the search: the distances between the bags in each view, and the labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import INDEPENDENT, Design
from distreg_dask.core.search.held_out import label_patterns
from distreg_dask.core.tails import clip_wild_labels

# The budget for Σ (labelled bags)³, over the patterns of labels that are used.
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
        entries = np.add.outer(rows * len(self.norms[0]), rows)
        distances = [view.take(entries) for view in self.distances]
        return ViewDistances(self.names, distances, [view[rows] for view in self.norms], self.units)

    def combine(self, weights: Array) -> tuple[Array, Array]:
        """Return the weighted sums, over the views, of the squared distances and squared norms."""
        squared = weights[0] * self.distances[0]
        for weight, view in zip(weights[1:], self.distances[1:], strict=True):
            squared += weight * view
        return squared, weights @ np.array(self.norms)


@dataclass(frozen=True, eq=False)
class LabelPattern:
    """Targets that label the same bags, and so share one factorisation of the kernel matrix.

    Attributes
    ----------
    rows : (k,) int array
        The bags that they label.
    values : (k, T) array
        The principal components of the labels, each times the root of its bag's weight.
    design : the bags' groups and weights
    n_independent : float
        The effective number of uncorrelated targets, in which a repeated target counts once.
    """

    rows: Array
    values: Array
    design: Design
    n_independent: float

    @classmethod
    def of(cls, rows: Array, values: Array, design: Design = INDEPENDENT) -> Self:
        """Reduce `values` to their principal components, which are all that the loss depends on."""
        values = values * np.sqrt(design.relative_weights(len(rows)))[:, None]
        left, singular, _ = np.linalg.svd(values, full_matrices=False)
        power = singular**2 / np.sum(singular**2)
        kept = power > 1e-14
        return cls(rows, left[:, kept] * np.sqrt(power[kept]), design, float(1 / np.sum(power**2)))

    @cached_property
    def units(self) -> Array:
        """Each bag's group, numbered from 0."""
        return self.design.units(len(self.rows))

    @cached_property
    def group_means(self) -> csr_array:
        """The (groups, k) orthonormal rows that take each group's weighted mean of `values`."""
        units, weights = self.units, self.design.relative_weights(len(self.rows))
        roots = np.sqrt(weights / np.bincount(units, weights)[units])
        return csr_array((roots, (units, np.arange(len(units)))))

    @cached_property
    def between_groups(self) -> float:
        """The share of the labels' variance that lies between the groups."""
        if self.design.groups is None:
            return 1.0
        return min(1.0, float(np.sum((self.group_means @ self.values) ** 2)))

    @property
    def n_effective(self) -> float:
        """The number of independent labels: from that of the groups up to that of the bags."""
        count = len(self.rows)
        return float(count - self.between_groups * (count - self.units.max() - 1))

    def weighted(self, matrix: Array) -> Array:
        """Scale a (k, k) matrix on both sides by the roots of the bags' weights, as `values` is."""
        if self.design.weights is None:
            return matrix
        roots = np.sqrt(self.design.relative_weights(len(self.rows)))
        return np.asarray(matrix * roots * roots[:, None])


def standardise_targets(
    targets: Array, classify: bool, fit_intercept: bool, design: Design = INDEPENDENT
) -> Array:
    """Put the targets on one scale, which no wild label sets, and drop those that are constant."""
    columns = []
    for column in map(clip_wild_labels, targets.T.astype(np.float64)):
        known = column[~np.isnan(column)]
        if len(known) > 1 and np.ptp(known) > 1e-14 * np.abs(known).max():
            centre = design[~np.isnan(column)].mean(known) if fit_intercept else 0.0
            # One-hot columns keep their scale, or the rarest class would count for the most.
            scale = 1.0 if classify else np.sqrt(np.mean((known - centre) ** 2))
            columns.append((column - centre) / scale)
    return np.array(columns).reshape(len(columns), len(targets)).T


def affordable_patterns(
    targets: Array, effort: float, design: Design = INDEPENDENT
) -> list[LabelPattern]:
    """Return the patterns with the most labels, as many as the work budget allows.

    Each pattern labels different bags, and so needs its own factorisation at every step.
    """
    patterns = label_patterns(targets)
    work = np.cumsum([max(len(rows), 256) ** 3 for rows, _ in patterns])
    affordable = max(1, int(np.searchsorted(work, _WORK_BUDGET * effort, "right")))
    return [
        LabelPattern.of(rows, targets[rows][:, columns], design[rows])
        for rows, columns in patterns[:affordable]
        if targets[rows][:, columns].any()
    ]
