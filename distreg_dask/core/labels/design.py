"""How the labelled bags were sampled: which are related, how much each counts, and when."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.durations import UNIT_SECONDS


@dataclass(frozen=True, eq=False)
class Design:
    """The groups, weights and times of n bags. Indexing it selects some of the bags.

    Attributes
    ----------
    groups : (n,) int array, or None if every bag stands alone
        Bags that share a number, such as a patient's or a period's, are held out together.
    weights : (n,) array, or None if they are equal
        The positive weight of each bag's squared error in a fit, its class's weight included.
    bag_weights : (n,) array, or None if they are equal
        The same without the class's weight, by which predictions are scored.
    times : (n,) array, or None if the bags have no order
        A fit is judged on the latest bags.
    """

    groups: Array | None = None
    weights: Array | None = None
    bag_weights: Array | None = None
    times: Array | None = None

    def __getitem__(self, rows: Array | slice) -> Design:
        return Design(*(None if array is None else array[rows] for array in vars(self).values()))

    def units(self, count: int) -> Array:
        """Number the groups of the `count` bags from 0, in order of first appearance."""
        if self.groups is None:
            return np.arange(count)
        _, first, group = np.unique(self.groups, return_index=True, return_inverse=True)
        units: Array = np.argsort(np.argsort(first))[group]
        return units

    def relative_weights(self, count: int) -> Array:
        """Return the `weights` of the `count` bags, scaled to a mean of 1."""
        if self.weights is None or not count:
            return np.ones(count)
        return np.asarray(self.weights / self.weights.mean())

    def total_weight(self, count: int) -> float:
        """Return the sum of the `weights` of the `count` bags, which is the n of nλ."""
        return count if self.weights is None else float(self.weights.sum())

    def mean(self, labels: Array) -> Array:
        """Return the weighted mean of each column of some labels, none of which is missing.

        It is taken about one of the values, so that a constant's is exact.
        """
        return np.asarray(labels[0] + np.average(labels - labels[0], 0, self.weights))

    def related(self, count: int) -> Array:
        """Return the (n, n) mask of the pairs in one group, such as each bag with itself."""
        units = self.units(count)
        return np.asarray(units[:, None] == units)

    def members_by_size(self) -> list[Array]:
        """Return, for each size s above 1, the (k, s) rows of the k groups that have that size."""
        if self.groups is None:
            return []
        order = np.argsort(self.groups, kind="stable")
        _, starts, sizes = np.unique(self.groups[order], return_index=True, return_counts=True)
        return [order[starts[sizes == s, None] + np.arange(s)] for s in np.unique(sizes[sizes > 1])]


INDEPENDENT = Design()


def periods(times: Array, most: int) -> Array:
    """Number each time's period from 0, with the shortest periods that need only `most` numbers.

    Periods are a power of two of days long, and counted from 1970, so that most new times change
    no other's period.
    """
    distinct, inverse = np.unique(times, return_inverse=True)
    length = UNIT_SECONDS["d"] / 2**36
    while np.count_nonzero(steps := np.diff(distinct // length)) >= most:
        length *= 2
    return np.asarray(np.r_[0, np.cumsum(steps > 0)][inverse])


def merge_groups(first: Array | None, second: Array | None) -> Array | None:
    """Return groups in which bags are together if they are so in either, or through others."""
    if first is None or second is None:
        return second if first is None else first
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = int(first.max() + second.max()) + 2
    links = coo_array((np.ones(len(first), bool), (first, first.max() + 1 + second)), (size, size))
    merged: Array = connected_components(links, directed=False)[1][first]
    return merged
