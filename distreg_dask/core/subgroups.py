"""Splitting bags into subgroups by the value of a column, for ecological inference."""

from dataclasses import replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.labels import as_text


def split_into_subgroups(bags: BagArray, column: str) -> tuple[BagArray, Array, Array]:
    """Split each bag by `column`, leaving out the subgroups that have no weight.

    A subgroup inherits its bag's covariates. Its weights are scaled up to its bag's total, so that
    the model does not take it for a small bag.

    Returns
    -------
    subgroups : BagArray
    parents : (k,) int array
        The index of each subgroup's bag.
    values : (k,) array of str objects
        Each subgroup's value of `column`.
    """
    values = bags.categories.get(column)
    if values is None:
        numbers, codes = np.unique(bags.points[:, bags.columns.index(column)], return_inverse=True)
        values = Categorical(codes, as_text(numbers.astype(str).astype(np.float64)))
    values = Categorical.concatenate([values])  # Sorts the levels.
    weights = bags.point_weights()
    rows = np.flatnonzero(weights > 0)
    cells = (
        np.repeat(np.arange(len(bags)), bags.sizes)[rows] * len(values.levels) + values.codes[rows]
    )
    distinct, sizes = np.unique(cells, return_counts=True)
    parents, codes = np.divmod(distinct, len(values.levels))
    groups = bags.regroup(rows[np.argsort(cells, kind="stable")], sizes, parents)
    rescaled = groups.shares() * np.repeat(bags.masses()[parents], sizes)
    return replace(groups, weights=rescaled), parents, values.levels[codes]
