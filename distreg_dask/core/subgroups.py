"""Subgroups of bags, for ecological inference."""

from dataclasses import replace

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.labels import as_text


def split(bags: BagArray, column: str) -> tuple[BagArray, Array, Array]:
    """The subgroups that have any weight, with each one's bag and value of `column`.

    A subgroup inherits its bag's covariates, and its weights are scaled up to its bag's total, so
    that it is not taken for a small bag.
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
    inflated = groups.shares() * np.repeat(bags.masses()[parents], sizes)
    return replace(groups, weights=inflated), parents, values.levels[codes]
