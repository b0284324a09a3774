"""Splitting bags into subgroups by the values of some columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.labels import as_text


@dataclass(frozen=True, eq=False)
class Subgroups:
    """The k subgroups of some bags, in order of bag and then of value.

    Attributes
    ----------
    bags : the subgroups as bags
    parents : (k,) int array
        The index of each subgroup's bag.
    values : (k, C) array of str objects
        Each subgroup's values of the C columns.
    rows : int array
        Where each of their points is among the points of the whole bags.
    """

    bags: BagArray
    parents: Array
    values: Array
    rows: Array


def value_codes(bags: BagArray, columns: Sequence[str]) -> tuple[Array, Array]:
    """Return the sorted (V, C) combinations of some columns' values as text, and each point's."""
    values, codes = np.empty((1, 0), object), np.zeros(len(bags.points), np.int64)
    for name in columns:
        column = bags.categories.get(name)
        if column is None:
            numbers, own = np.unique(bags.points[:, bags.columns.index(name)], return_inverse=True)
            column = Categorical(own, as_text(numbers.astype(str).astype(np.float64)))
        column = Categorical.concatenate([column])  # Sorts the levels.
        pairs, codes = np.unique(codes * len(column.levels) + column.codes, return_inverse=True)
        earlier, level = np.divmod(pairs, len(column.levels))
        values = np.column_stack([values[earlier], column.levels[level]])
    return values, codes


def split_into_subgroups(bags: BagArray, columns: Sequence[str]) -> Subgroups:
    """Split each bag by some `columns`, leaving out the subgroups that have no weight.

    A subgroup inherits its bag's covariates. Its weights are scaled up to its bag's total, so that
    the model does not take it for a small bag.
    """
    values, codes = value_codes(bags, columns)
    rows = np.flatnonzero(bags.point_weights() > 0)
    cells = np.repeat(np.arange(len(bags)), bags.sizes)[rows] * len(values) + codes[rows]
    distinct, sizes = np.unique(cells, return_counts=True)
    parents, codes = np.divmod(distinct, len(values))
    rows = rows[np.argsort(cells, kind="stable")]
    groups = bags.regroup(rows, sizes, parents)
    rescaled = groups.shares() * np.repeat(bags.masses()[parents], sizes)
    return Subgroups(replace(groups, weights=rescaled), parents, values[codes], rows)
