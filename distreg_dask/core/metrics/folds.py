"""Stratified and grouped folds for cross-validation."""

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.errors import InputError, counted


def assign_folds(
    n: int, k: int, seed: int = 0, strata: Array | None = None, groups: Array | None = None
) -> Array:
    """Split n bags into k folds, none of them empty, and return the (n,) fold numbers.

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
        # Take the fold that has the least of this group's strata. The smallest fold wins a tie.
        fold[index] = np.lexsort((filled.sum(axis=1), filled @ shares[index]))[0]
        filled[fold[index]] += contents[index]
    return fold[group]
